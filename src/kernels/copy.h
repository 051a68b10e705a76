/* Host copies that choose where the data is left, which decides how fast a GPU can fetch it. */
#ifndef FERRY_KERNELS_COPY_H
#define FERRY_KERNELS_COPY_H

#include <stddef.h>
#include <stdint.h>

#include "base/isa.h"

typedef enum ferry_store {
    FERRY_STORE_CACHED,   /* in this core's cache: memcpy() */
    FERRY_STORE_SHARED,   /* in the cache that the cores share, if ferry_can_demote() */
    FERRY_STORE_STREAMED, /* in memory, which is not read first */
    FERRY_STORE_COUNT,
} ferry_store;

/*
 * `isa` must be no better than ferry_isa_best(). Other threads and devices see the data only after
 * ferry_copy_fence().
 */
void ferry_host_copy(ferry_isa isa, ferry_store store, void *dst, const void *src, size_t bytes);

/* The same, and towards its end it prefetches `next`, the source of the following copy. */
void ferry_host_copy_before(ferry_isa isa, ferry_store store, void *dst, const void *src,
                            size_t bytes, uint64_t next);

void ferry_copy_fence(void);

/*
 * Pushes memory that was just written from this core's cache to the shared one, if
 * ferry_can_demote().
 */
void ferry_demote(void *memory, size_t bytes);

/*
 * One file for each instruction set. These take whole cache lines, and an aligned `dst`. As they
 * go, they prefetch as many bytes from the address `ahead`.
 */
void ferry_stream_lines_avx2(char *dst, const char *src, size_t bytes, uint64_t ahead);
void ferry_stream_lines_avx512(char *dst, const char *src, size_t bytes, uint64_t ahead);
void ferry_share_lines_avx512(char *dst, const char *src, size_t bytes, uint64_t ahead);

/* The hardware prefetcher stops at each page's end, so the loops ask this many bytes ahead. */
enum {
    FERRY_PREFETCH_DISTANCE = 2048,
    FERRY_CONVERT_AHEAD = 4096,
};

#endif
