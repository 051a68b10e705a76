/* Checking views. */
#ifndef FERRY_TENSOR_VIEW_H
#define FERRY_TENSOR_VIEW_H

#include "tensor/describe.h"

/* Addresses in memory, or offsets in a file. */
typedef struct ferry_extent {
    uint64_t first; /* of the first element */
    uint64_t begin; /* of the lowest byte, which negative strides put before it */
    uint64_t end;
} ferry_extent;

/* A dense view that has no memory yet. It drops a scalar's `shape`, which a view must not have. */
static inline ferry_view ferry_view_of_shape(ferry_dtype dtype, int rank, const int64_t *shape)
{
    return (ferry_view){.shape = rank != 0 ? shape : NULL, .rank = rank, .dtype = dtype};
}

/* For a view that ferry_view_bytes() found to hold `bytes`, which is not 0. */
ferry_status ferry_view_extent(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_error *err);

/* Whether a checked view is row-major with no gaps, with or without saying so by its strides. */
bool ferry_view_is_dense(const ferry_view *view);

/* Whether the two are the same bytes in the same order, given that they have the same shape. */
static inline bool ferry_views_are_alike(const ferry_view *a, const ferry_view *b)
{
    return a->dtype == b->dtype && ((uintptr_t)a->strides | (uintptr_t)b->strides |
                                    (uintptr_t)a->layout | (uintptr_t)b->layout) == 0;
}

bool ferry_views_have_same_shape(const ferry_view *a, const ferry_view *b);

/* Checks the dtype and shape alone, and counts the elements. */
ferry_status ferry_view_count(const ferry_view *view, int64_t *elements, ferry_error *err);

typedef struct ferry_pair_bytes {
    uint64_t dst;
    uint64_t src;
} ferry_pair_bytes;

/* Checks both views, that their shapes agree, and that the one can be cast to the other. */
ferry_status ferry_views_match(const ferry_view *dst, const ferry_view *src,
                               ferry_pair_bytes *bytes, ferry_error *err);

/* The bytes of one element, or for a packed dtype with strides, of one row. */
int64_t ferry_view_unit_bytes(const ferry_view *view);

#endif
