/* The quantizer's kernels, for the FERRY_WORD_BITS of the file that includes this. */
#include "backend/cuda/quantize_parts.cuh"

#include "backend/cuda/quantize_tiles.cuh"
#include "backend/cuda/quantize_words.cuh"

#define KERNEL(body, stored, suffix, is_aligned, ...)                                              \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                      \
        ferry_##body##_##suffix(const __grid_constant__ ferry_column_launch l)                     \
    {                                                                                              \
        body<stored, is_aligned>(l);                                                               \
    }

/* With four blocks on each processor, a column of 2^24 values at 1 bit runs as one wave. */
#define KERNELS(stored, suffix, is_aligned)                                                        \
    KERNEL(quantize_tile, stored, suffix, is_aligned, FERRY_TILE_MOST_THREADS)                     \
    KERNEL(unquantize_tile, stored, suffix, is_aligned, FERRY_TILE_MOST_THREADS)                   \
    KERNEL(tally_words, stored, suffix, is_aligned, FERRY_TALL_THREADS, is_aligned ? 4 : 2)        \
    KERNEL(encode_words, stored, suffix, is_aligned, FERRY_TALL_THREADS, is_aligned ? 4 : 2)       \
    KERNEL(decode_words, stored, suffix, is_aligned, FERRY_TALL_THREADS)

#define SETTLING_KERNEL(suffix)                                                                    \
    extern "C" __global__ void __launch_bounds__(FERRY_TALL_THREADS)                               \
        ferry_settle_column_##suffix(const __grid_constant__ ferry_column_launch l)                \
    {                                                                                              \
        settle_column(l);                                                                          \
    }
