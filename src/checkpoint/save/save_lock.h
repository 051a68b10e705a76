/*
 * Each save of this process has a save lock, in one queue in the order of the calls. A save holds
 * its lock once no earlier save in the queue uses the same journal.
 *
 * A Python signal handler runs inside the progress function of the save that it interrupts, which
 * cannot go on until the handler returns. So a save that is nested in one to the same place goes
 * first. If it succeeds, it supersedes the saves that it has overtaken.
 */
#ifndef FERRY_CHECKPOINT_SAVE_SAVE_LOCK_H
#define FERRY_CHECKPOINT_SAVE_SAVE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "checkpoint/save/destination.h"
#include "checkpoint/save/progress.h"

typedef struct ferry_save_lock {
    struct ferry_save_lock *next;
    uint64_t number; /* in the order of the calls */
    const ferry_destination *destination;
    ferry_file_name journal_name; /* for other threads to compare */
    ferry_journal own_journal;
    ferry_journal *journal; /* its own, or that of the save that it is nested in */
    bool is_async;
    bool is_background; /* its caller has left it to a thread */
    pthread_t caller;
    atomic_bool is_superseded;
    atomic_bool is_released;
} ferry_save_lock;

/* Joins the queue. The names in `destination` are read until the release, even if it is closed. */
ferry_status ferry_save_lock_enqueue(ferry_save_lock *save_lock,
                                     const ferry_destination *destination, bool is_async,
                                     ferry_error *err);

static inline bool ferry_save_lock_is_nested(const ferry_save_lock *save_lock)
{
    return save_lock->journal != &save_lock->own_journal;
}

/* From now on, exit() waits until the lock is released. */
ferry_status ferry_save_lock_move_to_background(ferry_save_lock *save_lock, ferry_error *err);

/* Tells the saves that this one has overtaken that they need not write. */
void ferry_save_lock_supersede(const ferry_save_lock *save_lock);

/* Waits until no earlier save goes to the same place. */
ferry_status ferry_save_lock_acquire(const ferry_save_lock *save_lock, ferry_progress *progress,
                                     ferry_error *err);

void ferry_save_lock_release(ferry_save_lock *save_lock);

/* Waits until another thread releases the lock. Returns false if the deadline comes first. */
bool ferry_save_lock_await_release(const ferry_save_lock *save_lock, uint64_t deadline_ns);

/*
 * Waits until few asynchronous saves are ahead of this thread's save, and the pinned pool has room
 * for `bytes` or no background save is left to make any.
 */
ferry_status ferry_save_locks_await_room(uint64_t bytes, ferry_progress *progress,
                                         ferry_error *err);

#endif
