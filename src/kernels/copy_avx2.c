#include "kernels/copy.h"

#include <immintrin.h>

#include "base/numbers.h"

__attribute__((target("avx2"))) void ferry_stream_lines_avx2(char *dst, const char *src,
                                                             size_t bytes, uint64_t ahead)
{
    for (size_t at = 0; at < bytes; at += FERRY_CACHE_LINE) {
        ferry_prefetch_to_l2(ahead + at);
        const __m256i low = _mm256_loadu_si256((const void *)(src + at));
        const __m256i high = _mm256_loadu_si256((const void *)(src + at + sizeof(low)));
        _mm256_stream_si256((void *)(dst + at), low);
        _mm256_stream_si256((void *)(dst + at + sizeof(low)), high);
    }
}
