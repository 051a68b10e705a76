/*
 * Moves batches of segments between one device and ordinary host memory, packing or unpacking them.
 *
 * On the host, threads code each segment straight to its place. A GPU cannot reach ordinary memory,
 * so its kernels work on a ring of slots in its own, and a staged job moves each slot across the
 * link. The jobs are chained as in a lane, which keeps the link full while the caller prepares the
 * next batch. Raw segments need no slot, and go in the same job.
 */
#ifndef FERRY_PARK_MOVER_H
#define FERRY_PARK_MOVER_H

#include "engine/submit.h"
#include "memory/allocator.h"

enum {
    FERRY_MOVER_SLOTS = 3,
    FERRY_MOVER_SEGMENTS = 1024, /* in a batch */
    /* A segment's room for each slot, and as much for the directories of a batch. */
    FERRY_LEAST_WORKSPACE = (FERRY_MOVER_SLOTS + 1) * FERRY_SEGMENT_BYTES,
};

typedef struct ferry_mover_slot {
    ferry_job *job; /* NULL while the slot is free */
    size_t count;
    ferry_segment segments[FERRY_MOVER_SEGMENTS]; /* the packed ones, with `packed` in the slot */
} ferry_mover_slot;

typedef struct ferry_mover {
    /* The batch, which the caller fills. Each `packed` is a host address. */
    ferry_segment segments[FERRY_MOVER_SEGMENTS];
    size_t count;
    uint64_t bytes; /* that the segments could take in a slot */

    /* The mover's own: */
    ferry_device *gpu; /* NULL for the host */
    ferry_stream stream;
    ferry_segment_step step; /* FERRY_PACK or FERRY_UNPACK */
    uint64_t most_bytes;     /* in a batch, and so in a slot */
    ferry_allocation workspace;
    ferry_mover_slot slots[FERRY_MOVER_SLOTS];
    size_t batches;
    ferry_block_entry directories[FERRY_MOVER_SEGMENTS * FERRY_MOST_BLOCKS]; /* last: not cleared */
} ferry_mover;

/* Checks the options that parks and resumes share. Lists a stream for each GPU, and waits for it.
 */
ferry_status ferry_mover_await_streams(ferry_streams *streams, ferry_stream stream,
                                       uint64_t workspace_bytes, uint64_t gpus, ferry_error *err);

/* Makes a mover that takes only raw segments if it is for a GPU, until it has a workspace. */
ferry_status ferry_mover_create(ferry_device *gpu, ferry_stream stream, ferry_segment_step step,
                                ferry_mover **mover, ferry_error *err);

/*
 * Takes a workspace for coding `bytes` in all, of up to `workspace_bytes`, or the default for 0. A
 * GPU that is short of memory gets a smaller one. The host needs none.
 */
ferry_status ferry_mover_add_workspace(ferry_mover *mover, uint64_t bytes, uint64_t workspace_bytes,
                                       ferry_error *err);

/* Adds a segment to the batch, unless that is full. An empty batch takes any. */
bool ferry_mover_add(ferry_mover *mover, ferry_segment segment);

/* Sets the packed size of each segment in the batch, or makes it raw. */
ferry_status ferry_mover_measure(ferry_mover *mover, ferry_error *err);

/* Starts to move the batch, and empties it. */
ferry_status ferry_mover_send(ferry_mover *mover, ferry_error *err);

/*
 * Finishes the batches that were sent, whatever `status` is, and frees the mover. Gives `status`,
 * unless finishing fails.
 */
ferry_status ferry_mover_finish(ferry_mover *mover, ferry_status status, ferry_error *err);

#endif
