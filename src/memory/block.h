/* Reference-counted memory on a device, which tensors share. */
#ifndef FERRY_MEMORY_BLOCK_H
#define FERRY_MEMORY_BLOCK_H

#include "memory/allocator.h"

typedef struct ferry_block {
    atomic_size_t references;
    enum {
        FERRY_BLOCK_ALLOCATED, /* by the device's allocator */
        FERRY_BLOCK_PINNED,
        FERRY_BLOCK_SCRATCH,
    } kind;
    ferry_device *device;
    ferry_allocation allocation;
    char *data; /* aligned as was asked */
} ferry_block;

/* On the CPU, the memory is pinned for `pin_for` unless that is NULL. `bytes` is not 0. */
ferry_status ferry_block_create(ferry_device *device, ferry_device *pin_for, uint64_t bytes,
                                size_t alignment, ferry_block **block, ferry_error *err);

/* A block of scratch memory, which is freed on the same stream. */
ferry_status ferry_block_borrow(ferry_device *device, ferry_stream stream, uint64_t bytes,
                                ferry_block **block, ferry_error *err);

void ferry_block_retain(ferry_block *block, size_t references);

void ferry_block_release(ferry_block *block);

#endif
