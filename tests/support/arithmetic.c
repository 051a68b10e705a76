#include "support/arithmetic.h"

#include <assert.h>
#include <float.h>
#include <math.h>

static_assert(LDBL_MANT_DIG >= 64, "the model needs exact 64-bit integers");

const ferry_dtype casting_dtypes[CASTING_DTYPES] = {
    FERRY_BOOL, FERRY_U8,  FERRY_I8,  FERRY_U16,       FERRY_I16,
    FERRY_U32,  FERRY_I32, FERRY_U64, FERRY_I64,       FERRY_F16,
    FERRY_BF16, FERRY_F32, FERRY_F64, FERRY_F8_E4M3FN, FERRY_F8_E5M2};

typedef struct anatomy {
    int bits;
    int mantissa; /* 0 for an integer */
    int bias;
    bool is_signed;
    uint64_t sign;
    uint64_t special; /* the least magnitude that is not finite */
} anatomy;

static anatomy anatomy_of(ferry_dtype dtype)
{
    static const int mantissas[] = {[FERRY_F16] = 10, [FERRY_BF16] = 7,      [FERRY_F32] = 23,
                                    [FERRY_F64] = 52, [FERRY_F8_E4M3FN] = 3, [FERRY_F8_E5M2] = 2};
    anatomy a = {.bits = ferry_dtype_bits(dtype), .mantissa = mantissas[dtype]};
    a.is_signed = ferry_dtype_name(dtype)[0] == 'i';
    a.sign = UINT64_C(1) << (a.bits - 1);
    if (a.mantissa > 0) {
        a.bias = (1 << (a.bits - a.mantissa - 2)) - 1;
        a.special = dtype == FERRY_F8_E4M3FN ? 0x7f : (a.sign - 1) >> a.mantissa << a.mantissa;
    }
    return a;
}

static uint64_t low_bits(uint64_t value, int count)
{
    return count < 64 ? value & ((UINT64_C(1) << count) - 1) : value;
}

static bool is_nan(ferry_dtype dtype, uint64_t bits)
{
    const anatomy a = anatomy_of(dtype);
    return a.mantissa > 0 && (bits & ~a.sign) >= a.special + (dtype != FERRY_F8_E4M3FN);
}

long double model_decode(ferry_dtype dtype, uint64_t bits)
{
    const anatomy a = anatomy_of(dtype);
    const bool has_sign = (bits & a.sign) != 0;
    if (dtype == FERRY_BOOL)
        return bits != 0;
    if (a.mantissa == 0)
        return (long double)bits - (a.is_signed && has_sign ? ldexpl(1, a.bits) : 0);

    const int exponent = (int)((bits & ~a.sign) >> a.mantissa);
    const long double digits =
        (long double)low_bits(bits, a.mantissa) + (exponent > 0 ? ldexpl(1, a.mantissa) : 0);
    const long double size =
        (bits & ~a.sign) >= a.special
            ? INFINITY
            : ldexpl(digits, (exponent > 0 ? exponent : 1) - a.bias - a.mantissa);
    return has_sign ? -size : size;
}

/* `payload` is aligned to the top. */
static uint64_t encode_nan(ferry_dtype dtype, bool has_sign, uint64_t payload)
{
    const anatomy a = anatomy_of(dtype);
    if (a.mantissa == 0)
        return dtype == FERRY_BOOL;
    return (has_sign ? a.sign : 0) | a.special | (payload | UINT64_C(1) << 63) >> (64 - a.mantissa);
}

uint64_t model_encode(ferry_dtype dtype, long double value)
{
    const anatomy a = anatomy_of(dtype);
    if (isnan(value))
        return encode_nan(dtype, false, 0);
    if (dtype == FERRY_BOOL)
        return value != 0;
    if (a.mantissa == 0) {
        const long double most = ldexpl(1, a.bits - a.is_signed) - 1;
        const long double whole = fminl(fmaxl(truncl(value), a.is_signed ? -most - 1 : 0), most);
        return low_bits(whole < 0 ? (uint64_t)(int64_t)whole : (uint64_t)whole, a.bits);
    }

    const uint64_t sign = signbit(value) ? a.sign : 0;
    const int magnitude = value != 0 && !isinf(value) ? ilogbl(value) : -a.bias;
    if (isinf(value) || magnitude > a.bias + 1)
        return sign | a.special;
    const int exponent = magnitude + a.bias > 0 ? magnitude + a.bias : 1;
    const uint64_t digits = (uint64_t)rintl(ldexpl(fabsl(value), a.mantissa + a.bias - exponent));
    return sign | ferry_min(((uint64_t)(exponent - 1) << a.mantissa) + digits, a.special);
}

static bool is_wide(ferry_dtype dtype)
{
    return ferry_dtype_bits(dtype) >= 32 && dtype != FERRY_F32;
}

static long double scale(long double value, const ferry_affine *affine, bool in_doubles)
{
    if (in_doubles) {
        volatile const double product = (double)value * affine->scale;
        return product + affine->bias;
    }
    volatile const float product = (float)value * (float)affine->scale;
    return product + (float)affine->bias;
}

uint64_t model_cast(ferry_dtype to, ferry_dtype from, uint64_t bits, const ferry_affine *affine)
{
    if (to == from && affine == NULL)
        return bits;
    const anatomy a = anatomy_of(from);
    if (is_nan(from, bits))
        return affine != NULL ? encode_nan(to, false, 0)
                              : encode_nan(to, (bits & a.sign) != 0,
                                           from == FERRY_F8_E4M3FN ? 0 : bits << (64 - a.mantissa));
    const long double value = model_decode(from, bits);
    if (affine != NULL)
        return model_encode(to, scale(value, affine, is_wide(to) || is_wide(from)));
    if (a.mantissa == 0 && anatomy_of(to).mantissa == 0 && to != FERRY_BOOL)
        return low_bits(value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value,
                        ferry_dtype_bits(to));
    return model_encode(to, value);
}
