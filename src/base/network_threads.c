#include "base/network_threads.h"

#include "base/fork.h"
#include "base/interrupt.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/thread.h"

/* Enough for eight transfers at full depth. */
enum {
    MOST_THREADS = 512
};

#define LONGEST_IDLE_NS (2 * FERRY_SECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool {
    pthread_cond_t has_work;
    pthread_cond_t has_changed; /* a thread has left, or a loop has ended */
    ferry_network_entry *first;
    ferry_network_entry *last;
    size_t queued_pieces;
    size_t threads;
    size_t idle_threads; /* counting those that are starting */
    size_t stoppers;
} pool;

/* A forked child has none of the threads, and must forget their work. */
static void clear_pool(void)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pool = (struct pool){0};
    pthread_cond_init(&pool.has_work, &monotonic);
    pthread_cond_init(&pool.has_changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

FERRY_AT_LOAD set_up(void)
{
    clear_pool();
    ferry_fork_register(FERRY_FORK_NETWORK_THREADS, &lock, clear_pool);
}

static void wait_until(pthread_cond_t *condition, uint64_t until_ns)
{
    const struct timespec until = {.tv_sec = (time_t)(until_ns / FERRY_SECOND),
                                   .tv_nsec = (long)(until_ns % FERRY_SECOND)};
    pthread_cond_timedwait(
        condition, &lock,
        &until); // NOLINT(cert-con36-c,cert-con54-cpp,bugprone-spuriously-wake-up-functions)
}

/* Needs the lock, and gives it up meanwhile. */
static void run_next_piece(void)
{
    ferry_network_entry *entry = pool.first;
    ferry_task *task = entry->task;
    const size_t piece = entry->pieces_taken++;
    if (entry->pieces_taken == task->pieces)
        pool.first = entry->next;
    pool.queued_pieces--;
    pthread_mutex_unlock(&lock);
    task->run(task, piece);
    if (atomic_fetch_sub(&task->unfinished, 1) == 1)
        task->finish(task);
    pthread_mutex_lock(&lock);
}

static void *work(void *unused)
{
    cpu_set_t allowed; /* a new thread has its creator's affinity, which may be narrow */
    ferry_allowed_cpus(&allowed);
    pthread_setaffinity_np(pthread_self(), sizeof(allowed), &allowed);

    pthread_mutex_lock(&lock);
    uint64_t leave_at = ferry_deadline(LONGEST_IDLE_NS);
    while (pool.first != NULL || (pool.stoppers == 0 && ferry_now_ns() < leave_at)) {
        if (pool.first == NULL) {
            wait_until(&pool.has_work, leave_at);
            continue;
        }
        pool.idle_threads--;
        run_next_piece();
        pool.idle_threads++;
        leave_at = ferry_deadline(LONGEST_IDLE_NS);
    }
    pool.threads--;
    pool.idle_threads--;
    pthread_cond_broadcast(&pool.has_changed);
    pthread_mutex_unlock(&lock);
    return unused;
}

/* Needs the lock. */
static void start_threads(void)
{
    pthread_t thread;
    while (pool.idle_threads < pool.queued_pieces && pool.threads < MOST_THREADS &&
           ferry_thread_start(&thread, "ferry-network", work, NULL, NULL) == FERRY_OK) {
        pthread_detach(thread);
        pool.threads++;
        pool.idle_threads++;
    }
}

void ferry_network_post(ferry_network_entry *entry, ferry_task *task)
{
    *entry = (ferry_network_entry){.task = task};
    atomic_init(&task->unfinished, task->pieces);
    pthread_mutex_lock(&lock);
    *(pool.first != NULL ? &pool.last->next : &pool.first) = entry;
    pool.last = entry;
    pool.queued_pieces += task->pieces;
    for (size_t i = 0; i < task->pieces; i++)
        pthread_cond_signal(&pool.has_work);
    start_threads();
    while (pool.threads == 0 && pool.first != NULL)
        run_next_piece();
    pthread_mutex_unlock(&lock);
}

void ferry_network_stop_idle(void)
{
    pthread_mutex_lock(&lock);
    pool.stoppers++;
    pthread_cond_broadcast(&pool.has_work);
    while (pool.idle_threads > 0)
        wait_until(&pool.has_changed, ferry_deadline(FERRY_INTERRUPT_POLL_NS));
    pool.stoppers--;
    pthread_mutex_unlock(&lock);
}

/* ---- Loops ---- */

typedef struct loop {
    ferry_task task;
    ferry_network_step *step;
    void *context;
    atomic_size_t next;
    atomic_size_t end; /* the index of the failure, or else the count */
    /* Guarded by the lock: */
    ferry_error failure;
    bool has_ended;
} loop;

typedef struct iteration {
    const loop *loop;
    size_t index;
} iteration;

static bool is_wanted(void *context)
{
    const iteration *i = context;
    return i->index < i->loop->end;
}

static void stop_from(loop *l, size_t index, const ferry_error *failure)
{
    pthread_mutex_lock(&lock);
    if (index < l->end) {
        l->end = index;
        l->failure = *failure;
    }
    pthread_mutex_unlock(&lock);
}

static void run_steps(ferry_task *task, size_t piece)
{
    (void)piece;
    loop *l = (loop *)task;
    for (iteration i = {.loop = l}; (i.index = l->next++) < l->end;) {
        ferry_interrupt interrupt = {.keep_waiting = is_wanted, .context = &i};
        ferry_error failure;
        ferry_interrupt_begin(&interrupt);
        if (l->step(l->context, i.index, &failure) != FERRY_OK)
            stop_from(l, i.index, &failure);
        ferry_interrupt_end(&interrupt);
    }
}

static void end_loop(ferry_task *task)
{
    pthread_mutex_lock(&lock);
    ((loop *)task)->has_ended = true;
    pthread_cond_broadcast(&pool.has_changed);
    pthread_mutex_unlock(&lock);
}

static bool await_end(const loop *l)
{
    pthread_mutex_lock(&lock);
    if (!l->has_ended)
        wait_until(&pool.has_changed, ferry_deadline(FERRY_INTERRUPT_POLL_NS));
    const bool has_ended = l->has_ended;
    pthread_mutex_unlock(&lock);
    return has_ended;
}

ferry_status ferry_network_for_each(size_t count, size_t depth, ferry_network_step *step,
                                    void *context, ferry_error *err)
{
    if (count <= 1 || depth <= 1) {
        for (size_t i = 0; i < count; i++)
            FERRY_TRY(step(context, i, err));
        return FERRY_OK;
    }
    loop l = {.task = {.run = run_steps, .finish = end_loop, .pieces = ferry_min(count, depth)},
              .step = step,
              .context = context,
              .end = count};
    ferry_network_entry entry;
    ferry_network_post(&entry, &l.task);
    for (ferry_error cancellation; !await_end(&l);) {
        if (ferry_interrupt_check(&cancellation) != FERRY_OK)
            stop_from(&l, 0, &cancellation);
    }
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): the entry has left the queue
    return ferry_error_forward(err, &l.failure);
}
