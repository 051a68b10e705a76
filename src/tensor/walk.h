/* Walking a pair of strided views as runs: stretches of bytes that are contiguous in both. */
#ifndef FERRY_TENSOR_WALK_H
#define FERRY_TENSOR_WALK_H

#include "tensor/view.h"

typedef struct ferry_axis {
    int64_t size;
    int64_t dst_stride;
    int64_t src_stride;
    int64_t index;
} ferry_axis;

typedef struct ferry_walk {
    uint64_t run_bytes;
    uint64_t run_count;
    int64_t dst_offset; /* of the current run, from the first element */
    int64_t src_offset;
    int rank;
    ferry_axis axes[FERRY_MAX_RANK]; /* innermost first */
} ferry_walk;

/*
 * Starts at the first run, having merged every axis that can be. The views must match, hold `bytes`
 * and have passed ferry_view_extent().
 */
void ferry_walk_begin(ferry_walk *walk, const ferry_view *dst, const ferry_view *src,
                      uint64_t bytes);

void ferry_walk_next(ferry_walk *walk);

#endif
