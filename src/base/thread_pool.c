#include "base/thread_pool.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/cpu_claims.h"
#include "base/eventcount.h"
#include "base/fork.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/thread.h"

enum {
    /* A thread takes about as long to wake as this many pieces take to copy. */
    PIECES_WORTH_A_WAKE = 4,
    SPINS_PER_YIELD = 32,
    RING_SIZE = 4096,
    MOST_DEFAULT_COPIERS = 16, /* more than enough to fill any link */
    DISK_THREADS = 16,         /* as many reads as the slots for disks hold */
};

#define SPIN_NS (300 * FERRY_MICROSECOND)
#define LONGEST_POLL_GAP_NS FERRY_MILLISECOND
/* How often a copier may act on a sign that it shares its CPU. Most threads wake sooner. */
#define SHARING_CHECK_NS (400 * FERRY_MICROSECOND)

typedef struct thread_pool {
    /*
     * The ring has an entry for each piece. These two sequence numbers only count up, so a thread
     * claims a piece with one compare-and-swap.
     */
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t claimed;
    alignas(FERRY_CACHE_LINE) _Atomic uint64_t posted;
    _Atomic(ferry_task *) urgent; /* goes before all that is in the ring */
    _Atomic(bool (*)(void)) poll_fn;
    atomic_uint wake_requests;
    atomic_bool stopping;
    atomic_bool has_spare_worker; /* the next worker to run out of work should sleep at once */
    alignas(FERRY_CACHE_LINE) atomic_bool being_polled;
    atomic_uint spinners;
    alignas(FERRY_CACHE_LINE) _Atomic(ferry_task *) ring[RING_SIZE];

    pthread_mutex_t posting_lock;
    ferry_eventcount worker_wakeup;
    ferry_eventcount helper_wakeup;
    atomic_bool has_poller; /* a sleeping thread will wake by itself to call poll_fn */
    atomic_uint workers;
    pthread_t threads[FERRY_MAX_THREADS];
} thread_pool;

/*
 * When a thread stops serving. A worker, which has no flags, stops with the pool. A helper stops
 * when its flag is set or its deadline passes.
 */
typedef struct goal {
    const atomic_uint *flags;
    unsigned mask;
    uint64_t deadline_ns;
    uint64_t spin_ns; /* how long it goes on looking for work before it sleeps */
} goal;

static thread_pool pools[FERRY_THREAD_POOL_COUNT];
static thread_pool *const copiers = &pools[FERRY_COPIERS];
/* A worker that moves restores its affinity afterwards, so nobody may set that meanwhile. */
static pthread_rwlock_t affinity_lock;

static bool has_work(const thread_pool *t)
{
    return atomic_load(&t->claimed) < atomic_load(&t->posted) || atomic_load(&t->urgent) != NULL;
}

static void run_piece(ferry_task *task, size_t piece)
{
    task->run(task, piece);
    if (atomic_fetch_sub(&task->unfinished, 1) == 1)
        task->finish(task);
}

static void run_urgent_task(thread_pool *t)
{
    ferry_task *task = atomic_exchange(&t->urgent, NULL);
    for (size_t left = task != NULL ? task->pieces : 0; left-- > 0;)
        run_piece(task, left);
}

static void run_next_piece(thread_pool *t)
{
    if (atomic_load(&t->urgent) != NULL)
        run_urgent_task(t);
    uint64_t sequence = atomic_load(&t->claimed);
    while (sequence < atomic_load(&t->posted)) {
        /* The entry may be stale, but only if another thread claimed it. Then the swap fails. */
        ferry_task *task =
            atomic_load_explicit(&t->ring[sequence % RING_SIZE], memory_order_relaxed);
        if (atomic_compare_exchange_weak(&t->claimed, &sequence, sequence + 1)) {
            run_piece(task, sequence - task->first_sequence);
            return;
        }
    }
}

static bool is_reached(const thread_pool *t, const goal *g)
{
    return g->flags != NULL ? (atomic_load(g->flags) & g->mask) != 0 : atomic_load(&t->stopping);
}

/*
 * While there is a poll function, one thread sleeps with a time limit, which grows with the time
 * that the thread has been idle. The others sleep until they are woken.
 */
