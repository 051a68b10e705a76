/* The stages of runs that decode. Threads read the blocks, and the destination's device decodes. */
#ifndef FERRY_ENGINE_DECODE_STAGE_H
#define FERRY_ENGINE_DECODE_STAGE_H

#include "engine/chunk_op.h"
#include "engine/file_convert.h"

/* ferry_chunk_is_cold() for a chunk that decodes. */
bool ferry_decode_chunk_is_cold(const ferry_plan *plan, const ferry_chunk *chunk);

/*
 * Reads the run's blocks between two positions, which split no block. It puts them in the op's slot
 * if a GPU is to decode them, and otherwise decodes them.
 */
ferry_status ferry_decode_on_host(const ferry_chunk_op *op, ferry_converter *converter,
                                  const ferry_run *run, uint64_t begin, uint64_t end,
                                  ferry_error *err);

/* Queues the kernels for the op's chunk, which lies at `buffer` in its GPU as it did in the slot.
 */
ferry_status ferry_decode_on_gpu(const ferry_chunk_op *op, uint64_t buffer, ferry_error *err);

#endif
