/* The innermost loops of conversions, as one table for each instruction set. */
#ifndef FERRY_KERNELS_LOOPS_H
#define FERRY_KERNELS_LOOPS_H

#include <tensorferry/view.h>

#include "base/isa.h"
#include "tensor/affine.h"

enum {
    FERRY_CASTING_DTYPES = FERRY_F8_E5M2 + 1
};

/* `dst` and `src` need not be aligned, and must not overlap. */
typedef void ferry_cast_loop(char *restrict dst, const char *restrict src, size_t count);

/* `affines` has an entry for each value if `is_per_value`, and otherwise one for all values. */
typedef void ferry_scale_loop(char *restrict dst, const char *restrict src, size_t count,
                              const ferry_affine *affines, bool is_per_value);

/* Column i of `src` becomes row i of `dst`. */
typedef struct ferry_transposition {
    char *dst;
    const char *src;
    int64_t dst_pitch;
    int64_t src_pitch;
    int64_t rows;    /* of `dst`: a multiple of the elements in 16 bytes */
    int64_t columns; /* a multiple of the elements in a vector */
} ferry_transposition;

typedef struct ferry_loops {
    /* By dtype, into each intermediate type of element.h and out of it: */
    ferry_cast_loop *to_integers[FERRY_CASTING_DTYPES];
    ferry_cast_loop *from_integers[FERRY_CASTING_DTYPES];
    ferry_cast_loop *to_floats[FERRY_CASTING_DTYPES];
    ferry_cast_loop *from_floats[FERRY_CASTING_DTYPES];
    ferry_cast_loop *to_doubles[FERRY_CASTING_DTYPES];
    ferry_cast_loop *to_odd_doubles[FERRY_CASTING_DTYPES]; /* rounding to odd */
    ferry_cast_loop *from_doubles[FERRY_CASTING_DTYPES];
    ferry_cast_loop *floats_to_doubles;
    ferry_cast_loop *doubles_to_floats;
    ferry_cast_loop *doubles_to_odd_floats;
    ferry_scale_loop *scale_floats;
    ferry_scale_loop *scale_doubles;

    int64_t vector_bytes; /* 0 if there is no `transpose` */
    void (*transpose)(const ferry_transposition *t, int64_t element_bytes); /* 1, 2, 4 or 8 */
} ferry_loops;

extern const ferry_loops ferry_portable_loops;
extern const ferry_loops ferry_avx2_loops;
extern const ferry_loops ferry_avx512_loops;
extern const ferry_loops ferry_neon_loops;

static inline const ferry_loops *ferry_loops_for(ferry_isa isa)
{
#if defined(__x86_64__)
    if (isa != FERRY_ISA_PORTABLE)
        return isa == FERRY_ISA_AVX2 ? &ferry_avx2_loops : &ferry_avx512_loops;
#elif defined(__aarch64__)
    if (isa == FERRY_ISA_NEON)
        return &ferry_neon_loops;
#endif
    (void)isa;
    return &ferry_portable_loops;
}

#endif
