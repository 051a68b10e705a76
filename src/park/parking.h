/* The inside of a parking, and what its two calls share. */
#ifndef FERRY_PARK_PARKING_H
#define FERRY_PARK_PARKING_H

#include <tensorferry/park.h>

#include "kernels/hash.h"
#include "park/host_pages.h"
#include "plan/planner.h"

typedef struct ferry_parked_buffer {
    uint64_t address; /* at the time of the park */
    uint64_t bytes;
    ferry_device *gpu; /* NULL for the host */
    ferry_dtype dtype; /* U8 if the buffer cannot be packed */
} ferry_parked_buffer;

typedef struct ferry_parked_segment {
    size_t buffer;
    uint64_t offset; /* in the buffer */
    uint32_t bytes;
    bool is_hashed;
    ferry_digest digest;
    /* Of the copy on the host. `packed_bytes` is 0 until there is one. */
    uint64_t place;
    uint32_t packed_bytes;
    ferry_dtype dtype; /* the buffer's, or U8 if the copy is raw */
} ferry_parked_segment;

/* The buffers of one park, and their segments in the same order. */
typedef struct ferry_parked_list {
    ferry_parked_buffer *buffers;
    size_t buffer_count;
    ferry_parked_segment *segments;
    size_t segment_count;
    uint64_t bytes;
    uint64_t gpus; /* a bit for each GPU that has a buffer, or has pinned one */
} ferry_parked_list;

struct ferry_parking {
    unsigned fork_count;
    atomic_bool is_busy;
    ferry_parked_list list;
    ferry_host_pages pages;
    uint64_t *key; /* of the hash; NULL until a park has asked for one */
    uint64_t copied_bytes;
};

/* Each public call holds the parking between these two. */
ferry_status ferry_parking_enter(ferry_parking *parking, ferry_error *err);
void ferry_parking_leave(ferry_parking *parking);

/* Frees all that the parking holds. */
void ferry_parking_clear(ferry_parking *parking);

void ferry_parked_list_free(ferry_parked_list *list);

/*
 * Checks one buffer's memory with the planner, and says which GPU has it. It adds that GPU to
 * `*gpus`, or else the one that pinned the memory. `bytes` is not 0.
 */
ferry_status ferry_buffer_locate(ferry_planner *planner, size_t index, void *data, uint64_t bytes,
                                 bool is_written, ferry_device **gpu, uint64_t *gpus,
                                 ferry_error *err);

typedef struct ferry_park_progress {
    ferry_progress_fn report; /* may be NULL */
    void *context;
    uint64_t done;
    uint64_t total;
    uint64_t due_ns;
} ferry_park_progress;

/* Counts the bytes, and reports them if it is time to. Fails if the caller then cancels. */
ferry_status ferry_park_progress_add(ferry_park_progress *progress, uint64_t bytes,
                                     ferry_error *err);

void ferry_park_progress_end(const ferry_park_progress *progress);

#endif
