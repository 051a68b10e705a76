/*
 * When a job may start, and when it counts as done.
 *
 * A job is parked until its previous has got far enough, and then waits at its gates. It holds no
 * staging meanwhile, so it cannot starve the work that it waits for. It shows no moment before its
 * previous does, and shares its previous's failure.
 *
 * All but the first two functions need the scheduler's lock.
 */
#ifndef FERRY_ENGINE_DEPENDENCIES_H
#define FERRY_ENGINE_DEPENDENCIES_H

#include "engine/job.h"

void ferry_sequence_submit(ferry_job *job);

/* The jobs that have been submitted and are not done. */
size_t ferry_sequence_job_count(void);

void ferry_sequence_init(void);

/* Takes in the submitted jobs. Returns whether there were any. */
bool ferry_sequence_admit(void);

/* Polls the gates; unless `is_eager`, only if that has not been done too lately. */
void ferry_sequence_poll(bool is_eager);

/* A job that has nothing more to wait for, or NULL. */
ferry_job *ferry_sequence_take_ready(void);

/* Notes moments that the job has reached by itself. FERRY_IS_DONE implies the others. */
void ferry_sequence_reach(ferry_job *job, unsigned moments);

/* The jobs that are done, for the caller to release. */
ferry_job_queue ferry_sequence_take_finished(void);

#endif
