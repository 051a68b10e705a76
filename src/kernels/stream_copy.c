#include "kernels/stream_copy.h"

#include <string.h>

#include "base/numbers.h"

/* Below this, the partial lines at the two ends cost more than streaming saves. */
enum { SHORTEST_STREAM = 512 };

static void (*const stream_lines[FERRY_ISA_COUNT])(char *, const char *, size_t) = {
    [FERRY_ISA_PORTABLE] = NULL,
#ifdef __x86_64__
    [FERRY_ISA_AVX2] = ferry_stream_lines_avx2,
    [FERRY_ISA_AVX512] = ferry_stream_lines_avx512,
#endif
};

void ferry_stream_copy(ferry_isa isa, void *dst, const void *src, size_t bytes)
{
    if (stream_lines[isa] == NULL || bytes < SHORTEST_STREAM) {
        memcpy(dst, src, bytes);
        return;
    }
    char *to = dst;
    const char *from = src;
    const size_t head = -(uintptr_t)to % FERRY_CACHE_LINE;
    const size_t body = ferry_align_down(bytes - head, FERRY_CACHE_LINE);
    memcpy(to, from, head);
    stream_lines[isa](to + head, from + head, body);
    memcpy(to + head + body, from + head + body, bytes - head - body);
}

void ferry_stream_fence(void)
{
#ifdef __x86_64__
    __builtin_ia32_sfence();
#endif
}
