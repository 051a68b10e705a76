#include "memory/block.h"

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"

static ferry_status allocate(ferry_block *b, ferry_device *pin_for, ferry_error *err)
{
    ferry_allocation *a = &b->allocation;
    switch (b->kind) {
    case FERRY_BLOCK_PINNED:
        return ferry_pinned_alloc(pin_for, a->bytes, &a->memory, err);
    case FERRY_BLOCK_SCRATCH:
        return ferry_scratch_alloc(b->device, a->bytes, a->stream, &a->memory, err);
    default:
        return ferry_allocation_make(a, b->device, err);
    }
}

static ferry_status create(const ferry_block *like, ferry_device *pin_for, size_t alignment,
                           ferry_block **block, ferry_error *err)
{
    FERRY_TRY(ferry_device_open(like->device, err));
    ferry_block *b = ferry_malloc(1, sizeof(*b), err);
    if (b == NULL)
        return FERRY_E_NOMEM;
    *b = *like;
    const ferry_status status = allocate(b, pin_for, err);
    if (status != FERRY_OK) {
        ferry_free(b);
        return status;
    }
    b->data = ferry_pointer(ferry_align_up((uintptr_t)b->allocation.memory, alignment));
    atomic_init(&b->references, 1);
    *block = b;
    return FERRY_OK;
}

ferry_status ferry_block_create(ferry_device *device, ferry_device *pin_for, uint64_t bytes,
                                size_t alignment, ferry_block **block, ferry_error *err)
{
    const uint64_t slack = ferry_max(alignment, FERRY_DEVICE_ALIGNMENT) - FERRY_DEVICE_ALIGNMENT;
    const ferry_block like = {
        .kind = device->info.is_gpu || pin_for == NULL ? FERRY_BLOCK_ALLOCATED : FERRY_BLOCK_PINNED,
        .device = device,
        .allocation = ferry_allocation_begin(device, bytes + slack, FERRY_STREAM_NONE),
    };
    return create(&like, pin_for, alignment, block, err);
}

ferry_status ferry_block_borrow(ferry_device *device, ferry_stream stream, uint64_t bytes,
                                ferry_block **block, ferry_error *err)
{
    const ferry_block like = {
        .kind = FERRY_BLOCK_SCRATCH,
        .device = device,
        .allocation = {.bytes = bytes, .stream = stream},
    };
    return create(&like, NULL, FERRY_DEVICE_ALIGNMENT, block, err);
}

void ferry_block_retain(ferry_block *block, size_t references)
{
    atomic_fetch_add_explicit(&block->references, references, memory_order_relaxed);
}

void ferry_block_release(ferry_block *block)
{
    if (block == NULL || atomic_fetch_sub(&block->references, 1) != 1)
        return;
    const ferry_allocation *a = &block->allocation;
    if (block->kind == FERRY_BLOCK_PINNED)
        ferry_pinned_free(a->memory, NULL);
    else if (block->kind == FERRY_BLOCK_SCRATCH)
        ferry_scratch_free(block->device, a->memory, a->stream, NULL);
    else
        ferry_allocation_free(a, block->device);
    ferry_free(block);
}
