/*
 * Completion callbacks run on a thread of their own. On a copier, a callback could stall the
 * engine. On a caller that helps while it waits, it could need a lock that the caller holds.
 */
#ifndef FERRY_ENGINE_CALLBACKS_H
#define FERRY_ENGINE_CALLBACKS_H

#include "engine/job.h"

ferry_status ferry_callbacks_add(ferry_job *job, ferry_done_fn function, void *context,
                                 ferry_error *err);

/* Hands the callbacks of a job that is done to the thread. */
void ferry_callbacks_queue(ferry_job *job);

#endif
