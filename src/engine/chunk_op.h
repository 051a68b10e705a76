/* A chunk on its way: one or two stages, each run by a team or by a GPU. */
#ifndef FERRY_ENGINE_CHUNK_OP_H
#define FERRY_ENGINE_CHUNK_OP_H

#include "base/thread_pool.h"
#include "engine/job.h"
#include "memory/staging.h"

typedef struct ferry_stage {
    bool is_on_gpu;
    bool reads_slot;  /* rather than the runs' sources */
    bool writes_slot; /* rather than their destinations; then another stage follows */
} ferry_stage;

typedef struct ferry_chunk_op {
    ferry_task task; /* first, so that the team's pointer is the op's */
    struct ferry_chunk_op *next;
    struct ferry_slot_pool *pool;
    ferry_slot slot;

    ferry_job *job;
    const ferry_chunk *chunk;
    const ferry_route_group *group;
    ferry_stage stage;
    ferry_trace_span trace; /* of the stage */
    bool is_cold;           /* its source is a file that is not in the page cache */

    /* In a host stage: */
    uint64_t piece_bytes;
    bool reads_direct;
    /* In a GPU stage: */
    ferry_device *gpu;
    ferry_stream stream;
    ferry_event event;
} ferry_chunk_op;

/* The slice of `run` between two positions, with the slot in place of the end that it replaces. */
static inline ferry_run ferry_op_slice(const ferry_chunk_op *op, const ferry_run *run,
                                       uint64_t begin, uint64_t end)
{
    ferry_run slice = ferry_run_slice(run, begin, end);
    slice.dst += op->job->shift.dst;
    slice.src += op->job->shift.src;
    const uint64_t in_slot = (uintptr_t)op->slot.data + (slice.position - op->chunk->origin);
    if (op->stage.reads_slot)
        slice.src = in_slot;
    if (op->stage.writes_slot)
        slice.dst = in_slot;
    return slice;
}

/* Whether the stage works on boxes, rather than on the runs' bytes. */
static inline bool ferry_op_converts(const ferry_chunk_op *op)
{
    return (op->group->converts_src && !op->stage.reads_slot) ||
           (op->group->converts_dst && !op->stage.writes_slot);
}

/* Whether the chunk reads a file that had better not be read through the page cache. */
bool ferry_chunk_is_cold(const ferry_plan *plan, const ferry_chunk *chunk);

/* How to pack an upload that starts with this chunk, before anything has been measured. */
ferry_store ferry_guess_store(const ferry_chunk *chunk);

/* Hands the stage to a team. Its last thread calls `on_copier` or `on_disk_thread`. */
void ferry_host_stage_start(ferry_chunk_op *op, void (*on_copier)(ferry_task *),
                            void (*on_disk_thread)(ferry_task *));

/* Queues the stage and its event. On failure, nothing of it is still running. */
ferry_status ferry_gpu_stage_start(ferry_chunk_op *op, ferry_error *err);

#endif
