/* Casting contiguous elements. */
#ifndef FERRY_KERNELS_CAST_H
#define FERRY_KERNELS_CAST_H

#include "kernels/copy.h"
#include "kernels/loops.h"

/* The loops that cast a block of values, in the order that they run. Unneeded ones are NULL. */
typedef struct ferry_cast {
    ferry_isa isa;
    size_t dst_bytes; /* of one element */
    size_t src_bytes;
    ferry_cast_loop *reads[2];
    ferry_scale_loop *scale;
    ferry_cast_loop *writes[2];
} ferry_cast;

/* Either the dtypes must differ, or `scales` be true. */
ferry_cast ferry_cast_between(ferry_isa isa, ferry_dtype to, ferry_dtype from, bool scales);

/* `affines` is as for a ferry_scale_loop. The thread must round to nearest, and keep subnormals. */
void ferry_cast_run(const ferry_cast *cast, ferry_store store, char *dst, const char *src,
                    size_t count, const ferry_affine *affines, bool is_per_value);

#endif
