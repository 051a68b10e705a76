#include "engine/dependencies.h"

#include <string.h>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "engine/callbacks.h"

enum {
    /* However many jobs wait at gates, polling them takes at most a fifth of the time. */
    GATE_REST_FACTOR = 4,
};

/* A poll may also be slow only because its thread was held up. */
#define LONGEST_GATE_REST_NS (5 * FERRY_MILLISECOND)

static struct {
    _Atomic(ferry_job *) submitted; /* a stack, which any thread pushes onto without waiting */
    atomic_size_t job_count;

    ferry_job_queue unchecked; /* whose gates have yet to be looked at */
    ferry_job_queue gated;
    ferry_job_queue ready;
    ferry_job_queue finished;
    uint64_t next_gate_poll_ns;
} state;

void ferry_sequence_init(void)
{
    memset(&state, 0, sizeof(state));
}

static void begin_span(ferry_job *job, const char *name)
{
    ferry_trace_end(job->trace);
    job->trace = job->plan->run_count > 0 ? ferry_trace_begin(name, job->plan->bytes) : 0;
}

static void start_clock(ferry_job *job, uint64_t now_ns)
{
    job->started_ns = now_ns;
    begin_span(job, ferry_plan_label(job->plan));
}

/* Whether its bytes were all queued before it was submitted, by a direct or a pipeline. */
static bool came_queued(const ferry_job *job)
{
    return job->queued_bytes > 0 || (job->chunk_count == 0 && job->plan->run_count > 0);
}

void ferry_sequence_submit(ferry_job *job)
{
    ferry_job_retain(job);
    job->is_listed = true;
    job->awaits_previous = true;
    job->submitted_ns = ferry_now_ns();
    if (came_queued(job))
        start_clock(job, job->submitted_ns);
    else
        begin_span(job, "waiting to start");

    state.job_count++;
    job->next = state.submitted;
    while (!atomic_compare_exchange_weak(&state.submitted, &job->next, job)) {
    }
}

size_t ferry_sequence_job_count(void)
{
    return state.job_count;
}

static void close_accounts(ferry_job *job)
{
    job->done_ns = ferry_now_ns();
    ferry_trace_end(job->trace);
    if (came_queued(job) && !job->has_failed) {
        const bool is_queued = job->queued_bytes > 0;
        const ferry_route route = is_queued ? FERRY_ROUTE_DMA : job->plan->groups->route;
        job->bytes_done = is_queued ? job->queued_bytes : job->plan->bytes;
        job->on_gpu.total_ns = job->done_ns - job->started_ns;
        ferry_count_bytes(route, false, job->bytes_done);
        ferry_count_time(route, true, job->on_gpu.total_ns);
    }
}

static void publish(ferry_job *job, unsigned moments)
{
    const bool is_done = (moments & FERRY_IS_DONE) != 0;
    if (is_done) {
        close_accounts(job);
        state.job_count--; /* first, so that whoever sees it done may reconfigure */
    }
    job->moments |= moments;
    if (moments != FERRY_IS_LAUNCHED)
        ferry_threads_notify();
    if (is_done) {
        ferry_callbacks_queue(job);
        ferry_job_push(&state.finished, job);
    }
}

/* The moments that the job's previous no longer holds back. */
static unsigned apply_previous(ferry_job *job)
{
    ferry_job *previous = job->previous;
    if (previous == NULL)
        return FERRY_ALL_MOMENTS;
    if (!ferry_job_is_done(previous))
        return previous->moments;
    if (previous->has_failed)
        ferry_job_fail(job, &previous->error);
    job->previous = NULL;
    ferry_ticket_release(previous);
    return FERRY_ALL_MOMENTS;
}

/* Brings the job up to date, and then those behind it. */
static void update(ferry_job *job)
{
    for (; job != NULL; job = job->next_in_lane) {
        const unsigned allowed = apply_previous(job);
        if (job->awaits_previous && (allowed & job->starts_after) == job->starts_after) {
            job->awaits_previous = false;
            ferry_job_push(&state.unchecked, job);
        }
        const unsigned possible = job->has_failed ? FERRY_IS_DONE : FERRY_ALL_MOMENTS;
        const unsigned fresh = job->reached & allowed & possible & ~job->moments;
        if (fresh == 0)
            return;
        publish(job, fresh);
    }
}

void ferry_sequence_reach(ferry_job *job, unsigned moments)
{
    job->reached |= (moments & FERRY_IS_DONE) != 0 ? FERRY_ALL_MOMENTS : moments;
    update(job);
}

bool ferry_sequence_admit(void)
{
    if (state.submitted == NULL)
        return false;
    ferry_job *oldest = NULL;
    for (ferry_job *job = atomic_exchange(&state.submitted, NULL), *older; job != NULL;
         job = older) {
        older = job->next;
        job->next = oldest;
        oldest = job;
    }
    for (ferry_job *job = oldest, *newer; job != NULL; job = newer) {
        newer = job->next;
        if (job->previous != NULL)
            job->previous->next_in_lane = job;
        update(job);
    }
    return true;
}

static void check_gates(ferry_job_queue *jobs)
{
    for (ferry_job *job; (job = ferry_job_pop(jobs)) != NULL;) {
        ferry_job_apply_cancel(job);
        ferry_job_push(ferry_job_poll_gates(job) ? &state.ready : &state.gated, job);
    }
}

void ferry_sequence_poll(bool is_eager)
{
    if (state.gated.first == NULL)
        return;
    const uint64_t began = ferry_now_ns();
    if (began < state.next_gate_poll_ns && !is_eager)
        return;

    ferry_job_queue polled = state.gated;
    state.gated = (ferry_job_queue){0};
    check_gates(&polled);
    const uint64_t ended = ferry_now_ns();
    const uint64_t rest = ferry_min(GATE_REST_FACTOR * (ended - began), LONGEST_GATE_REST_NS);
    state.next_gate_poll_ns = state.ready.first != NULL ? 0 : ended + rest;
}

ferry_job *ferry_sequence_take_ready(void)
{
    check_gates(&state.unchecked);
    ferry_job *job = ferry_job_pop(&state.ready);
    if (job != NULL && !came_queued(job))
        start_clock(job, ferry_now_ns());
    return job;
}

ferry_job_queue ferry_sequence_take_finished(void)
{
    const ferry_job_queue finished = state.finished;
    state.finished = (ferry_job_queue){0};
    return finished;
}
