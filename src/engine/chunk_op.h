/* A chunk in flight. It goes through the one or two stages of its route. */
#ifndef FERRY_ENGINE_CHUNK_OP_H
#define FERRY_ENGINE_CHUNK_OP_H

#include "engine/job.h"
#include "memory/staging.h"

typedef struct ferry_stage {
    bool is_on_gpu;
    bool reads_slot;  /* rather than the runs' sources */
    bool writes_slot; /* rather than their destinations; then another stage follows */
} ferry_stage;

typedef struct ferry_chunk_op ferry_chunk_op;
struct ferry_chunk_op {
    ferry_chunk_op *next; /* among the idle ops of its pool, or those on a GPU */
    struct ferry_slot_pool *pool;
    ferry_slot slot;
    void (*complete)(ferry_chunk_op *op); /* is called after the last stage, or a failed one */

    ferry_job *job;
    ferry_link_queue *link;
    const ferry_chunk *chunk;
    const ferry_route_group *group;
    const ferry_route_row *route; /* the group's, or the one for a cold file */
    bool is_cold;                 /* the source is a file that is not in the page cache */
    ferry_stage stage;
    ferry_trace_span trace; /* of the stage */

    /* In a host stage: */
    ferry_pool_call call;
    uint64_t piece_bytes;
    atomic_bool has_read_direct;
    _Atomic uint64_t bytes_received; /* from a server */
    /* In a GPU stage: */
    ferry_device *gpu;
    ferry_stream stream;
    ferry_event event;
};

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

/* How much of the chunk counts as done once so many bytes are received: never all of it. */
static inline uint64_t ferry_op_early_bytes(const ferry_chunk_op *op, uint64_t received)
{
    return ferry_min(received, op->chunk->bytes - 1);
}

/* Whether the stage works on boxes, rather than on the runs' bytes. */
static inline bool ferry_op_converts(const ferry_chunk_op *op)
{
    return (op->group->converts_src && !op->stage.reads_slot) ||
           (op->group->converts_dst && !op->stage.writes_slot);
}

/* ---- host_stage.c ---- */

/* Whether the chunk's source is a file that should be read around the page cache. It may block. */
bool ferry_chunk_is_cold(const ferry_plan *plan, const ferry_chunk *chunk);

/* How to write the slots of an upload that starts with this chunk, until the tuner knows better. */
ferry_store ferry_guess_store(const ferry_chunk *chunk);

/* Cuts the stage into pieces and chooses their thread pool, in `op->call`. */
void ferry_host_stage_prepare(ferry_chunk_op *op);

/* ---- gpu_stage.c ---- */

/* Queues the stage and then `op->event`. On failure, nothing of the stage is still running. */
ferry_status ferry_gpu_stage_start(ferry_chunk_op *op, ferry_error *err);

#endif
