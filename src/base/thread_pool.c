/* Posting, claiming and waiting for work. */
#include "base/team_state.h"

#include "base/clock.h"

enum {
    /* A sleeper takes about as long to arrive as this many pieces take to copy. */
    PIECES_WORTH_A_WAKE = 4,
    SPINS_PER_YIELD = 32,
};

#define SPIN_NS (300 * FERRY_MICROSECOND)
#define LONGEST_NAP_NS FERRY_MILLISECOND

/* What a thread serves for: a worker until the team stops, a guest until its flag or deadline. */
typedef struct goal {
    const atomic_uint *flags;
    unsigned mask;
    uint64_t deadline_ns;
} goal;

ferry_team ferry_teams[FERRY_TEAM_COUNT];
static ferry_team *const copiers = &ferry_teams[FERRY_COPIERS];

static bool has_work(const ferry_team *t)
{
    return atomic_load(&t->claimed) < atomic_load(&t->posted) || atomic_load(&t->urgent) != NULL;
}

static void run_piece(ferry_task *task, size_t piece)
{
    task->run(task, piece);
    if (atomic_fetch_sub(&task->unfinished, 1) == 1)
        task->finish(task);
}

static void run_urgent_task(ferry_team *t)
{
    ferry_task *task = atomic_exchange(&t->urgent, NULL);
    for (size_t left = task != NULL ? task->pieces : 0; left-- > 0;)
        run_piece(task, left);
}

static void run_next_piece(ferry_team *t)
{
    if (atomic_load(&t->urgent) != NULL)
        run_urgent_task(t);
    uint64_t turn = atomic_load(&t->claimed);
    while (turn < atomic_load(&t->posted)) {
        /* The entry may be stale, but only if the turn was taken, and then the swap fails. */
        ferry_task *task =
            atomic_load_explicit(&t->ring[turn % FERRY_RING_SIZE], memory_order_relaxed);
        if (atomic_compare_exchange_weak(&t->claimed, &turn, turn + 1)) {
            run_piece(task, turn - task->first_turn);
            return;
        }
    }
}

static bool is_reached(const ferry_team *t, const goal *g)
{
    return g->flags != NULL ? (atomic_load(g->flags) & g->mask) != 0 : atomic_load(&t->stopping);
}

/*
 * Sleeps until woken. While there is a watch, one sleeper only naps, for longer as idleness lasts.
 */
static void doze(ferry_team *t, const goal *g, uint64_t idle_ns, unsigned rousings)
{
    ferry_bell *bell = g->flags != NULL ? &t->guest_bell : &t->worker_bell;
    const unsigned rings = ferry_bell_listen(bell);
    if (!is_reached(t, g) && !has_work(t) && atomic_load(&t->rousings) == rousings) {
        const bool is_sentry =
            atomic_load(&t->watch) != NULL && !atomic_exchange(&t->has_sentry, true);
        const uint64_t nap_end = ferry_now_ns() + ferry_min(idle_ns / 16, LONGEST_NAP_NS);
        ferry_bell_sleep(bell, rings,
                         is_sentry ? ferry_min(nap_end, g->deadline_ns) : g->deadline_ns);
        if (is_sentry)
            atomic_store(&t->has_sentry, false);
    }
    ferry_bell_leave(bell);
}

/*
 * Yielding matters when the thread that we are waiting for needs this very CPU. But it can cost
 * milliseconds, so a guest, whose caller is waiting, does it only where there may be no other CPU.
 */
static void relax(const ferry_team *t, const goal *g, unsigned spins)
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
 * watch made progress. One thread watches at a time, so the driver's data stays in one cache.
 */
static bool spin(ferry_team *t, const goal *g, uint64_t until_ns)
{
    bool is_watcher = false;
    bool progressed = false;
    for (unsigned spins = 1; !progressed && !has_work(t) && !is_reached(t, g); spins++) {
        bool (*const watch)(void) = atomic_load(&t->watch);
        if (watch != NULL && !is_watcher && !atomic_load(&t->being_watched))
            is_watcher = !atomic_exchange(&t->being_watched, true);
        if (watch != NULL && is_watcher)
            progressed = watch();
        if (ferry_now_ns() >= until_ns)
            break;
        relax(t, g, spins);
    }
    if (is_watcher)
        atomic_store(&t->being_watched, false);
    return progressed;
}