static void sleep_until_woken(thread_pool *t, const goal *g, uint64_t idle_ns,
                              unsigned wake_requests)
{
    ferry_eventcount *wakeup = g->flags != NULL ? &t->helper_wakeup : &t->worker_wakeup;
    const unsigned epoch = ferry_eventcount_prepare_wait(wakeup);
    if (!is_reached(t, g) && !has_work(t) && atomic_load(&t->wake_requests) == wake_requests) {
        const bool is_poller =
            atomic_load(&t->poll_fn) != NULL && !atomic_exchange(&t->has_poller, true);
        const uint64_t next_poll = ferry_now_ns() + ferry_min(idle_ns / 16, LONGEST_POLL_GAP_NS);
        ferry_eventcount_commit_wait(
            wakeup, epoch, is_poller ? ferry_min(next_poll, g->deadline_ns) : g->deadline_ns);
        if (is_poller)
            atomic_store(&t->has_poller, false);
    }
    ferry_eventcount_finish_wait(wakeup);
}

/*
 * Yielding matters when the thread that we are waiting for needs this very CPU. But it can cost
 * milliseconds, so a helper, whose caller is waiting, does it only where there may be no other CPU.
 */
static void relax(const thread_pool *t, const goal *g, unsigned spins)
{
    if (spins % SPINS_PER_YIELD == 0 && (g->flags == NULL || t->workers <= 1))
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/*
 * Spins until there is work, the goal is reached or `until_ns` passes, and returns whether the
 * poll function made progress. One thread polls at a time, so the driver's data stays in one cache.
 */
static bool spin(thread_pool *t, const goal *g, uint64_t until_ns)
{
    bool is_polling = false;
    bool progressed = false;
    t->spinners++;
    for (unsigned spins = 1; !progressed && !has_work(t) && !is_reached(t, g); spins++) {
        bool (*const poll_fn)(void) = atomic_load(&t->poll_fn);
        if (poll_fn != NULL && !is_polling && !atomic_load(&t->being_polled))
            is_polling = !atomic_exchange(&t->being_polled, true);
        if (poll_fn != NULL && is_polling)
            progressed = poll_fn();
        if (ferry_now_ns() >= until_ns)
            break;
        relax(t, g, spins);
    }
    t->spinners--;
    if (is_polling)
        atomic_store(&t->being_polled, false);
    return progressed;
}

/* Where a copier runs; see cpu_claims.h. */
typedef struct placement {
    ferry_cpu_claim claim;
    uint64_t moved_at;
    uint64_t checked_at;
} placement;

static void keep_apart(placement *p, const goal *g, uint64_t now)
{
    if (g->flags != NULL) {
        ferry_cpu_claim_seize(&p->claim);
    } else if (!ferry_cpu_claim_current(&p->claim) && now - p->moved_at >= SHARING_CHECK_NS &&
               pthread_rwlock_tryrdlock(&affinity_lock) == 0) {
        ferry_cpu_claim_move(&p->claim);
        pthread_rwlock_unlock(&affinity_lock);
        p->moved_at = now;
    }
    /* A worker that was woken long ago may be queued on this CPU. It can move only if it runs. */
    if (atomic_load(&copiers->worker_wakeup.waking) <= 0) {
        p->checked_at = now;
    } else if (now - p->checked_at >= SHARING_CHECK_NS) {
        sched_yield();
        p->checked_at = ferry_now_ns();
    }
}

static bool is_spare(thread_pool *t, const goal *g)
{
    return g->flags == NULL && atomic_load(&t->has_spare_worker) &&
           atomic_exchange(&t->has_spare_worker, false);
}

static void serve(thread_pool *t, const goal *g)
{
    const uint64_t spin_ns = g->spin_ns;
    uint64_t active_at = ferry_now_ns();
    uint64_t posted = atomic_load(&t->posted);
    unsigned wake_requests = atomic_load(&t->wake_requests);
    placement place = {.checked_at = active_at};
    for (uint64_t now = active_at; !is_reached(t, g) && now < g->deadline_ns;) {
        bool active = has_work(t);
        if (active && t == copiers)
            keep_apart(&place, g, now);
        const bool is_retiring = !active && is_spare(t, g);
        if (active)
            run_next_piece(t);
        else if (!is_retiring)
            active = spin(t, g, ferry_min(active_at + spin_ns, g->deadline_ns));

        /* Even work that other threads took shows that more is likely to come. */
        const uint64_t posted_now = atomic_load(&t->posted);
        const unsigned wake_requests_now = atomic_load(&t->wake_requests);
        active |= posted_now != posted || wake_requests_now != wake_requests;
        posted = posted_now;
        wake_requests = wake_requests_now;

        now = ferry_now_ns();
        if (active && !is_retiring) {
            active_at = now;
        } else if (is_retiring || now - active_at >= spin_ns) {
            ferry_cpu_claim_release(&place.claim);
            sleep_until_woken(t, g, is_retiring ? UINT64_MAX : now - active_at, wake_requests);
            now = place.checked_at = ferry_now_ns();
        }
    }
    ferry_cpu_claim_release(&place.claim);
}

static unsigned count_awake(const thread_pool *t)
{
    const unsigned workers = t->workers;
    return workers - (unsigned)ferry_min(t->worker_wakeup.waiters, workers);
}

static void wake_until_awake(thread_pool *t, uint64_t wanted)
{
    const unsigned awake = count_awake(t);
    if (wanted > awake)
        ferry_eventcount_notify(&t->worker_wakeup, (unsigned)wanted - awake);
    if (wanted > t->workers)
        ferry_eventcount_notify(&t->helper_wakeup, FERRY_EVERYONE);
}

/* How many workers should be awake for a paced task that finds `backlog` pieces before it. */
static uint64_t count_needed_for_pace(uint64_t backlog, size_t pieces)
{
    const bool is_falling_behind = backlog > pieces / 2;
    return ferry_max(backlog / PIECES_WORTH_A_WAKE,
                     is_falling_behind ? count_awake(copiers) + 1 : 1);
}

void ferry_threads_post(ferry_thread_pool_id id, ferry_task *task)
{
    thread_pool *t = &pools[id];
    const size_t pieces = task->pieces;
    const bool is_paced = task->is_paced;
    /* One spinner is needed, to poll. */
    atomic_store(&t->has_spare_worker, is_paced && atomic_load(&t->spinners) > 1);
    atomic_init(&task->unfinished, pieces);

    pthread_mutex_lock(&t->posting_lock);
    const uint64_t first = atomic_load(&t->posted);
    const uint64_t backlog = first - atomic_load(&t->claimed);
    const size_t queued = ferry_min(pieces, RING_SIZE - backlog);
    task->first_sequence = first;
    for (size_t i = 0; i < queued; i++)
        atomic_store_explicit(&t->ring[(first + i) % RING_SIZE], task, memory_order_relaxed);
    atomic_store(&t->posted, first + queued);
    pthread_mutex_unlock(&t->posting_lock);

    if (t == copiers)
        wake_until_awake(t, is_paced ? count_needed_for_pace(backlog, pieces)
                                     : (backlog + queued) / PIECES_WORTH_A_WAKE);
    else /* disk threads that are awake are blocked, so they do not count */
        ferry_eventcount_notify(&t->worker_wakeup, (unsigned)queued);
    for (size_t piece = queued; piece < pieces; piece++)
        run_piece(task, piece);
}

bool ferry_copiers_are_backlogged(void)
{
    const uint64_t claimed = atomic_load(&copiers->claimed);
    return atomic_load(&copiers->posted) - claimed > RING_SIZE / 4;
}

void ferry_threads_post_first(ferry_task *task)
{
    ferry_task *none = NULL;
    atomic_init(&task->unfinished, task->pieces);
    if (!has_work(copiers) || !atomic_compare_exchange_strong(&copiers->urgent, &none, task))
        ferry_threads_post(FERRY_COPIERS, task);
}

void ferry_threads_set_poll(bool (*poll_fn)(void))
{
    atomic_store(&copiers->poll_fn, poll_fn);
}

void ferry_threads_poll(void)
{
    bool (*const poll_fn)(void) = atomic_load(&copiers->poll_fn);
    if (poll_fn != NULL)
        poll_fn();
}

void ferry_threads_wake_one(void)
{
    atomic_fetch_add(&copiers->wake_requests, 1);
    wake_until_awake(copiers, 1);
}

static bool help(const goal *g)
{
    serve(copiers, g);
    /* This helper may have been the only thread awake, or the poller. */
    if (has_work(copiers) || atomic_load(&copiers->poll_fn) != NULL)
        ferry_threads_wake_one();
    return is_reached(copiers, g);
}

bool ferry_threads_help(const atomic_uint *flags, unsigned mask, uint64_t deadline_ns)
{
    return help(
        &(goal){.flags = flags, .mask = mask, .deadline_ns = deadline_ns, .spin_ns = SPIN_NS});
}

void ferry_threads_help_awake(const atomic_uint *flags, unsigned mask, uint64_t deadline_ns)
{
    help(&(goal){.flags = flags, .mask = mask, .deadline_ns = deadline_ns, .spin_ns = deadline_ns});
}

void ferry_threads_notify(void)
{
    ferry_eventcount_notify(&copiers->helper_wakeup, FERRY_EVERYONE);
}

typedef struct loop {
    ferry_task task;
    void (*run)(void *context, size_t piece);
    void *context;
    atomic_uint finished;
} loop;

static void run_loop(ferry_task *task, size_t piece)
{
    const loop *l = (loop *)task;
    l->run(l->context, piece);
}

static void finish_loop(ferry_task *task)
{
    atomic_store(&((loop *)task)->finished, 1);
    ferry_threads_notify();
}

void ferry_threads_for_each(size_t pieces, void (*run)(void *context, size_t piece), void *context)
{
    if (pieces < PIECES_WORTH_A_WAKE || ferry_threads_start(FERRY_COPIERS, NULL) != FERRY_OK) {
        for (size_t piece = 0; piece < pieces; piece++)
            run(context, piece);
        return;
    }
    loop l = {.run = run, .context = context};
    l.task = (ferry_task){.run = run_loop, .finish = finish_loop, .pieces = pieces};
    ferry_threads_post(FERRY_COPIERS, &l.task);
    ferry_threads_help(&l.finished, 1, UINT64_MAX);
}

/* ---- Starting, placing and stopping the threads ---- */

static pthread_mutex_t threads_lock; /* for starting and stopping threads, and the settings below */
static unsigned chosen_copiers;
static cpu_set_t near_cpus;

/* Also runs in a forked child, which inherits none of the threads and must forget their work. */
static void clear_pools(void)
{
    memset(pools, 0, sizeof(pools));
    ferry_cpu_claims_clear();
    for (thread_pool *t = pools; t < pools + FERRY_THREAD_POOL_COUNT; t++)
        pthread_mutex_init(&t->posting_lock, NULL);
    pthread_mutex_init(&threads_lock, NULL);
    pthread_rwlock_init(&affinity_lock, NULL);
}

FERRY_AT_LOAD set_up(void)
{
    clear_pools();
    ferry_fork_register(FERRY_FORK_THREAD_POOLS, NULL, clear_pools);
}

static void *work(void *t)
{
    serve(t, &(goal){.deadline_ns = UINT64_MAX, .spin_ns = t == copiers ? SPIN_NS : 0});
    return NULL;
}

/* This function and the next three need threads_lock to be held. */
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

/* The affinity is always set, since a new thread would inherit that of its creator. */
static void set_affinity(const thread_pool *t)
{
    cpu_set_t allowed;
    cpu_set_t near;
    ferry_allowed_cpus(&allowed);
    CPU_AND(&near, &allowed, &near_cpus);
    const cpu_set_t *cpus = (unsigned)CPU_COUNT(&near) > copiers->workers ? &near : &allowed;
    pthread_rwlock_wrlock(&affinity_lock);
    for (unsigned i = 0; i < t->workers; i++)
        pthread_setaffinity_np(t->threads[i], sizeof(*cpus), cpus);
    pthread_rwlock_unlock(&affinity_lock);
}

static ferry_status start(thread_pool *t, ferry_error *err)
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
    set_affinity(t);
    return FERRY_OK;
}

