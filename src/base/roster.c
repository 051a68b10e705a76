/* Starting, placing and stopping the pools' threads. */
#include "base/team_state.h"

#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/thread.h"

enum {
    MOST_DEFAULT_COPIERS = 16, /* more than fill any link */
    DISK_THREADS = 8,
};

static ferry_thread_pool *const copiers = &ferry_thread_pools[FERRY_COPIERS];

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t threads_lock; /* for starting and stopping threads, and the two below */
static unsigned chosen_copiers;
static cpu_set_t near_cpus;

/* Also runs in a forked child, which inherits none of the threads and must forget their work. */
static void clear_pools(void)
{
    memset(ferry_thread_pools, 0, sizeof(ferry_thread_pools));
    for (ferry_thread_pool *t = ferry_thread_pools;
         t < ferry_thread_pools + FERRY_THREAD_POOL_COUNT; t++)
        pthread_mutex_init(&t->posting_lock, NULL);
    pthread_mutex_init(&threads_lock, NULL);
}

static void set_up(void)
{
    clear_pools();
    pthread_atfork(NULL, NULL, clear_pools);
}

static void *work(void *t)
{
    ferry_threads_work(t);
    return NULL;
}

/* With the threads locked, as for the next three. */
static ferry_status count_copiers(unsigned *count, ferry_error *err)
{
    const char *text = getenv("TENSORFERRY_THREADS"); // NOLINT(concurrency-mt-unsafe)
    if (chosen_copiers != 0) {
        *count = chosen_copiers;
    } else if (text == NULL || text[0] == '\0') {
        *count = (unsigned)ferry_min(ferry_usable_cpu_count(), MOST_DEFAULT_COPIERS);
    } else {
        char *end = NULL;
        const unsigned long number = strtoul(text, &end, 10);
        if (*end != '\0' || number < 1 || number > FERRY_MAX_THREADS)
            return ferry_fail(err, FERRY_E_INVALID,
                              "TENSORFERRY_THREADS is \"%s\"; it must be a number from 1 to %d",
                              text, FERRY_MAX_THREADS);
        *count = (unsigned)number;
    }
    return FERRY_OK;
}

/* Always set, since a new thread would inherit the affinity of whichever caller came first. */
static void settle(const ferry_thread_pool *t)
{
    cpu_set_t allowed;
    cpu_set_t near;
    ferry_allowed_cpus(&allowed);
    CPU_AND(&near, &allowed, &near_cpus);
    const cpu_set_t *cpus = (unsigned)CPU_COUNT(&near) > copiers->workers ? &near : &allowed;
    for (unsigned i = 0; i < t->workers; i++)
        pthread_setaffinity_np(t->threads[i], sizeof(*cpus), cpus);
}

static ferry_status start(ferry_thread_pool *t, ferry_error *err)
{
    unsigned wanted = DISK_THREADS;
    if (t == copiers) {
        FERRY_TRY(count_copiers(&wanted, err));
        wanted = wanted > 1 ? wanted - 1 : 1; /* one CPU is the helper's */
    }

    const char *name = t == copiers ? "ferry-copy" : "ferry-disk";
    FERRY_TRY(ferry_thread_start(&t->threads[0], name, work, t, err));
    unsigned started = 1;
    while (started < wanted &&
           ferry_thread_start(&t->threads[started], name, work, t, NULL) == FERRY_OK)
        started++;
    t->workers = started;
    settle(t);
    return FERRY_OK;
}

static void stop(ferry_thread_pool *t)
{
    atomic_store(&t->stopping, true);
    ferry_eventcount_notify(&t->worker_wakeup, FERRY_EVERYONE);
    for (unsigned i = 0; i < t->workers; i++)
        pthread_join(t->threads[i], NULL);
    t->workers = 0;
    atomic_store(&t->stopping, false);
}

static void lock_threads(void)
{
    pthread_once(&once, set_up);
    pthread_mutex_lock(&threads_lock);
}

ferry_status ferry_threads_start(ferry_thread_pool_id id, ferry_error *err)
{
    lock_threads();
    const ferry_status status =
        ferry_thread_pools[id].workers > 0 ? FERRY_OK : start(&ferry_thread_pools[id], err);
    pthread_mutex_unlock(&threads_lock);
    return status;
}

void ferry_threads_reset(unsigned copier_count)
{
    lock_threads();
    for (ferry_thread_pool *t = ferry_thread_pools;
         t < ferry_thread_pools + FERRY_THREAD_POOL_COUNT; t++)
        stop(t);
    chosen_copiers = copier_count;
    CPU_ZERO(&near_cpus);
    pthread_mutex_unlock(&threads_lock);
}

ferry_status ferry_copier_count(unsigned *count, ferry_error *err)
{
    lock_threads();
    const ferry_status status = count_copiers(count, err);
    pthread_mutex_unlock(&threads_lock);
    return status;
}

unsigned ferry_running_copiers(void)
{
    return copiers->workers + 1;
}

void ferry_threads_prefer_node(int node)
{
    cpu_set_t cpus;
    if (!ferry_node_cpus(node, &cpus))
        return;
    lock_threads();
    CPU_OR(&near_cpus, &near_cpus, &cpus);
    for (const ferry_thread_pool *t = ferry_thread_pools;
         t < ferry_thread_pools + FERRY_THREAD_POOL_COUNT; t++)
        settle(t);
    pthread_mutex_unlock(&threads_lock);
}
