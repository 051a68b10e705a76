/*
 * Direct work that overlaps a codec's kernels with the DMAs of its packed bytes.
 *
 * The bytes pass between pinned memory and a small ring of slots in GPU memory. Kernels run on one
 * stream and DMAs on another. On the way up a DMA fills a slot and kernels empty it; on the way
 * down it is the reverse. Events keep each slot from being refilled before it has been emptied.
 */
#ifndef FERRY_DIRECT_CODEC_PIPELINE_H
#define FERRY_DIRECT_CODEC_PIPELINE_H

#include "direct/direct.h"

enum {
    FERRY_RING_SLOTS = 4,
    /* The first fill and the last emptying overlap nothing, but every use of a slot costs a gap. */
    FERRY_WANTED_SLOT_USES = 8,
};

typedef struct ferry_codec_pipeline ferry_codec_pipeline;
typedef ferry_status (*ferry_pipeline_fn)(ferry_codec_pipeline *pipeline, ferry_error *err);

struct ferry_codec_pipeline {
    /* The codec sets `call.gpu`. `call.stream` is the stream for its kernels. */
    ferry_direct_call call;

    /* The codec sets these: */
    ferry_stream callers_stream;
    bool is_dedicated;   /* the work goes on the dedicated streams, after the caller's stream */
    bool is_synchronous; /* the host waits after every DMA and kernel */
    bool is_up;
    uint64_t workspace_bytes; /* for the kernels; both sizes are multiples of 16 */
    uint64_t slot_bytes;
    unsigned slots; /* 1 or FERRY_RING_SLOTS */
    void *memory;   /* the workspace and then the slots. If NULL, scratch memory is taken. */
    ferry_pipeline_fn queue;        /* calls ferry_pipeline_overlap() once or more */
    void (*release)(void *context); /* if set, is called once the work is over, or has failed */
    void *context;

    /* The pipeline's own: */
    ferry_stream dma_stream; /* may be the kernels' */
    ferry_stream first_dma_stream;
    uint64_t bytes_at_change; /* `call.bytes` when the DMAs last changed streams */
    unsigned slot;
    ferry_event emptied[FERRY_RING_SLOTS];
};

/* Calls `pipeline->queue`. With `ticket` NULL it returns when the work is done. */
ferry_status ferry_pipeline_run(ferry_codec_pipeline *pipeline, ferry_ticket **ticket,
                                ferry_error *err);

/* ---- For `queue` ---- */

/*
 * Calls `queue`, which may use the functions below. Its DMAs start after what is now on the
 * kernels' stream, and later work on that stream follows them.
 */
ferry_status ferry_pipeline_overlap(ferry_codec_pipeline *pipeline, ferry_pipeline_fn queue,
                                    ferry_error *err);

/* The address of the slot that is to be used next. */
static inline uint64_t ferry_pipeline_slot(const ferry_codec_pipeline *p)
{
    return (uintptr_t)p->memory + p->workspace_bytes + p->slot * p->slot_bytes;
}

/* Queues the DMAs, or the kernels, for one slot's `load`. */
typedef ferry_status (*ferry_slot_fn)(ferry_codec_pipeline *pipeline, const void *load,
                                      ferry_error *err);

/* Calls both in the right order, and moves on to the next slot. */
ferry_status ferry_pipeline_use_slot(ferry_codec_pipeline *pipeline, ferry_slot_fn dmas,
                                     ferry_slot_fn kernels, const void *load, ferry_error *err);

/* Queues one DMA in the pipeline's direction. */
ferry_status ferry_pipeline_dma(ferry_codec_pipeline *pipeline, uint64_t gpu_address,
                                uint64_t host_address, uint64_t bytes, ferry_error *err);

/* Passes on the status of a launch. A synchronous pipeline first waits for the launch to end. */
ferry_status ferry_pipeline_step(const ferry_codec_pipeline *pipeline, ferry_status status,
                                 ferry_error *err);

#endif
