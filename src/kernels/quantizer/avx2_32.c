#define FERRY_WORD_BITS 32
#define LOOPS_ISA FERRY_ISA_AVX2
#define LOOPS_NAME ferry_avx2_columns_32
#include "kernels/quantizer/loops.h"
