#define FERRY_WORD_BITS 64
#define LOOPS_ISA FERRY_ISA_AVX512
#define LOOPS_NAME ferry_avx512_columns_64
#include "kernels/quantizer/loops.h"
