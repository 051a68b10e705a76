#include <arm_neon.h>

#include "kernels/packing/host.h"

/* In each byte, the bit that the byte's code has among eight. */
FERRY_INLINE uint8x16_t own_bits(void)
{
    return vreinterpretq_u8_u64(vdupq_n_u64(UINT64_C(0x8040201008040201)));
}

FERRY_INLINE uint8x16_t take_sixteen(const uint8_t *codes, uint32_t plane)
{
    return vandq_u8(vtstq_u8(vld1q_u8(codes), vdupq_n_u8((uint8_t)(1U << plane))), own_bits());
}

/* Three rounds of adding neighbours leave a byte for each eight codes. */
FERRY_INLINE uint64_t take_plane(const uint8_t *codes, uint32_t plane)
{
    const uint8x16_t fours =
        vpaddq_u8(vpaddq_u8(take_sixteen(codes, plane), take_sixteen(codes + 16, plane)),
                  vpaddq_u8(take_sixteen(codes + 32, plane), take_sixteen(codes + 48, plane)));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)), 0);
}

FERRY_INLINE void spread_planes(uint8_t *codes, const uint64_t *bits, uint32_t planes)
{
    for (uint8_t at = 0; at < 64; at += 16) {
        const uint8x16_t own_byte = vcombine_u8(vdup_n_u8(at / 8), vdup_n_u8(at / 8 + 1));
        uint8x16_t some = vdupq_n_u8(0);
        for (uint32_t plane = planes; plane-- > 0;) {
            const uint8x16_t bytes =
                vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(bits[plane])), own_byte);
            const uint8x16_t minus_one = vtstq_u8(bytes, own_bits());
            some = vsubq_u8(vaddq_u8(some, some), minus_one);
        }
        vst1q_u8(codes + at, some);
    }
}

#define LOOPS_NAME ferry_neon_code_segment
#include "kernels/packing/loops.h"
