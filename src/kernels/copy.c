#include "kernels/copy.h"

#include <string.h>

#include "base/numbers.h"

/* Below this, the partial lines at the two ends cost more than the loop saves. */
enum {
    SHORTEST_LOOP = 512
};

typedef void line_loop(char *dst, const char *src, size_t bytes, uint64_t ahead);

static line_loop *const loops[FERRY_ISA_COUNT][FERRY_STORE_COUNT] = {
    [FERRY_ISA_PORTABLE] = {NULL},
#ifdef __x86_64__
    [FERRY_ISA_AVX2][FERRY_STORE_STREAMED] = ferry_stream_lines_avx2,
    [FERRY_ISA_AVX512][FERRY_STORE_STREAMED] = ferry_stream_lines_avx512,
    [FERRY_ISA_AVX512][FERRY_STORE_SHARED] = ferry_share_lines_avx512,
#endif
};

void ferry_host_copy_before(ferry_isa isa, ferry_store store, void *dst, const void *src,
                            size_t bytes, uint64_t next)
{
    line_loop *const loop = loops[isa][store];
    if (loop == NULL || bytes < SHORTEST_LOOP) {
        for (size_t at = 0; at < ferry_min(bytes, SHORTEST_LOOP); at += FERRY_CACHE_LINE)
            ferry_prefetch_to_l2(next + at);
        memcpy(dst, src, bytes);
        return;
    }
    char *to = dst;
    const char *from = src;
    const size_t head = -(uintptr_t)to % FERRY_CACHE_LINE;
    const size_t body = ferry_align_down(bytes - head, FERRY_CACHE_LINE);
    memcpy(to, from, head);
    const size_t last = ferry_min(body, FERRY_PREFETCH_DISTANCE);
    const size_t split = head + body - last;
    loop(to + head, from + head, body - last, (uintptr_t)from + head + FERRY_PREFETCH_DISTANCE);
    loop(to + split, from + split, last, next);
    memcpy(to + head + body, from + head + body, bytes - head - body);
}

void ferry_host_copy(ferry_isa isa, ferry_store store, void *dst, const void *src, size_t bytes)
{
    ferry_host_copy_before(isa, store, dst, src, bytes, (uintptr_t)src + bytes);
}

#ifdef __x86_64__

void ferry_copy_fence(void)
{
    __builtin_ia32_sfence();
}

/* CPUs that lack the instruction treat it as a no-op. */
__attribute__((target("cldemote"))) void ferry_demote(void *memory, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += FERRY_CACHE_LINE)
        __builtin_ia32_cldemote((char *)memory + at);
}

#else

void ferry_copy_fence(void)
{
}

void ferry_demote(void *memory, size_t bytes)
{
    (void)memory;
    (void)bytes;
}

#endif
