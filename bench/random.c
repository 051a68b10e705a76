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
