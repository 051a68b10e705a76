/* Memory on a device, from the allocator that the program has plugged in or from the back end. */
#ifndef FERRY_MEMORY_ALLOCATOR_H
#define FERRY_MEMORY_ALLOCATOR_H

#include <tensorferry/scratch.h>

#include "backend/device.h"

typedef struct ferry_allocation {
    void *memory;
    size_t bytes;
    ferry_stream stream;       /* FERRY_STREAM_NONE unless it is scratch memory */
    uint64_t stream_id;        /* for scratch memory on a GPU */
    ferry_allocator allocator; /* zero for the back end, whose memory serves any stream at once */
} ferry_allocation;

/* Describes an allocation, and records the device's current allocator. No memory is taken yet. */
ferry_allocation ferry_allocation_begin(const ferry_device *device, size_t bytes,
                                        ferry_stream stream);

static inline bool ferry_allocation_is_custom(const ferry_allocation *allocation)
{
    return allocation->allocator.alloc != NULL;
}

/* Takes the memory from the recorded allocator, and sets `allocation->memory`. */
ferry_status ferry_allocation_make(ferry_allocation *allocation, ferry_device *device,
                                   ferry_error *err);

void ferry_allocation_free(const ferry_allocation *allocation, ferry_device *device);

#endif
