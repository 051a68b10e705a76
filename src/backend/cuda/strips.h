/* The argument of the kernel that can convert any box. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_STRIPS_H
#define FERRY_BACKEND_CUDA_STRIPS_H

#include "backend/cuda/divisor.h"
#include "kernels/element.h"
#include "tensor/affine.h"

enum {
    FERRY_STRIP_THREADS = 256,
    FERRY_STRIP_ELEMENTS = 8,
    FERRY_STRIP_AXES = 31,
    FERRY_STRIP_CHANNELS = 128,
};

typedef struct ferry_strip_end {
    uint64_t base;
    int64_t offset;
    int64_t stride; /* along a row */
    ferry_dtype dtype;
    int bytes;
    int packed_bits;
    bool saturates;
    bool is_aligned; /* whether each element is aligned to its own size */
} ferry_strip_end;

typedef struct ferry_strip_axis {
    int64_t dst_stride;
    int64_t src_stride;
    int32_t channel_stride;
    ferry_divisor size;
} ferry_strip_axis;

/* A thread takes one strip: a few elements of one row, which are `spacing` apart. */
typedef struct ferry_strips {
    ferry_strip_end dst;
    ferry_strip_end src;
    uint64_t fill;
    bool is_fill;
    bool scales;
    ferry_via via;
    uint32_t strip_count;
    uint32_t row_length;
    uint32_t spacing; /* 1, or a warp's width */
    int32_t channel;
    int32_t channel_stride;
    int rank;
    int row_axis; /* which of the axes counts the strips of a row */
    ferry_strip_axis axes[FERRY_STRIP_AXES];
    ferry_affine affines[FERRY_STRIP_CHANNELS];
} ferry_strips;

#endif
