/** The one engine that all transfers of a process share. It starts by itself when needed. */
#ifndef TENSORFERRY_CONFIG_H
#define TENSORFERRY_CONFIG_H

#include <tensorferry/device.h>

FERRY_BEGIN_DECLS

typedef struct ferry_config {
    size_t struct_size;
    /**
     * How many threads copy, counting one that waits for the result; at most 256. The default is
     * the TENSORFERRY_THREADS variable, or else the CPUs that the process may use, up to 16.
     */
    size_t threads;
    /**
     * The most staging memory on each NUMA node whose GPUs are used, half for each direction; 2 MiB
     * or more. The default is 128 MiB. Remote files take about 64 further slots of the same size.
     */
    uint64_t staging_bytes;
    /** The pinned pool's cap. The default is half of the memory that the process may use. */
    uint64_t pinned_cap_bytes;
} ferry_config;

/**
 * Replaces all the settings. It stops the engine's threads and frees its staging and GPU memory, so
 * with NULL it is also the way to give those back. The next transfer starts the engine again.
 *
 * Blocking: until the threads have ended, and what ferry_copy_many_on_stream() put in its pinned
 *           ring has arrived. Freeing GPU memory waits for that GPU's kernels.
 * Errors:   FERRY_E_BUSY if a transfer is in flight, with nothing changed.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_configure(const ferry_config *config,
                                                       ferry_error *err);

/**
 * Does now what the first transfers would: the device's context, kernels, threads and staging
 * memory. The GPU memory that conversions pass through is left for the first one in each direction.
 *
 * Blocking: until that is done, which the driver may make wait for running kernels.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_warm_up(ferry_device *device, ferry_error *err);

/** Reads a size of one byte or more, such as "5GB", "1.5 GiB" or "4096". A kB is 1000 bytes. */
FERRY_API FERRY_NODISCARD ferry_status ferry_size_parse(const char *text, uint64_t *bytes,
                                                        ferry_error *err);

FERRY_END_DECLS

#endif
