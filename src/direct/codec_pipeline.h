/*
 * The DMA route for a codec's bytes. A pipeline takes them between a GPU's kernels and pinned
 * memory, through a small ring of slots on the GPU. Kernels run on one stream and DMAs on another:
 * whichever comes first fills a slot, and the other empties it. It takes no staging, so like a
 * direct it is all queued during the call, as work on the caller's stream.
 */
#ifndef FERRY_DIRECT_CODEC_PIPELINE_H
#define FERRY_DIRECT_CODEC_PIPELINE_H

#include "base/numbers.h"
#include "engine/job.h"

enum {
    FERRY_RING_SLOTS = 4,
    /* What the first or last slot takes is not overlapped, but each slot costs a gap. */
    FERRY_WANTED_SLOT_USES = 8,
};

typedef struct ferry_codec_pipeline ferry_codec_pipeline;
struct ferry_codec_pipeline {
    /* The user sets these: */
    ferry_device *gpu;
    ferry_stream callers_stream;
    bool is_dedicated; /* run on the GPU's siding */
    bool is_synchronous;
    bool is_up;
    uint64_t workspace_bytes; /* for the kernels; both sizes are multiples of 16 */
    uint64_t slot_bytes;
    unsigned slots; /* 1 or FERRY_RING_SLOTS */
    void *memory;   /* for the workspace and then the slots; NULL to have scratch taken */
    ferry_status (*queue)(ferry_codec_pipeline *pipeline, ferry_error *err);
    void (*release)(
        void *context); /* is called once the work is over, whatever happens; may be NULL */
    void *context;

    /* For `queue`: */
    ferry_stream kernel_stream;

    /* The pipeline's own: */
    struct ferry_pipeline_state *pipeline_state;
    ferry_stream dma_stream; /* may be the kernels' */
    ferry_job *last_job;     /* of the chain of host copies, which the ticket is to cover */
    uint64_t bytes;          /* of all DMAs so far */
    uint64_t bytes_at_change;
    unsigned index;
    ferry_event emptied[FERRY_RING_SLOTS];
};

/* With `ticket` NULL it returns when the work is done. */
ferry_status ferry_pipeline_run(ferry_codec_pipeline *pipeline, ferry_ticket **ticket,
                                ferry_error *err);

static inline uint64_t ferry_pipeline_slot(const ferry_codec_pipeline *c)
{
    return (uintptr_t)c->memory + c->workspace_bytes + c->index * c->slot_bytes;
}

/* Queues one half of the slot's turn: its DMAs, or its kernels. */
typedef ferry_status (*ferry_slot_fn)(ferry_codec_pipeline *pipeline, const void *load,
                                      ferry_error *err);

/* Queues both in the right order, and moves on to the next slot. */
ferry_status ferry_pipeline_use_slot(ferry_codec_pipeline *pipeline, ferry_slot_fn dmas,
                                     ferry_slot_fn kernels, const void *load, ferry_error *err);

/* In the pipeline's direction. */
ferry_status ferry_pipeline_dma(ferry_codec_pipeline *pipeline, uint64_t on_gpu,
                                uint64_t host_address, uint64_t bytes, ferry_error *err);

/*
 * Copies between pageable memory and the pinned memory that stands in for it: at once on the way
 * up, and on the way down after the DMAs so far.
 */
ferry_status ferry_pipeline_host_copy(ferry_codec_pipeline *pipeline, const ferry_pair *pairs,
                                      size_t count, ferry_error *err);

/* Takes the status of queueing kernels, and waits for them if the pipeline is synchronous. */
ferry_status ferry_pipeline_step(const ferry_codec_pipeline *pipeline, ferry_status status,
                                 ferry_error *err);

#endif
