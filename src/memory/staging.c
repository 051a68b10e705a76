#include "memory/staging.h"

#include <sys/mman.h>

#include "base/pages.h"
#include "io/file.h"
#include "memory/pin.h"

/* Enough to have one filling, one crossing the link, one waiting, and one kept for others. */
enum {
    FEWEST_SLOTS = 4
};

#define TABLE_BYTES (FERRY_SLOT_MOVES * sizeof(ferry_move))

/* The most that stays within the share after rounding up to pages. */
static uint64_t usable(uint64_t share_bytes)
{
    return share_bytes >= FERRY_HUGE_PAGE ? ferry_align_down(share_bytes, FERRY_HUGE_PAGE)
                                          : FERRY_MIN_SHARE_BYTES;
}

size_t ferry_slot_bytes(uint64_t share_bytes)
{
    const uint64_t room = usable(share_bytes) / FEWEST_SLOTS - TABLE_BYTES;
    return ferry_min(UINT64_C(1) << ferry_log2(room), FERRY_MAX_SLOT_BYTES);
}

ferry_status ferry_staging_map(ferry_staging *staging, uint64_t share_bytes, ferry_error *err)
{
    const size_t slot_bytes = ferry_slot_bytes(share_bytes);
    const size_t slot_count =
        ferry_min(usable(share_bytes) / (slot_bytes + TABLE_BYTES), FERRY_MAX_SLOTS);
    const size_t bytes = ferry_pages_round(slot_count * (slot_bytes + TABLE_BYTES));
    void *memory = NULL;
    FERRY_TRY(ferry_pages_map(bytes, -1, &memory, err));
    /* Copy-on-write could give us new pages while the GPU or the disk writes to the old ones. */
    madvise(memory, bytes, MADV_DONTFORK);
    *staging = (ferry_staging){
        .memory = memory, .bytes = bytes, .slot_bytes = slot_bytes, .slot_count = slot_count};
    return FERRY_OK;
}

ferry_status ferry_staging_pin(ferry_staging *staging, ferry_device *gpu, ferry_error *err)
{
    ferry_pages_place(staging->memory, staging->bytes, gpu->info.numa_node);
    ferry_pages_populate(staging->memory, staging->bytes);
    ferry_error failure;
    const ferry_status status = ferry_pages_pin(gpu, staging->memory, staging->bytes, &failure);
    if (status == FERRY_OK)
        staging->pinned_by = gpu;
    return status == FERRY_OK || status == FERRY_E_NOMEM ? FERRY_OK
                                                         : ferry_error_forward(err, &failure);
}

ferry_slot ferry_staging_slot(const ferry_staging *staging, size_t index)
{
    char *tables = staging->memory + staging->slot_count * staging->slot_bytes;
    return (ferry_slot){
        .memory = staging->memory + index * staging->slot_bytes,
        .bytes = staging->slot_bytes,
        .moves = (ferry_move *)(void *)(tables + index * TABLE_BYTES),
        .staging = staging,
    };
}

void ferry_slot_advance(ferry_slot *slot, size_t bytes)
{
    bytes = ferry_align_up(bytes, FERRY_DIRECT_ALIGNMENT);
    if (bytes > slot->bytes - slot->used)
        slot->used = 0;
    slot->data = slot->memory + slot->used;
    slot->used += bytes;
}

void ferry_staging_free(ferry_staging *staging)
{
    if (staging->memory != NULL)
        ferry_pages_discard(staging->pinned_by, staging->memory, staging->bytes);
    *staging = (ferry_staging){0};
}
