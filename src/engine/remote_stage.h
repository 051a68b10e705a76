/* The parts of a host stage that differ for a remote file, where each read is a round trip. */
#ifndef FERRY_ENGINE_REMOTE_STAGE_H
#define FERRY_ENGINE_REMOTE_STAGE_H

#include "engine/chunk_op.h"
#include "engine/file_convert.h"

static inline bool ferry_op_reads_remote(const ferry_chunk_op *op)
{
    return ferry_route_is_remote(op->route) && !op->stage.reads_slot;
}

uint64_t ferry_remote_piece_bytes(const ferry_chunk_op *op);

/* Reads the runs from `run` on, between two positions, straight to where they belong. */
ferry_status ferry_remote_fetch_runs(const ferry_chunk_op *op, const ferry_run *run, uint64_t begin,
                                     uint64_t end, ferry_error *err);

/*
 * Before `run` is converted: if it and the next runs between the two positions are close together
 * in the file, has the converter read them with one request.
 */
ferry_status ferry_remote_hold_neighbours(const ferry_chunk_op *op, ferry_converter *converter,
                                          const ferry_run *run, uint64_t begin, uint64_t end,
                                          ferry_error *err);

#endif
