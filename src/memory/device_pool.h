/*
 * One GPU's stream-ordered memory: a pool of the driver's, and in front of it a few blocks that
 * were freed lately. Giving one of those back to the stream that freed it takes a third as long as
 * asking the driver's pool.
 *
 * Only one thread at a time may use a ferry_device_pool. Zero is empty.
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
    /*
     * Blocks are freed on this stream after it has waited for the callers' streams, so that those
     * need not wait for each other.
     */
    ferry_stream join_stream;
    ferry_cached_block cached_blocks[FERRY_CACHED_BLOCKS]; /* oldest first */
    size_t cached_count;
    uint64_t cached_bytes;
} ferry_device_pool;

/*
 * Takes the memory for an allocation whose `stream_id` is set, and checks that its stream is this
 * GPU's. `room` is how much of the capacity is left for the allocation and the cached blocks. A
 * larger allocation comes from the driver's default pool, which the whole process shares.
 */
ferry_status ferry_device_pool_take(ferry_device_pool *cache, ferry_device *gpu, uint64_t capacity,
                                    uint64_t room, ferry_allocation *allocation, ferry_error *err);

/*
 * Frees the allocation after the work on its own stream and on `stream`. The caller has checked
 * both streams. With `may_keep`, the memory may become a cached block.
 */
ferry_status ferry_device_pool_give(ferry_device_pool *cache, ferry_device *gpu,
                                    const ferry_allocation *allocation, ferry_stream stream,
                                    bool may_keep, ferry_error *err);

/*
 * Frees the cached blocks, and gives the caller the join stream, which may be NULL. Once the caller
 * has waited for that stream and destroyed it, the driver's pool can release the blocks' memory.
 */
ferry_status ferry_device_pool_clear(ferry_device_pool *cache, ferry_device *gpu,
                                     ferry_stream *join_stream, ferry_error *err);

#endif
