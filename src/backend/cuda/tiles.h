/* The argument of the kernels that permute through shared memory. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_TILES_H
#define FERRY_BACKEND_CUDA_TILES_H

#include "backend/cuda/divisor.h"

enum {
    FERRY_TILE_THREADS = 256,
    FERRY_TILE_VECTOR_BYTES = 16,
    FERRY_TILE_AXES = 13, /* each is at least 2 long */
    FERRY_GRID_AXES = 30,
};

/* How many loads, and also how many stores, each thread makes in a tile. */
#define FERRY_TILE_ACCESSES(element_bytes, is_vectorised)                                          \
    ((is_vectorised) ? ((element_bytes) == 1 ? 2 : 4) : 8)

typedef struct ferry_tile_axis {
    ferry_divisor extent;
    int32_t stride; /* in global memory */
    uint32_t place; /* the stride in shared memory, which has the source's order */
} ferry_tile_axis;

/*
 * An axis of the grid of tiles. The last tile is moved back until it fits, so it overlaps the one
 * before.
 */
typedef struct ferry_grid_axis {
    int64_t dst_stride;
    int64_t src_stride;
    ferry_divisor count;
    uint32_t extent;
    uint32_t last_start;
} ferry_grid_axis;

/*
 * Avoids bank conflicts. An offset in shared memory is shifted right by each of these, and the
 * results are XORed into the bits that choose the banks for its 16 bytes.
 */
typedef struct ferry_swizzle {
    uint32_t shifts[3];
} ferry_swizzle;

#define FERRY_SWIZZLE(place, s)                                                                    \
    ((place) ^                                                                                     \
     (((place) >> (s).shifts[0] ^ (place) >> (s).shifts[1] ^ (place) >> (s).shifts[2]) & 0x70))

/* Strides count bytes. */
typedef struct ferry_tiles {
    uint64_t dst;
    uint64_t src;
    uint32_t tile_count;
    uint32_t tile_elements;
    ferry_swizzle swizzle;
    int tile_rank;
    int grid_rank;
    ferry_tile_axis reads[FERRY_TILE_AXES];  /* in the source's order */
    ferry_tile_axis writes[FERRY_TILE_AXES]; /* in the destination's */
    ferry_grid_axis grid[FERRY_GRID_AXES];
} ferry_tiles;

#endif
