/*
 * A ring of pinned memory for each GPU, in which pageable sources wait for their stream. An event
 * after each use tells when the memory is free again. Memory that a stalled stream holds is
 * skipped, so no stream waits for another.
 */
#ifndef FERRY_MEMORY_UPLOAD_RING_H
#define FERRY_MEMORY_UPLOAD_RING_H

#include "backend/device.h"

enum {
    FERRY_RING_ALIGNMENT = 64,
};

/* Memory in a ring, which one thread fills and then queues copies from. */
typedef struct ferry_ring_lease {
    char *memory;
    ferry_device *gpu;
    ferry_stream stream;
    struct ferry_ring_span *span;
} ferry_ring_lease;

/*
 * Leases `bytes` for work on `stream`, which must not be in a graph capture. If the ring is full,
 * this waits for the stream's own earlier leases. `lease->memory` is NULL if that does not make
 * room, or if the ring cannot be pinned.
 */
ferry_status ferry_ring_acquire(ferry_device *gpu, ferry_stream stream, size_t bytes,
                                ferry_ring_lease *lease, ferry_error *err);

/*
 * Ends the lease. Its memory is reused after the work that is now on the stream. If the call fails,
 * it has waited for that work.
 */
ferry_status ferry_ring_release(const ferry_ring_lease *lease, ferry_error *err);

/* Frees each ring that has no lease, after waiting for the copies that are queued from it. */
void ferry_rings_free(void);

#endif
