/*
 * The host's loops, written for the compiler to vectorise. Each file that includes this names the
 * function to define as LOOPS_NAME, and first defines two that work on 64 codes:
 *
 *   uint64_t take_plane(const uint8_t *codes, uint32_t plane);
 *   void spread_planes(uint8_t *codes, const uint64_t *bits, uint32_t planes);
 */
#include "base/numbers.h"

enum {
    RUN = 64,
    MOST_PLANES = 6,
    EXPONENTS = 256,
};

/* A float32's halves are read and written as two of these. */
typedef uint16_t __attribute__((may_alias)) half;

typedef struct block {
    half *values;
    uint8_t *body;
    uint32_t length;
    ferry_block_parts parts;
} block;

FERRY_INLINE half *high_half(ferry_dtype dtype, const block *b, size_t index)
{
    return b->values + (dtype == FERRY_F32 ? 2 * index + 1 : index);
}

static uint8_t choose_base(const uint8_t *tops, uint32_t length, uint32_t spare_bits)
{
    /*
     * Two histograms: neighbours are mostly alike, and increments of one counter would run in
     * series.
     */
    uint16_t counts[2][EXPONENTS + FERRY_ESCAPE] = {0};
    for (uint32_t i = 0; ferry_sample_at(i) < length; i++)
        counts[i % 2][tops[ferry_sample_at(i)] >> spare_bits]++;
    for (int exponent = 0; exponent < EXPONENTS; exponent++)
        counts[0][exponent] = (uint16_t)(counts[0][exponent] + counts[1][exponent]);
    uint32_t best = 0;
    for (uint32_t base = 0; base < EXPONENTS; base++) {
        uint32_t covered = 0;
        for (uint32_t code = 0; code < FERRY_ESCAPE; code++)
            covered += counts[0][base + code];
        const uint32_t score = covered << 8 | (EXPONENTS - 1 - base);
        best = score > best ? score : best;
    }
    return (uint8_t)~best;
}

/* Makes the block's entry, and leaves each value's top in `tops` and its code in `codes`. */
FERRY_INLINE ferry_block_entry measure(ferry_dtype dtype, block b, uint8_t *restrict tops,
                                       uint8_t *restrict codes)
{
    for (size_t i = 0; i < b.length; i++)
        tops[i] = ferry_top_of(*high_half(dtype, &b, i));
    const uint8_t base = choose_base(tops, b.length, ferry_spare_bits(dtype));
    uint16_t escapes = 0;
    for (size_t i = 0; i < b.length; i++) {
        codes[i] = ferry_code_of(tops[i], base, ferry_spare_bits(dtype));
        escapes = (uint16_t)(escapes + ((codes[i] & FERRY_ESCAPE) == FERRY_ESCAPE));
    }
    return ferry_entry_for(dtype, b.length, base, escapes);
}

FERRY_INLINE void pack(ferry_dtype dtype, block b, const uint8_t *tops, uint8_t *codes,
                       uint32_t bytes)
{
    const uint32_t padded = 8 * b.parts.plane_bytes;
    half *restrict lows = (half *)b.body;
    uint8_t *restrict signs = b.body + b.parts.signs;
    uint8_t *escape = b.body + b.parts.escapes;
    if (b.length < padded)
        memset(b.body, 0, b.parts.planes);
    memset(codes + b.length, 0, padded - b.length);
    for (size_t i = 0; i < b.length; i++) {
        signs[i] = ferry_sign_byte_of(*high_half(dtype, &b, i));
        if (dtype == FERRY_F32)
            lows[i] = b.values[2 * i];
    }
    for (uint32_t at = 0; at < padded; at += RUN) {
        uint64_t escaped = UINT64_MAX;
        for (uint32_t plane = 0; plane < FERRY_CODE_PLANES + ferry_spare_bits(dtype); plane++) {
            const uint64_t bits = take_plane(codes + at, plane);
            memcpy(b.body + b.parts.planes + plane * b.parts.plane_bytes + at / 8, &bits, RUN / 8);
            escaped &= plane < FERRY_CODE_PLANES ? bits : UINT64_MAX;
        }
        for (; escaped != 0; escaped &= escaped - 1)
            *escape++ = tops[at + (uint32_t)__builtin_ctzll(escaped)] >> ferry_spare_bits(dtype);
    }
    memset(escape, 0, (size_t)(b.body + bytes - escape));
}

