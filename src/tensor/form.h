/* Checking and keeping what a tensor is to be converted into. */
#ifndef FERRY_TENSOR_FORM_H
#define FERRY_TENSOR_FORM_H

#include <tensorferry/convert.h>

#include "base/error.h"
#include "tensor/affine.h"

/* Reads the caller's scaling, and checks it for two views that match. */
ferry_status ferry_scaling_read(ferry_scaling *scaling, const ferry_scaling *given,
                                const ferry_view *dst, const ferry_view *src, ferry_error *err);

/* How many affines the scaling has: 0 if it does nothing. */
static inline size_t ferry_scaling_count(const ferry_scaling *scaling)
{
    return scaling->scale_count > scaling->bias_count ? scaling->scale_count : scaling->bias_count;
}

/* How many blocks of a checked scaling that has a `block_shape` lie along one axis of the view. */
int64_t ferry_scaling_blocks(const ferry_scaling *scaling, const ferry_view *view, int axis);

ferry_affine ferry_scaling_affine(const ferry_scaling *scaling, size_t channel);

/*
 * A source's layout and its form, checked. The pointers lead into the caller's memory until
 * ferry_conversion_spec_keep() is called.
 */
typedef struct ferry_conversion_spec {
    const ferry_layout *src_layout;
    const ferry_layout *layout;
    const ferry_scaling *scaling;
    ferry_dtype dtype;
    int rank;
    uint64_t bytes; /* of the result */
} ferry_conversion_spec;

/* `form` may be NULL. */
ferry_status ferry_conversion_spec_read(ferry_conversion_spec *spec, const ferry_view *src,
                                        const ferry_form *form, ferry_error *err);

/* The bytes that ferry_conversion_spec_keep() needs, which is often 0. */
size_t ferry_conversion_spec_size(const ferry_conversion_spec *spec);

/* Copies all that `spec` points to into aligned `memory` of that size, and points `spec` there. */
void ferry_conversion_spec_keep(ferry_conversion_spec *spec, void *memory);

#endif
