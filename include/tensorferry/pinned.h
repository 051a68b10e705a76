/** Pinned host memory, which a GPU reads and writes without the CPU's help. */
#ifndef TENSORFERRY_PINNED_H
#define TENSORFERRY_PINNED_H

#include <tensorferry/device.h>

FERRY_BEGIN_DECLS

typedef struct ferry_pinned_stats {
    size_t struct_size;
    uint64_t used_bytes;   /**< Handed out and not yet freed, after rounding. */
    uint64_t cached_bytes; /**< Freed, and kept pinned for reuse. */
    uint64_t peak_bytes;   /**< The most that used and cached bytes have added up to. */
    uint64_t cap_bytes;
    uint64_t allocations;
    uint64_t reuses; /**< The allocations that the cache served. */
} ferry_pinned_stats;

/**
 * Takes page-aligned memory from the pool. Every GPU can use it; it lies near `device`. For the CPU
 * device it is pooled but not pinned. The size is rounded up by less than 2 MiB, and 0 gives NULL.
 * A forked child gets a copy of the memory that is in use, and none of what is cached.
 *
 * Blocking: pinning new memory, and unpinning cached memory to make room, may wait for the GPU.
 * Errors:   FERRY_E_NOMEM if the pool would pass its cap even after dropping what it has cached.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_pinned_alloc(ferry_device *device, size_t bytes,
                                                          void **memory, ferry_error *err);

/**
 * Returns memory to the pool, without waiting: no transfer or kernel may still be using it.
 * Errors: FERRY_E_INVALID for a pointer that is not the pool's, or was freed before.
 */
FERRY_API ferry_status ferry_pinned_free(void *memory, ferry_error *err);

/**
 * Returns cached memory to the system until at most `keep_bytes` of it are left.
 * Blocking: may wait for the GPU.
 */
FERRY_API void ferry_pinned_trim(uint64_t keep_bytes);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_pinned_get_stats(ferry_pinned_stats *stats,
                                                              ferry_error *err);

/**
 * Pins the caller's own writable memory, of any alignment, outside the pool and its cap. It must be
 * unregistered before it is freed. For the CPU device this does nothing.
 *
 * Blocking: may wait for the GPU.
 * Errors:   FERRY_E_INVALID if any of the range is pinned already, or is the pool's.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_pinned_register(ferry_device *device, void *memory,
                                                             size_t bytes, ferry_error *err);

/**
 * Undoes ferry_pinned_register() for the same device and pointer.
 * Blocking: may wait for the GPU.
 */
FERRY_API ferry_status ferry_pinned_unregister(ferry_device *device, void *memory,
                                               ferry_error *err);

/**
 * Faults in pageable memory of the caller's on the library's threads, with huge pages if the system
 * allows. A copy into newly allocated memory is faster after this. The contents do not change. It
 * is only advice: the parts that do not fill an aligned 2 MiB page are skipped, and it cannot fail.
 */
FERRY_API void ferry_host_prefault(void *memory, size_t bytes);

FERRY_END_DECLS

#endif
