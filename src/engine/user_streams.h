/* The caller's streams that a transfer is ordered with. */
#ifndef FERRY_ENGINE_USER_STREAMS_H
#define FERRY_ENGINE_USER_STREAMS_H

#include "backend/device.h"

typedef struct ferry_streams {
    size_t count;
    struct {
        ferry_device *gpu;
        ferry_stream stream;
    } items[FERRY_MAX_GPUS];
} ferry_streams;

/*
 * Lists `stream`, and the default stream of every other GPU in the set, and opens all their GPUs. A
 * handle that belongs to no one GPU is listed for each. FERRY_STREAM_NONE lists nothing.
 */
ferry_status ferry_streams_find(ferry_streams *streams, ferry_stream stream, uint64_t gpus,
                                ferry_error *err);

/* Makes the list hold just this stream, and returns the list. */
static inline ferry_streams *ferry_one_stream(ferry_streams *list, ferry_device *gpu,
                                              ferry_stream stream)
{
    list->count = 1;
    list->items[0].gpu = gpu;
    list->items[0].stream = stream;
    return list;
}

/* The set that holds just this device. It is empty for NULL or the CPU. */
static inline uint64_t ferry_gpu_bit(const ferry_device *device)
{
    return device != NULL && device->info.is_gpu ? UINT64_C(1) << device->index : 0;
}

/* Removes the first GPU from a set that is not empty, and returns it. */
static inline ferry_device *ferry_take_gpu(uint64_t *gpus)
{
    const int index = __builtin_ctzll(*gpus);
    *gpus &= *gpus - 1;
    return ferry_gpu(index);
}

#endif
