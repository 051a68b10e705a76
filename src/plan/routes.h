/*
 * A route is one way of moving bytes, and a row of the table in routes.c. The row chooses who runs
 * the stages, the slots and the size of the chunks. A stage then chooses its own DMAs or kernels.
 */
#ifndef FERRY_PLAN_ROUTES_H
#define FERRY_PLAN_ROUTES_H

#include <tensorferry/stats.h>

enum {
    FERRY_ROUTE_COUNT = FERRY_ROUTE_SHUFFLE + 1
};

/* What is true of some runs. A set of these facts chooses their row. */
enum {
    FERRY_FROM_GPU = 1 << 0,
    FERRY_TO_GPU = 1 << 1,
    FERRY_WITHIN_GPU = 1 << 2, /* both ends are on the same GPU */
    FERRY_READS_FILE = 1 << 3,
    FERRY_WRITES_FILE = 1 << 4,
    FERRY_CONVERTS = 1 << 5,
    FERRY_SUITS_DMA = 1 << 6,   /* a copy engine reaches both ends, and a run is worth a DMA */
    FERRY_COLD_FILE = 1 << 7,   /* the source is not cached; known only as each chunk comes up */
    FERRY_REMOTE_FILE = 1 << 8, /* the source is a file whose source has a depth; see io/file.h */
    FERRY_DECODES = 1 << 9, /* the source is quantized blocks, and the destination their values */
};

/* Who runs a stage. */
typedef enum ferry_worker {
    FERRY_NOBODY,
    FERRY_THREADS,
    FERRY_GPU,
} ferry_worker;

/* Which staging memory lends a chunk its slot. */
typedef enum ferry_slot_kind {
    FERRY_NO_SLOT,
    FERRY_UPLOAD_SLOT,
    FERRY_DOWNLOAD_SLOT,
    FERRY_REMOTE_SLOT, /* many, since each may wait long for its bytes */
    FERRY_SLOT_KINDS,
} ferry_slot_kind;

/* When the direct executor can take the route. */
typedef enum ferry_direct_use {
    FERRY_NEVER_DIRECT,
    FERRY_DIRECT_IF_SMALL, /* the calling thread does the copying, so only in a blocking call */
    FERRY_ALWAYS_DIRECT,   /* each run is one DMA or one kernel */
} ferry_direct_use;

typedef struct ferry_route_row {
    unsigned when;   /* the row applies if all of these facts hold... */
    unsigned unless; /* ...and none of these */
    ferry_route counted_as;
    /* With two stages, the first fills a slot and the second empties it. */
    ferry_worker stages[2];
    ferry_slot_kind slot;
    ferry_direct_use direct;
    uint32_t most_chunk_bytes;
    bool fits_slot;     /* a chunk is no larger than a slot */
    bool scales_chunks; /* a smaller transfer gets smaller chunks, so that its stages overlap */
    bool is_capped;     /* it uses a link or a disk, so a job may have only so much in flight */
    bool rotates_slot;  /* successive chunks take different parts of a slot; see staging.h */
    bool is_tuned;      /* the tuner chooses how threads write the slot */
} ferry_route_row;

static inline bool ferry_route_is_remote(const ferry_route_row *route)
{
    return (route->when & FERRY_REMOTE_FILE) != 0;
}

/* The first row that applies. The last row applies to everything. */
const ferry_route_row *ferry_route_for(unsigned facts);

/* The name of a set's one route, or words that say it has several. Bit N stands for route N. */
const char *ferry_routes_label(uint64_t routes);

#endif
