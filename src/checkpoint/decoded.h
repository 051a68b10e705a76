/*
 * The true values of quantized weights. Each weight of a checkpoint whose scheme is known gets a
 * second entry, which is a float32 view of a decoded file (plan/decoded_file.h).
 */
#ifndef FERRY_CHECKPOINT_DECODED_H
#define FERRY_CHECKPOINT_DECODED_H

#include "checkpoint/checkpoint.h"

/*
 * ferry_scales_find(), which also gives each weight its obstacle or its decoded entry. Only weights
 * that are as `origin` stores them get an entry, and `origin` may be NULL. The others that have no
 * obstacle are float8, for ferry_scale_grid_read().
 */
ferry_status ferry_decoded_find(ferry_scales *scales, const ferry_entry *entries, size_t count,
                                const ferry_checkpoint *origin, ferry_error *err);

/* Whether the tensor is decoded from codes that are not floats, and so have no use when cast alone.
 */
bool ferry_is_packed(const ferry_quant_tensor *tensor);

/*
 * Gives the values for `part`, which is the stored view of a weight that has a decoded entry, or if
 * that is not packed, any slice of it. `strides` needs room for the part's rank.
 */
ferry_status ferry_decoded_part(const ferry_quant_tensor *weight, const ferry_view *part,
                                int64_t *strides, ferry_view *values, ferry_error *err);

#endif
