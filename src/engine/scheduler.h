/*
 * The scheduler starts each job when its waits are over (dependencies.h), and moves the chunks of
 * staged jobs (dispatch.h).
 *
 * It has no thread. It advances in short passes under one lock, on whichever thread has just
 * finished a stage or has nothing to do. So its driver calls never contend with each other, and no
 * CPU is set aside for it. A pass leaves anything slow for afterwards (actions.h). It waits for a
 * GPU only to clean up after a failed driver call, or if the GPU is too full to pin memory or make
 * an event.
 */
#ifndef FERRY_ENGINE_SCHEDULER_H
#define FERRY_ENGINE_SCHEDULER_H

#include "engine/dependencies.h"
#include "memory/staging.h"

/* Forgets everything. For the start, and for a forked child. */
void ferry_scheduler_init(void);

/* Lends the slots of `staging` to the chunks of one kind on one node. */
void ferry_scheduler_attach_staging(size_t node, ferry_slot_kind kind,
                                    const ferry_staging *staging);

/* Takes all the slots back, and forgets the tuner's timings. No job may be unfinished. */
void ferry_scheduler_detach_staging(void);

/* Makes a pass, unless another thread is making one. Returns whether anything advanced. */
bool ferry_scheduler_try_pass(void);

/* Makes a pass for certain, so that whatever has happened on a GPU by now has been noticed. */
void ferry_scheduler_catch_up(void);

/* Has copiers poll until the job is done, and wakes none. False if they were doing so already. */
bool ferry_scheduler_poll_for(ferry_job *job);

/* Works as a copier until the job has one of the moments. Returns false after the timeout. */
bool ferry_scheduler_await(ferry_job *job, unsigned moments, uint64_t timeout_ns);

/* Cancels the job and all those before it in its chain. */
void ferry_scheduler_cancel_through(ferry_job *job);

/*
 * Makes the streams wait for what is left of a job that has reached FERRY_QUEUED. It gives
 * FERRY_E_BUSY, with no message, if part of that has failed and is no longer there to wait for.
 */
ferry_status ferry_scheduler_order(ferry_job *job, const ferry_streams *streams, ferry_error *err);

#endif
