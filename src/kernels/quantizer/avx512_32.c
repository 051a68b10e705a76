#define FERRY_WORD_BITS 32
#define LOOPS_ISA FERRY_ISA_AVX512
#define LOOPS_NAME ferry_avx512_columns_32
#include "kernels/quantizer/loops.h"
