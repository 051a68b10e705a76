#include "checkpoint/save/snapshot.h"

#include <string.h>

#include "backend/device.h"
#include "base/alloc.h"
#include "base/fork.h"
#include "base/pages.h"
#include "memory/pinned_pool.h"
#include "tensor/view.h"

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
static ferry_status find_device(const ferry_pair *pairs, size_t count, ferry_device **device,
                                ferry_error *err)
{
    *device = ferry_cpu();
    for (size_t i = 0; i < count && !(*device)->info.is_gpu; i++) {
        if (pairs[i].src.data != NULL)
            FERRY_TRY(ferry_locate(pairs[i].src.data, NULL, device, err));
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

/* Gives memory to the pairs' destinations, which have only dtypes and shapes, and fills it. */
static ferry_status fill(ferry_snapshot *s, ferry_pair *pairs, size_t count,
                         const ferry_copy_options *options, ferry_error *err)
{
    s->fork_count = ferry_fork_count();
    if ((s->copies = ferry_calloc(count, sizeof(*s->copies), err)) == NULL)
        return FERRY_E_NOMEM;
    s->count = count;
    ferry_device *device = NULL;
    FERRY_TRY(find_device(pairs, count, &device, err));
    for (size_t first = 0, end = 0; first < count; first = end) {
        uint64_t bytes = 0;
        for (; end < count; end++) {
            const uint64_t room = room_for(&pairs[end]);
            if (bytes > 0 && bytes + room > BLOCK_BYTES)
                break;
            pairs[end].dst.offset = bytes;
            bytes += room;
        }
        void *memory = NULL;
        if (bytes > 0)
            FERRY_TRY(add_block(s, device, bytes, &memory, err));
        for (size_t i = first; i < end; i++) {
            if (room_for(&pairs[i]) > 0)
                s->copies[i] = (char *)memory + pairs[i].dst.offset;
            pairs[i].dst.data = s->copies[i];
            pairs[i].dst.offset = 0;
        }
    }
    return ferry_copy_many(pairs, count, options, err);
}

ferry_status ferry_snapshot_take(ferry_snapshot *snapshot, ferry_manifest *manifest,
                                 const ferry_copy_options *options, ferry_error *err)
{
    ferry_pair *pairs = ferry_calloc(manifest->pair_count, sizeof(*pairs), err);
    if (pairs == NULL)
        return FERRY_E_NOMEM;
    memcpy(pairs, manifest->pairs, manifest->pair_count * sizeof(*pairs));
    const ferry_status status = fill(snapshot, pairs, manifest->pair_count, options, err);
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
        if (!b->is_pooled)
            ferry_pages_unmap(b->memory, b->bytes);
        else if (snapshot->fork_count == ferry_fork_count())
            ferry_pinned_free(b->memory, NULL);
    }
    ferry_free(snapshot->blocks);
    ferry_free(snapshot->copies);
    *snapshot = (ferry_snapshot){0};
}

/* ---- The public calls ---- */

ferry_status ferry_snapshot_create(const ferry_entry *tensors, size_t count,
                                   const ferry_copy_options *options, ferry_snapshot **snapshot,
                                   ferry_error *err)
{
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    FERRY_REQUIRE(snapshot, err);
    ferry_snapshot *made = ferry_calloc(1, sizeof(*made), err);
    ferry_pair *pairs = made != NULL ? ferry_malloc(count, sizeof(*pairs), err) : NULL;
    for (size_t i = 0; pairs != NULL && i < count; i++) {
        const ferry_view *src = &tensors[i].view;
        pairs[i] = (ferry_pair){.dst = ferry_view_of_shape(src->dtype, src->rank, src->shape),
                                .src = *src,
                                .name = tensors[i].name};
    }
    const ferry_status status =
        pairs != NULL ? fill(made, pairs, count, options, err) : FERRY_E_NOMEM;
    ferry_free(pairs);
    if (status == FERRY_OK)
        *snapshot = made;
    else
        ferry_snapshot_destroy(made);
    return status;
}

void *ferry_snapshot_data(const ferry_snapshot *snapshot, size_t index)
{
    return snapshot != NULL && index < snapshot->count ? snapshot->copies[index] : NULL;
}

void ferry_snapshot_destroy(ferry_snapshot *snapshot)
{
    if (snapshot != NULL)
        ferry_snapshot_free(snapshot);
    ferry_free(snapshot);
}
