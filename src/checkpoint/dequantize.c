#include "checkpoint/dequantize.h"

#include <stdio.h>

#include "checkpoint/schemes.h"
#include "formats/json.h"
#include "tensor/dtype.h"

static ferry_status refuse_blocks(const ferry_quant_tensor *weight, ferry_dtype dtype,
                                  const char *reason, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "cannot cast the quantized tensor \"%s\" (%s) to %s: %s. Use it as it is "
                      "stored, in uint8",
                      ferry_shorten(weight->entry->name).text, weight->block_type->name,
                      ferry_dtype_name(dtype), reason);
}

static ferry_status check_weight(const ferry_quant_tensor *weight, ferry_dtype dtype,
                                 ferry_error *err)
{
    if (weight->obstacle == NULL && ferry_is_wide_float(dtype))
        return FERRY_OK;
    const char *reason =
        weight->obstacle != NULL ? weight->obstacle : "that needs a float of 16 bits or more";
    if (weight->block_type != NULL)
        return refuse_blocks(weight, dtype, reason, err);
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
                      ferry_shorten(weight->scale->entry->name).text, extra, reason,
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
    const ferry_quant_tensor *weight = tensor != NULL ? tensor->weight : NULL;
    return weight != NULL && (weight->scale == tensor || weight->extra == tensor) &&
           ferry_is_wide_float(float_dtype) && weight->obstacle == NULL;
}
