/* Copying with streaming stores, which go to memory without reading it or filling the caches. */
#ifndef FERRY_KERNELS_STREAM_COPY_H
#define FERRY_KERNELS_STREAM_COPY_H

#include <stddef.h>

#include "base/isa.h"

/* `isa` is no better than ferry_isa_best(). Others see the data only after ferry_stream_fence(). */
void ferry_stream_copy(ferry_isa isa, void *dst, const void *src, size_t bytes);

void ferry_stream_fence(void);

/* One a file, each built for its instruction set. They copy whole cache lines to an aligned `dst`. */
void ferry_stream_lines_avx2(char *dst, const char *src, size_t bytes);
void ferry_stream_lines_avx512(char *dst, const char *src, size_t bytes);

/* The hardware prefetcher stops at each page's end; asking this far ahead gains about 10%. */
enum { FERRY_PREFETCH_DISTANCE = 2048 };

#endif
