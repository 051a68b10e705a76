/*
 * Casting one element. The host's loops and the CUDA kernel share this code, and so give the same
 * bits. It has no branches once the dtype is a constant, so that compilers vectorise it.
 *
 * An element is read into an intermediate type that holds it exactly, and written from there. Where
 * two roundings cannot be avoided, the first rounds to odd. The second then gives the same result
 * as a single rounding would.
 */
#ifndef FERRY_KERNELS_ELEMENT_H
#define FERRY_KERNELS_ELEMENT_H

#include <string.h>

#include <tensorferry/view.h>

#ifdef __CUDACC__
#define FERRY_INLINE static __host__ __device__ __forceinline__
#else
#define FERRY_INLINE static inline __attribute__((always_inline))
#endif

/* X(dtype, the unsigned type of its size). Narrow dtypes fit a float exactly; wide ones do not. */
#define FERRY_NARROW_DTYPES(X)                                                                     \
    X(FERRY_BOOL, uint8_t)                                                                         \
    X(FERRY_U8, uint8_t)                                                                           \
    X(FERRY_I8, uint8_t)                                                                           \
    X(FERRY_U16, uint16_t)                                                                         \
    X(FERRY_I16, uint16_t)                                                                         \
    X(FERRY_F8_E4M3FN, uint8_t)                                                                    \
    X(FERRY_F8_E5M2, uint8_t)                                                                      \
    X(FERRY_F16, uint16_t)                                                                         \
    X(FERRY_BF16, uint16_t)                                                                        \
    X(FERRY_F32, uint32_t)

#define FERRY_WIDE_DTYPES(X)                                                                       \
    X(FERRY_U32, uint32_t)                                                                         \
    X(FERRY_I32, uint32_t)                                                                         \
    X(FERRY_U64, uint64_t)                                                                         \
    X(FERRY_I64, uint64_t)                                                                         \
    X(FERRY_F64, uint64_t)

#define FERRY_INTEGRAL_DTYPES(X)                                                                   \
    X(FERRY_BOOL, uint8_t)                                                                         \
    X(FERRY_U8, uint8_t)                                                                           \
    X(FERRY_I8, uint8_t)                                                                           \
    X(FERRY_U16, uint16_t)                                                                         \
    X(FERRY_I16, uint16_t)                                                                         \
    X(FERRY_U32, uint32_t)                                                                         \
    X(FERRY_I32, uint32_t)                                                                         \
    X(FERRY_U64, uint64_t)                                                                         \
    X(FERRY_I64, uint64_t)

/* The intermediate type of a cast. */
typedef enum ferry_via {
    FERRY_VIA_NONE, /* the bits are kept */
    FERRY_VIA_INTEGER,
    FERRY_VIA_FLOAT,
    FERRY_VIA_DOUBLE,
} ferry_via;

FERRY_INLINE bool ferry_is_wide(ferry_dtype dtype)
{
    return (dtype >= FERRY_U32 && dtype <= FERRY_I64) || dtype == FERRY_F64;
}

FERRY_INLINE ferry_via ferry_via_for(ferry_dtype to, ferry_dtype from, bool scales)
{
    if (!scales && to == from)
        return FERRY_VIA_NONE;
    if (!scales && to <= FERRY_BOOL && from <= FERRY_BOOL)
        return FERRY_VIA_INTEGER;
    return ferry_is_wide(to) || ferry_is_wide(from) ? FERRY_VIA_DOUBLE : FERRY_VIA_FLOAT;
}

/* ---- Bits ---- */

#define FERRY_FLOAT_SIGN UINT32_C(0x80000000)
#define FERRY_FLOAT_INFINITY UINT32_C(0x7f800000)
#define FERRY_FLOAT_NAN UINT32_C(0x7fc00000)
#define FERRY_DOUBLE_NAN UINT64_C(0x7ff8000000000000)

