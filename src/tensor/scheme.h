/* How the blocks of a quantized tensor become values. Shared with CUDA code. */
#ifndef FERRY_TENSOR_SCHEME_H
#define FERRY_TENSOR_SCHEME_H

#include <tensorferry/view.h>

#include "tensor/block_types.h"

enum {
    /* A GPU decodes this many values in each thread, and so needs blocks of at least as many. */
    FERRY_DECODE_STRIP = 8
};

/*
 * A block is consecutive values of one row. A block of ggml's holds its own scales. Any other is
 * small floats with one scale, which lies in a separate array.
 */
typedef struct ferry_scheme {
    ferry_dtype code_dtype; /* FERRY_U8 for ggml's blocks; otherwise a float of 8 or 4 bits */
    ferry_ggml_type ggml_type;
    ferry_dtype scale_dtype;
    int elements;    /* in a block: a power of two, up to 256 */
    int code_bytes;  /* of a block */
    int scale_bytes; /* of a block's separate scale, or 0 */
    /* Each separate scale is first multiplied and divided by these, of which one at most is not 1.
     */
    float multiplier;
    float divisor;
} ferry_scheme;

#endif
