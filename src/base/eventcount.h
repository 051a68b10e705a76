/*
 * A bell that threads sleep on. Unlike a condition variable it has no mutex for the woken to queue
 * at: in a virtual machine, each wake-up in such a queue costs some 50 microseconds.
 *
 *     sleeper:  rings = ferry_bell_listen(bell);        waker:  make the condition true;
 *               if (!condition)                                 ferry_bell_ring(bell, n);
 *                   ferry_bell_sleep(bell, rings, until);
 *               ferry_bell_leave(bell);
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

typedef struct ferry_bell {
    atomic_uint rings;
    atomic_uint listeners;
} ferry_bell;

static inline unsigned ferry_bell_listen(ferry_bell *bell)
{
    bell->listeners++;
    return bell->rings;
}

/* May return early. UINT64_MAX is no time limit. */
static inline void ferry_bell_sleep(ferry_bell *bell, unsigned rings, uint64_t until_ns)
{
    const struct timespec until = {(time_t)(until_ns / FERRY_SECOND),
                                   (long)(until_ns % FERRY_SECOND)};
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT_BITSET_PRIVATE, rings,
            until_ns != UINT64_MAX ? &until : NULL, NULL, FUTEX_BITSET_MATCH_ANY);
}

static inline void ferry_bell_leave(ferry_bell *bell)
{
    bell->listeners--;
}

/* A sleeper's three steps, for a condition that `lock` guards. It is given up meanwhile. */
static inline void ferry_bell_wait(ferry_bell *bell, pthread_mutex_t *lock, uint64_t until_ns)
{
    const unsigned rings = ferry_bell_listen(bell);
    pthread_mutex_unlock(lock);
    ferry_bell_sleep(bell, rings, until_ns);
    ferry_bell_leave(bell);
    pthread_mutex_lock(lock);
}

static inline void ferry_bell_ring(ferry_bell *bell, unsigned sleepers)
{
    if (bell->listeners == 0)
        return;
    bell->rings++;
    syscall(SYS_futex, &bell->rings, FUTEX_WAKE_PRIVATE, sleepers, NULL, NULL, 0);
}

#endif
