/* Memory on a device, from the allocator that the program has plugged in or from the back end. */
#ifndef FERRY_MEMORY_ALLOCATOR_H
#define FERRY_MEMORY_ALLOCATOR_H

#include <tensorferry/scratch.h>

#include "backend/device.h"

typedef struct ferry_allocation {
    void *memory;
    size_t bytes;
    ferry_stream stream;       /* FERRY_STREAM_NONE if it is lasting */
    uint64_t stream_id;        /* for scratch memory on a GPU */
    ferry_allocator allocator; /* zero for the back end, whose memory serves any stream at once */
} ferry_allocation;

/* An allocation that is yet to be made, from the allocator that is in force. */
ferry_allocation ferry_allocation_begin(const ferry_device *device, size_t bytes,
                                        ferry_stream stream);

static inline bool ferry_allocation_is_custom(const ferry_allocation *allocation)
{
    return allocation->allocator.alloc != NULL;
}

ferry_status ferry_allocation_make(ferry_allocation *allocation, ferry_device *device,
                                   ferry_error *err);

void ferry_allocation_free(const ferry_allocation *allocation, ferry_device *device);

#endif
