#include "memory/block.h"

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"

ferry_status ferry_block_create(ferry_device *device, ferry_device *pin_for, uint64_t bytes,
                                size_t alignment, ferry_block **block, ferry_error *err)
{
    FERRY_TRY(ferry_device_open(device, err));
    ferry_block *b = ferry_calloc(1, sizeof(*b), err);
    if (b == NULL)
        return FERRY_E_NOMEM;

    b->device = device->info.is_gpu || pin_for == NULL ? device : NULL;
    b->allocated_bytes =
        bytes + ferry_max(alignment, FERRY_DEVICE_ALIGNMENT) - FERRY_DEVICE_ALIGNMENT;
    const ferry_status status =
        b->device != NULL ? device->backend->alloc(device, b->allocated_bytes, &b->allocation, err)
                          : ferry_pinned_alloc(pin_for, b->allocated_bytes, &b->allocation, err);
    if (status != FERRY_OK) {
        ferry_free(b);
        return status;
    }
    b->data = ferry_pointer(ferry_align_up((uintptr_t)b->allocation, alignment));
    atomic_init(&b->references, 1);
    *block = b;
    return FERRY_OK;
}

void ferry_block_retain(ferry_block *block, size_t references)
{
    atomic_fetch_add_explicit(&block->references, references, memory_order_relaxed);
}

void ferry_block_release(ferry_block *block)
{
    if (block == NULL || atomic_fetch_sub(&block->references, 1) != 1)
        return;
    if (block->device == NULL)
        ferry_pinned_free(block->allocation, NULL);
    else if (!ferry_device_is_lost(block->device))
        block->device->backend->free(block->device, block->allocation, block->allocated_bytes);
    ferry_free(block);
}
