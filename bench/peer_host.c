/* The peer on the CPU device. */
#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>

static void start(int gpu)
{
    (void)gpu;
}

static void fill(void *memory, int value, size_t bytes)
{
    memset(memory, value, bytes);
}

static void copy(void *dst, const void *src, size_t bytes)
{
    memcpy(dst, src, bytes);
}

static void sync_nothing(void)
{
}

static ferry_stream no_stream(void)
{
    return NULL;
}

const bench_peer bench_host_peer = {
    .copy_name = "memcpy",
    .start = start,
    .alloc = bench_malloc,
    .free = free,
    .alloc_pinned = bench_malloc,
    .free_pinned = free,
    .fill = fill,
    .copy = copy,
    .sync = sync_nothing,
    .stream = no_stream,
};
