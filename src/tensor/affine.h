/* One channel's scale and bias. Shared with CUDA code. */
#ifndef FERRY_TENSOR_AFFINE_H
#define FERRY_TENSOR_AFFINE_H

typedef struct ferry_affine {
    double scale;
    double bias;
} ferry_affine;

#endif
