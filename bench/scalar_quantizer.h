/* The quantizer's format as plain loops, one value at a time: the baseline on the CPU. */
#ifndef BENCH_SCALAR_QUANTIZER_H
#define BENCH_SCALAR_QUANTIZER_H

#include <stddef.h>

/* float32, CNTK's ranges, 1 to 16 bits, with the residual in place. */
void bench_scalar_quantize(const float *values, float *residual, void *packed, size_t rows,
                           size_t columns, unsigned bits);

#endif
