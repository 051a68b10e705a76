/* The argument of the kernels of packing.cu. Shared with CUDA code. */
#ifndef FERRY_BACKEND_CUDA_PACKING_H
#define FERRY_BACKEND_CUDA_PACKING_H

#include "kernels/packing/segment.h"

enum {
    FERRY_PACKING_THREADS = FERRY_BLOCK_VALUES / FERRY_SAMPLE_STEP,
    FERRY_SEGMENTS_IN_LAUNCH = 120, /* a kernel's arguments may take 4 KiB */
};

/* Each segment gets FERRY_MOST_BLOCKS blocks of threads, and those beyond its end do nothing. */
typedef struct ferry_segment_launch {
    ferry_segment segments[FERRY_SEGMENTS_IN_LAUNCH];
} ferry_segment_launch;

#endif
