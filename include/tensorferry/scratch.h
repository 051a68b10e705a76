/** Stream-ordered scratch memory, and plugging in your own device allocator. */
#ifndef TENSORFERRY_SCRATCH_H
#define TENSORFERRY_SCRATCH_H

#include <tensorferry/device.h>

FERRY_BEGIN_DECLS

/** Sizes are after rounding up to 256 bytes. */
typedef struct ferry_scratch_stats {
    size_t struct_size;
    uint64_t used_bytes; /**< Handed out and not yet freed, overflow included. */
    uint64_t peak_bytes;
    uint64_t overflow_bytes; /**< The part of `used_bytes` that is beyond the capacity. */
    uint64_t capacity_bytes;
    uint64_t allocations;
    uint64_t overflows; /**< The allocations that did not fit in the capacity. */
} ferry_scratch_stats;

/**
 * Takes 256-byte aligned memory, for the work that is put on `stream` from now on and for whatever
 * is ordered after that. 0 bytes gives NULL. The CPU device ignores `stream`.
 *
 * Blocking: waits for no stream.
 * Errors:   FERRY_E_INVALID for another GPU's stream or FERRY_STREAM_NONE, and FERRY_E_UNSUPPORTED
 *           for one that is being captured into a graph.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_scratch_alloc(ferry_device *device, size_t bytes,
                                                           ferry_stream stream, void **memory,
                                                           ferry_error *err);

/**
 * Gives memory back, in any order. Nothing reuses it before the work that is now on `stream`, and
 * on the stream that it was taken for, which must still exist. If that is cudaStreamPerThread, only
 * the thread that took the memory can free it. Transfers are not work on a stream: wait for those
 * that use it, or order the stream after them.
 *
 * Blocking: waits for no stream, unless the GPU has no memory pools.
 * Errors:   the memory stays yours. FERRY_E_INVALID also if it is not the device's live scratch.
 */
FERRY_API ferry_status ferry_scratch_free(ferry_device *device, void *memory, ferry_stream stream,
                                          ferry_error *err);

/**
 * Sets how much the device's scratch pool may hold on to, and trims it. What does not fit is an
 * ordinary stream-ordered allocation, which goes back to the driver after it is freed. The default
 * is an eighth of the device's memory, up to 1 GiB.
 *
 * Blocking: as ferry_scratch_trim().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_scratch_set_capacity(ferry_device *device,
                                                                  uint64_t bytes, ferry_error *err);

/**
 * Gives the pool's free memory back to the driver.
 * Blocking: may wait for the streams that freed it.
 */
FERRY_API void ferry_scratch_trim(ferry_device *device);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_scratch_get_stats(ferry_device *device,
                                                               ferry_scratch_stats *stats,
                                                               ferry_error *err);

/**
 * Both functions may be called on any thread, several at once, with any device current.
 *
 * For scratch memory they get a stream, the same one both times, and work as cudaMallocAsync() and
 * cudaFreeAsync() do. For lasting memory they get FERRY_STREAM_NONE, and work as cudaMalloc() and
 * cudaFree() do: the memory is free of earlier work, and may still be in use by queued kernels when
 * it comes back.
 */
typedef struct ferry_allocator {
    size_t struct_size;
    /** Gives 256-byte aligned memory, or NULL if there is none. `bytes` is not 0. */
    void *(*alloc)(void *context, size_t bytes, ferry_stream stream);
    void (*free)(void *context, void *memory, size_t bytes, ferry_stream stream);
    void *context;
} ferry_allocator;

/**
 * Makes the library take its memory on `device` from `allocator`: tensors, batches, prefetch
 * buffers and scratch, which then has no capacity of its own. NULL restores the built-in one. Only
 * the 16 MiB that conversions pass through in each direction still come from the driver.
 *
 * Lifetime: memory goes back to the allocator that it came from, whose context must last that long.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_device_set_allocator(ferry_device *device,
                                                                  const ferry_allocator *allocator,
                                                                  ferry_error *err);

FERRY_END_DECLS

#endif
