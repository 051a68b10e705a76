/* What team.c, which runs the work, shares with roster.c, which starts and stops the threads. */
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

typedef struct ferry_team {
    /* One entry a piece. Turns only count up, so a piece is claimed with one compare-and-swap. */
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t claimed;
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t posted;
    _Atomic(ferry_task *) urgent; /* goes before all that is in the ring */
    _Atomic(bool (*)(void)) watch;
    atomic_uint rousings;
    atomic_bool stopping;
    alignas(FERRY_CACHE_LINE) atomic_bool being_watched;
    alignas(FERRY_CACHE_LINE) _Atomic(ferry_task *) ring[FERRY_RING_SIZE];

    pthread_mutex_t posting_lock;
    ferry_bell worker_bell;
    ferry_bell guest_bell;
    atomic_bool has_sentry; /* a sleeper will wake by itself to call the watch function */
    atomic_uint workers;
    pthread_t threads[FERRY_MAX_THREADS];
} ferry_team;

extern ferry_team ferry_teams[FERRY_TEAM_COUNT];

/* A worker's whole life. */
void ferry_team_work(ferry_team *t);

#endif
