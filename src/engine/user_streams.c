#include "engine/user_streams.h"

ferry_status ferry_streams_find(ferry_streams *streams, ferry_stream stream, uint64_t gpus,
                                ferry_error *err)
{
    const bool is_ordered = stream != FERRY_STREAM_NONE;
    ferry_device *owner = NULL;
    if (is_ordered)
        FERRY_TRY(ferry_stream_device(stream, &owner, err));
    if (owner != NULL)
        gpus |= UINT64_C(1) << owner->index;

    streams->count = 0;
    while (gpus != 0) {
        ferry_device *gpu = ferry_take_gpu(&gpus);
        FERRY_TRY(ferry_device_open(gpu, err));
        if (!is_ordered)
            continue;
        ferry_stream theirs = owner == NULL || owner == gpu ? stream : NULL;
        FERRY_TRY(gpu->backend->stream_check(gpu, theirs, err));
        streams->items[streams->count].gpu = gpu;
        streams->items[streams->count++].stream = theirs;
    }
    return FERRY_OK;
}
