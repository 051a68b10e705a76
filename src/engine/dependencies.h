/*
 * When a job may start, and when its moments are reported.
 *
 * A job first waits for the previous job in its chain to get far enough, and then for its gates and
 * the job that it awaits. It holds no staging meanwhile, so it cannot starve the work that it waits
 * for. It is not reported as queued, source-free or done until the previous job is. If that one
 * fails, so does this one.
 *
 * All but the first four functions need the scheduler's lock.
 */
#ifndef FERRY_ENGINE_DEPENDENCIES_H
#define FERRY_ENGINE_DEPENDENCIES_H

#include "engine/job.h"

/* Retains the job until it is done, and wakes no thread. Its `previous` must have been added. */
void ferry_dependencies_add(ferry_job *job);

/* How many jobs have been added and are not done. */
size_t ferry_unfinished_jobs(void);

/* From now on, threads must poll for the job. False if that was so already, or if it is done. */
bool ferry_dependencies_require_polling(ferry_job *job);

/* Whether any job needs that. */
bool ferry_engine_is_busy(void);

void ferry_dependencies_init(void);

/* Looks again at the jobs that are waiting. Unless `is_eager`, the looks are spaced out. */
void ferry_dependencies_poll(bool is_eager);

/* Gives a job that has nothing more to wait for, or NULL. It may have failed. */
ferry_job *ferry_dependencies_take_ready(void);

/* Records that the job's own work has reached the moments. FERRY_IS_DONE implies the others. */
void ferry_job_reach(ferry_job *job, unsigned moments);

/* Reaches FERRY_IS_DONE, for the job that `action` is part of. */
void ferry_job_finish(ferry_action *action);

#endif
