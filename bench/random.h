/* Random data, since zeros hide mistakes and can move faster than real values. */
#ifndef BENCH_RANDOM_H
#define BENCH_RANDOM_H

#include <stddef.h>
#include <stdint.h>

void bench_randomise(void *memory, size_t bytes, uint64_t seed);

/* Roughly normal, with a mean of 0 and a deviation of 1. */
void bench_randomise_floats(float *values, size_t count, uint64_t seed);

#endif
