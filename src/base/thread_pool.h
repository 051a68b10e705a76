/*
 * Pools of threads that run tasks piece by piece, first come first served.
 *
 * A pool's own threads are its workers. A caller that waits for a result also runs pieces, and is
 * then a helper. While the copiers have a poll function, one idle thread keeps calling it: without
 * pause after recent work, then ever more rarely. With no work and no poll function, all sleep.
 *
 * Paced tasks come at the rate of a link, so finishing one early gains nothing. For those, the
 * copiers go to sleep one by one until there are just enough to keep up.
 */
#ifndef FERRY_BASE_THREAD_POOL_H
#define FERRY_BASE_THREAD_POOL_H

#include <stdatomic.h>

#include "base/error.h"

enum {
    FERRY_MAX_THREADS = 256
};

typedef enum ferry_thread_pool_id {
    FERRY_COPIERS,      /* CPU-bound: sized to the CPUs, and spins briefly before it sleeps */
    FERRY_DISK_THREADS, /* blocks on storage: sized to keep a disk busy, and never spins */
    FERRY_THREAD_POOL_COUNT,
} ferry_thread_pool_id;

typedef struct ferry_task ferry_task;
struct ferry_task {
    void (*run)(ferry_task *task, size_t piece);
    void (*finish)(ferry_task *task); /* after every piece; the pool is then done with the task */
    size_t pieces;                    /* at least 1 */
    bool is_paced;
    /* Only the pool uses these: */
    uint64_t first_sequence;
    atomic_size_t unfinished;
};

/* Starts the threads if they are not running. It fails only if not even one can start. */
ferry_status ferry_threads_start(ferry_thread_pool_id id, ferry_error *err);

/* Joins all threads, and sets the number of copiers (0 for the default) from then on. */
void ferry_threads_reset(unsigned copier_count);

/* The number of copiers, counting one helper. */
ferry_status ferry_copier_count(unsigned *count, ferry_error *err);

/* The same for the pool that is running, without a lock. */
unsigned ferry_running_copiers(void);

/* Adds a NUMA node to those that the threads are kept on, if we may use enough of their CPUs. */
void ferry_threads_prefer_node(int node);

/*
 * Queues a task. Pieces that do not fit in the queue run at once, on this thread. A small task may
 * wake no copier, so the caller then helps, or calls ferry_threads_wake_one().
 */
void ferry_threads_post(ferry_thread_pool_id id, ferry_task *task);

/* Whether the copiers' queue is so long that new tasks should be held back. */
bool ferry_copiers_are_backlogged(void);

/* Posts a short task to the copiers, ahead of their backlog if they have one. */
void ferry_threads_post_first(ferry_task *task);

/* Sets the copiers' poll function, which returns whether it made progress. NULL removes it. */
void ferry_threads_set_poll(bool (*poll_fn)(void));

/* Calls the poll function once, if there is one. */
void ferry_threads_poll(void);

/*
 * Makes sure that a copier is awake. This is for a caller that posts a task or sets the poll
 * function, and does not stay to help.
 */
void ferry_threads_wake_one(void);

/* Works as a copier until `*flags` has a bit of `mask`. False if the deadline comes first. */
bool ferry_threads_help(const atomic_uint *flags, unsigned mask, uint64_t deadline_ns);

/* The same, but it never sleeps, and so sees at once what the poll function is waiting for. */
void ferry_threads_help_awake(const atomic_uint *flags, unsigned mask, uint64_t deadline_ns);

/* Wakes the helpers, after a change to flags that they may be waiting for. */
void ferry_threads_notify(void);

/* Calls `run` for each piece, on the copiers and this thread, and returns when all are done. */
void ferry_threads_for_each(size_t pieces, void (*run)(void *context, size_t piece), void *context);

#endif
