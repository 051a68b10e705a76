/* Asking the kernel what it has cached of an open file, and having it cache more. */
#ifndef FERRY_IO_PAGE_CACHE_H
#define FERRY_IO_PAGE_CACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ferry_page_cache {
    char *mapping; /* never touched: it exists only so that mincore() can say what is cached */
    size_t mapping_bytes;
    bool may_be_huge; /* the file system may be able to cache the file in huge pages */
} ferry_page_cache;

/* It cannot fail. A zeroed ferry_page_cache works too, but less well. */
ferry_page_cache ferry_page_cache_open(int fd, uint64_t file_bytes);

void ferry_page_cache_close(const ferry_page_cache *cache);

/* True if most of a few samples of the range are cached, or if the kernel does not say. */
bool ferry_page_cache_has(const ferry_page_cache *cache, int fd, uint64_t offset, uint64_t bytes);

/*
 * Reads the huge pages that a range touches into the cache, where the kernel can. A plain read
 * would cache small pages, which take twice the CPU time to fill, and make the next read half as
 * fast, probably because the kernel moves each page to its active list on its second use.
 *
 * `fd` must be newly opened: the kernel stops reading ahead for one that has had many misses.
 */
void ferry_page_cache_fill(int fd, uint64_t offset, uint64_t bytes);

#endif
