/*
 * Passing work across the scheduler's lock, in both directions. Threads never wait for the lock to
 * report something, and the holder of the lock leaves system calls that could block for later.
 */
#ifndef FERRY_ENGINE_ACTIONS_H
#define FERRY_ENGINE_ACTIONS_H

#include <stddef.h>

#include "base/network_threads.h"

/* The struct of type `type` whose field `member` is at `pointer`. */
#define FERRY_OWNER(pointer, type, member)                                                         \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* A call to make later. It is embedded in what it works on, and is in one list at a time. */
typedef struct ferry_action ferry_action;
typedef void ferry_action_fn(ferry_action *action);
struct ferry_action {
    ferry_action *next;
    ferry_action_fn *run;
};

/* From any thread: the scheduler's next pass calls `run`, under its lock. The order is kept. */
void ferry_defer_to_pass(ferry_action *action, ferry_action_fn *run);

/* From under the lock: the same thread calls `run` as soon as it has unlocked. */
void ferry_defer_past_unlock(ferry_action *action, ferry_action_fn *run);

/* A task that the scheduler hands to a thread pool, and then gets back. */
typedef struct ferry_pool_call {
    ferry_task task; /* the caller sets `run` and `pieces` */
    ferry_thread_pool_id pool;
    bool is_remote; /* it goes to the network threads, and `pool` is unused */
    ferry_network_entry network_entry;
    bool is_urgent;           /* it goes ahead of the copiers' backlog */
    ferry_action_fn *on_done; /* is given `action`, under the lock, after the last piece */
    ferry_action action;
} ferry_pool_call;

/* From under the lock. */
void ferry_run_on_threads(ferry_pool_call *call);

/* ---- For scheduler.c ---- */

void ferry_actions_init(void);

bool ferry_has_locked_actions(void);

/* Both give their list, oldest first, and leave it empty. They need the lock. */
ferry_action *ferry_take_locked_actions(void);
ferry_action *ferry_take_unlocked_actions(void);

/* Returns whether the list had any. */
bool ferry_run_actions(ferry_action *list);

#endif
