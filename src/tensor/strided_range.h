/* The bytes that a strided view touches, and whether two views share a byte. */
#ifndef FERRY_TENSOR_STRIDED_RANGE_H
#define FERRY_TENSOR_STRIDED_RANGE_H

#include "tensor/view.h"

/* The multiples of a positive stride, from 0 to `most` times. */
typedef struct ferry_step {
    int64_t stride;
    int64_t most;
} ferry_step;

/*
 * A set of units, each of `unit_bytes` contiguous bytes. A unit starts at `begin` plus any sum of
 * one multiple from each step.
 */
typedef struct ferry_strided_range {
    uint64_t begin;
    uint64_t end;
    uint64_t unit_bytes;
    const ferry_step *steps; /* shortest stride first */
    int step_count;
} ferry_strided_range;

typedef enum ferry_overlap {
    FERRY_DISJOINT,
    FERRY_OVERLAPS,
    FERRY_UNDECIDED, /* the question is hard in general, so the search is bounded */
} ferry_overlap;

/* A view with a layout counts as touching all its bytes. The result points into `steps`. */
ferry_strided_range ferry_strided_range_of(const ferry_view *view, const ferry_extent *extent,
                                           ferry_step steps[FERRY_MAX_RANK]);

ferry_overlap ferry_ranges_overlap(const ferry_strided_range *a, const ferry_strided_range *b);

/* Whether two elements share a byte, in a view that has passed ferry_view_extent(). */
ferry_overlap ferry_view_overlaps_itself(const ferry_view *view);

#endif
