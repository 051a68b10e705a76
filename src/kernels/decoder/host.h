/* Decoding consecutive blocks on one thread. Every instruction set gives the same bits. */
#ifndef FERRY_KERNELS_DECODER_HOST_H
#define FERRY_KERNELS_DECODER_HOST_H

#include "base/isa.h"
#include "tensor/scheme.h"

/* The thread must round to nearest, and keep subnormals. */
typedef void ferry_decode_loop(const ferry_scheme *scheme, const uint8_t *codes,
                               const uint8_t *scales, size_t block_count, float *values);

ferry_decode_loop ferry_portable_decode;
ferry_decode_loop ferry_avx2_decode;
ferry_decode_loop ferry_avx512_decode;

static inline ferry_decode_loop *ferry_decode_loop_for(ferry_isa isa)
{
#ifdef __x86_64__
    if (isa != FERRY_ISA_PORTABLE)
        return isa == FERRY_ISA_AVX2 ? ferry_avx2_decode : ferry_avx512_decode;
#endif
    (void)isa;
    return ferry_portable_decode;
}

#endif
