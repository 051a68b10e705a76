/* Dividing by multiplying, for numbers below 2^31. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_DIVISOR_H
#define FERRY_BACKEND_CUDA_DIVISOR_H

#include <stdint.h>

typedef struct ferry_divisor {
    uint32_t value;
    uint32_t multiplier;
    uint32_t shift;
} ferry_divisor;

#ifdef __CUDACC__

/* Gives the remainder, and leaves the quotient in `number`. */
static __device__ __forceinline__ uint32_t ferry_take_digit(uint32_t &number,
                                                            const ferry_divisor &divisor)
{
    const uint32_t quotient = (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
    const uint32_t remainder = number - quotient * divisor.value;
    number = quotient;
    return remainder;
}

#else

/* The multiplier is 2^(32 + shift) / value, rounded up, less its 33rd bit. */
static inline ferry_divisor ferry_divisor_of(int64_t value)
{
    uint32_t shift = 0;
    while (INT64_C(1) << shift < value)
        shift++;
    const uint64_t multiplier = (UINT64_C(1) << (32 + shift)) / (uint64_t)value + 1;
    return (ferry_divisor){(uint32_t)value, (uint32_t)multiplier, shift};
}

#endif

#endif
