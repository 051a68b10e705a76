/* Checking views. */
#ifndef FERRY_TENSOR_VIEW_H
#define FERRY_TENSOR_VIEW_H

#include <tensorferry/view.h>

#include "base/error.h"

/* Addresses in memory, or offsets in a file. */
typedef struct ferry_extent {
    uint64_t first; /* of the first element */
    uint64_t begin; /* of the lowest byte, which negative strides put before it */
    uint64_t end;
} ferry_extent;

/* For a view that ferry_view_bytes() found to hold `bytes`, which is not 0. */
ferry_status ferry_view_extent(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_error *err);

/* Whether a checked view is row-major with no gaps, with or without saying so by its strides. */
bool ferry_view_is_dense(const ferry_view *view);

/* Checks both views, and that their dtypes and shapes agree. */
ferry_status ferry_views_match(const ferry_view *dst, const ferry_view *src, uint64_t *bytes,
                               ferry_error *err);

#endif
