/**
 * Parking: buffers wait in ordinary host memory, packed without loss, while their own memory is
 * used for something else. Unlike a stash, a parking pins nothing, gives its memory back to the
 * system, and can tell which bytes it has already.
 *
 * A parking holds the bytes, and the caller frees and allocates the buffers. A region is GPU memory
 * that does all of this itself and keeps its addresses, so that CUDA graphs stay valid.
 *
 * Neither can be used in a forked child, which may only destroy them.
 */
#ifndef TENSORFERRY_PARK_H
#define TENSORFERRY_PARK_H

#include <tensorferry/copy.h>

FERRY_BEGIN_DECLS

/** Contiguous memory on any device. */
typedef struct ferry_buffer {
    void *data;
    uint64_t bytes;
    ferry_dtype dtype; /**< Only a hint for packing: F16, BF16 and F32 shrink. */
    int reserved;      /**< Must be 0. */
} ferry_buffer;

enum ferry_park_flags {
    /**
     * The bytes are to be kept after the resume. They are hashed where they are, a MiB at a time,
     * and the next park copies only the pieces whose hashes are new. The hash has a random key, and
     * the chance that two different pieces have the same one is at most 2^-128.
     */
    FERRY_PARK_KEEP = 1,
    FERRY_PARK_DISCARD = 2 /**< For a region: keep nothing but `kept`, even if that is empty. */
};

typedef struct ferry_park_options {
    size_t struct_size;
    /** Followed as by a copy, and used for the kernels. FERRY_STREAM_NONE is refused. */
    ferry_stream stream;
    /**
     * The most GPU memory for packed bytes to pass through, from 4 MiB up. The default is 385 MiB.
     * A GPU that lacks the room gets less. One with none, or with no kernels, is parked unpacked.
     */
    uint64_t workspace_bytes;
    unsigned flags;
    int reserved; /**< Must be 0. */
    /** Counts unpacked bytes, and is called about 20 times a second, and once on success. */
    ferry_progress_fn progress;
    void *progress_context;
} ferry_park_options;

/**
 * Sets the destinations of `count` buffers, from number `first` on. NULL leaves a buffer out. The
 * memory must be ready for the work that is put on the call's stream from now on.
 *
 * After FERRY_E_NOMEM the library gives up most of its workspace, and may ask for the same buffers
 * once more. `err` is not NULL.
 */
typedef ferry_status (*ferry_provide_fn)(void *context, size_t first, size_t count,
                                         void **destinations, ferry_error *err);

typedef struct ferry_resume_options {
    size_t struct_size;
    ferry_stream stream;      /**< As for a park. */
    uint64_t workspace_bytes; /**< Likewise, but packed bytes do need about 4 MiB. */
    /**
     * In place of a list of destinations. It is called on this thread, for the buffers in order,
     * while earlier ones cross the link. That hides the time that allocating takes.
     */
    ferry_provide_fn provide;
    void *provide_context;
    ferry_progress_fn progress; /**< As for a park. */
    void *progress_context;
} ferry_resume_options;

typedef struct ferry_park_stats {
    size_t struct_size;
    uint64_t unpacked_bytes; /**< Of all that is held. */
    uint64_t packed_bytes;
    uint64_t copied_bytes; /**< The part of `packed_bytes` that the last park had to copy. */
    uint64_t host_bytes;   /**< The host memory that is taken, in pages of 2 MiB. */
    uint64_t region_bytes; /**< For a region: all its allocations. */
    uint64_t parked_bytes; /**< For a region: the allocations that now have no GPU memory. */
} ferry_park_stats;

/* ---- Parkings ---- */

/** It takes one call at a time. Another that is made meanwhile gives FERRY_E_BUSY. */
typedef struct ferry_parking ferry_parking;

FERRY_API FERRY_NODISCARD ferry_status ferry_parking_create(ferry_parking **parking,
                                                            ferry_error *err);

/** Gives the host memory back to the system. */
FERRY_API void ferry_parking_destroy(ferry_parking *parking);

