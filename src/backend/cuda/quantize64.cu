#define FERRY_WORD_BITS 64
#include "backend/cuda/quantize_kernels.cuh"

/* Scalar accesses of doubles are wide enough. */
KERNELS(real, 8, false)
SETTLING_KERNEL(8)
