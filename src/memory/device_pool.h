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
    FERRY_DEPOT_SPARES = 16
};

typedef struct ferry_spare {
    void *memory;
    size_t bytes;
    uint64_t stream_id;
    ferry_event freed; /* stands in for the stream, which may be destroyed */
} ferry_spare;

typedef struct ferry_depot {
    ferry_pool pool;
    /* It waits for other streams, so that they need not wait for each other. */
    ferry_stream meeting_point;
    ferry_spare spares[FERRY_DEPOT_SPARES]; /* oldest first */
    size_t spare_count;
    uint64_t spare_bytes;
} ferry_depot;

/*
 * Makes an allocation whose stream has been identified, and checks that it is the GPU's. `room` is
 * what the capacity has left for it and the spares; one that is larger comes from the pool that the
 * whole process shares.
 */
ferry_status ferry_depot_take(ferry_depot *depot, ferry_device *gpu, uint64_t capacity,
                              uint64_t room, ferry_allocation *allocation, ferry_error *err);

/* Frees it after the work on its own stream and on `stream`, both checked. */
ferry_status ferry_depot_give(ferry_depot *depot, ferry_device *gpu,
                              const ferry_allocation *allocation, ferry_stream stream,
                              bool may_keep, ferry_error *err);

/*
 * Frees the spares, and hands over the meeting point, or NULL. Once the caller has waited for that
 * stream and destroyed it, the pool can give their memory back.
 */
ferry_status ferry_depot_clear(ferry_depot *depot, ferry_device *gpu, ferry_stream *meeting_point,
                               ferry_error *err);

#endif
