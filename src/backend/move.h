/* One row of the table that the scatter and gather kernel works from. Shared with CUDA code. */
#ifndef FERRY_BACKEND_MOVE_H
#define FERRY_BACKEND_MOVE_H

#include <stdint.h>

enum {
    FERRY_MOVE_MAX_BYTES = 16384,
    FERRY_MOVE_THREADS = 256,
};

/* Padded to 32 bytes, so that a row crosses the link in one read. */
typedef struct ferry_move {
    uint64_t dst;
    uint64_t src;
    uint64_t bytes;
    uint64_t padding;
} ferry_move;

#endif