FERRY_INLINE float ferry_float_of(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

FERRY_INLINE uint32_t ferry_bits_of_float(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

FERRY_INLINE double ferry_double_of(uint64_t bits)
{
    double value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

FERRY_INLINE uint64_t ferry_bits_of_double(double value)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

FERRY_INLINE bool ferry_is_nan(uint32_t float_bits)
{
    return (int32_t)(float_bits & ~FERRY_FLOAT_SIGN) > (int32_t)FERRY_FLOAT_INFINITY;
}

/* ---- Via integers ---- */

FERRY_INLINE uint64_t ferry_integer_from(ferry_dtype dtype, uint64_t bits)
{
    switch (dtype) {
    case FERRY_BOOL:
        return bits != 0;
    case FERRY_I8:
        return (uint64_t)(int8_t)bits;
    case FERRY_I16:
        return (uint64_t)(int16_t)bits;
    case FERRY_I32:
        return (uint64_t)(int32_t)bits;
    default:
        return bits;
    }
}

FERRY_INLINE uint64_t ferry_integer_to(ferry_dtype dtype, uint64_t value)
{
    return dtype == FERRY_BOOL ? value != 0 : value;
}

/* ---- Via floats. A NaN keeps its sign and the top of its payload, and becomes quiet. ---- */

/*
 * Widens a float with `e` bits of exponent and `m` of mantissa. With `e` of 4 it has no infinity.
 */
FERRY_INLINE float ferry_widen_minifloat(uint32_t bits, int e, int m)
{
    const uint32_t bias = (1U << (e - 1)) - 1;
    const uint32_t all = (1U << (e + m)) - 1;
    const uint32_t first_special = e == 4 ? all : all >> m << m;
    const uint32_t code = bits & all;
    const float least = ferry_float_of((128 - bias - (uint32_t)m) << 23);
    const uint32_t subnormal = ferry_bits_of_float((float)(int32_t)code * least);
    const uint32_t normal = (code << (23 - m)) + ((127 - bias) << 23);
    const uint32_t special = e == 4                  ? FERRY_FLOAT_NAN
                             : code == first_special ? FERRY_FLOAT_INFINITY
                                                     : FERRY_FLOAT_NAN | code << (23 - m);
    const uint32_t finite = code >> m == 0 ? subnormal : normal;
    return ferry_float_of((code >= first_special ? special : finite) | bits >> (e + m) << 31);
}

FERRY_INLINE uint32_t ferry_round_to_minifloat(float value, int e, int m)
{
    const uint32_t bias = (1U << (e - 1)) - 1;
    const uint32_t all = (1U << (e + m)) - 1;
    const uint32_t too_large = e == 4 ? all : all >> m << m;
    const int dropped = 23 - m;
    const uint32_t bits = ferry_bits_of_float(value);
    const uint32_t size = bits & ~FERRY_FLOAT_SIGN;

    /* Adding a number whose last place is the least subnormal lets the hardware round. */
    const uint32_t anchor = (128 - bias + (uint32_t)dropped) << 23;
    const uint32_t subnormal =
        ferry_bits_of_float(ferry_float_of(size) + ferry_float_of(anchor)) - anchor;
    const uint32_t half = (1U << (dropped - 1)) - 1 + (size >> dropped & 1);
    const uint32_t rounded = (size - ((127 - bias) << 23) + half) >> dropped;
    const uint32_t normal = rounded < too_large ? rounded : too_large;
    const uint32_t nan = too_large | 1U << (m - 1) | (size >> dropped & all);
    const uint32_t number = size < (128 - bias) << 23 ? subnormal : normal;
    return (ferry_is_nan(bits) ? nan : number) | bits >> 31 << (e + m);
}

FERRY_INLINE uint32_t ferry_quieten(uint32_t float_bits)
{
    return ferry_is_nan(float_bits) ? float_bits | FERRY_FLOAT_NAN : float_bits;
}

FERRY_INLINE float ferry_float_from(ferry_dtype dtype, uint32_t bits)
{
    switch (dtype) {
    case FERRY_F8_E4M3FN:
        return ferry_widen_minifloat(bits, 4, 3);
    case FERRY_F8_E5M2:
        return ferry_widen_minifloat(bits, 5, 2);
    case FERRY_F16:
        return ferry_widen_minifloat(bits, 5, 10);
    case FERRY_BF16:
        return ferry_float_of(ferry_quieten(bits << 16));
    case FERRY_F32:
        return ferry_float_of(bits);
    default:
        return (float)(int32_t)ferry_integer_from(dtype, bits);
    }
}

FERRY_INLINE uint32_t ferry_saturate(float value, float least, float most)
{
    const float number = ferry_is_nan(ferry_bits_of_float(value)) ? 0.0F : value;
    const float raised = number > least ? number : least;
    return (uint32_t)(int32_t)(raised < most ? raised : most);
}

FERRY_INLINE uint32_t ferry_float_to(ferry_dtype dtype, float value)
{
    const uint32_t bits = ferry_bits_of_float(value);
    switch (dtype) {
    case FERRY_BOOL:
        return bits << 1 != 0;
    case FERRY_U8:
        return ferry_saturate(value, 0, UINT8_MAX);
    case FERRY_I8:
        return ferry_saturate(value, INT8_MIN, INT8_MAX);
    case FERRY_U16:
        return ferry_saturate(value, 0, UINT16_MAX);
    case FERRY_I16:
        return ferry_saturate(value, INT16_MIN, INT16_MAX);
    case FERRY_F8_E4M3FN:
        return ferry_round_to_minifloat(value, 4, 3);
    case FERRY_F8_E5M2:
        return ferry_round_to_minifloat(value, 5, 2);
    case FERRY_F16:
        return ferry_round_to_minifloat(value, 5, 10);
    case FERRY_BF16:
        return (ferry_is_nan(bits) ? bits | FERRY_FLOAT_NAN : bits + 0x7fff + (bits >> 16 & 1)) >>
               16;
    default:
        return bits;
    }
}

/*
 * Processors disagree on which NaN arithmetic gives, so every NaN result is replaced by one fixed
 * NaN. The multiplication and the addition are never fused.
 */
FERRY_INLINE float ferry_scale_float(float value, float scale, float bias)
{
    const uint32_t bits = ferry_bits_of_float(value * scale + bias);
    return ferry_float_of(ferry_is_nan(bits) ? FERRY_FLOAT_NAN : bits);
}

/* ---- Via doubles. Narrow dtypes become a double, and come back, by way of a float. ---- */

FERRY_INLINE bool ferry_is_double_nan(uint64_t bits)
{
    return bits << 1 > UINT64_C(0x7ff) << 53;
}

FERRY_INLINE double ferry_scale_double(double value, double scale, double bias)
{
    const uint64_t bits = ferry_bits_of_double(value * scale + bias);
    return ferry_double_of(ferry_is_double_nan(bits) ? FERRY_DOUBLE_NAN : bits);
}

FERRY_INLINE double ferry_double_from_float(float value)
{
    const uint64_t bits = ferry_bits_of_float(value);
    const uint64_t nan = bits >> 31 << 63 | FERRY_DOUBLE_NAN | (bits & ~FERRY_FLOAT_SIGN) << 29;
    return ferry_double_of(ferry_is_nan((uint32_t)bits) ? nan : ferry_bits_of_double(value));
}

FERRY_INLINE float ferry_double_to_float(double value, bool to_odd)
{
    const uint64_t bits = ferry_bits_of_double(value);
    const float nearest = (float)value;
    const uint64_t back = ferry_bits_of_double(nearest);
    const uint32_t odd = (ferry_bits_of_float(nearest) - (back > bits)) | (back != bits);
    const uint32_t nan =
        (uint32_t)(bits >> 63 << 31 | FERRY_FLOAT_NAN | (bits >> 29 & ~FERRY_FLOAT_SIGN));
    const uint32_t number = to_odd ? odd : ferry_bits_of_float(nearest);
    return ferry_float_of(ferry_is_double_nan(bits) ? nan : number);
}

/*
 * Rounds a large integer to odd: ORs the bits that a double may drop into the lowest that it keeps.
 */
FERRY_INLINE uint64_t ferry_make_sticky(uint64_t bits, bool is_large)
{
    const uint64_t low = 0x7ff;
    return is_large ? (bits | ((bits & low) + low)) & ~low : bits;
}

FERRY_INLINE double ferry_double_from(ferry_dtype dtype, uint64_t bits, bool to_odd)
{
    const uint64_t exact = UINT64_C(1) << 53;
    switch (dtype) {
    case FERRY_U32:
        return (double)(uint32_t)bits;
    case FERRY_I32:
        return (double)(int32_t)bits;
    case FERRY_U64:
        return (double)ferry_make_sticky(bits, to_odd & (bits > exact));
    case FERRY_I64:
        return (double)(int64_t)ferry_make_sticky(bits, to_odd & (bits + exact > 2 * exact));
    default:
        return ferry_double_of(bits);
    }
}

FERRY_INLINE uint64_t ferry_double_to(ferry_dtype dtype, double value)
{
    if (dtype == FERRY_F64)
        return ferry_bits_of_double(value);
    const bool is_signed = dtype == FERRY_I32 || dtype == FERRY_I64;
    const uint64_t most = (dtype >= FERRY_U64 ? UINT64_MAX : UINT32_MAX) >> is_signed;
    const double beyond = 2 * (double)((most >> 1) + 1);
    const double least = is_signed ? -beyond : 0;
    const double number = ferry_is_double_nan(ferry_bits_of_double(value)) ? 0 : value;
    const double raised = number > least ? number : least;
    const double fitting = raised < beyond ? raised : 0;
    const uint64_t whole = dtype == FERRY_U64 ? (uint64_t)fitting : (uint64_t)(int64_t)fitting;
    return raised < beyond ? whole : most;
}

/* ---- Packed elements ---- */

FERRY_INLINE uint8_t ferry_unpack(ferry_dtype dtype, unsigned byte, unsigned shift, int bits)
{
    const unsigned field = byte >> shift & ((1U << bits) - 1);
    const unsigned sign = dtype == FERRY_I8 ? 1U << (bits - 1) : 0;
    return (uint8_t)((field ^ sign) - sign);
}

FERRY_INLINE unsigned ferry_pack(ferry_dtype dtype, uint8_t element, int bits, bool saturates)
{
    const int mask = (1 << bits) - 1;
    const int least = dtype == FERRY_I8 ? ~(mask >> 1) : 0;
    const int value = dtype == FERRY_I8 ? (element ^ 0x80) - 0x80 : element;
    const int raised = value > least ? value : least;
    const int most = dtype == FERRY_BOOL ? 1 : least + mask;
    const int clamped = raised < most ? raised : most;
    return (unsigned)((saturates || dtype == FERRY_BOOL ? clamped : value) & mask);
}

#endif
