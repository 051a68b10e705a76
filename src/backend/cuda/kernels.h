/* Loading and launching the kernels that the build embeds. */
#ifndef FERRY_BACKEND_CUDA_KERNELS_H
#define FERRY_BACKEND_CUDA_KERNELS_H

#include "backend/cuda/context.h"

/* The back end's entries that run kernels, as described in backend.h. */
ferry_status ferry_cuda_load_kernels(ferry_device *device, ferry_error *err);
ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err);
ferry_status ferry_cuda_copy_rows(ferry_device *device, ferry_stream stream,
                                  const ferry_row_copy *copy, ferry_error *err);
ferry_status ferry_cuda_convert(ferry_device *device, ferry_stream stream, const ferry_box *box,
                                ferry_error *err);
ferry_status ferry_cuda_decode(ferry_device *device, ferry_stream stream, const ferry_decoding *d,
                               ferry_error *err);
ferry_status ferry_cuda_code_segments(ferry_device *device, ferry_stream stream,
                                      ferry_segment_step step, const ferry_segment *segments,
                                      size_t count, ferry_error *err);
ferry_status ferry_cuda_hash_segments(ferry_device *device, ferry_stream stream,
                                      const ferry_segment *segments, size_t count, uint64_t key,
                                      ferry_error *err);
ferry_status ferry_cuda_code_columns(ferry_device *device, ferry_stream stream,
                                     const ferry_columns *columns, uint64_t workspace,
                                     ferry_error *err);
size_t ferry_cuda_columns_workspace(ferry_device *device, const ferry_columns *columns);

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
    FERRY_KERNEL_ROWS,
    FERRY_KERNEL_DECODE,
    FERRY_KERNEL_NARROW_STRIPS,
    FERRY_KERNEL_WIDE_STRIPS,
    FERRY_KERNEL_TILES,                                    /* plus log2 of the element's bytes */
    FERRY_KERNEL_VECTOR_TILES = FERRY_KERNEL_TILES + 4,    /* plus log2 of the element's bytes */
    FERRY_KERNEL_SEGMENTS = FERRY_KERNEL_VECTOR_TILES + 5, /* plus the ferry_segment_step */
    FERRY_KERNEL_HASH = FERRY_KERNEL_SEGMENTS + 3,
    /*
     * A set of ferry_column_kernel for each kind of value: 2 bytes, 2 aligned, 4, 4 aligned, and 8.
     */
    FERRY_KERNEL_COLUMNS,
    FERRY_KERNEL_COUNT = FERRY_KERNEL_COLUMNS + 5 * FERRY_COLUMN_KERNELS,
} ferry_kernel;

/* The most `shared_bytes` that FERRY_QUANTIZE_TILE can have. */
int ferry_cuda_most_tile_bytes(const ferry_device *device);

/* Every kernel has one parameter, whose value is read from `argument` during the call. */
ferry_status ferry_cuda_launch(ferry_device *device, ferry_stream stream, ferry_kernel kernel,
                               unsigned blocks, unsigned threads, unsigned shared_bytes,
                               void *argument, ferry_error *err);

enum {
    FERRY_LAUNCH_MAX_ELEMENTS = 1 << 29
};

/* Converts any box that is in the destination's order and has at most FERRY_LAUNCH_MAX_ELEMENTS. */
ferry_status ferry_cuda_convert_strips(ferry_device *device, ferry_stream stream,
                                       const ferry_box *box, ferry_error *err);

/* Takes the same boxes, if they are raw. Leaves `*has_run` false if tiles do not suit the box. */
ferry_status ferry_cuda_permute_tiles(ferry_device *device, ferry_stream stream,
                                      const ferry_box *box, bool *has_run, ferry_error *err);

#endif
