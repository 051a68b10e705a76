/* Coding lists of segments whose packed side is in pinned memory, on the host or on a GPU. */
#ifndef FERRY_OFFLOAD_SEGMENTS_H
#define FERRY_OFFLOAD_SEGMENTS_H

#include "direct/codec_pipeline.h"

/* The values are on `gpu`, or with NULL on the host. It follows no stream, and blocks. */
ferry_status ferry_segments_code(ferry_device *gpu, ferry_segment_step step,
                                 const ferry_segment *segments, size_t count, ferry_error *err);

/*
 * The same on a pipeline whose GPU, stream and `context` are set. If it has `memory`, its
 * `slot_bytes` is the size of all that. With `ticket` NULL it blocks.
 */
ferry_status ferry_segments_queue(const ferry_codec_pipeline *pipeline, ferry_segment_step step,
                                  const ferry_segment *segments, size_t count,
                                  ferry_ticket **ticket, ferry_error *err);

#endif
