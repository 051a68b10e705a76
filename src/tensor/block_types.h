/* The table of ggml's quantized types, which store each row of a tensor as whole blocks. */
#ifndef FERRY_TENSOR_BLOCK_TYPES_H
#define FERRY_TENSOR_BLOCK_TYPES_H

#include <stdbool.h>
#include <stdint.h>

/* The numbers of the types that have a decoder, as GGUF files store them. */
typedef enum ferry_ggml_type {
    FERRY_GGML_Q4_0 = 2,
    FERRY_GGML_Q4_1 = 3,
    FERRY_GGML_Q5_0 = 6,
    FERRY_GGML_Q5_1 = 7,
    FERRY_GGML_Q8_0 = 8,
    FERRY_GGML_Q2_K = 10,
    FERRY_GGML_Q3_K = 11,
    FERRY_GGML_Q4_K = 12,
    FERRY_GGML_Q5_K = 13,
    FERRY_GGML_Q6_K = 14,
    FERRY_GGML_IQ4_NL = 20,
    FERRY_GGML_IQ4_XS = 23,
    FERRY_GGML_MXFP4 = 39,
} ferry_ggml_type;

typedef struct ferry_block_type {
    const char *name; /* such as "Q4_K" */
    uint32_t ggml_type;
    int elements; /* in one block */
    int bytes;    /* of one block */
    bool can_decode;
} ferry_block_type;

/* A static row, or NULL for a number that is unknown, withdrawn, or of a plain type such as F16. */
const ferry_block_type *ferry_block_type_find(uint32_t ggml_type);

#endif
