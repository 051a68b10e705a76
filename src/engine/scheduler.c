#include "engine/scheduler.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "engine/dependencies.h"

enum {
    MOST_EAGER_PASSES = 8
};

static pthread_mutex_t lock; /* for the sequence, the pools, and the scheduler's fields of jobs */
static uint64_t visits;

static bool line_up_ready_jobs(void)
{
    bool advanced = false;
    for (ferry_job *job; (job = ferry_sequence_take_ready()) != NULL; advanced = true)
        ferry_dispatch_enqueue(job);
    return advanced;
}

static bool advance(bool is_eager)
{
    bool advanced = ferry_dispatch_collect();
    advanced |= ferry_sequence_admit();
    ferry_sequence_poll(is_eager);
    advanced |= line_up_ready_jobs();
    do /* a job's last launch may let its next_in_lane start */
        advanced |= ferry_dispatch_launch();
    while (line_up_ready_jobs());
    return advanced;
}

/* Needs the lock, and gives it up. */
static bool run_pass(bool is_eager)
{
    const bool advanced = advance(is_eager);
    /* One job may await another that the last pass finished. */
    for (int pass = 1; advanced && is_eager && pass < MOST_EAGER_PASSES && advance(true);)
        pass++;

    /* Looked at again, since a submitter that counted its job meanwhile may have set it first. */
    if (!ferry_scheduler_is_busy()) {
        ferry_threads_set_poll(NULL);
        if (ferry_scheduler_is_busy()) {
            ferry_threads_set_poll(ferry_scheduler_try_pass);
            ferry_threads_wake_one(); /* they may all have gone to sleep in the gap */
        }
    }

    /* Released outside the lock, since closing a file can be slow. */
    ferry_job_queue finished = ferry_sequence_take_finished();
    pthread_mutex_unlock(&lock);
    for (ferry_job *job; (job = ferry_job_pop(&finished)) != NULL;)
        ferry_ticket_release(job);
    return advanced;
}

bool ferry_scheduler_try_pass(void)
{
    bool advanced = false;
    /* A second turn is for a op brought back during the first; later ones are the watch's. */
    for (int turns = 0; turns < 2 && pthread_mutex_trylock(&lock) == 0; turns++) {
        advanced |= run_pass(false);
        if (!ferry_dispatch_has_returns())
            break;
    }
    return advanced;
}

void ferry_scheduler_catch_up(void)
{
    pthread_mutex_lock(&lock);
    if (run_pass(true) && ferry_scheduler_is_busy())
        ferry_threads_wake_one(); /* for what the turn started */
}

bool ferry_scheduler_await(const ferry_job *job, unsigned moments, uint64_t deadline_ns)
{
    if ((job->moments & moments) == 0 && ferry_now_ns() < deadline_ns) {
        ferry_scheduler_try_pass();
        ferry_threads_help(&job->moments, moments, deadline_ns);
    }
    if ((job->moments & moments) == 0)
        ferry_scheduler_catch_up();
    return (job->moments & moments) != 0;
}

void ferry_scheduler_submit(ferry_job *job)
{
    ferry_sequence_submit(job);
    ferry_threads_set_poll(ferry_scheduler_try_pass);
}

bool ferry_scheduler_is_busy(void)
{
    return ferry_sequence_job_count() > 0;
}

void ferry_scheduler_cancel_through(ferry_job *job)
{
    pthread_mutex_lock(&lock);
    for (; job != NULL; job = job->previous)
        job->is_cancelled = true;
    pthread_mutex_unlock(&lock);
}

static void plan_visit(ferry_job *job, ferry_job **to_visit)
{
    if (job == NULL || job->last_visit == visits)
        return;
    job->last_visit = visits;
    job->next_to_visit = *to_visit;
    *to_visit = job;
}

/* The job is queued only because all that it depends on is, so the stream waits for that too. */
static ferry_status order_stream(ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                 ferry_error *err)
{
    ferry_job *to_visit = NULL;
    visits++;
    plan_visit(job, &to_visit);
    while ((job = to_visit) != NULL) {
        to_visit = job->next_to_visit;
        if (job->has_failed)
            return FERRY_E_BUSY;
        for (size_t i = 0; i < job->gate_count; i++)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, job->gates[i].event, err));
        FERRY_TRY(ferry_dispatch_order(job, gpu, stream, err));
        plan_visit(job->previous, &to_visit);
        plan_visit(job->awaited, &to_visit);
    }
    return FERRY_OK;
}

ferry_status ferry_scheduler_order(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    ferry_status status = FERRY_OK;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < streams->count && status == FERRY_OK; i++)
        status = order_stream(job, streams->items[i].gpu, streams->items[i].stream, err);
    pthread_mutex_unlock(&lock);
    return status;
}

void ferry_scheduler_init(void)
{
    pthread_mutex_init(&lock, NULL);
    ferry_sequence_init();
    ferry_dispatch_init(ferry_scheduler_try_pass);
}

void ferry_scheduler_attach_staging(ferry_slot_pool_id id, const ferry_staging *staging)
{
    pthread_mutex_lock(&lock);
    ferry_dispatch_attach_staging(id, staging);
    pthread_mutex_unlock(&lock);
}

void ferry_scheduler_detach_staging(void)
{
    pthread_mutex_lock(&lock);
    ferry_dispatch_detach_staging();
    pthread_mutex_unlock(&lock);
}
