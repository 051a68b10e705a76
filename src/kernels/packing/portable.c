/* Bit planes by multiplying, eight codes at a time. */
#include "kernels/packing/host.h"

#define LOW_BITS UINT64_C(0x0101010101010101)

FERRY_INLINE uint64_t take_plane(const uint8_t *codes, uint32_t plane)
{
    uint64_t bits = 0;
    for (int at = 0; at < 64; at += 8) {
        uint64_t eight = 0;
        memcpy(&eight, codes + at, sizeof(eight));
        bits |= (eight >> plane & LOW_BITS) * UINT64_C(0x0102040810204080) >> 56 << at;
    }
    return bits;
}

FERRY_INLINE void spread_planes(uint8_t *codes, const uint64_t *bits, uint32_t planes)
{
    for (int at = 0; at < 64; at += 8) {
        uint64_t eight = 0;
        for (uint32_t plane = 0; plane < planes; plane++) {
            const uint64_t own =
                (bits[plane] >> at & 0xff) * LOW_BITS & UINT64_C(0x8040201008040201);
            eight |= ((own + 0x7f * LOW_BITS) >> 7 & LOW_BITS) << plane;
        }
        memcpy(codes + at, &eight, sizeof(eight));
    }
}

#define LOOPS_NAME ferry_portable_code_segment
#include "kernels/packing/loops.h"
