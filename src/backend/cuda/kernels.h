/* The kernels that the build embeds. */
#ifndef FERRY_BACKEND_CUDA_KERNELS_H
#define FERRY_BACKEND_CUDA_KERNELS_H

#include "backend/cuda/operations.h"

typedef enum ferry_column_kernel {
    FERRY_QUANTIZE_TILE,
    FERRY_UNQUANTIZE_TILE,
    FERRY_TALLY_WORDS,
    FERRY_SETTLE_COLUMN,
    FERRY_ENCODE_WORDS,
    FERRY_DECODE_WORDS,
    FERRY_COLUMN_KERNELS,
} ferry_column_kernel;

typedef enum ferry_kernel {
    FERRY_KERNEL_MOVE,
    FERRY_KERNEL_NARROW_STRIPS,
    FERRY_KERNEL_WIDE_STRIPS,
    FERRY_KERNEL_TILES,                                    /* plus log2 of the element's bytes */
    FERRY_KERNEL_VECTOR_TILES = FERRY_KERNEL_TILES + 4,    /* likewise */
    FERRY_KERNEL_SEGMENTS = FERRY_KERNEL_VECTOR_TILES + 5, /* plus the step */
    /* All the column kernels for values of 2 bytes, 2 aligned, 4, 4 aligned, and 8. */
    FERRY_KERNEL_COLUMNS = FERRY_KERNEL_SEGMENTS + 3,
    FERRY_KERNEL_COUNT = FERRY_KERNEL_COLUMNS + 5 * FERRY_COLUMN_KERNELS,
} ferry_kernel;

typedef struct ferry_launch {
    ferry_kernel kernel;
    unsigned blocks;
    unsigned threads;
    void *argument; /* read during the call */
    unsigned shared_bytes;
} ferry_launch;

/* The most `shared_bytes` that FERRY_QUANTIZE_TILE can have. */
int ferry_cuda_tile_room(const ferry_device *device);

ferry_status ferry_cuda_launch(ferry_device *device, ferry_stream stream, ferry_launch launch,
                               ferry_error *err);

enum {
    FERRY_LAUNCH_MAX_ELEMENTS = 1 << 29
};

/* Both take a box in the destination's order, of no more elements than that. */
ferry_status ferry_cuda_convert_strips(ferry_device *device, ferry_stream stream,
                                       const ferry_box *box, ferry_error *err);

/* For a raw box. It leaves `*has_run` false if the box does not suit it. */
ferry_status ferry_cuda_permute_tiles(ferry_device *device, ferry_stream stream,
                                      const ferry_box *box, bool *has_run, ferry_error *err);

#endif
