/* The argument of the kernel that copies rows by index. Shared with CUDA code. */
#ifndef FERRY_BACKEND_ROW_COPY_H
#define FERRY_BACKEND_ROW_COPY_H

#include <stdbool.h>
#include <stdint.h>

enum {
    /* Addresses, strides and the size of a row must be multiples of this. */
    FERRY_ROW_ALIGNMENT = 4,
    FERRY_ROW_THREADS = 1024,
    FERRY_ROW_WORDS_PER_THREAD = 4,
};

/* Row i of the copy is at `base + stride * index[i]`, or with no index at `base + stride * i`. */
typedef struct ferry_row_end {
    uint64_t base;
    int64_t stride;
    const int64_t *index; /* pinned, and read when the kernel runs; it has been checked */
} ferry_row_end;

typedef struct ferry_row_copy {
    ferry_row_end dst;
    ferry_row_end src;
    uint64_t count;
    uint64_t row_bytes;
    bool crosses_link; /* one end is pinned host memory */
} ferry_row_copy;

#endif
