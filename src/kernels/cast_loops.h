/*
 * The loops of casts, for the file of each instruction set to compile with its own flags. That file
 * first defines widen_halves() and round_to_halves(), which convert as many of the first float16
 * values as its vectors can, and return that count.
 */
#ifndef FERRY_KERNELS_CAST_LOOPS_H
#define FERRY_KERNELS_CAST_LOOPS_H

#include "kernels/element.h"
#include "kernels/loops.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
#define MAP_FROM(first, To, From, result)                                                          \
    for (size_t i = (first); i < count; i++) {                                                     \
        From x;                                                                                    \
        memcpy(&x, src + i * sizeof(x), sizeof(x));                                                \
        const To y = (To)(result);                                                                 \
        memcpy(dst + i * sizeof(y), &y, sizeof(y));                                                \
    }

#define LOOP(name, first, To, From, result)                                                        \
    static void name(char *restrict dst, const char *restrict src, size_t count)                   \
    {                                                                                              \
        MAP_FROM(first, To, From, result)                                                          \
    }

#define SCALE_LOOP(name, Value, apply)                                                             \
    static void name(char *restrict dst, const char *restrict src, size_t count,                   \
                     const ferry_affine *affines, bool is_per_value)                               \
    {                                                                                              \
        const Value scale = (Value)affines->scale;                                                 \
        const Value bias = (Value)affines->bias;                                                   \
        if (is_per_value)                                                                          \
            MAP_FROM(0, Value, Value, apply(x, (Value)affines[i].scale, (Value)affines[i].bias))   \
        else                                                                                       \
            MAP_FROM(0, Value, Value, apply(x, scale, bias))                                       \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#define INTEGER_LOOPS(dtype, Bits)                                                                 \
    LOOP(dtype##_to_integers, 0, uint64_t, Bits, ferry_integer_from(dtype, x))                     \
    LOOP(dtype##_from_integers, 0, Bits, uint64_t, ferry_integer_to(dtype, x))

#define FLOAT_LOOPS(dtype, Bits)                                                                   \
    LOOP(dtype##_to_floats, (dtype) == FERRY_F16 ? widen_halves(dst, src, count) : 0, float, Bits, \
         ferry_float_from(dtype, x))                                                               \
    LOOP(dtype##_from_floats, (dtype) == FERRY_F16 ? round_to_halves(dst, src, count) : 0, Bits,   \
         float, ferry_float_to(dtype, x))

#define DOUBLE_LOOPS(dtype, Bits)                                                                  \
    LOOP(dtype##_to_doubles, 0, double, Bits, ferry_double_from(dtype, x, false))                  \
    LOOP(dtype##_to_odd_doubles, 0, double, Bits, ferry_double_from(dtype, x, true))               \
    LOOP(dtype##_from_doubles, 0, Bits, double, ferry_double_to(dtype, x))

FERRY_INTEGRAL_DTYPES(INTEGER_LOOPS)
FERRY_NARROW_DTYPES(FLOAT_LOOPS)
FERRY_WIDE_DTYPES(DOUBLE_LOOPS)
LOOP(floats_to_doubles, 0, double, float, ferry_double_from_float(x))
LOOP(doubles_to_floats, 0, float, double, ferry_double_to_float(x, false))
LOOP(doubles_to_odd_floats, 0, float, double, ferry_double_to_float(x, true))
SCALE_LOOP(scale_floats, float, ferry_scale_float)
SCALE_LOOP(scale_doubles, double, ferry_scale_double)

#define INTEGER_ENTRIES(dtype, Bits)                                                               \
    .to_integers[dtype] = dtype##_to_integers, .from_integers[dtype] = dtype##_from_integers,
#define FLOAT_ENTRIES(dtype, Bits)                                                                 \
    .to_floats[dtype] = dtype##_to_floats, .from_floats[dtype] = dtype##_from_floats,
#define DOUBLE_ENTRIES(dtype, Bits)                                                                \
    .to_doubles[dtype] = dtype##_to_doubles, .to_odd_doubles[dtype] = dtype##_to_odd_doubles,      \
    .from_doubles[dtype] = dtype##_from_doubles,

/* For the initialiser of a ferry_loops. */
#define CAST_ENTRIES                                                                               \
    FERRY_INTEGRAL_DTYPES(INTEGER_ENTRIES)                                                         \
    FERRY_NARROW_DTYPES(FLOAT_ENTRIES)                                                             \
    FERRY_WIDE_DTYPES(DOUBLE_ENTRIES).floats_to_doubles = floats_to_doubles,                       \
    .doubles_to_floats = doubles_to_floats, .doubles_to_odd_floats = doubles_to_odd_floats,        \
    .scale_floats = scale_floats, .scale_doubles = scale_doubles

#endif
