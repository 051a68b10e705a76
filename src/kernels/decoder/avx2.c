#define LOOPS_NAME ferry_avx2_decode
#include "kernels/decoder/loops.h"
