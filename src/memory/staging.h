/* One direction's staging memory: equal slots, each holding a chunk and its table of moves. */
#ifndef FERRY_MEMORY_STAGING_H
#define FERRY_MEMORY_STAGING_H

#include "backend/device.h"

enum {
    FERRY_MAX_NODES = 8, /* that get staging of their own; GPUs on further nodes share the first */
    FERRY_MAX_SLOTS = 16,
    FERRY_SLOT_MOVES = 4096,
    FERRY_MAX_SLOT_BYTES = 8 << 20,
    FERRY_MIN_SHARE_BYTES = 1 << 20,
};

typedef struct ferry_slot {
    char *memory; /* NULL for no slot */
    size_t bytes;
    size_t used;
    char *data; /* the part that the current chunk has: page-aligned */
    ferry_move *moves;
    const struct ferry_staging *staging;
} ferry_slot;

typedef struct ferry_staging {
    char *memory; /* NULL until mapped */
    size_t bytes;
    size_t slot_bytes;
    size_t slot_count;
    _Atomic(ferry_device *) pinned_by; /* NULL until pinned */
} ferry_staging;

/* The bytes of data in one slot, a power of two, if a direction may take `share_bytes`. */
size_t ferry_slot_bytes(uint64_t share_bytes);

/* Takes only address space, until the slots are touched or pinned. */
ferry_status ferry_staging_map(ferry_staging *staging, uint64_t share_bytes, ferry_error *err);

/*
 * Moves the memory to the GPU's NUMA node, and pins it. Slots may be in use meanwhile. If there is
 * no memory to pin with, as on a full GPU, this succeeds and leaves the slots pageable: copies
 * through them are then slower, and kernels cannot use them.
 */
ferry_status ferry_staging_pin(ferry_staging *staging, ferry_device *gpu, ferry_error *err);

ferry_slot ferry_staging_slot(const ferry_staging *staging, size_t index);

static inline bool ferry_slot_is_pinned(const ferry_slot *slot)
{
    return slot->memory != NULL && slot->staging->pinned_by != NULL;
}

/*
 * Points `data` at room for a chunk. Small chunks rotate through the whole slot, because a GPU
 * is slow to overwrite lines that are still in the cache of the core that read them last.
 */
void ferry_slot_advance(ferry_slot *slot, size_t bytes);

void ferry_staging_free(ferry_staging *staging);

#endif
