#include "tensor/block_types.h"

#include <stddef.h>

#include "base/numbers.h"

static const ferry_block_type types[] = {
    {"Q4_0", FERRY_GGML_Q4_0, 32, 18, true},
    {"Q4_1", FERRY_GGML_Q4_1, 32, 20, true},
    {"Q5_0", FERRY_GGML_Q5_0, 32, 22, true},
    {"Q5_1", FERRY_GGML_Q5_1, 32, 24, true},
    {"Q8_0", FERRY_GGML_Q8_0, 32, 34, true},
    {"Q8_1", 9, 32, 40, false}, /* as the gguf package writes it; ggml uses it only in memory */
    {"Q2_K", FERRY_GGML_Q2_K, 256, 84, true},
    {"Q3_K", FERRY_GGML_Q3_K, 256, 110, true},
    {"Q4_K", FERRY_GGML_Q4_K, 256, 144, true},
    {"Q5_K", FERRY_GGML_Q5_K, 256, 176, true},
    {"Q6_K", FERRY_GGML_Q6_K, 256, 210, true},
    {"Q8_K", 15, 256, 292, false},
    {"IQ2_XXS", 16, 256, 66, false},
    {"IQ2_XS", 17, 256, 74, false},
    {"IQ3_XXS", 18, 256, 98, false},
    {"IQ1_S", 19, 256, 50, false},
    {"IQ4_NL", FERRY_GGML_IQ4_NL, 32, 18, true},
    {"IQ3_S", 21, 256, 110, false},
    {"IQ2_S", 22, 256, 82, false},
    {"IQ4_XS", FERRY_GGML_IQ4_XS, 256, 136, true},
    {"IQ1_M", 29, 256, 56, false},
    {"TQ1_0", 34, 256, 54, false},
    {"TQ2_0", 35, 256, 66, false},
    {"MXFP4", FERRY_GGML_MXFP4, 32, 17, true},
    {"NVFP4", 40, 64, 36, false},
    {"Q1_0", 41, 128, 18, false},
    {"Q2_0", 42, 64, 18, false},
};

const ferry_block_type *ferry_block_type_find(uint32_t ggml_type)
{
    for (size_t i = 0; i < FERRY_COUNT_OF(types); i++) {
        if (types[i].ggml_type == ggml_type)
            return &types[i];
    }
    return NULL;
}
