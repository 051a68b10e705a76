/* The argument of the kernel that decodes blocks. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_DECODE_H
#define FERRY_BACKEND_CUDA_DECODE_H

#include "backend/cuda/divisor.h"
#include "tensor/scheme.h"

enum {
    FERRY_DECODE_THREADS = 256
};

typedef struct ferry_decode_axis {
    int64_t dst_stride;
    uint32_t src_stride; /* in values */
    ferry_divisor size;
} ferry_decode_axis;

/* A thread takes one strip: FERRY_DECODE_STRIP consecutive values of one block. */
typedef struct ferry_decode_launch {
    ferry_scheme scheme;
    uint64_t codes;
    uint64_t scales;
    uint64_t dst; /* of the first block's first value */
    int64_t value_stride;
    ferry_dtype dtype;
    bool is_aligned; /* whether each value is aligned to its own size */
    uint32_t strip_count;
    /* Of the values in each row of blocks, those from `first_kept` to before `end_kept` are
     * written. */
    uint32_t first_kept;
    uint32_t end_kept;
    int rank;
    int row_axis; /* which of the axes counts the strips of a row */
    ferry_decode_axis axes[FERRY_MAX_RANK];
} ferry_decode_launch;

#endif
