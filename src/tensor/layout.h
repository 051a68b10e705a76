/* Checking a layout against a view, and working out its sizes and strides. */
#ifndef FERRY_TENSOR_LAYOUT_H
#define FERRY_TENSOR_LAYOUT_H

#include <tensorferry/layout.h>

#include "base/error.h"

enum {
    FERRY_SPARE_AXES = 8, /* past the rank */
    FERRY_LAYOUT_AXES = FERRY_MAX_RANK + FERRY_SPARE_AXES,
};

/* Everything is counted in elements. */
typedef struct ferry_geometry {
    ferry_layout layout; /* in full, with no step of 0 */
    int64_t level_sizes[FERRY_MAX_LEVELS];
    int64_t level_strides[FERRY_MAX_LEVELS];
    int rank; /* of the physical shape */
    struct {
        int64_t used; /* by its levels */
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

#endif
