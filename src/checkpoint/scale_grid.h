/* Which block of a float8 weight each of its scales is for, and the ferry_scaling that applies
 * them. */
#ifndef FERRY_CHECKPOINT_SCALE_GRID_H
#define FERRY_CHECKPOINT_SCALE_GRID_H

#include <tensorferry/copy.h>

#include "checkpoint/scales.h"

/* How a scale covers its weight, along each axis of the weight. */
typedef struct ferry_scale_grid {
    int64_t block_sizes[FERRY_MAX_RANK];
    int64_t counts[FERRY_MAX_RANK];
} ferry_scale_grid;

/* False if the two shapes leave doubt about the size of the blocks. */
bool ferry_scale_grid_find(const ferry_view *weight, const ferry_view *scale, ferry_scale_grid *g);

/*
 * For a weight that has no obstacle and no decoded entry, and so may be on any device. Reads its
 * scale after the work on `stream`. The scaling is one allocation for the caller to free, or NULL
 * if the weight is empty.
 */
ferry_status ferry_scale_grid_read(const ferry_quant_tensor *weight, ferry_stream stream,
                                   ferry_scaling **scaling, ferry_error *err);

#endif
