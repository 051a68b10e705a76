/*
 * One family of schemes is applied: float8 codes, times a scale for each block of the weight. The
 * whole tensor, a row and an expert are blocks too. The scale becomes the pair's ferry_scaling, so
 * the transfer multiplies wherever it casts.
 */
#include "checkpoint/dequantize.h"

#include <stdio.h>

#include "checkpoint/scale_grid.h"
#include "formats/json.h"
#include "tensor/dtype.h"

static bool is_wide_float(ferry_dtype dtype)
{
    return ferry_dtype_is_float(dtype) && ferry_dtype_bits(dtype) > 8;
}

/* Why the weight's scale cannot be applied, or NULL. */
static const char *find_obstacle(const ferry_quant_tensor *weight)
{
    const ferry_view *codes = &weight->entry->view;
    const ferry_view *scale = &weight->scale->entry->view;
    if (codes->dtype != FERRY_F8_E4M3FN && codes->dtype != FERRY_F8_E5M2)
        return "only float8_e4m3fn and float8_e5m2 weights are dequantized";
    if (weight->extra != NULL)
        return "it is not all that the weight depends on";
    if (weight->scale->role != FERRY_QUANT_MULTIPLIER)
        return "it is not known to be a plain multiplier";
    if (!is_wide_float(scale->dtype) && scale->dtype != FERRY_F8_E8M0)
        return "it is neither float8_e8m0fnu nor a float of 16 bits or more";
    if (!ferry_scale_grid_fits(codes, scale))
        return "its shape does not tell which values each scale is for";
    return NULL;
}

static ferry_status check_weight(const ferry_quant_tensor *weight, ferry_dtype dtype,
                                 ferry_error *err)
{
    const char *obstacle = find_obstacle(weight);
    if (obstacle == NULL && is_wide_float(dtype))
        return FERRY_OK;
    char scheme[48] = "";
    if (weight->scheme != NULL)
        snprintf(scheme, sizeof(scheme), " (%s)", weight->scheme);
    char extra[sizeof(ferry_short_name) + 16] = "";
    if (weight->extra != NULL)
        snprintf(extra, sizeof(extra), " (with \"%s\")",
                 ferry_shorten(weight->extra->entry->name).text);
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "cannot cast the quantized tensor \"%s\"%s to %s, since its scale \"%s\"%s "
                      "cannot be applied: %s. Use it as it is stored, in %s",
                      ferry_shorten(weight->entry->name).text, scheme, ferry_dtype_name(dtype),
                      ferry_shorten(weight->scale->entry->name).text, extra,
                      obstacle != NULL ? obstacle : "that needs a float of 16 bits or more",
                      ferry_dtype_name(weight->entry->view.dtype));
}

static bool is_exact(ferry_dtype from, ferry_dtype to)
{
    if (ferry_dtype_is_float(from))
        return ferry_dtype_is_float(to) && ferry_dtype_bits(to) > ferry_dtype_bits(from);
    return from == FERRY_I32 && to == FERRY_I64;
}

ferry_status ferry_dequantize_check(const ferry_quant_tensor *tensor, ferry_dtype dtype,
                                    ferry_error *err)
{
    const ferry_dtype stored = tensor->entry->view.dtype;
    if (ferry_dtype_name(dtype) == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%d is not a dtype", (int)dtype);
    if (tensor->role == FERRY_QUANT_WEIGHT)
        return check_weight(tensor, dtype, err);
    if (is_exact(stored, dtype))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "cannot cast the scale \"%s\" from %s to %s, which would round it",
                      ferry_shorten(tensor->entry->name).text, ferry_dtype_name(stored),
                      ferry_dtype_name(dtype));
}

ferry_status ferry_dequantize_choose_dtype(const ferry_scales *scales, const ferry_entry *entry,
                                           ferry_dtype float_dtype, ferry_dtype *dtype,
                                           ferry_error *err)
{
    const ferry_quant_tensor *tensor = ferry_scales_get(scales, entry->name);
    *dtype = entry->view.dtype;
    if (tensor == NULL) {
        *dtype = ferry_float_dtype_apply(float_dtype, *dtype);
    } else if (tensor->role == FERRY_QUANT_WEIGHT && float_dtype != 0 && float_dtype != *dtype) {
        FERRY_TRY(check_weight(tensor, float_dtype, err));
        *dtype = float_dtype;
    }
    return FERRY_OK;
}

bool ferry_dequantize_uses_up(const ferry_quant_tensor *tensor, ferry_dtype float_dtype)
{
    return tensor != NULL && tensor->weight != NULL && tensor->weight->scale == tensor &&
           is_wide_float(float_dtype) && find_obstacle(tensor->weight) == NULL;
}
