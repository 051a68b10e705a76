#define FERRY_WORD_BITS 32
#define LOOPS_ISA FERRY_ISA_BASELINE
#define LOOPS_NAME ferry_portable_columns_32
#include "kernels/quantizer/loops.h"
