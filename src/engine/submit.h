/* The engine, as its clients see it: they describe a job, submit it, and follow it as a ticket. */
#ifndef FERRY_ENGINE_SUBMIT_H
#define FERRY_ENGINE_SUBMIT_H

#include "engine/job_spec.h"

/*
 * Makes a job and starts it. The caller must release `*job`. On failure nothing that the spec
 * points to has changed hands, and none of its functions is called.
 */
ferry_status ferry_submit(const ferry_job_spec *spec, ferry_job **job, ferry_error *err);

/* Makes sure that a job which was submitted with `defers_wake` advances with nobody waiting. */
void ferry_job_wake(const ferry_job *job);

/* Waits until the job is done, releases it, and gives its outcome. Defined in ticket.c. */
ferry_status ferry_job_join(ferry_job *job, ferry_error *err);

ferry_job *ferry_job_retain(ferry_job *job);

bool ferry_job_is_done(const ferry_job *job);

/* Waits for the moment or a failure, and does not say which came. `job` may be NULL. */
void ferry_job_await(ferry_job *job, ferry_moment moment);

/* Refuses an unfinished job that was inherited through a fork, and so will never advance. */
ferry_status ferry_engine_check_job(const ferry_job *job, ferry_error *err);

/* When the job's waits ended. It must have reached FERRY_SOURCE_FREE. */
uint64_t ferry_job_started_ns(const ferry_job *job);

/*
 * If the job found its stream busy, waits for it without sleeping, as the driver would. A thread
 * that sleeps between polls learns of a kernel's end up to a sixteenth of the wait late.
 */
void ferry_job_spin_if_gated(ferry_job *job, uint64_t timeout_ns);

/* Ends a mark that nobody will wait for again, even if its stream has not reached it. */
void ferry_job_abandon(ferry_job *mark);

/* ---- Submitting without allocating ---- */

/* Gives storage for one job. If no job is made from it, release it as a ticket. */
ferry_status ferry_job_reserve(ferry_job **storage, ferry_error *err);

/* Turns a done job back into storage, and moves its plan out. No other client may hold the job. */
void ferry_job_reclaim(ferry_job *job, ferry_plan *plan);

/* ---- Host tasks ---- */

/* Gives the job's failure, or FERRY_E_CANCELLED if it has been cancelled. `job` may be NULL. */
ferry_status ferry_job_check(const ferry_job *job, ferry_error *err);

/* Ends a host task, on any thread. The task must not use `job` afterwards. */
void ferry_job_end_task(ferry_job *job, const ferry_error *outcome);

/* A host task that blocks, and so has a thread to itself. Defined in host_task.c. */
typedef struct ferry_thread_task ferry_thread_task;
struct ferry_thread_task {
    /* Calls ferry_job_check() on `task->job` between its steps, so that it can be cancelled. */
    ferry_status (*work)(ferry_thread_task *task, ferry_error *err);
    /* Is called once, whatever happens, and before the ticket is done. It may free the task. */
    void (*end)(ferry_thread_task *task, const ferry_error *outcome);
    ferry_job *job; /* the engine sets it; NULL in a blocking call */
};

/*
 * Runs the task after the streams that ferry_streams_find() gives for `stream` and `gpus`. With
 * `ticket` NULL it runs on the calling thread.
 */
ferry_status ferry_thread_task_run(ferry_thread_task *task, ferry_stream stream, uint64_t gpus,
                                   ferry_ticket **ticket, ferry_error *err);

/* ferry_threads_for_each() for any number of pieces, which ferry_configure() cannot disturb. */
ferry_status ferry_engine_for_each(size_t pieces, void (*run)(void *context, size_t piece),
                                   void *context, ferry_error *err);

#endif
