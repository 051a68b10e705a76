/* Checking a layout against a view, and working out its sizes and strides. */
#ifndef FERRY_TENSOR_LAYOUT_H
#define FERRY_TENSOR_LAYOUT_H

#include <tensorferry/layout.h>

#include "base/error.h"

enum {
    FERRY_SPARE_AXES = 8, /* axes of size 1 past the rank, which a layout may use */
    FERRY_LAYOUT_AXES = FERRY_MAX_RANK + FERRY_SPARE_AXES,
};

/* The sizes and strides that a layout gives one view, counted in elements. */
typedef struct ferry_geometry {
    ferry_layout layout; /* with every field filled in, and no step of 0 */
    int64_t level_sizes[FERRY_MAX_LEVELS];
    int64_t level_strides[FERRY_MAX_LEVELS];
    int rank; /* of the physical shape */
    struct {
        int64_t used; /* the places that its levels take, before rounding up */
        int64_t size;
        int64_t stride;
    } axes[FERRY_MAX_LEVELS];
    int64_t elements;
    int bits;
    uint64_t bytes;
} ferry_geometry;

/* For a view that has a layout, and has passed ferry_view_count(). */
ferry_status ferry_geometry_of(const ferry_view *view, ferry_geometry *geometry, ferry_error *err);
ferry_status ferry_layout_bytes(const ferry_view *view, uint64_t *bytes, ferry_error *err);

static inline bool ferry_axis_is_merged(uint32_t merged_axes, int axis)
{
    return axis < FERRY_MAX_RANK && (merged_axes >> axis & 1) != 0;
}

/* The size of an axis together with those that are merged into it. */
int64_t ferry_merged_size(const ferry_view *view, uint32_t merged_axes, int axis);

bool ferry_layouts_are_equal(const ferry_layout *a, const ferry_layout *b);

/* Finds a named layout. `*axes` gets the letters of its axes, or NULL if it takes any rank. */
ferry_status ferry_named_layout_describe(const char *name, const char **axes, bool *is_row_major,
                                         ferry_error *err);

#endif