FERRY_INLINE void unpack(ferry_dtype dtype, block b, ferry_block_entry entry,
                         uint8_t *restrict exponents, uint8_t *restrict codes)
{
    const uint32_t planes = FERRY_CODE_PLANES + ferry_spare_bits(dtype);
    const half *restrict lows = (const half *)b.body;
    const uint8_t *restrict signs = b.body + b.parts.signs;
    const uint8_t *escape = b.body + b.parts.escapes;
    const uint8_t *const end = escape + entry.escapes;
    for (size_t at = 0; at < b.length; at += RUN) {
        uint64_t bits[MOST_PLANES];
        for (uint32_t plane = 0; plane < planes; plane++)
            memcpy(&bits[plane], b.body + b.parts.planes + plane * b.parts.plane_bytes + at / 8,
                   RUN / 8);
        spread_planes(codes + at, bits, planes);
        for (size_t i = at; i < at + RUN; i++)
            exponents[i] = (uint8_t)(entry.base + (codes[i] & FERRY_ESCAPE));
        for (uint64_t escaped = bits[0] & bits[1] & bits[2]; escaped != 0 && escape < end;
             escaped &= escaped - 1)
            exponents[at + (size_t)__builtin_ctzll(escaped)] = *escape++;
    }
    for (size_t i = 0; i < b.length; i++) {
        if (dtype == FERRY_F32)
            b.values[2 * i] = lows[i];
        *high_half(dtype, &b, i) =
            ferry_high_half_of(exponents[i], codes[i], signs[i], ferry_spare_bits(dtype));
    }
}

static void keep_raw(ferry_segment_step step, void *values, uint8_t *packed, uint32_t bytes)
{
    if (step == FERRY_UNPACK) {
        memcpy(values, packed, bytes);
    } else if (step == FERRY_PACK) {
        memcpy(packed, values, bytes);
        memset(packed + bytes, 0, ferry_pad(bytes) - bytes);
    }
}

FERRY_INLINE void code_blocks(ferry_dtype dtype, ferry_segment_step step,
                              const ferry_segment *segment)
{
    _Alignas(FERRY_CACHE_LINE) uint8_t tops[FERRY_BLOCK_VALUES];
    _Alignas(FERRY_CACHE_LINE) uint8_t codes[FERRY_BLOCK_VALUES];
    const uint32_t width = ferry_packed_width(dtype);
    ferry_block_entry *directory = ferry_pointer(segment->packed);
    uint32_t offset = ferry_directory_bytes(segment);
    if (step != FERRY_UNPACK)
        memset(directory, 0, offset);
    for (uint32_t at = 0; at < ferry_block_count(segment); at++) {
        const uint32_t length = ferry_block_length(segment, at);
        const block b = {ferry_pointer(segment->values + at * FERRY_BLOCK_VALUES * width),
                         ferry_pointer(segment->packed + offset), length,
                         ferry_parts_of(dtype, length)};
        if (step != FERRY_UNPACK)
            directory[at] = measure(dtype, b, tops, codes);
        const uint32_t bytes = ferry_block_bytes(dtype, length, directory[at].escapes);
        offset += bytes;
        if (step == FERRY_MEASURE || offset > segment->packed_bytes)
            continue;
        if (directory[at].escapes == FERRY_RAW_BLOCK)
            keep_raw(step, b.values, b.body, length * width);
        else if (step == FERRY_PACK)
            pack(dtype, b, tops, codes, bytes);
        else
            unpack(dtype, b, directory[at], tops, codes);
    }
}

void LOOPS_NAME(ferry_segment_step step, const ferry_segment *segment)
{
    if (segment->dtype == FERRY_BF16)
        code_blocks(FERRY_BF16, step, segment);
    else if (segment->dtype == FERRY_F16)
        code_blocks(FERRY_F16, step, segment);
    else if (segment->dtype == FERRY_F32)
        code_blocks(FERRY_F32, step, segment);
    else
        keep_raw(step, ferry_pointer(segment->values), ferry_pointer(segment->packed),
                 segment->bytes);
}
