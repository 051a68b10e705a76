/*
 * Coding one value, in the arithmetic that docs/compression.md lays down. The host's loops and the
 * CUDA kernels share this. A file that includes it is for one FERRY_WORD_BITS, 32 or 64.
 */
#ifndef FERRY_KERNELS_QUANTIZER_CODER_H
#define FERRY_KERNELS_QUANTIZER_CODER_H

#include <float.h>
#include <math.h>

#include "kernels/quantizer/columns.h"

#if FERRY_WORD_BITS == 64
typedef double real;
typedef uint64_t word;
#define REAL_MAX DBL_MAX
#define REAL_WHOLE 0x1p52    /* its last place is 1 */
#define REAL_SHRINK 0x1p-560 /* after which no sum of squares overflows */
#define real_abs fabs
#define real_trunc trunc
#define real_of ferry_double_of
#define bits_of ferry_bits_of_double
#else
typedef float real;
typedef uint32_t word;
#define REAL_MAX FLT_MAX
#define REAL_WHOLE 0x1p23F
#define REAL_SHRINK 0x1p-80F
#define real_abs fabsf
#define real_trunc truncf
#define real_of ferry_float_of
#define bits_of ferry_bits_of_float
#endif

/* The loops are compiled once for each coding, so that they have no branch on it. */
typedef enum coding {
    CODING_SIGN,   /* one bit */
    CODING_LEVELS, /* several */
    CODING_RAW,    /* a whole word */
} coding;

FERRY_INLINE coding coding_of(int bits)
{
    return bits == 1 ? CODING_SIGN : bits < FERRY_WORD_BITS ? CODING_LEVELS : CODING_RAW;
}

FERRY_INLINE word top_code(int bits)
{
    return ~(word)0 >> (FERRY_WORD_BITS - bits);
}

/* The constants for coding one column, which follow from its stored range. */
typedef struct coder {
    real lower;
    real upper;
    real step;
    real scale;
    real top;
    real threshold;
} coder;

FERRY_INLINE coder coder_of(const ferry_columns *c, real lower, real upper)
{
    const real top = (real)top_code(c->bits);
    const real steps = c->bits == 1 ? 2 : top;
    const real width = upper - lower;
    const bool is_flat = width < 1e-36F;
    const coder made = {lower,
                        upper,
                        is_flat ? 0 : width / steps,
                        is_flat ? 0 : steps / width,
                        top,
                        c->statistic == FERRY_SIDES ? 0 : (real)0.5 * (upper + lower)};
    return made;
}

/*
 * Whether the column has a value that is not finite. Its codes are then zeros, and its residual is
 * kept.
 */
FERRY_INLINE bool has_non_finite(const coder *k, coding how)
{
    return how != CODING_RAW && isnan(k->lower);
}

FERRY_INLINE real finite_or_zero(real value)
{
    return real_abs(value) <= REAL_MAX ? value : 0;
}

FERRY_INLINE real value_of_level(const coder *k, real level)
{
    return (level + (real)0.5) * k->step + k->lower;
}

/* Codes become levels and back by way of their bits, which every instruction set does quickly. */
FERRY_INLINE real decode(const coder *k, coding how, word code)
{
    if (how == CODING_RAW)
        return real_of(code);
    return value_of_level(k, real_of(code | bits_of(REAL_WHOLE)) - REAL_WHOLE);
}

/*
 * A level may lie past the greatest float16 although the value that it stands for did not. So a
 * value overflows only if it is more than a step past, as a sum of gradients must. If the call
 * saturates, no value overflows.
 */
FERRY_INLINE real fit_float16(const coder *k, coding how, real scale, bool saturates, real value)
{
    const real greatest = 65504;
    const real excess = real_abs(value) - greatest;
    const real allowed = saturates ? REAL_MAX : how != CODING_RAW ? real_abs(k->step * scale) : 0;
    return excess > 0 && excess <= allowed ? (value < 0 ? -greatest : greatest) : value;
}

FERRY_INLINE real decode_scaled(const coder *k, coding how, word code, real scale, bool is_float16,
                                bool saturates)
{
    const real value = decode(k, how, code) * scale;
    return is_float16 ? fit_float16(k, how, scale, saturates, value) : value;
}

FERRY_INLINE word encode(const coder *k, coding how, real value, real *residual)
{
    if (how == CODING_RAW) {
        *residual = 0;
        return bits_of(value);
    }
    if (how == CODING_SIGN) {
        /* Both levels may be on the far side of zero from a huge value, which must not overflow. */
        const bool is_high = value >= k->threshold;
        const real rest = value - (is_high ? value_of_level(k, 1) : value_of_level(k, 0));
        const real raised = rest > -REAL_MAX ? rest : -REAL_MAX;
        *residual = raised < REAL_MAX ? raised : REAL_MAX;
        return is_high;
    }
    const real inside = real_trunc((value - k->lower) * k->scale);
    const real capped = value >= k->upper ? k->top : inside;
    const real level = value <= k->lower ? 0 : capped;
    *residual = value - value_of_level(k, level);
    return bits_of(level + REAL_WHOLE) ^ bits_of(REAL_WHOLE);
}

#endif