static void stop(thread_pool *t)
{
    atomic_store(&t->stopping, true);
    ferry_eventcount_notify(&t->worker_wakeup, FERRY_EVERYONE);
    for (unsigned i = 0; i < t->workers; i++)
        pthread_join(t->threads[i], NULL);
    t->workers = 0;
    atomic_store(&t->stopping, false);
}

ferry_status ferry_threads_start(ferry_thread_pool_id id, ferry_error *err)
{
    pthread_mutex_lock(&threads_lock);
    const ferry_status status = pools[id].workers > 0 ? FERRY_OK : start(&pools[id], err);
    pthread_mutex_unlock(&threads_lock);
    return status;
}

void ferry_threads_reset(unsigned copier_count)
{
    pthread_mutex_lock(&threads_lock);
    for (thread_pool *t = pools; t < pools + FERRY_THREAD_POOL_COUNT; t++)
        stop(t);
    chosen_copiers = copier_count;
    CPU_ZERO(&near_cpus);
    pthread_mutex_unlock(&threads_lock);
}

ferry_status ferry_copier_count(unsigned *count, ferry_error *err)
{
    pthread_mutex_lock(&threads_lock);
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
    pthread_mutex_lock(&threads_lock);
    CPU_OR(&near_cpus, &near_cpus, &cpus);
    for (const thread_pool *t = pools; t < pools + FERRY_THREAD_POOL_COUNT; t++)
        set_affinity(t);
    pthread_mutex_unlock(&threads_lock);
}
