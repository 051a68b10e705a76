#include "bench/random.h"

#include <string.h>

static uint64_t mix(uint64_t value)
{
    value *= UINT64_C(0x9e3779b97f4a7c15);
    value ^= value >> 29;
    return value * UINT64_C(0xbf58476d1ce4e5b9);
}

void bench_randomise(void *memory, size_t bytes, uint64_t seed)
{
    uint64_t counter = mix(seed + 1);
    size_t at = 0;
    for (; at + sizeof(uint64_t) <= bytes; at += sizeof(uint64_t))
        memcpy((char *)memory + at, &(uint64_t){mix(counter++)}, sizeof(uint64_t));
    memcpy((char *)memory + at, &(uint64_t){mix(counter)}, bytes - at);
}

void bench_randomise_floats(float *values, size_t count, uint64_t seed)
{
    bench_randomise(values, count * sizeof(*values), seed);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, &values[i], sizeof(bits));
        values[i] = (float)((bits & 0x7ff) + (bits >> 11 & 0x7ff) + (bits >> 21)) / 1024 - 3;
    }
}
