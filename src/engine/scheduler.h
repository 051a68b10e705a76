/*
 * The scheduler takes jobs through their waits (sequence.h) and moves their chunks (pool.h).
 *
 * It has no thread. It advances in short turns that never block, under one lock, on whichever
 * thread has just finished a stage or has nothing to do. So one thread at a time calls the driver,
 * and no CPU is set aside for that.
 */
#ifndef FERRY_ENGINE_SCHEDULER_H
#define FERRY_ENGINE_SCHEDULER_H

#include "engine/dispatch.h"
#include "engine/user_streams.h"

/* Forgets everything. For the start, and for a forked child. */
void ferry_scheduler_init(void);

/* Gives a staged pool one op for each slot. It must have none. */
void ferry_scheduler_attach_staging(ferry_slot_pool_id id, const ferry_staging *staging);

/* Takes the staged pools' ops away, and forgets their timings. No job may be unfinished. */
void ferry_scheduler_detach_staging(void);

/*
 * Adds a job, with a reference of its own. Its previous must have been added. The caller must then
 * wait for the job, or call ferry_threads_wake_one().
 */
void ferry_scheduler_submit(ferry_job *job);

/* Takes a turn unless another thread is doing so. Returns whether anything advanced. */
bool ferry_scheduler_try_pass(void);

/* Takes a turn for certain, so that whatever has happened on a GPU by now has been noticed. */
void ferry_scheduler_catch_up(void);

/* Helps until the job has reached one of the moments, or the deadline. Returns which it was. */
bool ferry_scheduler_await(const ferry_job *job, unsigned moments, uint64_t deadline_ns);

/* Whether any job has been submitted and is not done. */
bool ferry_scheduler_is_busy(void);

/* Cancels the job and all its leaders. */
void ferry_scheduler_cancel_through(ferry_job *job);

/*
 * Makes the streams wait for what is left of a job that has reached FERRY_QUEUED. It gives
 * FERRY_E_BUSY, with no message, if part of that has failed and is no longer there to wait for.
 */
ferry_status ferry_scheduler_order(ferry_job *job, const ferry_streams *streams, ferry_error *err);

#endif
