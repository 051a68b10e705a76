#include "io/page_cache.h"

#include <errno.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include "base/pages.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

enum {
    SAMPLES_PER_RANGE = 4
};

static bool is_resident(const void *page)
{
    unsigned char resident = 1;
    mincore((void *)page, 1, &resident);
    return (resident & 1) != 0;
}

/* On other file systems, an open may ask a server, and a mapping may cache a second copy. */
static bool is_on_local_disk(int fd)
{
    struct statfs facts;
    return fstatfs(fd, &facts) == 0 &&
           (facts.f_type == EXT4_SUPER_MAGIC || facts.f_type == XFS_SUPER_MAGIC ||
            facts.f_type == OVERLAYFS_SUPER_MAGIC);
}

ferry_page_cache ferry_page_cache_open(int fd, uint64_t file_bytes)
{
    ferry_page_cache cache = {.may_be_huge = file_bytes >= FERRY_HUGE_PAGE && is_on_local_disk(fd)};
    const size_t past_end = ferry_align_up(file_bytes, FERRY_HUGE_PAGE) + FERRY_HUGE_PAGE;
    const size_t bytes = past_end + ferry_page_size();
    char *mapping = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        return cache;
    /* If the process may not write to a file, mincore() claims every page, even past the end. */
    if (is_resident(mapping + past_end)) {
        munmap(mapping, bytes);
        return cache;
    }
    cache.mapping = mapping;
    cache.mapping_bytes = bytes;
    return cache;
}

void ferry_page_cache_close(const ferry_page_cache *cache)
{
    if (cache->mapping != NULL)
        munmap(cache->mapping, cache->mapping_bytes);
}

static bool has_byte(const ferry_page_cache *cache, int fd, uint64_t offset)
{
    if (offset < cache->mapping_bytes)
        return is_resident(cache->mapping + ferry_align_down(offset, ferry_page_size()));
    /* Second best, since it starts a little read-ahead and some file systems refuse it. */
    char byte = 0;
    const struct iovec one = {.iov_base = &byte, .iov_len = 1};
    return preadv2(fd, &one, 1, (off_t)offset, RWF_NOWAIT) >= 0 || errno != EAGAIN;
}

bool ferry_page_cache_has(const ferry_page_cache *cache, int fd, uint64_t offset, uint64_t bytes)
{
    const uint64_t step = bytes / SAMPLES_PER_RANGE;
    int misses = 0;
    for (uint64_t i = 0; i < SAMPLES_PER_RANGE && misses < SAMPLES_PER_RANGE / 2; i++)
        misses += !has_byte(cache, fd, offset + step * i + step / 2);
    return misses < SAMPLES_PER_RANGE / 2;
}

void ferry_page_cache_fill(int fd, uint64_t offset, uint64_t bytes)
{
    const uint64_t begin = ferry_align_down(offset, FERRY_HUGE_PAGE);
    const size_t span = ferry_align_up(offset + bytes, FERRY_HUGE_PAGE) - begin;
    char *mapping = mmap(NULL, span, PROT_READ, MAP_SHARED, fd, (off_t)begin);
    if (mapping == MAP_FAILED)
        return;
    /*
     * With this advice a fault reads exactly one huge page. Unlike a load from the mapping,
     * madvise() raises no signal if the file was cut short. The last page goes first, because the
     * thread with the range before this one is probably reading the first.
     */
    if (madvise(mapping, span, MADV_HUGEPAGE) == 0 && madvise(mapping, span, MADV_RANDOM) == 0) {
        for (size_t end = span; end > 0; end -= FERRY_HUGE_PAGE)
            madvise(mapping + end - FERRY_HUGE_PAGE, ferry_page_size(), MADV_POPULATE_READ);
    }
    munmap(mapping, span);
}
