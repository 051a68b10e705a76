/*
 * Launching the chunks of jobs in turn as ops, and moving each op from stage to stage.
 * Flights come in pools that do not borrow from each other, so no direction starves another.
 *
 * All but the first two functions need the scheduler's lock.
 */
#ifndef FERRY_ENGINE_DISPATCH_H
#define FERRY_ENGINE_DISPATCH_H

#include "engine/job.h"
#include "memory/staging.h"

typedef enum ferry_slot_pool_id {
    FERRY_UPLOAD_SLOTS,
    FERRY_DOWNLOAD_SLOTS,
    FERRY_NO_SLOTS,
    FERRY_SLOT_POOL_COUNT,
} ferry_slot_pool_id;

/* The pool that carries a group's chunks, given whether they come from a cold file. */
ferry_slot_pool_id ferry_slot_pool_for(const ferry_route_group *group, bool is_cold);

/* Whether a op has come back from a team, and waits to be collected. */
bool ferry_dispatch_has_returns(void);

/* The thread that brings a op back calls `run_pass`. */
void ferry_dispatch_init(bool (*run_pass)(void));

void ferry_dispatch_attach_staging(ferry_slot_pool_id id, const ferry_staging *staging);
void ferry_dispatch_detach_staging(void);

/* Puts the job at the back of the line for its next chunk, if it has one. */
void ferry_dispatch_enqueue(ferry_job *job);

/* Both return whether anything advanced. */
bool ferry_dispatch_collect(void);
bool ferry_dispatch_launch(void);

/* Makes the stream wait for what the job has in the queues of GPUs. */
ferry_status ferry_dispatch_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                  ferry_error *err);

#endif
