/* Checking views. */
#ifndef FERRY_TENSOR_VIEW_H
#define FERRY_TENSOR_VIEW_H

#include "tensor/describe.h"

/* Addresses in memory, or offsets in a file. */
typedef struct ferry_extent {
    uint64_t first; /* of the first element */
    uint64_t begin; /* of the lowest byte, which negative strides put before `first` */
    uint64_t end;
} ferry_extent;

/* A dense view that has no memory yet. It drops a scalar's `shape`, which a view must not have. */
static inline ferry_view ferry_view_of_shape(ferry_dtype dtype, int rank, const int64_t *shape)
{
    return (ferry_view){.shape = rank != 0 ? shape : NULL, .rank = rank, .dtype = dtype};
}

/* Finds and checks the bytes that a view reaches. `bytes` is from ferry_view_bytes(), and not 0. */
ferry_status ferry_view_extent(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_error *err);

/* The bytes of one element, or for a packed dtype with strides, of one row. */
static inline int64_t ferry_view_unit_bytes(const ferry_view *view)
{
    const int bits = ferry_dtype_bits(view->dtype);
    return (bits < 8 ? view->shape[view->rank - 1] : 1) * bits / 8;
}

/* Whether a checked view is row-major with no gaps, whether or not it has strides. */
static inline bool ferry_view_is_dense(const ferry_view *view)
{
    if (view->strides == NULL)
        return view->layout == NULL;
    uint64_t step = (uint64_t)ferry_view_unit_bytes(view);
    for (int axis = view->rank - (ferry_dtype_bits(view->dtype) < 8); axis-- > 0;) {
        if (view->shape[axis] != 1 && (uint64_t)view->strides[axis] != step)
            return false;
        step *= (uint64_t)view->shape[axis];
    }
    return true;
}

/* Whether two views of one shape have the same dtype, and neither has strides or a layout. */
static inline bool ferry_views_are_alike(const ferry_view *a, const ferry_view *b)
{
    return a->dtype == b->dtype && ((uintptr_t)a->strides | (uintptr_t)b->strides |
                                    (uintptr_t)a->layout | (uintptr_t)b->layout) == 0;
}

static inline bool ferry_views_have_same_shape(const ferry_view *a, const ferry_view *b)
{
    if (a->rank != b->rank || (a->rank > 0) != (a->shape != NULL))
        return false;
    for (int axis = 0; axis < a->rank; axis++) {
        if (a->shape[axis] != b->shape[axis])
            return false;
    }
    return true;
}

/* Checks the dtype and shape alone, and counts the elements. */
ferry_status ferry_view_count(const ferry_view *view, int64_t *elements, ferry_error *err);

typedef struct ferry_pair_bytes {
    uint64_t dst;
    uint64_t src;
} ferry_pair_bytes;

/* Checks both views, that their shapes agree, and that `src` can be cast to the dtype of `dst`. */
ferry_status ferry_views_match(const ferry_view *dst, const ferry_view *src,
                               ferry_pair_bytes *bytes, ferry_error *err);

#endif
