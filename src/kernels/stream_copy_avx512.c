#include "kernels/stream_copy.h"

#include <immintrin.h>

#include "base/numbers.h"

__attribute__((target("avx512f"))) void ferry_stream_lines_avx512(char *dst, const char *src,
                                                                  size_t bytes)
{
    for (size_t at = 0; at < bytes; at += FERRY_CACHE_LINE) {
        _mm_prefetch(ferry_pointer((uintptr_t)src + at + FERRY_PREFETCH_DISTANCE), _MM_HINT_T1);
        _mm512_stream_si512((void *)(dst + at), _mm512_loadu_si512(src + at));
    }
}
