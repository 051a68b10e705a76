/*
 * Lossless packing, as the host's loops and the CUDA kernel both write it. It lives in memory only,
 * so it may change freely.
 *
 * A segment is up to 1 MiB of one tensor. Packed, it is a directory with an entry for each block of
 * 4096 values, followed by the blocks. A segment or a block that would not shrink is kept raw. Any
 * other block is padded with zeros to a multiple of FERRY_GROUP_VALUES, and has these parts:
 *
 *   - for float32, the low halves;
 *   - a byte for each value, of the sign and the low 7 bits of the high half;
 *   - three planes of bits that make a code for each exponent: its distance above the block's base,
 *     or ESCAPE. For float16, three more planes hold the rest of the mantissa;
 *   - a byte for each exponent that escaped.
 *
 * Everything is padded with zeros to 16 bytes.
 */
#ifndef FERRY_KERNELS_PACKING_SEGMENT_H
#define FERRY_KERNELS_PACKING_SEGMENT_H

#include "kernels/element.h"

enum {
    FERRY_SEGMENT_BYTES = 1 << 20,
    FERRY_BLOCK_VALUES = 4096,
    FERRY_MOST_BLOCKS = FERRY_SEGMENT_BYTES / 2 / FERRY_BLOCK_VALUES,
    FERRY_GROUP_VALUES = 128,
    FERRY_CODE_PLANES = 3,
    FERRY_ESCAPE = 7,
    /*
     * One value in this many is sampled. The base is the lowest that gives codes to the most
     * samples.
     */
    FERRY_SAMPLE_STEP = 16,
    FERRY_RAW_BLOCK = 0xffff, /* in place of an entry's count of escapes */
};

typedef enum ferry_segment_step {
    FERRY_MEASURE, /* writes the directory alone */
    FERRY_PACK,    /* needs the directory that FERRY_MEASURE wrote */
    FERRY_UNPACK,
} ferry_segment_step;

typedef struct ferry_segment {
    uint64_t values;
    uint64_t packed;
    uint32_t bytes;
    /* No step goes past this size, even if the values have changed since they were measured. */
    uint32_t packed_bytes;
    ferry_dtype dtype; /* U8 if it is raw */
    bool joins_packed; /* `packed` follows that of the previous segment, in one allocation */
    bool joins_values; /* `values` does so too */
} ferry_segment;

typedef struct ferry_block_entry {
    uint16_t escapes;
    uint16_t base;
} ferry_block_entry;

/* Where the parts of a block begin. */
typedef struct ferry_block_parts {
    uint32_t signs;
    uint32_t planes;
    uint32_t plane_bytes;
    uint32_t escapes;
} ferry_block_parts;

FERRY_INLINE uint32_t ferry_pad(uint32_t bytes)
{
    return (bytes + 15) & ~15U;
}

FERRY_INLINE bool ferry_dtype_is_packable(ferry_dtype dtype)
{
    return dtype == FERRY_F16 || dtype == FERRY_BF16 || dtype == FERRY_F32;
}

FERRY_INLINE uint32_t ferry_packed_width(ferry_dtype dtype)
{
    return dtype == FERRY_F32 ? 4 : 2;
}

/* A value's top is the 8 bits after its sign. This is how many of them are below the exponent. */
FERRY_INLINE uint32_t ferry_spare_bits(ferry_dtype dtype)
{
    return dtype == FERRY_F16 ? 3 : 0;
}

FERRY_INLINE uint32_t ferry_sample_at(uint32_t index)
{
    return index * FERRY_SAMPLE_STEP + index % FERRY_SAMPLE_STEP;
}

FERRY_INLINE uint32_t ferry_block_count(const ferry_segment *segment)
{
    return (segment->bytes / ferry_packed_width(segment->dtype) - 1) / FERRY_BLOCK_VALUES + 1;
}

FERRY_INLINE uint32_t ferry_block_length(const ferry_segment *segment, uint32_t block)
{
    const uint32_t left =
        segment->bytes / ferry_packed_width(segment->dtype) - block * FERRY_BLOCK_VALUES;
    return left < FERRY_BLOCK_VALUES ? left : FERRY_BLOCK_VALUES;
}

FERRY_INLINE uint32_t ferry_directory_bytes(const ferry_segment *segment)
{
    return ferry_pad(ferry_block_count(segment) * (uint32_t)sizeof(ferry_block_entry));
}

FERRY_INLINE ferry_block_parts ferry_parts_of(ferry_dtype dtype, uint32_t length)
{
    const uint32_t padded = (length + FERRY_GROUP_VALUES - 1) & ~(FERRY_GROUP_VALUES - 1U);
    const uint32_t signs = dtype == FERRY_F32 ? 2 * padded : 0;
    const uint32_t planes = FERRY_CODE_PLANES + ferry_spare_bits(dtype);
    const ferry_block_parts parts = {signs, signs + padded, padded / 8,
                                     signs + padded + planes * (padded / 8)};
    return parts;
}

FERRY_INLINE uint32_t ferry_block_bytes(ferry_dtype dtype, uint32_t length, uint32_t escapes)
{
    return escapes == FERRY_RAW_BLOCK ? ferry_pad(length * ferry_packed_width(dtype))
                                      : ferry_parts_of(dtype, length).escapes + ferry_pad(escapes);
}

FERRY_INLINE ferry_block_entry ferry_entry_for(ferry_dtype dtype, uint32_t length, uint32_t base,
                                               uint32_t escapes)
{
    const bool pays = ferry_block_bytes(dtype, length, escapes) <
                      ferry_block_bytes(dtype, length, FERRY_RAW_BLOCK);
    const ferry_block_entry entry = {(uint16_t)(pays ? escapes : FERRY_RAW_BLOCK), (uint16_t)base};
    return entry;
}

/* A value's code, which has one bit for each plane. */
FERRY_INLINE uint8_t ferry_code_of(uint8_t top, uint8_t base, uint32_t spare_bits)
{
    const uint8_t distance = (uint8_t)((top >> spare_bits) - base);
    const uint32_t spare = top & ((1U << spare_bits) - 1);
    return (uint8_t)((distance < FERRY_ESCAPE ? distance : FERRY_ESCAPE) |
                     spare << FERRY_CODE_PLANES);
}

FERRY_INLINE uint8_t ferry_top_of(uint16_t high_half)
{
    return (uint8_t)(high_half >> 7);
}

FERRY_INLINE uint8_t ferry_sign_byte_of(uint16_t high_half)
{
    return (uint8_t)((high_half >> 8 & 0x80) | (high_half & 0x7f));
}

FERRY_INLINE uint16_t ferry_high_half_of(uint8_t exponent, uint8_t code, uint8_t sign_byte,
                                         uint32_t spare_bits)
{
    const uint8_t top = (uint8_t)(exponent << spare_bits | code >> FERRY_CODE_PLANES);
    return (uint16_t)((sign_byte & 0x80) << 8 | top << 7 | (sign_byte & 0x7f));
}

#endif
