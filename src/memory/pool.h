/* The pinned pool; the rest of its interface is public. */
#ifndef FERRY_MEMORY_POOL_H
#define FERRY_MEMORY_POOL_H

#include <tensorferry/pinned.h>

/* 0 means the default. Cached memory over the new cap is dropped; memory in use stays. */
void ferry_pool_set_cap(uint64_t bytes);

/* Whether any of the range is the pool's. */
bool ferry_pool_overlaps(const void *memory, size_t bytes);

#endif
