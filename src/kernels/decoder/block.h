/*
 * The arithmetic of quantized blocks. The host's loops and the CUDA kernel share this code, and so
 * give the same bits.
 *
 * Every value is `code * scale + offset` in float32, with the product rounded before the sum. In
 * ggml's types each group of 16 values has one scale and one offset, and its codes are bit fields
 * at the same place in 16 consecutive bytes. So with the type and the group constant, a loop over a
 * group has no branches, and compilers vectorise it.
 */
#ifndef FERRY_KERNELS_DECODER_BLOCK_H
#define FERRY_KERNELS_DECODER_BLOCK_H

#include "kernels/element.h"
#include "tensor/scheme.h"

enum {
    FERRY_GROUP = 16
};

/* X(type, the elements in a block, the bytes of a block) */
#define FERRY_DECODED_GGML_TYPES(X)                                                                \
    X(FERRY_GGML_Q4_0, 32, 18)                                                                     \
    X(FERRY_GGML_Q4_1, 32, 20)                                                                     \
    X(FERRY_GGML_Q5_0, 32, 22)                                                                     \
    X(FERRY_GGML_Q5_1, 32, 24)                                                                     \
    X(FERRY_GGML_Q8_0, 32, 34)                                                                     \
    X(FERRY_GGML_Q2_K, 256, 84)                                                                    \
    X(FERRY_GGML_Q3_K, 256, 110)                                                                   \
    X(FERRY_GGML_Q4_K, 256, 144)                                                                   \
    X(FERRY_GGML_Q5_K, 256, 176)                                                                   \
    X(FERRY_GGML_Q6_K, 256, 210)                                                                   \
    X(FERRY_GGML_IQ4_NL, 32, 18)                                                                   \
    X(FERRY_GGML_IQ4_XS, 256, 136)                                                                 \
    X(FERRY_GGML_MXFP4, 32, 17)

/* Adding -0, unlike 0, changes nothing. */
#define FERRY_NO_OFFSET (-0.0F)

typedef struct ferry_factors {
    float scale;
    float offset;
} ferry_factors;

/* ---- Fields. Blocks have any alignment. ---- */

FERRY_INLINE uint8_t ferry_field(uint8_t byte, int index, int bits)
{
    return (uint8_t)(byte >> index * bits & ((1 << bits) - 1));
}

FERRY_INLINE uint16_t ferry_u16_at(const uint8_t *at)
{
    uint16_t bits = 0;
    memcpy(&bits, at, sizeof(bits));
    return bits;
}

FERRY_INLINE float ferry_half_at(const uint8_t *at)
{
    return ferry_float_from(FERRY_F16, ferry_u16_at(at));
}

/* ---- ggml's codes ---- */

/* The low halves of 16 bytes are one group, and their high halves the next. */
FERRY_INLINE uint8_t ferry_nibble(const uint8_t *bytes, int group, int i)
{
    return ferry_field(bytes[group / 2 * FERRY_GROUP + i], group % 2, 4);
}

/*
 * The K types pack fields of `bits` into rows of `row_groups` * 16 bytes. The lowest fields of a
 * row come first, then its next fields, and after its last fields the next row.
 */
FERRY_INLINE uint8_t ferry_row_field(const uint8_t *bytes, int row_groups, int bits, int group,
                                     int i)
{
    const int per_byte = 8 / bits;
    const int row = group / row_groups / per_byte;
    return ferry_field(bytes[(row * row_groups + group % row_groups) * FERRY_GROUP + i],
                       group / row_groups % per_byte, bits);
}

/* Q5_0 and Q5_1 have a mask of 32 fifth bits, and then the nibbles. */
FERRY_INLINE uint8_t ferry_five_bits(const uint8_t *mask, int group, int i)
{
    const bool is_set = (uint16_t)(ferry_u16_at(mask + 2 * group) & (uint16_t)(1U << i)) != 0;
    return (uint8_t)(ferry_nibble(mask + 4, group, i) | (is_set ? 16 : 0));
}

