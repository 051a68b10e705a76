/* Casting quantized weights: a weight gives its true values, or the cast is refused. */
#ifndef FERRY_CHECKPOINT_DEQUANTIZE_H
#define FERRY_CHECKPOINT_DEQUANTIZE_H

#include "checkpoint/scales.h"

/*
 * Gives the dtype that the option `float_dtype` makes of `entry`. A scale keeps its own. If a
 * weight gets another, it has no obstacle; see decoded.h.
 */
ferry_status ferry_dequantize_choose_dtype(const ferry_scales *scales, const ferry_entry *entry,
                                           ferry_dtype float_dtype, ferry_dtype *dtype,
                                           ferry_error *err);

/* Whether `tensor`, which may be NULL, is a scale that `float_dtype` multiplies into its weight. */
bool ferry_dequantize_uses_up(const ferry_quant_tensor *tensor, ferry_dtype float_dtype);

/* Checks a cast of a weight or of a companion to another dtype, which the caller chose for it. */
ferry_status ferry_dequantize_check(const ferry_quant_tensor *tensor, ferry_dtype dtype,
                                    ferry_error *err);

#endif