static void serve(ferry_team *t, const goal *g)
{
    const uint64_t spin_ns = t == copiers ? SPIN_NS : 0;
    uint64_t active_at = ferry_now_ns();
    uint64_t posted = atomic_load(&t->posted);
    unsigned rousings = atomic_load(&t->rousings);
    for (uint64_t now = active_at; !is_reached(t, g) && now < g->deadline_ns;) {
        bool active = has_work(t);
        if (active)
            run_next_piece(t);
        else
            active = spin(t, g, ferry_min(active_at + spin_ns, g->deadline_ns));

        /* Work that others took still says that more is likely. */
        const uint64_t posted_now = atomic_load(&t->posted);
        const unsigned rousings_now = atomic_load(&t->rousings);
        active |= posted_now != posted || rousings_now != rousings;
        posted = posted_now;
        rousings = rousings_now;

        now = ferry_now_ns();
        if (active)
            active_at = now;
        else if (now - active_at >= spin_ns)
            doze(t, g, now - active_at, rousings);
    }
}

void ferry_team_work(ferry_team *t)
{
    serve(t, &(goal){.deadline_ns = UINT64_MAX});
}

static void wake_until_awake(ferry_team *t, uint64_t wanted)
{
    const unsigned workers = t->workers;
    const unsigned awake = workers - (unsigned)ferry_min(t->worker_bell.listeners, workers);
    if (wanted > awake)
        ferry_bell_ring(&t->worker_bell, (unsigned)wanted - awake);
    if (wanted > workers)
        ferry_bell_ring(&t->guest_bell, FERRY_EVERYONE);
}

void ferry_team_post(ferry_team_id id, ferry_task *task)
{
    ferry_team *t = &ferry_teams[id];
    const size_t pieces = task->pieces;
    atomic_init(&task->unfinished, pieces);

    pthread_mutex_lock(&t->posting_lock);
    const uint64_t first = atomic_load(&t->posted);
    const uint64_t backlog = first - atomic_load(&t->claimed);
    const size_t queued = ferry_min(pieces, FERRY_RING_SIZE - backlog);
    task->first_turn = first;
    for (size_t i = 0; i < queued; i++)
        atomic_store_explicit(&t->ring[(first + i) % FERRY_RING_SIZE], task, memory_order_relaxed);
    atomic_store(&t->posted, first + queued);
    pthread_mutex_unlock(&t->posting_lock);

    if (t == copiers)
        wake_until_awake(t, (backlog + queued) / PIECES_WORTH_A_WAKE);
    else /* its awake threads are blocked, so they do not count */
        ferry_bell_ring(&t->worker_bell, (unsigned)queued);
    for (size_t piece = queued; piece < pieces; piece++)
        run_piece(task, piece);
}

bool ferry_copiers_are_swamped(void)
{
    const uint64_t claimed = atomic_load(&copiers->claimed);
    return atomic_load(&copiers->posted) - claimed > FERRY_RING_SIZE / 4;
}

void ferry_team_post_first(ferry_task *task)
{
    ferry_task *none = NULL;
    atomic_init(&task->unfinished, task->pieces);
    if (!has_work(copiers) || !atomic_compare_exchange_strong(&copiers->urgent, &none, task))
        ferry_team_post(FERRY_COPIERS, task);
}

void ferry_team_watch(bool (*watch)(void))
{
    atomic_store(&copiers->watch, watch);
}

void ferry_team_rouse(void)
{
    atomic_fetch_add(&copiers->rousings, 1);
    wake_until_awake(copiers, 1);
}

bool ferry_team_help(const atomic_uint *flags, unsigned mask, uint64_t deadline_ns)
{
    const goal g = {flags, mask, deadline_ns};
    serve(copiers, &g);
    /* This guest may have been the only thread awake, or the sentry. */
    if (has_work(copiers) || atomic_load(&copiers->watch) != NULL)
        ferry_team_rouse();
    return is_reached(copiers, &g);
}

void ferry_team_notify(void)
{
    ferry_bell_ring(&copiers->guest_bell, FERRY_EVERYONE);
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
    ferry_team_notify();
}

void ferry_team_for_each(size_t pieces, void (*run)(void *context, size_t piece), void *context)
{
    if (pieces < PIECES_WORTH_A_WAKE || ferry_team_start(FERRY_COPIERS, NULL) != FERRY_OK) {
        for (size_t piece = 0; piece < pieces; piece++)
            run(context, piece);
        return;
    }
    loop l = {{.run = run_loop, .finish = finish_loop, .pieces = pieces}, run, context, 0};
    ferry_team_post(FERRY_COPIERS, &l.task);
    ferry_team_help(&l.finished, 1, UINT64_MAX);
}
