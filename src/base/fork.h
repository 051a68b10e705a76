/*
 * What happens at a fork. A child has none of its parent's threads, so each part of the library
 * says here what it needs. The parts are handled in the order below before the fork, and in the
 * reverse order after it.
 */
#ifndef FERRY_BASE_FORK_H
#define FERRY_BASE_FORK_H

#include <pthread.h>

#include "base/error.h"

/*
 * A part's lock may be held while those of later parts are taken, and never the other way round.
 * For example, the save locks and the engine call the pinned pool, and scratch memory opens
 * devices.
 */
typedef enum ferry_fork_part {
    FERRY_FORK_SAVE_LOCKS,
    FERRY_FORK_JOURNALS,
    FERRY_FORK_ENGINE,
    FERRY_FORK_CALLBACKS,
    FERRY_FORK_SCRATCH,
    FERRY_FORK_UPLOAD_RINGS,
    FERRY_FORK_ALLOCATOR,
    FERRY_FORK_PINNED_POOL,
    FERRY_FORK_DEVICES,
    FERRY_FORK_THREAD_POOLS,
    FERRY_FORK_CURL,
    FERRY_FORK_SOURCES,
    FERRY_FORK_NETWORK_THREADS,
    FERRY_FORK_PARTS,
} ferry_fork_part;

/*
 * `lock` is held across the fork, so that the child inherits what it guards in a whole state.
 * `in_child` runs in the child, before the lock is released. Either may be NULL. A part
 * whose lock may be held for long passes none, and makes its lock afresh in `in_child`.
 */
void ferry_fork_register(ferry_fork_part part, pthread_mutex_t *lock, void (*in_child)(void));

/* Adds steps that the parent runs just before and just after the fork, with the part's lock held.
 */
void ferry_fork_register_in_parent(ferry_fork_part part, void (*before)(void), void (*after)(void));

/*
 * Marks a function that runs when the library is loaded, which is when parts register. In a static
 * link, the priority puts it before the program's own constructors, which may call the library.
 */
#define FERRY_AT_LOAD __attribute__((constructor(101))) static void

/* How many forks lie between this process and the one that loaded the library. */
unsigned ferry_fork_count(void);

/* Refuses the object called `what` if `made_at`, its fork count, shows that a parent made it. */
ferry_status ferry_fork_check(unsigned made_at, const char *what, ferry_error *err);

#endif