/**
 * Copies the buffers into the parking, in place of what it held, and reuses its memory.
 *
 * Blocking: until the buffers have been read, and may be freed.
 * Errors:   the buffers are never written. A bad argument changes nothing, and any other failure
 *           leaves the parking empty. FERRY_E_NOMEM comes before the host, or the process's cgroup,
 *           would have to swap or kill a process.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_park(ferry_parking *parking,
                                                  const ferry_buffer *buffers, size_t count,
                                                  const ferry_park_options *options,
                                                  ferry_error *err);

/**
 * Writes each buffer to a destination of its size on the device that it came from. `count` is that
 * of the park. A destination that is NULL is left out, and the list is NULL if the options provide
 * them. No two may overlap, and each is aligned for its dtype if its buffer was.
 *
 * Blocking: until the data has arrived.
 * Errors:   the parking is unchanged whatever happens, so the call can be made again.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_resume(ferry_parking *parking,
                                                    void *const *destinations, size_t count,
                                                    const ferry_resume_options *options,
                                                    ferry_error *err);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_parking_get_stats(ferry_parking *parking,
                                                               ferry_park_stats *stats,
                                                               ferry_error *err);

/* ---- Regions ---- */

/** Calls on one region wait for each other. */
typedef struct ferry_gpu_region ferry_gpu_region;

typedef struct ferry_gpu_region_park_options {
    size_t struct_size;
    unsigned flags; /**< Of ferry_park_flags. */
    int reserved;   /**< Must be 0. */
    /** With FERRY_PARK_DISCARD: the parts to keep. Each lies in one allocation, and none overlap.
     */
    const ferry_buffer *kept;
    size_t kept_count;
    /** The allocations that hold these addresses are not parked, and may be used meanwhile. */
    void *const *staying;
    size_t staying_count;
} ferry_gpu_region_park_options;

/** Errors: FERRY_E_UNSUPPORTED for the CPU, and for a GPU with no virtual memory management. */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_region_create(ferry_device *gpu,
                                                               ferry_gpu_region **region,
                                                               ferry_error *err);

/**
 * Frees all its memory, parked or not.
 * Blocking: as ferry_gpu_region_free().
 */
FERRY_API void ferry_gpu_region_destroy(ferry_gpu_region *region);

/**
 * Takes GPU memory in whole pages of 2 MiB, so put small tensors together. 0 bytes gives NULL. It
 * may be called during a graph capture. Other GPUs reach the memory only through copies.
 *
 * Errors: FERRY_E_BUSY while the region is parked.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_region_alloc(ferry_gpu_region *region,
                                                              size_t bytes, ferry_dtype dtype,
                                                              void **memory, ferry_error *err);

/**
 * Frees an allocation, which may be parked. NULL does nothing.
 * Blocking: unless it is parked, waits for all the work on the GPU, as cudaFree() does.
 */
FERRY_API ferry_status ferry_gpu_region_free(ferry_gpu_region *region, void *memory,
                                             ferry_error *err);

/**
 * Moves the contents to the host, and gives the pages back to the driver. Until the resume,
 * whatever touches the addresses faults, as on freed memory. Parking a region that is parked does
 * nothing.
 *
 * Blocking: first waits for all the work on the GPU, which may not be capturing a graph. Transfers
 *           are not work on the GPU: wait for those that use the region.
 * Errors:   the region is left as it was.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_region_park(
    ferry_gpu_region *region, const ferry_gpu_region_park_options *options, ferry_error *err);

/**
 * Puts new pages at the same addresses, and fills them. What was not kept is zero. The host memory
 * goes back to the system, unless the park had FERRY_PARK_KEEP. Resuming a region that is not
 * parked does nothing.
 *
 * Blocking: until the data has arrived.
 * Errors:   the region stays parked, with all its contents, so the call can be made again.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_region_resume(ferry_gpu_region *region,
                                                               ferry_error *err);

/** Gives back the host memory that was kept after a resume. It does nothing while parked. */
FERRY_API void ferry_gpu_region_trim(ferry_gpu_region *region);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_region_get_stats(ferry_gpu_region *region,
                                                                  ferry_park_stats *stats,
                                                                  ferry_error *err);

FERRY_END_DECLS

#endif
