/*
 * Host memory that is taken bit by bit and given back all at once, round after round. What has been
 * taken never moves, and the arena soon settles on one block that fits the largest round.
 */
#ifndef FERRY_MEMORY_ARENA_H
#define FERRY_MEMORY_ARENA_H

#include "memory/block.h"

/* Zero is empty. */
typedef struct ferry_arena {
    ferry_device *pin_for; /* NULL for pageable memory */
    ferry_block **blocks;
    size_t block_count;
    size_t block_capacity;
    uint64_t held_bytes;
    uint64_t used_in_last;
    uint64_t taken_bytes;  /* in this round, as one block would count them */
    uint64_t wanted_bytes; /* of the first block */
} ferry_arena;

/* `alignment` is at most 256, and the same each time. `bytes` is not 0. */
ferry_status ferry_arena_take(ferry_arena *arena, uint64_t bytes, size_t alignment, void **memory,
                              ferry_error *err);

void ferry_arena_reset(ferry_arena *arena);

void ferry_arena_free(ferry_arena *arena);

/* For memory that has proved too small. A size that keeps rising is then seldom caught up with. */
static inline uint64_t ferry_grown_size(uint64_t held, uint64_t needed)
{
    return held == 0 ? needed : needed + needed / 4;
}

#endif
