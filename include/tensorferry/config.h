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
    /** The most staging memory, half for each direction; 2 MiB or more. The default is 128 MiB. */
    uint64_t staging_bytes;
    /** The pinned pool's cap. The default is half of the memory that the process may use. */
    uint64_t pinned_cap_bytes;
} ferry_config;

/** Byte counts are since the process began, and cover what arrived. */
typedef struct ferry_stats {
    size_t struct_size;
    uint64_t threads;           /**< The setting in force. */
    uint64_t staging_bytes;     /**< Staging memory held now. */
    uint64_t staged_bytes;      /**< Moved to or from a GPU through staging memory. */
    uint64_t unstaged_bytes;    /**< Moved by a GPU straight from source to destination. */
    uint64_t host_bytes;        /**< Moved among host memory and files. */
    uint64_t direct_read_bytes; /**< Of all those, read from files around the page cache. */
} ferry_stats;

/**
 * Replaces all the settings. It stops the engine's threads and frees its staging and GPU memory, so
 * with NULL it is also the way to give those back. The next transfer starts the engine again.
 *
 * Errors: FERRY_E_BUSY if a transfer is in flight, with nothing changed.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_configure(const ferry_config *config,
                                                       ferry_error *err);

/**
 * Does now what the first transfers would: the device's context, kernels, threads and staging
 * memory. The GPU memory that conversions pass through is left for the first one in each direction.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_warm_up(ferry_device *device, ferry_error *err);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_get_stats(ferry_stats *stats, ferry_error *err);

FERRY_END_DECLS

#endif
