/*
 * The loops that decode blocks, for the file of each instruction set to compile with its own flags.
 * That file first defines LOOPS_NAME.
 *
 * A batch of values stays in the core's first cache through three passes: unpacking the codes,
 * widening them, and scaling. Each pass has elements of one or two widths, and so fills its
 * vectors.
 */
#ifndef FERRY_KERNELS_DECODER_LOOPS_H
#define FERRY_KERNELS_DECODER_LOOPS_H

#ifdef __SSSE3__
#include <immintrin.h>
#endif

#include "base/numbers.h"
#include "kernels/decoder/block.h"
#include "kernels/decoder/host.h"

enum {
    BATCH = 1024
};

/* Scales `count` groups of `length` values. `offsets` may be NULL. */
FERRY_INLINE void scale_groups(float *restrict values, const float *restrict scales,
                               const float *restrict offsets, size_t count, size_t length)
{
    for (size_t group = 0; group < count; group++, values += length) {
        const float offset = offsets != NULL ? offsets[group] : FERRY_NO_OFFSET;
#pragma GCC unroll 1
        for (size_t i = 0; i < length; i++)
            values[i] = ferry_scale_float(values[i], scales[group], offset);
    }
}

/* ---- ggml's blocks ---- */

/* Compilers do not find the shuffle that looks up a whole group at once. */
FERRY_INLINE void look_up_group(ferry_ggml_type type, int8_t *codes)
{
#ifdef __SSSE3__
    const __m128i table = _mm_set_epi64x((long long)ferry_ggml_table(type, true),
                                         (long long)ferry_ggml_table(type, false));
    _mm_storeu_si128((void *)codes, _mm_shuffle_epi8(table, _mm_loadu_si128((void *)codes)));
#else
    for (int i = 0; i < FERRY_GROUP; i++)
        codes[i] = ferry_ggml_look_up(type, codes[i]);
#endif
}

FERRY_INLINE void decode_ggml(ferry_ggml_type type, int elements, int bytes,
                              const uint8_t *restrict block, size_t count, float *restrict values)
{
    _Alignas(FERRY_CACHE_LINE) int8_t codes[BATCH];
    float scales[BATCH / FERRY_GROUP];
    float offsets[BATCH / FERRY_GROUP];
    size_t at = 0;
    for (; count-- > 0; block += bytes) {
#pragma GCC unroll 16
        for (int group = 0; group < elements / FERRY_GROUP; group++, at++) {
            int8_t *unpacked = codes + at * FERRY_GROUP;
#pragma GCC unroll 1
            for (int i = 0; i < FERRY_GROUP; i++)
                unpacked[i] = ferry_ggml_code(type, block, group, i);
            if (ferry_ggml_has_table(type))
                look_up_group(type, unpacked);
            const ferry_factors factors = ferry_ggml_factors(type, block, group);
            scales[at] = factors.scale;
            offsets[at] = factors.offset;
        }
    }
    for (size_t i = 0; i < at * FERRY_GROUP; i++)
        values[i] = codes[i];
    scale_groups(values, scales, offsets, at, FERRY_GROUP);
}

static void decode_ggml_batch(ferry_ggml_type type, const uint8_t *blocks, size_t count,
                              float *values)
{
#define GGML_CASE(constant, elements, bytes)                                                       \
    case constant:                                                                                 \
        decode_ggml(constant, elements, bytes, blocks, count, values);                             \
        break;
    switch (type) {
        FERRY_DECODED_GGML_TYPES(GGML_CASE)
    }
}

/* ---- Small floats with separate scales ---- */

static void widen_codes(ferry_dtype dtype, const uint8_t *restrict codes, size_t bytes,
                        float *restrict values)
{
    if (dtype == FERRY_F8_E4M3FN) {
        for (size_t i = 0; i < bytes; i++)
            values[i] = ferry_float_from(FERRY_F8_E4M3FN, codes[i]);
    } else if (dtype == FERRY_F8_E5M2) {
        for (size_t i = 0; i < bytes; i++)
            values[i] = ferry_float_from(FERRY_F8_E5M2, codes[i]);
    } else {
        for (size_t i = 0; i < bytes; i++) {
            values[2 * i] = ferry_float_from_e2m1(ferry_field(codes[i], 0, 4));
            values[2 * i + 1] = ferry_float_from_e2m1(ferry_field(codes[i], 1, 4));
        }
    }
}

static void widen_scales(const ferry_scheme *scheme, const uint8_t *restrict stored, size_t count,
                         float *restrict scales)
{
#define SCALE_CASE(dtype, bytes)                                                                   \
    case dtype:                                                                                    \
        for (size_t i = 0; i < count; i++)                                                         \
            scales[i] = ferry_whole_scale(scheme, ferry_scale_at(dtype, stored + i * (bytes)));    \
        break;
    switch (scheme->scale_dtype) {
        SCALE_CASE(FERRY_F8_E8M0, 1)
        SCALE_CASE(FERRY_F8_E4M3FN, 1)
        SCALE_CASE(FERRY_F16, 2)
        SCALE_CASE(FERRY_BF16, 2)
        SCALE_CASE(FERRY_F32, 4)
    default:
        SCALE_CASE(FERRY_F64, 8)
    }
}

static void decode_float_batch(const ferry_scheme *scheme, const uint8_t *codes,
                               const uint8_t *stored_scales, size_t count, float *values)
{
    float scales[BATCH];
    widen_codes(scheme->code_dtype, codes, count * (size_t)scheme->code_bytes, values);
    widen_scales(scheme, stored_scales, count, scales);
    if (scheme->elements == 1) /* a constant length lets the loop over the groups be vectorised */
        scale_groups(values, scales, NULL, count, 1);
    else if (scheme->elements == FERRY_GROUP)
        scale_groups(values, scales, NULL, count, FERRY_GROUP);
    else
        scale_groups(values, scales, NULL, count, (size_t)scheme->elements);
}

void LOOPS_NAME(const ferry_scheme *scheme, const uint8_t *codes, const uint8_t *scales,
                size_t block_count, float *values)
{
    const size_t most = (size_t)(BATCH / scheme->elements);
    for (size_t done = 0; done < block_count; done += most, values += BATCH) {
        const size_t count = ferry_min(block_count - done, most);
        const uint8_t *batch = codes + done * (size_t)scheme->code_bytes;
        if (scheme->code_dtype == FERRY_U8)
            decode_ggml_batch(scheme->ggml_type, batch, count, values);
        else
            decode_float_batch(scheme, batch, scales + done * (size_t)scheme->scale_bytes, count,
                               values);
    }
}

#endif