/* Code `i` of a group; or for a type that has a table, its index there. */
FERRY_INLINE int8_t ferry_ggml_code(ferry_ggml_type type, const uint8_t *block, int group, int i)
{
    switch (type) {
    case FERRY_GGML_Q4_0:
        return (int8_t)(ferry_nibble(block + 2, group, i) - 8);
    case FERRY_GGML_Q4_1:
        return (int8_t)ferry_nibble(block + 4, group, i);
    case FERRY_GGML_Q5_0:
        return (int8_t)(ferry_five_bits(block + 2, group, i) - 16);
    case FERRY_GGML_Q5_1:
        return (int8_t)ferry_five_bits(block + 4, group, i);
    case FERRY_GGML_Q8_0:
        return (int8_t)block[2 + group * FERRY_GROUP + i];
    case FERRY_GGML_Q2_K:
        return (int8_t)ferry_row_field(block + 16, 2, 2, group, i);
    case FERRY_GGML_Q3_K:
        return (int8_t)((ferry_row_field(block + 32, 2, 2, group, i) |
                         ferry_row_field(block, 2, 1, group, i) << 2) -
                        4);
    case FERRY_GGML_Q4_K:
        return (int8_t)ferry_row_field(block + 16, 2, 4, group, i);
    case FERRY_GGML_Q5_K:
        return (int8_t)(ferry_row_field(block + 48, 2, 4, group, i) |
                        ferry_row_field(block + 16, 2, 1, group, i) << 4);
    case FERRY_GGML_Q6_K:
        return (int8_t)((ferry_row_field(block, 4, 4, group, i) |
                         ferry_row_field(block + 128, 2, 2, group, i) << 4) -
                        32);
    case FERRY_GGML_IQ4_NL:
        return (int8_t)ferry_nibble(block + 2, group, i);
    case FERRY_GGML_IQ4_XS:
        return (int8_t)ferry_nibble(block + 8, group, i);
    default:
        return (int8_t)ferry_nibble(block + 1, group, i);
    }
}

FERRY_INLINE bool ferry_ggml_has_table(ferry_ggml_type type)
{
    return type == FERRY_GGML_IQ4_NL || type == FERRY_GGML_IQ4_XS || type == FERRY_GGML_MXFP4;
}

#define FERRY_TWO_BYTES(a, b) ((uint64_t)(uint8_t)(a) | (uint64_t)(uint8_t)(b) << 8)
#define FERRY_EIGHT_BYTES(a, b, c, d, e, f, g, h)                                                  \
    (FERRY_TWO_BYTES(a, b) | FERRY_TWO_BYTES(c, d) << 16 | FERRY_TWO_BYTES(e, f) << 32 |           \
     FERRY_TWO_BYTES(g, h) << 48)

/* One half of a table of 16 codes, as a number, so that it stays in registers. */
FERRY_INLINE uint64_t ferry_ggml_table(ferry_ggml_type type, bool is_upper)
{
    if (type == FERRY_GGML_MXFP4) /* twice the values of float4_e2m1fn */
        return is_upper ? FERRY_EIGHT_BYTES(0, -1, -2, -3, -4, -6, -8, -12)
                        : FERRY_EIGHT_BYTES(0, 1, 2, 3, 4, 6, 8, 12);
    return is_upper ? FERRY_EIGHT_BYTES(1, 13, 25, 38, 53, 69, 89, 113)
                    : FERRY_EIGHT_BYTES(-127, -104, -83, -65, -49, -35, -22, -10);
}

FERRY_INLINE int8_t ferry_ggml_look_up(ferry_ggml_type type, int8_t index)
{
    return (int8_t)(ferry_ggml_table(type, index >= 8) >> (index & 7) * 8);
}

/* ---- ggml's scales ---- */

FERRY_INLINE ferry_factors ferry_factors_of(float scale, float offset)
{
    const ferry_factors factors = {scale, offset};
    return factors;
}

/*
 * Q4_K and Q5_K pack eight scales and eight minimums of 6 bits into 12 bytes. The first four of
 * each have a byte. The others have a nibble in the last four bytes, and the top bits of those.
 */
