/* Coding lists of bales whose packed side is in pinned memory, on the host or on a GPU. */
#ifndef FERRY_OFFLOAD_SEGMENTS_H
#define FERRY_OFFLOAD_SEGMENTS_H

#include "direct/codec_pipeline.h"

/* The values are on `gpu`, or with NULL on the host. It follows no stream, and blocks. */
ferry_status ferry_bales_code(ferry_device *gpu, ferry_bale_step step, const ferry_bale *bales,
                              size_t count, ferry_error *err);

/*
 * The same on a conveyor whose GPU, stream and `held` are set. If it has `memory`, its `slot_bytes`
 * is the size of all that. With `ticket` NULL it blocks.
 */
ferry_status ferry_bales_convey(const ferry_conveyor *conveyor, ferry_bale_step step,
                                const ferry_bale *bales, size_t count, ferry_ticket **ticket,
                                ferry_error *err);

#endif
