/** Counters that show which way bytes went, and where the time did. */
#ifndef TENSORFERRY_STATS_H
#define TENSORFERRY_STATS_H

#include <tensorferry/ticket.h>

FERRY_BEGIN_DECLS

/** Byte counts are since the process began, and cover what arrived. */
typedef struct ferry_stats {
    size_t struct_size;
    uint64_t threads;           /**< The setting in force. */
    uint64_t staging_bytes;     /**< Staging memory held now. */
    uint64_t staged_bytes;      /**< Moved to or from a GPU through staging memory. */
    uint64_t unstaged_bytes;    /**< Moved by a GPU straight from source to destination. */
    uint64_t host_bytes;        /**< Moved among host memory and files. */
    uint64_t direct_read_bytes; /**< Of all those, read from files around the page cache. */
    /** Times that a copier thread shared its CPU with another, and so moved to a free one. */
    uint64_t thread_moves;
} ferry_stats;

/** Numbered without gaps. Later versions may add more. */
typedef enum ferry_route {
    FERRY_ROUTE_HOST = 0,     /**< Among host memory and files, by the CPU. */
    FERRY_ROUTE_UPLOAD = 1,   /**< Packed into staging memory, then to a GPU. */
    FERRY_ROUTE_DOWNLOAD = 2, /**< From a GPU into staging memory, then unpacked. */
    FERRY_ROUTE_RELAY = 3,    /**< Between GPUs that are not peers, through staging memory. */
    FERRY_ROUTE_DMA = 4,      /**< Pinned or GPU memory on both sides, with no staging. */
    FERRY_ROUTE_SHUFFLE = 5   /**< Within one GPU, by a kernel: conversions, or many small runs. */
} ferry_route;

/**
 * A transfer moves in chunks, several at a time. `host_ns` is the time in which threads were
 * packing, unpacking, reading or writing at least one, and `gpu_ns` that in which a GPU had at
 * least one queued. The two overlap; the one that fills `run_ns` is the bottleneck.
 *
 * Packed bytes that cross the link take FERRY_ROUTE_DMA. A ticket counts them if its work is all on
 * one GPU's stream, as a restore's or the quantizer's may be. An offload's ticket counts none.
 */
typedef struct ferry_ticket_stats {
    size_t struct_size;
    uint64_t bytes;   /**< That arrived. A cast across the link counts as what crossed. */
    uint64_t routes;  /**< Bit N is set if it takes route N. */
    uint64_t wait_ns; /**< Before it could start: for streams, marks and earlier copies. */
    uint64_t run_ns;  /**< From then until it was done. */
    uint64_t host_ns;
    uint64_t gpu_ns;
} ferry_ticket_stats;

/** The same for all the transfers on one route since the process began. */
typedef struct ferry_route_stats {
    size_t struct_size;
    uint64_t bytes;
    uint64_t chunks;
    uint64_t host_ns;
    uint64_t gpu_ns;
} ferry_route_stats;

/** A static name such as "staged upload", or NULL if `route` is not one. */
FERRY_API const char *ferry_route_name(ferry_route route);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_get_stats(ferry_stats *stats, ferry_error *err);

/** Likewise. */
FERRY_API FERRY_NODISCARD ferry_status ferry_route_get_stats(ferry_route route,
                                                             ferry_route_stats *stats,
                                                             ferry_error *err);

/**
 * Likewise. DMAs that went straight onto the caller's stream have no `wait_ns`: the work ahead of
 * them there counts as `gpu_ns`.
 *
 * Errors: FERRY_E_BUSY until the transfer is done.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ticket_get_stats(const ferry_ticket *ticket,
                                                              ferry_ticket_stats *stats,
                                                              ferry_error *err);

FERRY_END_DECLS

#endif
