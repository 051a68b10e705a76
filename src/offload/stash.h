/* The inside of a stash. */
#ifndef FERRY_OFFLOAD_STASH_H
#define FERRY_OFFLOAD_STASH_H

#include <tensorferry/offload.h>

#include "backend/device.h"

struct ferry_stash {
    atomic_size_t references;
    size_t count;
    ferry_entry *entries; /* each owns its shape and its name */
    ferry_device *pin_for;

    /* Constant once the offload has ended: */
    atomic_bool has_ended;
    ferry_error outcome;
    ferry_segment *segments; /* whose `values` are offsets in their tensors */
    size_t *owners;          /* for each segment, the index of its tensor */
    size_t segment_count;
    void **parts; /* from the pinned pool */
    size_t part_count;
    size_t part_capacity;
    uint64_t bytes;
};

/*
 * Checks and copies the names, dtypes and shapes, and makes room for the segments. The caller must
 * release `*stash` even if this fails.
 */
ferry_status ferry_stash_create(const ferry_entry *tensors, const ferry_dtype *dtypes, size_t count,
                                ferry_stash **stash, ferry_error *err);

static inline ferry_stash *ferry_stash_retain(ferry_stash *stash)
{
    stash->references++;
    return stash;
}

#endif
