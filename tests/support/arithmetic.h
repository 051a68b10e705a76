/* A naive model of casts, in long double, which holds every value of every dtype exactly. */
#ifndef TESTS_ARITHMETIC_H
#define TESTS_ARITHMETIC_H

#include "support/harness.h"
#include "tensor/affine.h"

enum {
    CASTING_DTYPES = 15
};

extern const ferry_dtype casting_dtypes[CASTING_DTYPES];

/* Elements are the low bits of a number. `affine` may be NULL. */
uint64_t model_cast(ferry_dtype to, ferry_dtype from, uint64_t bits, const ferry_affine *affine);

/* The element that a cast of `value` gives. */
uint64_t model_encode(ferry_dtype dtype, long double value);

/* Of an element that is not a NaN. */
long double model_decode(ferry_dtype dtype, uint64_t bits);

#endif
