#define FERRY_WORD_BITS 64
#define LOOPS_ISA FERRY_ISA_BASELINE
#define LOOPS_NAME ferry_portable_columns_64
#include "kernels/quantizer/loops.h"
