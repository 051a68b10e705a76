/* The pinned pool's private calls. The public ones are in tensorferry/pinned.h. */
#ifndef FERRY_MEMORY_PINNED_POOL_H
#define FERRY_MEMORY_PINNED_POOL_H

#include <tensorferry/pinned.h>

/*
 * What a forked child gets of memory that is in use. The kernel cannot put off copying a pinned
 * page, so a copy costs the fork time and the child memory.
 */
typedef enum ferry_inheritance {
    FERRY_INHERIT_COPY,
    FERRY_INHERIT_SHARED, /* for memory that is written once, before any child can read it */
    FERRY_INHERIT_NONE,   /* for memory that a child neither reads nor frees */
} ferry_inheritance;

/* As ferry_pinned_alloc(), which is this with FERRY_INHERIT_COPY. */
ferry_status ferry_pool_alloc(ferry_device *device, size_t bytes, ferry_inheritance inheritance,
                              void **memory, ferry_error *err);

/* A cap of 0 means the default. Cached memory over the new cap is dropped; memory in use stays. */
void ferry_pinned_pool_set_cap(uint64_t bytes);

/* Whether any byte of the range is in one of the pool's buffers. */
bool ferry_pool_overlaps(const void *memory, size_t bytes);

#endif
