/* The argument of the kernels of packing.cu and hash.cu. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_PACKING_H
#define FERRY_BACKEND_CUDA_PACKING_H

#include "kernels/packing/segment.h"

enum {
    FERRY_PACKING_THREADS = FERRY_BLOCK_VALUES / FERRY_SAMPLE_STEP,
    FERRY_HASH_THREADS = 1024,
    FERRY_SEGMENTS_IN_LAUNCH = 120, /* a kernel's arguments may take 4 KiB */
};

/* To pack, a segment gets FERRY_MOST_BLOCKS blocks of threads. Those beyond its end do nothing. */
typedef struct ferry_segment_launch {
    ferry_segment segments[FERRY_SEGMENTS_IN_LAUNCH];
    uint64_t key; /* for hashing */
} ferry_segment_launch;

#endif
