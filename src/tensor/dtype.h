/* The table of element types. */
#ifndef FERRY_TENSOR_DTYPE_H
#define FERRY_TENSOR_DTYPE_H

#include <tensorferry/view.h>

/* Finds the type that safetensors calls `name`. */
bool ferry_dtype_from_safetensors(const char *name, ferry_dtype *dtype);

/* Checks a `float_dtype` option, which is 0 or the dtype that floats are to be cast to. */
ferry_status ferry_float_dtype_check(ferry_dtype float_dtype, ferry_error *err);

/* The dtype that a tensor of `dtype` gets under that option. */
static inline ferry_dtype ferry_float_dtype_apply(ferry_dtype float_dtype, ferry_dtype dtype)
{
    return float_dtype != 0 && ferry_dtype_is_float(dtype) ? float_dtype : dtype;
}

bool ferry_dtype_is_integer(ferry_dtype dtype);

static inline bool ferry_dtype_is_signed_integer(ferry_dtype dtype)
{
    return dtype == FERRY_I8 || dtype == FERRY_I16 || dtype == FERRY_I32 || dtype == FERRY_I64;
}

static inline bool ferry_dtype_can_cast(ferry_dtype dtype)
{
    return dtype == FERRY_BOOL || ferry_dtype_is_integer(dtype) || ferry_dtype_is_float(dtype);
}

#endif
