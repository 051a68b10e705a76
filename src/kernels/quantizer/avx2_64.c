#define FERRY_WORD_BITS 64
#define LOOPS_ISA FERRY_ISA_AVX2
#define LOOPS_NAME ferry_avx2_columns_64
#include "kernels/quantizer/loops.h"
