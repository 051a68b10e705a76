/*
 * One GPU's stream-ordered memory: a pool of the driver's, and in front of it a few blocks that
 * were freed lately. Handing one of those back to the stream that freed it takes a third of the
 * time.
 *
 * It is for one thread at a time. Zero is empty.
 */
#ifndef FERRY_MEMORY_DEVICE_POOL_H
#define FERRY_MEMORY_DEVICE_POOL_H

#include "memory/allocator.h"

enum {
    FERRY_CACHED_BLOCKS = 16
};

typedef struct ferry_cached_block {
    void *memory;
    size_t bytes;
    uint64_t stream_id;
    ferry_event freed; /* stands in for the stream, which may be destroyed */
} ferry_cached_block;

typedef struct ferry_device_pool {
    ferry_driver_pool pool;
    /* It waits for other streams, so that they need not wait for each other. */
    ferry_stream join_stream;
    ferry_cached_block cached_blocks[FERRY_CACHED_BLOCKS]; /* oldest first */
    size_t cached_count;
    uint64_t cached_bytes;
} ferry_device_pool;

/*
 * Makes an allocation whose stream has been identified, and checks that it is the GPU's. `room` is
 * what the capacity has left for it and the spares; one that is larger comes from the pool that the
 * whole process shares.
 */
ferry_status ferry_device_pool_take(ferry_device_pool *cache, ferry_device *gpu, uint64_t capacity,
                                    uint64_t room, ferry_allocation *allocation, ferry_error *err);

/* Frees it after the work on its own stream and on `stream`, both checked. */
ferry_status ferry_device_pool_give(ferry_device_pool *cache, ferry_device *gpu,
                                    const ferry_allocation *allocation, ferry_stream stream,
                                    bool may_keep, ferry_error *err);

/*
 * Frees the spares, and hands over the meeting point, or NULL. Once the caller has waited for that
 * stream and destroyed it, the pool can give their memory back.
 */
ferry_status ferry_device_pool_clear(ferry_device_pool *cache, ferry_device *gpu,
                                     ferry_stream *join_stream, ferry_error *err);

#endif
