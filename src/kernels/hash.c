#include "kernels/hash.h"

#include "base/numbers.h"

void ferry_hash_segment(const ferry_segment *segment, const uint64_t *key)
{
    const uint8_t *bytes = ferry_pointer(segment->values);
    const size_t whole = segment->bytes / sizeof(uint64_t);
    ferry_digest digest = {0};
    for (size_t i = 0; i < whole; i++) {
        uint64_t word = 0;
        memcpy(&word, bytes + i * sizeof(word), sizeof(word));
        ferry_hash_word(&digest, word, key + i);
    }
    if (segment->bytes % sizeof(uint64_t) != 0)
        ferry_hash_word(&digest, ferry_padded_word(bytes, segment->bytes, (uint32_t)whole),
                        key + whole);
    memcpy(ferry_pointer(segment->packed), &digest, sizeof(digest));
}
