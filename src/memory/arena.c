#include "memory/arena.h"

#include "base/alloc.h"
#include "base/numbers.h"

enum {
    SMALLEST_BLOCK = 4096
};

static ferry_status add_block(ferry_arena *arena, uint64_t needed, ferry_error *err)
{
    /* Later blocks grow with the round, so that many small requests need few of them. */
    const uint64_t expected = arena->block_count == 0 ? arena->wanted_bytes : arena->held_bytes / 4;
    const uint64_t bytes = ferry_max(ferry_max(needed, expected), SMALLEST_BLOCK);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers
    FERRY_TRY(FERRY_RESERVE(arena->blocks, arena->block_capacity, arena->block_count + 1, err));
    FERRY_TRY(ferry_block_create(ferry_cpu(), arena->pin_for, bytes, FERRY_DEVICE_ALIGNMENT,
                                 &arena->blocks[arena->block_count], err));
    arena->block_count++;
    arena->held_bytes += bytes;
    arena->used_in_last = 0;
    return FERRY_OK;
}

ferry_status ferry_arena_take(ferry_arena *arena, uint64_t bytes, size_t alignment, void **memory,
                              ferry_error *err)
{
    bytes = ferry_align_up(bytes, alignment);
    if (arena->block_count == 0 ||
        bytes > arena->blocks[arena->block_count - 1]->allocation.bytes - arena->used_in_last)
        FERRY_TRY(add_block(arena, bytes, err));
    *memory = arena->blocks[arena->block_count - 1]->data + arena->used_in_last;
    arena->used_in_last += bytes;
    arena->taken_bytes += bytes;
    return FERRY_OK;
}

static void drop_blocks(ferry_arena *arena)
{
    while (arena->block_count > 0)
        ferry_block_release(arena->blocks[--arena->block_count]);
    arena->held_bytes = 0;
}

void ferry_arena_reset(ferry_arena *arena)
{
    if (arena->block_count > 1) {
        arena->wanted_bytes = ferry_grown_size(arena->wanted_bytes, arena->taken_bytes);
        drop_blocks(arena);
    }
    arena->used_in_last = 0;
    arena->taken_bytes = 0;
}

void ferry_arena_free(ferry_arena *arena)
{
    drop_blocks(arena);
    ferry_free(arena->blocks);
}
