#include "tensor/dtype.h"

#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/numbers.h"

static const struct {
    const char *name;
    const char *safetensors_name;
    int bits;
} dtypes[] = {
    [FERRY_U8] = {"uint8", "U8", 8},
    [FERRY_I8] = {"int8", "I8", 8},
    [FERRY_U16] = {"uint16", "U16", 16},
    [FERRY_I16] = {"int16", "I16", 16},
    [FERRY_U32] = {"uint32", "U32", 32},
    [FERRY_I32] = {"int32", "I32", 32},
    [FERRY_U64] = {"uint64", "U64", 64},
    [FERRY_I64] = {"int64", "I64", 64},
    [FERRY_BOOL] = {"bool", "BOOL", 8},
    [FERRY_F16] = {"float16", "F16", 16},
    [FERRY_BF16] = {"bfloat16", "BF16", 16},
    [FERRY_F32] = {"float32", "F32", 32},
    [FERRY_F64] = {"float64", "F64", 64},
    [FERRY_C64] = {"complex64", "C64", 64},
    [FERRY_F8_E4M3FN] = {"float8_e4m3fn", "F8_E4M3", 8},
    [FERRY_F8_E5M2] = {"float8_e5m2", "F8_E5M2", 8},
    [FERRY_F8_E8M0] = {"float8_e8m0fnu", "F8_E8M0", 8},
    [FERRY_F8_E4M3FNUZ] = {"float8_e4m3fnuz", "F8_E4M3FNUZ", 8},
    [FERRY_F8_E5M2FNUZ] = {"float8_e5m2fnuz", "F8_E5M2FNUZ", 8},
    [FERRY_F6_E2M3] = {"float6_e2m3fn", "F6_E2M3", 6},
    [FERRY_F6_E3M2] = {"float6_e3m2fn", "F6_E3M2", 6},
    [FERRY_F4_E2M1] = {"float4_e2m1fn", "F4", 4},
};

const char *ferry_dtype_name(ferry_dtype dtype)
{
    return (size_t)dtype < FERRY_COUNT_OF(dtypes) ? dtypes[dtype].name : NULL;
}

int ferry_dtype_bits(ferry_dtype dtype)
{
    return (size_t)dtype < FERRY_COUNT_OF(dtypes) ? dtypes[dtype].bits : 0;
}

bool ferry_dtype_is_integer(ferry_dtype dtype)
{
    return (unsigned)dtype <= FERRY_I64;
}

bool ferry_dtype_is_float(ferry_dtype dtype)
{
    return dtype == FERRY_F16 || dtype == FERRY_BF16 || dtype == FERRY_F32 || dtype == FERRY_F64 ||
           dtype == FERRY_F8_E4M3FN || dtype == FERRY_F8_E5M2;
}

ferry_status ferry_dtype_get(const char *name, ferry_dtype *dtype, ferry_error *err)
{
    FERRY_REQUIRE(name, err);
    FERRY_REQUIRE(dtype, err);
    for (size_t i = 0; i < FERRY_COUNT_OF(dtypes); i++) {
        if (strcasecmp(name, dtypes[i].name) == 0 ||
            strcasecmp(name, dtypes[i].safetensors_name) == 0) {
            *dtype = (ferry_dtype)i;
            return FERRY_OK;
        }
    }
    return ferry_fail(err, FERRY_E_INVALID,
                      "\"%s\" is not a dtype: use a name such as float32, bfloat16 or BF16", name);
}

bool ferry_dtype_from_safetensors(const char *name, ferry_dtype *dtype)
{
    for (size_t i = 0; i < FERRY_COUNT_OF(dtypes); i++) {
        if (strcmp(name, dtypes[i].safetensors_name) == 0) {
            *dtype = (ferry_dtype)i;
            return true;
        }
    }
    return false;
}

const char *ferry_dtype_safetensors_name(ferry_dtype dtype)
{
    return ferry_dtype_name(dtype) != NULL ? dtypes[dtype].safetensors_name : NULL;
}

ferry_status ferry_float_dtype_check(ferry_dtype float_dtype, ferry_error *err)
{
    if (float_dtype == 0 || ferry_dtype_is_float(float_dtype))
        return FERRY_OK;
    const char *name = ferry_dtype_name(float_dtype);
    return ferry_fail(err, FERRY_E_INVALID,
                      "float_dtype is %s, which floats cannot be cast to: use a float such as "
                      "FERRY_BF16, or 0 for no cast",
                      name != NULL ? name : "no dtype");
}
