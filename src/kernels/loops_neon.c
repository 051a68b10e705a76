#include "kernels/loops.h"

#include <arm_neon.h>

#include "kernels/element.h"

typedef uint8x16_t vector;

/* Vectors are loaded and stored as bytes, which need no alignment. */
FERRY_INLINE vector load(const char *src)
{
    return vld1q_u8((const uint8_t *)src);
}

FERRY_INLINE void store(char *dst, vector value)
{
    vst1q_u8((uint8_t *)dst, value);
}

static size_t widen_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const float16x8_t halves = vreinterpretq_f16_u8(load(src + 2 * i));
        store(dst + 4 * i, vreinterpretq_u8_f32(vcvt_f32_f16(vget_low_f16(halves))));
        store(dst + 4 * i + sizeof(vector), vreinterpretq_u8_f32(vcvt_high_f32_f16(halves)));
    }
    return i;
}

/* This rounds in the thread's mode, which every caller of these loops has set to the default. */
static size_t round_to_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const float32x4_t low = vreinterpretq_f32_u8(load(src + 4 * i));
        const float32x4_t high = vreinterpretq_f32_u8(load(src + 4 * i + sizeof(vector)));
        store(dst + 2 * i, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high)));
    }
    return i;
}

/* A vector is a single lane. */
FERRY_INLINE vector load_lanes(const char *first, int64_t pitch)
{
    (void)pitch;
    return load(first);
}

#define ZIP(type, half)                                                                            \
    vreinterpretq_u8_##type(                                                                       \
        vzip##half##q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b)))

FERRY_INLINE vector interleave(vector a, vector b, int64_t element_bytes, bool is_high)
{
    switch (element_bytes) {
    case 1:
        return is_high ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
    case 2:
        return is_high ? ZIP(u16, 2) : ZIP(u16, 1);
    case 4:
        return is_high ? ZIP(u32, 2) : ZIP(u32, 1);
    default:
        return is_high ? ZIP(u64, 2) : ZIP(u64, 1);
    }
}

#include "kernels/cast_loops.h"
#include "kernels/transpose_loop.h"

const ferry_loops ferry_neon_loops = {CAST_ENTRIES, .vector_bytes = sizeof(vector),
                                      .transpose = transpose};
