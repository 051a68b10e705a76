/* What pool.c, which runs the work, shares with threads.c, which starts and stops the threads. */
#ifndef FERRY_BASE_TEAM_STATE_H
#define FERRY_BASE_TEAM_STATE_H

#include <pthread.h>
#include <stdalign.h>

#include "base/eventcount.h"
#include "base/numbers.h"
#include "base/thread_pool.h"

enum {
    FERRY_RING_SIZE = 4096
};

typedef struct ferry_thread_pool {
    /* One entry a piece. Turns only count up, so a piece is claimed with one compare-and-swap. */
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t claimed;
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t posted;
    _Atomic(ferry_task *) urgent; /* goes before all that is in the ring */
    _Atomic(bool (*)(void)) poll_fn;
    atomic_uint wake_requests;
    atomic_bool stopping;
    alignas(FERRY_CACHE_LINE) atomic_bool being_polled;
    alignas(FERRY_CACHE_LINE) _Atomic(ferry_task *) ring[FERRY_RING_SIZE];

    pthread_mutex_t posting_lock;
    ferry_eventcount worker_wakeup;
    ferry_eventcount helper_wakeup;
    atomic_bool has_poller; /* a sleeper will wake by itself to call the watch function */
    atomic_uint workers;
    pthread_t threads[FERRY_MAX_THREADS];
} ferry_thread_pool;

extern ferry_thread_pool ferry_thread_pools[FERRY_THREAD_POOL_COUNT];

/* A worker's whole life. */
void ferry_threads_work(ferry_thread_pool *t);

#endif
