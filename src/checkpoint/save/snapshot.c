#include "checkpoint/save/snapshot.h"

#include "backend/device.h"
#include "base/alloc.h"
#include "base/pages.h"
#include "memory/pinned_pool.h"

/* A snapshot is in blocks, so that the pinned pool can supply the part that fits its cap. */
#define BLOCK_BYTES (256 * FERRY_MIB)

typedef struct ferry_snapshot_block {
    void *memory;
    uint64_t bytes;
    bool is_pooled;
} block;

static uint64_t room_for(const ferry_pair *pair)
{
    return ferry_align_up(ferry_stored_bytes(pair), FERRY_DEVICE_ALIGNMENT);
}

/* The first GPU that a tensor is on, or else the CPU. */
static ferry_status find_device(const ferry_manifest *m, ferry_device **device, ferry_error *err)
{
    *device = ferry_cpu();
    for (size_t i = 0; i < m->pair_count && !(*device)->info.is_gpu; i++) {
        if (m->pairs[i].src.data != NULL)
            FERRY_TRY(ferry_locate(m->pairs[i].src.data, NULL, device, err));
    }
    return FERRY_OK;
}

static ferry_status add_block(ferry_snapshot *s, ferry_device *device, uint64_t bytes,
                              void **memory, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(s->blocks, s->block_capacity, s->block_count + 1, err));
    const bool is_pooled =
        ferry_pool_alloc(device, bytes, FERRY_INHERIT_NONE, memory, NULL) == FERRY_OK;
    if (!is_pooled)
        FERRY_TRY(ferry_pages_map(bytes, device->info.numa_node, memory, err));
    s->blocks[s->block_count++] =
        (block){.memory = *memory, .bytes = bytes, .is_pooled = is_pooled};
    return FERRY_OK;
}

static ferry_status place(ferry_snapshot *s, const ferry_manifest *m, ferry_pair *pairs,
                          ferry_error *err)
{
    ferry_device *device = NULL;
    FERRY_TRY(find_device(m, &device, err));
    for (size_t first = 0, end = 0; first < m->pair_count; first = end) {
        uint64_t bytes = 0;
        for (; end < m->pair_count; end++) {
            const uint64_t room = room_for(&m->pairs[end]);
            if (bytes > 0 && bytes + room > BLOCK_BYTES)
                break;
            pairs[end] = m->pairs[end];
            pairs[end].dst.offset = bytes;
            bytes += room;
        }
        void *memory = NULL;
        if (bytes > 0)
            FERRY_TRY(add_block(s, device, bytes, &memory, err));
        for (size_t i = first; i < end; i++)
            pairs[i].dst.data = memory;
    }
    return FERRY_OK;
}

ferry_status ferry_snapshot_take(ferry_snapshot *snapshot, ferry_manifest *manifest,
                                 const ferry_copy_options *options, ferry_error *err)
{
    ferry_pair *pairs = ferry_calloc(manifest->pair_count, sizeof(*pairs), err);
    ferry_status status = pairs != NULL ? place(snapshot, manifest, pairs, err) : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_copy_many(pairs, manifest->pair_count, options, err);
    for (size_t i = 0; i < manifest->pair_count && status == FERRY_OK; i++) {
        ferry_pair *pair = &manifest->pairs[i];
        pair->src = pairs[i].dst;
        ferry_free((void *)pair->scaling); /* the snapshot has it applied */
        pair->scaling = NULL;
    }
    ferry_free(pairs);
    return status;
}

void ferry_snapshot_free(ferry_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->block_count; i++) {
        const block *b = &snapshot->blocks[i];
        if (b->is_pooled)
            ferry_pinned_free(b->memory, NULL);
        else
            ferry_pages_unmap(b->memory, b->bytes);
    }
    ferry_free(snapshot->blocks);
    *snapshot = (ferry_snapshot){0};
}
