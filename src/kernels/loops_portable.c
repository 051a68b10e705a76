#include "kernels/loops.h"

#define widen_halves(dst, src, count) (size_t)0
#define round_to_halves(dst, src, count) (size_t)0

#include "kernels/cast_loops.h"

const ferry_loops ferry_portable_loops = {CAST_ENTRIES};
