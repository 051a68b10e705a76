/*
 * Threads that wait for remote sources. A piece may wait for seconds and use no CPU, so it gets a
 * thread of its own rather than a place in a line. Threads start on demand, and end when idle.
 */
#ifndef FERRY_BASE_NETWORK_THREADS_H
#define FERRY_BASE_NETWORK_THREADS_H

#include "base/thread_pool.h"

/* A task's place in the queue. It must last until the task's `finish` is called. */
typedef struct ferry_network_entry {
    struct ferry_network_entry *next;
    ferry_task *task;
    size_t pieces_taken;
} ferry_network_entry;

/* If there is no thread and none can start, the task runs on this one. */
void ferry_network_post(ferry_network_entry *entry, ferry_task *task);

typedef ferry_status ferry_network_step(void *context, size_t index, ferry_error *err);

/*
 * Runs `count` steps, at most `depth` at a time, and gives the failure with the lowest index. A
 * failure stops the steps after it, and this thread's interrupt stops them all.
 */
ferry_status ferry_network_for_each(size_t count, size_t depth, ferry_network_step *step,
                                    void *context, ferry_error *err);

/* Returns once the threads that are idle have left. */
void ferry_network_stop_idle(void);

#endif
