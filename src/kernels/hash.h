/*
 * The hash that tells whether a segment has changed, as the host and the CUDA kernel both compute
 * it. It is NH, from UMAC (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999), in four passes
 * whose keys are shifted by one word each.
 *
 * A pass adds a 64-bit word of the key to each word of the segment, half to half, multiplies the
 * two halves, and sums the products. For a random key, any two segments of one length that differ
 * get the same four sums with a chance of at most 2^-128. The last word is padded with zeros.
 */
#ifndef FERRY_KERNELS_HASH_H
#define FERRY_KERNELS_HASH_H

#include "kernels/packing/segment.h"

enum {
    FERRY_HASH_PASSES = 4,
    FERRY_HASH_KEY_BYTES = FERRY_SEGMENT_BYTES + FERRY_HASH_PASSES * sizeof(uint64_t),
};

typedef struct ferry_digest {
    uint64_t sums[FERRY_HASH_PASSES];
} ferry_digest;

/* `key` points to the key's word at the position of `word`. */
FERRY_INLINE void ferry_hash_word(ferry_digest *digest, uint64_t word, const uint64_t *key)
{
    for (int pass = 0; pass < FERRY_HASH_PASSES; pass++) {
        const uint32_t low = (uint32_t)word + (uint32_t)key[pass];
        const uint32_t high = (uint32_t)(word >> 32) + (uint32_t)(key[pass] >> 32);
        digest->sums[pass] += (uint64_t)low * high;
    }
}

/* Reads the word at `index` a byte at a time, so it may be unaligned or run past `count` bytes. */
FERRY_INLINE uint64_t ferry_padded_word(const uint8_t *bytes, uint32_t count, uint32_t index)
{
    uint64_t word = 0;
    for (uint32_t at = 8 * index; at < count && at < 8 * index + 8; at++)
        word |= (uint64_t)bytes[at] << 8 * (at % 8);
    return word;
}

/* Hashes the segment's values on one thread of the host, and writes the digest at its `packed`. */
void ferry_hash_segment(const ferry_segment *segment, const uint64_t *key);

#endif
