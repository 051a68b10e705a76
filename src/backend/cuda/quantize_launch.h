/* What quantize.c and the quantizer's kernels agree on. */
#ifndef FERRY_BACKEND_CUDA_QUANTIZE_LAUNCH_H
#define FERRY_BACKEND_CUDA_QUANTIZE_LAUNCH_H

#include "backend/cuda/divisor.h"
#include "kernels/quantizer/columns.h"

enum {
    FERRY_QUAD = 4, /* values or words that a thread handles together */
    FERRY_TILE_MOST_COLUMNS = 128,
    FERRY_TILE_MOST_THREADS = 1024,
    FERRY_TILE_OTHER_BYTES = 7 << 10, /* of shared memory, for everything but the values */
    FERRY_TALL_THREADS = 256,
};

typedef struct ferry_column_launch {
    ferry_columns columns;
    bool is_aligned; /* each quad is one aligned access, and either whole or absent */

    /* For tiles, which are whole columns in shared memory: */
    uint32_t tile_columns;
    uint32_t column_threads; /* a power of two */
    ferry_divisor words;

    /* For columns whose words are divided among threads: */
    int64_t quads;          /* of words in each column */
    uint32_t column_blocks; /* blocks for each column, when quantizing; each makes a tally */
    ferry_statistic statistic;
    uint64_t tallies;
} ferry_column_launch;

/* A gap after every 32 values lets threads that are 4 or 32 values apart use different banks. */
FERRY_INLINE uint32_t ferry_tile_place(uint32_t index)
{
    return index + index / 32;
}

#endif
