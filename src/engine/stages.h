/* Takes each chunk through the stages of its route. Everything here needs the scheduler's lock. */
#ifndef FERRY_ENGINE_STAGES_H
#define FERRY_ENGINE_STAGES_H

#include "engine/chunk_op.h"

void ferry_stages_init(void);

/* Starts stage 0 or 1. If that fails at once, `op->complete` is called before it returns. */
void ferry_stage_start(ferry_chunk_op *op, size_t index);

/* Moves on the chunks whose GPU stages have ended. Returns whether there were any. */
bool ferry_stages_poll_gpus(void);

/* Makes the stream wait for those of the job's chunks that are in a GPU's queues. */
ferry_status ferry_stages_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err);

#endif
