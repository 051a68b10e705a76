#include "kernels/copy.h"

#include <immintrin.h>

#include "base/numbers.h"

__attribute__((target("avx512f"))) void ferry_stream_lines_avx512(char *dst, const char *src,
                                                                  size_t bytes, uint64_t ahead)
{
    for (size_t at = 0; at < bytes; at += FERRY_CACHE_LINE) {
        ferry_prefetch_to_l2(ahead + at);
        _mm512_stream_si512((void *)(dst + at), _mm512_loadu_si512(src + at));
    }
}

/* Each line is demoted a little behind the stores, when the store to that line has completed. */
__attribute__((target("avx512f,cldemote,prfchw"))) void
ferry_share_lines_avx512(char *dst, const char *src, size_t bytes, uint64_t ahead)
{
    enum {
        LEAD = 1024,
        LAG = 512
    };
    for (size_t at = 0; at < bytes; at += FERRY_CACHE_LINE) {
        ferry_prefetch_to_l2(ahead + at);
        __builtin_prefetch(ferry_pointer((uintptr_t)dst + at + LEAD), 1);
        _mm512_store_si512(dst + at, _mm512_loadu_si512(src + at));
        if (at >= LAG)
            _cldemote(dst + at - LAG);
    }
    const size_t left = ferry_min(bytes, LAG);
    ferry_demote(dst + bytes - left, left);
}
