#define FERRY_WORD_BITS 32
#include "backend/cuda/quantize_kernels.cuh"

KERNELS(half_bits, 2, false)
KERNELS(half_bits, 2_aligned, true)
KERNELS(real, 4, false)
KERNELS(real, 4_aligned, true)
SETTLING_KERNEL(4)
