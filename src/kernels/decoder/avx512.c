#define LOOPS_NAME ferry_avx512_decode
#include "kernels/decoder/loops.h"
