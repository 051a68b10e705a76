/* Packing and unpacking lists of segments whose packed side is in pinned memory. */
#ifndef FERRY_OFFLOAD_SEGMENTS_H
#define FERRY_OFFLOAD_SEGMENTS_H

#include "direct/codec_pipeline.h"

/*
 * Lowers `packed_bytes` from the raw size to what the measured directory gives, or makes the
 * segment raw if packing does not pay.
 */
void ferry_segment_set_size(ferry_segment *segment, const ferry_block_entry *directory);

/* The values are on `gpu`, or on the host if that is NULL. It blocks, and follows no stream. */
ferry_status ferry_segments_code(ferry_device *gpu, ferry_segment_step step,
                                 const ferry_segment *segments, size_t count, ferry_error *err);

/* ---- The same on a GPU's stream, in batches ---- */

typedef struct ferry_segment_pipeline {
    ferry_codec_pipeline pipeline; /* first, so that a pointer to it is one to this */
    ferry_segment_step step;
    /* Totals over all the batches: */
    size_t segment_count;
    uint64_t bytes_by_slot;
    uint64_t largest_by_slot;
    /* The batch that is being queued: */
    const ferry_segment *segments;
    size_t count;
} ferry_segment_pipeline;

/* Call it for each segment of all the batches, before sizing the slots. */
void ferry_segments_expect(ferry_segment_pipeline *p, const ferry_segment *segment);

/* Sets the pipeline's direction and slots. If it has `memory`, that is `memory_bytes` long. */
ferry_status ferry_segments_size_slots(ferry_segment_pipeline *p, uint64_t memory_bytes,
                                       ferry_error *err);

/* Queues the batch. Use it as the pipeline's `queue`, or call it from there for each batch. */
ferry_status ferry_segments_queue(ferry_codec_pipeline *pipeline, ferry_error *err);

#endif
