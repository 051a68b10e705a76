/*
 * Host memory that is taken in pieces and given back all at once, by a reset. The time between two
 * resets is a round. Pieces never move. After a few rounds, one block holds the largest round.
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
    uint64_t taken_bytes;  /* in this round, without the gaps at the ends of blocks */
    uint64_t wanted_bytes; /* the size for a round's first block */
} ferry_arena;

/* `alignment` is at most 256, and the same each time. `bytes` is not 0. */
ferry_status ferry_arena_take(ferry_arena *arena, uint64_t bytes, size_t alignment, void **memory,
                              ferry_error *err);

void ferry_arena_reset(ferry_arena *arena);

void ferry_arena_free(ferry_arena *arena);

/*
 * The new size for memory that has proved too small. It has a margin, so that a need which keeps
 * rising causes few reallocations.
 */
static inline uint64_t ferry_grown_size(uint64_t held, uint64_t needed)
{
    return held == 0 ? needed : needed + needed / 4;
}

#endif
