#include "engine/dependencies.h"

#include <string.h>

#include "base/clock.h"
#include "engine/callbacks.h"

enum {
    /* However many jobs wait at gates, polling them takes at most a fifth of the time. */
    GATE_PAUSE_FACTOR = 4,
};

/* A poll may have been slow only because its thread was held up, so the pause has a limit. */
#define LONGEST_GATE_PAUSE_NS (5 * FERRY_MILLISECOND)

/* First in, first out. A job is in one queue at most. */
typedef struct job_queue {
    ferry_job *first;
    ferry_job *last;
} job_queue;

static struct {
    atomic_size_t unfinished;
    atomic_size_t polled;
    job_queue unchecked; /* their gates have not been looked at yet */
    job_queue gated;
    job_queue ready;
    uint64_t next_poll_ns;
} state;

static void push(job_queue *queue, ferry_job *job)
{
    job->next = NULL;
    *(queue->first != NULL ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static ferry_job *pop(job_queue *queue)
{
    ferry_job *job = queue->first;
    if (job != NULL)
        queue->first = job->next;
    return job;
}

void ferry_dependencies_init(void)
{
    memset(&state, 0, sizeof(state));
}

size_t ferry_unfinished_jobs(void)
{
    return state.unfinished;
}

bool ferry_dependencies_require_polling(ferry_job *job)
{
    ferry_polling expected = FERRY_NOT_POLLED;
    if (job->polling != expected)
        return false;
    state.polled++; /* first, since a pass may end the job as soon as it is marked */
    const bool is_new = atomic_compare_exchange_strong(&job->polling, &expected, FERRY_POLLED);
    if (!is_new)
        state.polled--;
    return is_new;
}

bool ferry_engine_is_busy(void)
{
    return state.polled > 0;
}

/* ---- Moments ---- */

static void begin_span(ferry_job *job, const char *name)
{
    ferry_trace_end(job->trace);
    job->trace = job->bytes > 0 ? ferry_trace_begin(name, job->bytes) : 0;
}

static void start_clock(ferry_job *job, uint64_t now_ns)
{
    job->started_ns = now_ns;
    begin_span(job, ferry_routes_label(job->routes));
}

/* Direct work was queued before the job existed, so the job runs from its submission on. */
static bool runs_from_submission(const ferry_job *job)
{
    return job->kind == FERRY_JOB_DIRECT && job->bytes > 0;
}

static void stop_clock(ferry_job *job)
{
    job->done_ns = ferry_now_ns();
    ferry_trace_end(job->trace);
    if (runs_from_submission(job) && !job->has_failed) {
        job->bytes_done = job->bytes;
        job->on_gpu.total_ns = job->done_ns - job->started_ns;
        ferry_count_direct(job->routes, true, job->bytes, job->on_gpu.total_ns);
    }
}

static void release(ferry_action *action)
{
    ferry_ticket_release(FERRY_OWNER(action, ferry_job, action));
}

static void publish(ferry_job *job, unsigned moments)
{
    const bool is_done = (moments & FERRY_IS_DONE) != 0;
    if (is_done) {
        stop_clock(job);
        if (atomic_exchange(&job->polling, FERRY_POLLING_OVER) == FERRY_POLLED)
            state.polled--;
        state.unfinished--; /* first, so that whoever sees the job done may reconfigure */
    }
    job->moments |= moments;
    if (moments != FERRY_IS_LAUNCHED)
        ferry_threads_notify();
    if (is_done) {
        ferry_callbacks_queue(job);
        ferry_defer_past_unlock(&job->action, release); /* the pass may still read the job */
    }
}

/* Once `*other` is done, passes its failure on to the job and lets go of it. */
static bool has_ended(ferry_job *job, ferry_job **other)
{
    if (*other != NULL && !ferry_job_has(*other, FERRY_IS_DONE))
        return false;
    if (*other != NULL && (*other)->has_failed)
        ferry_job_fail(job, &(*other)->error);
    ferry_job_release_locked(*other);
    *other = NULL;
    return true;
}

/* Publishes the moments that the job may now report, and does the same for the jobs after it. */
static void update(ferry_job *job)
{
    for (; job != NULL; job = job->next_in_lane) {
        const unsigned allowed =
            has_ended(job, &job->previous) ? FERRY_ALL_MOMENTS : job->previous->moments;
        if (job->awaits_previous && (allowed & job->starts_after) == job->starts_after) {
            job->awaits_previous = false;
            push(&state.unchecked, job);
        }
        const unsigned possible = job->has_failed ? FERRY_IS_DONE : FERRY_ALL_MOMENTS;
        const unsigned unpublished =
            job->reached & possible & ~job->moments &
            (FERRY_WAITS(moments_for_previous) ? allowed : FERRY_ALL_MOMENTS);
        if (unpublished == 0)
            return;
        publish(job, unpublished);
    }
}

void ferry_job_reach(ferry_job *job, unsigned moments)
{
    job->reached |= (moments & FERRY_IS_DONE) != 0 ? FERRY_ALL_MOMENTS : moments;
    update(job);
}

void ferry_job_finish(ferry_action *action)
{
    ferry_job_reach(FERRY_OWNER(action, ferry_job, action), FERRY_IS_DONE);
}

/* ---- Waiting to start ---- */

static void admit(ferry_action *action)
{
    ferry_job *job = FERRY_OWNER(action, ferry_job, action);
    if (job->previous != NULL)
        job->previous->next_in_lane = job;
    update(job);
}

void ferry_dependencies_add(ferry_job *job)
{
    job->references++;
    job->awaits_previous = true;
    job->submitted_ns = ferry_now_ns();
    if (runs_from_submission(job))
        start_clock(job, job->submitted_ns);
    else
        begin_span(job, "waiting to start");
    state.unfinished++;
    ferry_defer_to_pass(&job->action, admit);
}

/* A failed job stops waiting, unless the awaited work may still use what `release` frees. */
static bool have_gates_passed(ferry_job *job)
{
    for (; job->gate_count > 0; ferry_job_drop_last_gate(job)) {
        const ferry_gate *gate = &job->gates[job->gate_count - 1];
        bool has_happened = false;
        ferry_error failure;
        if (job->has_failed && job->release == NULL)
            continue;
        if (gate->gpu->backend->event_query(gate->gpu, gate->event, &has_happened, &failure))
            ferry_job_fail(job, &failure);
        else if (!has_happened)
            return false;
    }
    return true;
}

static bool may_start(ferry_job *job)
{
    if (job->is_cancelled && (job->gate_count > 0 || job->awaited != NULL))
        ferry_job_fail(job, &ferry_cancellation);
    if (!have_gates_passed(job))
        return false;
    if (job->has_failed || !FERRY_WAITS(job_for_awaited)) {
        ferry_job_release_locked(job->awaited);
        job->awaited = NULL;
    }
    return has_ended(job, &job->awaited);
}

static void check_waits(job_queue *jobs)
{
    for (ferry_job *job; (job = pop(jobs)) != NULL;)
        push(may_start(job) ? &state.ready : &state.gated, job);
}

void ferry_dependencies_poll(bool is_eager)
{
    if (state.gated.first == NULL)
        return;
    const uint64_t began = ferry_now_ns();
    if (began < state.next_poll_ns && !is_eager)
        return;

    job_queue polled = state.gated;
    state.gated = (job_queue){0};
    check_waits(&polled);
    const uint64_t ended = ferry_now_ns();
    const uint64_t pause_ns = ferry_min(GATE_PAUSE_FACTOR * (ended - began), LONGEST_GATE_PAUSE_NS);
    state.next_poll_ns = state.ready.first != NULL ? 0 : ended + pause_ns;
}

ferry_job *ferry_dependencies_take_ready(void)
{
    check_waits(&state.unchecked);
    ferry_job *job = pop(&state.ready);
    if (job != NULL && !runs_from_submission(job))
        start_clock(job, ferry_now_ns());
    return job;
}
