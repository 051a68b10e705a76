/*
 * An eventcount lets threads sleep until a condition holds. Unlike a condition variable it has no
 * mutex for the woken threads to queue at: in a virtual machine, each wake-up in such a queue costs
 * some 50 microseconds.
 *
 * A thread that waits does this:
 *
 *     epoch = ferry_eventcount_prepare_wait(wakeup);
 *     if (!condition)
 *         ferry_eventcount_commit_wait(wakeup, epoch, until);
 *     ferry_eventcount_finish_wait(wakeup);
 *
 * A thread that makes the condition true then calls ferry_eventcount_notify().
 */
#ifndef FERRY_BASE_EVENTCOUNT_H
#define FERRY_BASE_EVENTCOUNT_H

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    FERRY_EVERYONE = INT_MAX
};

typedef struct ferry_eventcount {
    atomic_uint epoch;
    atomic_uint waiters;
    atomic_int waking; /* waiters that have been woken, but have not yet had a CPU */
} ferry_eventcount;

static inline unsigned ferry_eventcount_prepare_wait(ferry_eventcount *wakeup)
{
    wakeup->waiters++;
    return wakeup->epoch;
}

/* May return early. UINT64_MAX is no time limit. */
static inline void ferry_eventcount_commit_wait(ferry_eventcount *wakeup, unsigned epoch,
                                                uint64_t until_ns)
{
    const struct timespec until = {.tv_sec = (time_t)(until_ns / FERRY_SECOND),
                                   .tv_nsec = (long)(until_ns % FERRY_SECOND)};
    if (syscall(SYS_futex, &wakeup->epoch, FUTEX_WAIT_BITSET_PRIVATE, epoch,
                until_ns != UINT64_MAX ? &until : NULL, NULL, FUTEX_BITSET_MATCH_ANY) == 0)
        wakeup->waking--;
}

static inline void ferry_eventcount_finish_wait(ferry_eventcount *wakeup)
{
    wakeup->waiters--;
}

/* All three steps, for a condition that `lock` guards. The lock is released during the sleep. */
static inline void ferry_eventcount_wait(ferry_eventcount *wakeup, pthread_mutex_t *lock,
                                         uint64_t until_ns)
{
    const unsigned epoch = ferry_eventcount_prepare_wait(wakeup);
    pthread_mutex_unlock(lock);
    ferry_eventcount_commit_wait(wakeup, epoch, until_ns);
    ferry_eventcount_finish_wait(wakeup);
    pthread_mutex_lock(lock);
}

static inline void ferry_eventcount_notify(ferry_eventcount *wakeup, unsigned sleepers)
{
    if (wakeup->waiters == 0)
        return;
    wakeup->epoch++;
    wakeup->waking +=
        (int)syscall(SYS_futex, &wakeup->epoch, FUTEX_WAKE_PRIVATE, sleepers, NULL, NULL, 0);
}

#endif
