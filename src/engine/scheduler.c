#include "engine/scheduler.h"

#include <pthread.h>

#include "base/clock.h"
#include "engine/dispatch.h"
#include "engine/stages.h"

enum {
    MOST_EAGER_ROUNDS = 8
};

/* Guards dependencies.c, dispatch.c, stages.c, tuner.c and most fields of a job. */
static pthread_mutex_t lock;
static uint64_t visits;

/* Whether this thread is running what a pass left for afterwards. Passes do not nest. */
static _Thread_local bool is_after_pass;

/* ---- Starting a job on its executor ---- */

static void run_host_task(ferry_action *action)
{
    ferry_job *job = FERRY_OWNER(action, ferry_job, action);
    job->run(job->context, job);
}

static void release_direct_work(ferry_action *action)
{
    ferry_job *job = FERRY_OWNER(action, ferry_job, action);
    job->release(job->context);
    ferry_defer_to_pass(action, ferry_job_finish);
}

static void start(ferry_job *job)
{
    switch (job->kind) {
    case FERRY_JOB_STAGED:
        ferry_dispatch_start(job);
        break;
    case FERRY_JOB_DIRECT: /* its gate was the end of its work */
        job->is_releasing = job->release != NULL;
        if (job->is_releasing)
            ferry_defer_past_unlock(&job->action, release_direct_work);
        else
            ferry_job_reach(job, FERRY_IS_DONE);
        break;
    case FERRY_JOB_HOST_TASK:
        ferry_defer_past_unlock(&job->action, run_host_task);
        break;
    }
}

/* ---- Passes ---- */

static bool start_ready_jobs(void)
{
    bool advanced = false;
    for (ferry_job *job; (job = ferry_dependencies_take_ready()) != NULL; advanced = true)
        start(job);
    return advanced;
}

static bool advance(bool is_eager)
{
    bool advanced = ferry_run_actions(ferry_take_locked_actions());
    advanced |= ferry_stages_poll_gpus();
    ferry_dependencies_poll(is_eager);
    advanced |= start_ready_jobs();
    do /* a job's last launch may let the next in its lane start */
        advanced |= ferry_dispatch_launch();
    while (start_ready_jobs());
    return advanced;
}

/* Needs the lock, and gives it up. */
static bool run_pass(bool is_eager)
{
    const bool advanced = advance(is_eager);
    /* A job may await another that the last round finished. */
    for (int round = 1; advanced && is_eager && round < MOST_EAGER_ROUNDS && advance(true);)
        round++;

    /* A job may be added, and set the poll function, just before that is cleared. So test twice. */
    bool must_wake = false;
    if (!ferry_engine_is_busy()) {
        ferry_threads_set_poll(NULL);
        must_wake = ferry_engine_is_busy();
        if (must_wake)
            ferry_threads_set_poll(ferry_scheduler_try_pass);
    }

    ferry_action *afterwards = ferry_take_unlocked_actions();
    pthread_mutex_unlock(&lock);
    is_after_pass = true;
    ferry_run_actions(afterwards);
    is_after_pass = false;
    if (must_wake) /* the threads may all have gone to sleep in the gap */
        ferry_threads_wake_one();
    return advanced;
}

bool ferry_scheduler_try_pass(void)
{
    bool advanced = false;
    /* A second pass is for what came back during the first. Any more are left to the poller. */
    for (int passes = 0; passes < 2 && !is_after_pass && pthread_mutex_trylock(&lock) == 0;
         passes++) {
        advanced |= run_pass(false);
        if (!ferry_has_locked_actions())
            break;
    }
    return advanced;
}

void ferry_scheduler_catch_up(void)
{
    bool advanced = false;
    for (int passes = 0; passes == 0 || (passes < MOST_EAGER_ROUNDS && ferry_has_locked_actions());
         passes++) {
        pthread_mutex_lock(&lock);
        advanced |= run_pass(true);
    }
    if (advanced && ferry_engine_is_busy())
        ferry_threads_wake_one(); /* for what the passes started */
}

bool ferry_scheduler_poll_for(ferry_job *job)
{
    const bool is_new = ferry_dependencies_require_polling(job);
    if (is_new)
        ferry_threads_set_poll(ferry_scheduler_try_pass);
    return is_new;
}

bool ferry_scheduler_await(ferry_job *job, unsigned moments, uint64_t timeout_ns)
{
    if (!ferry_job_has(job, moments) && timeout_ns > 0) {
        const uint64_t deadline_ns = ferry_deadline(timeout_ns);
        ferry_scheduler_poll_for(job);
        ferry_scheduler_try_pass();
        ferry_threads_help(&job->moments, moments, deadline_ns);
    }
    if (!ferry_job_has(job, moments))
        ferry_scheduler_catch_up();
    /* Whoever has seen the stream finish must find the job done, whichever thread is releasing. */
    if (job->is_releasing && !ferry_job_has(job, moments))
        ferry_threads_help(&job->moments, moments, UINT64_MAX);
    return ferry_job_has(job, moments);
}

void ferry_scheduler_cancel_through(ferry_job *job)
{
    pthread_mutex_lock(&lock);
    for (; job != NULL; job = job->previous)
        job->is_cancelled = true;
    pthread_mutex_unlock(&lock);
}

/* ---- Making a stream wait for a job ---- */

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
        for (size_t i = 0; FERRY_WAITS(stream_for_gates) && i < job->gate_count; i++)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, job->gates[i].event, err));
        FERRY_TRY(FERRY_WAIT(stream_for_chunks, ferry_stages_order(job, gpu, stream, err)));
        plan_visit(FERRY_WAITS(stream_for_previous) ? job->previous : NULL, &to_visit);
        plan_visit(FERRY_WAITS(stream_for_awaited) ? job->awaited : NULL, &to_visit);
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

/* ---- Setting up ---- */

void ferry_scheduler_init(void)
{
    pthread_mutex_init(&lock, NULL);
    ferry_actions_init();
    ferry_dependencies_init();
    ferry_stages_init();
    ferry_dispatch_init();
}

void ferry_scheduler_attach_staging(size_t node, ferry_slot_kind kind, const ferry_staging *staging)
{
    pthread_mutex_lock(&lock);
    ferry_dispatch_attach_staging(node, kind, staging);
    pthread_mutex_unlock(&lock);
}

void ferry_scheduler_detach_staging(void)
{
    pthread_mutex_lock(&lock);
    ferry_dispatch_init();
    pthread_mutex_unlock(&lock);
}