FERRY_INLINE float ferry_six_bits(const uint8_t *packed, int index, int is_minimum)
{
    const uint8_t byte = packed[4 * is_minimum + index % 4];
    return (float)(index < 4 ? byte & 63
                             : ferry_field(packed[4 + index], is_minimum, 4) | byte >> 6 << 4);
}

/* Q3_K and IQ4_XS have scales of 6 bits in two parts, which count from -32. */
FERRY_INLINE float ferry_signed_scale(uint8_t low_bits, uint8_t high_bits)
{
    return (float)((low_bits | high_bits << 4) - 32);
}

FERRY_INLINE ferry_factors ferry_ggml_factors(ferry_ggml_type type, const uint8_t *block, int group)
{
    const int pair = group / 2;
    float scale = 0;
    switch (type) {
    case FERRY_GGML_Q4_1:
    case FERRY_GGML_Q5_1:
        return ferry_factors_of(ferry_half_at(block), ferry_half_at(block + 2));
    case FERRY_GGML_Q2_K:
        return ferry_factors_of(
            ferry_half_at(block + 80) * (float)ferry_field(block[group], 0, 4),
            -(ferry_half_at(block + 82) * (float)ferry_field(block[group], 1, 4)));
    case FERRY_GGML_Q4_K:
    case FERRY_GGML_Q5_K:
        return ferry_factors_of(ferry_half_at(block) * ferry_six_bits(block + 4, pair, 0),
                                -(ferry_half_at(block + 2) * ferry_six_bits(block + 4, pair, 1)));
    case FERRY_GGML_Q3_K:
        scale = ferry_half_at(block + 108) *
                ferry_signed_scale(ferry_field(block[96 + group % 8], group / 8, 4),
                                   ferry_field(block[104 + group % 4], group / 4, 2));
        break;
    case FERRY_GGML_Q6_K:
        scale = ferry_half_at(block + 208) * (float)(int8_t)block[192 + group];
        break;
    case FERRY_GGML_IQ4_XS:
        scale = ferry_half_at(block) *
                ferry_signed_scale(ferry_field(block[4 + pair / 2], pair % 2, 4),
                                   ferry_field(block[2 + pair / 4], pair % 4, 2));
        break;
    case FERRY_GGML_MXFP4: /* 2^(byte - 128), since the codes are doubled; ggml has no NaN here */
        scale = ferry_float_of(block[0] < 2 ? 1U << (21 + block[0]) : (block[0] - 1U) << 23);
        break;
    default:
        scale = ferry_half_at(block);
    }
    return ferry_factors_of(scale, FERRY_NO_OFFSET);
}

/* ---- Small floats with separate scales ---- */

FERRY_INLINE float ferry_float_from_e2m1(uint32_t bits)
{
    const uint32_t half = UINT32_C(126) << 23;
    const uint32_t size = bits & 7;
    return ferry_float_of((size == 0   ? 0
                           : size == 1 ? half
                                       : half + (size << 22)) |
                          (bits & 8) << 28);
}

FERRY_INLINE float ferry_float_from_e8m0(uint32_t bits)
{
    return ferry_float_of(bits == 0 ? 1U << 22 : bits == 255 ? FERRY_FLOAT_NAN : bits << 23);
}

FERRY_INLINE float ferry_scale_at(ferry_dtype dtype, const uint8_t *at)
{
    float narrow = 0;
    double wide = 0;
    switch (dtype) {
    case FERRY_F8_E8M0:
        return ferry_float_from_e8m0(*at);
    case FERRY_F8_E4M3FN:
        return ferry_float_from(FERRY_F8_E4M3FN, *at);
    case FERRY_F16:
        return ferry_half_at(at);
    case FERRY_BF16:
        return ferry_float_from(FERRY_BF16, ferry_u16_at(at));
    case FERRY_F32:
        memcpy(&narrow, at, sizeof(narrow));
        return narrow;
    default:
        memcpy(&wide, at, sizeof(wide));
        return (float)wide;
    }
}

FERRY_INLINE float ferry_whole_scale(const ferry_scheme *scheme, float stored)
{
    return stored * scheme->multiplier / scheme->divisor;
}

#endif
