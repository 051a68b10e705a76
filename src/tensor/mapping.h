/* From a pair of views to boxes: those that hold its elements, and those that fill its padding. */
#ifndef FERRY_TENSOR_MAPPING_H
#define FERRY_TENSOR_MAPPING_H

#include <tensorferry/convert.h>

#include "tensor/box.h"

/* A pair of views to make boxes of, for ferry_map(). */
typedef struct ferry_mapping {
    const ferry_view *views[2]; /* by role: matched, not empty, and with extents that are checked */
    uint64_t bases[2];          /* of their first elements */
    const ferry_affine *affines;
    int channel_axis;            /* -1 unless there is an affine for each channel */
    const ferry_scaling *blocks; /* NULL unless there is an affine for each of its blocks */
    /* Called with each box. No two boxes write the same bit. */
    ferry_status (*take)(void *context, const ferry_box *box, ferry_error *err);
    void *context;
} ferry_mapping;

/* Views with no layouts and no blocks make exactly one box. */
ferry_status ferry_map(const ferry_mapping *mapping, ferry_error *err);

#endif
