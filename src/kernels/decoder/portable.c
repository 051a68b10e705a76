#define LOOPS_NAME ferry_portable_decode
#include "kernels/decoder/loops.h"
