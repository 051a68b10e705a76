#include "memory/device_pool.h"

#include <string.h>

static ferry_status open_meeting_point(ferry_depot *depot, ferry_device *gpu, ferry_error *err)
{
    return depot->meeting_point == NULL
               ? gpu->backend->stream_create(gpu, &depot->meeting_point, err)
               : FERRY_OK;
}

static void remove_spare(ferry_depot *depot, ferry_device *gpu, size_t index)
{
    ferry_spare *spare = &depot->spares[index];
    gpu->backend->event_destroy(gpu, spare->freed);
    depot->spare_bytes -= spare->bytes;
    memmove(spare, spare + 1, (--depot->spare_count - index) * sizeof(*spare));
}

/* On the caller's stream if that freed it, so that the driver can reuse it there at once. */
static ferry_status free_oldest_spare(ferry_depot *depot, ferry_device *gpu, ferry_stream stream,
                                      uint64_t stream_id, ferry_error *err)
{
    const ferry_spare *oldest = depot->spares;
    if (stream == FERRY_STREAM_NONE || oldest->stream_id != stream_id) {
        FERRY_TRY(open_meeting_point(depot, gpu, err));
        stream = depot->meeting_point;
        FERRY_TRY(gpu->backend->stream_wait(gpu, stream, oldest->freed, err));
    }
    FERRY_TRY(gpu->backend->pool_free(gpu, stream, oldest->memory, err));
    remove_spare(depot, gpu, 0);
    return FERRY_OK;
}

static ferry_status free_spares(ferry_depot *depot, ferry_device *gpu, uint64_t keep_bytes,
                                ferry_stream stream, uint64_t stream_id, ferry_error *err)
{
    while (depot->spare_bytes > keep_bytes)
        FERRY_TRY(free_oldest_spare(depot, gpu, stream, stream_id, err));
    return FERRY_OK;
}

static bool take_spare(ferry_depot *depot, ferry_device *gpu, uint64_t stream_id,
                       ferry_allocation *a)
{
    for (size_t i = depot->spare_count; i-- > 0;) {
        if (depot->spares[i].bytes == a->bytes && depot->spares[i].stream_id == stream_id) {
            a->memory = depot->spares[i].memory;
            remove_spare(depot, gpu, i);
            return true;
        }
    }
    return false;
}

ferry_status ferry_depot_take(ferry_depot *depot, ferry_device *gpu, uint64_t capacity,
                              uint64_t room, ferry_allocation *allocation, ferry_error *err)
{
    const size_t bytes = allocation->bytes;
    ferry_stream stream = allocation->stream;
    const uint64_t id = allocation->stream_id;
    if (bytes <= room && take_spare(depot, gpu, id, allocation))
        return FERRY_OK;
    FERRY_TRY(ferry_stream_check(gpu, stream, err));
    if (bytes <= room) {
        FERRY_TRY(free_spares(depot, gpu, room - bytes, stream, id, err));
        if (depot->pool == NULL)
            FERRY_TRY(gpu->backend->pool_create(gpu, capacity, &depot->pool, err));
    }

    ferry_pool pool = bytes <= room ? depot->pool : NULL;
    if (depot->spare_count > 0 &&
        gpu->backend->pool_alloc(gpu, pool, stream, bytes, &allocation->memory, NULL) == FERRY_OK)
        return FERRY_OK;
    FERRY_TRY(free_spares(depot, gpu, 0, stream, id, err)); /* they may be what is missing */
    return gpu->backend->pool_alloc(gpu, pool, stream, bytes, &allocation->memory, err);
}

ferry_status ferry_depot_give(ferry_depot *depot, ferry_device *gpu,
                              const ferry_allocation *allocation, ferry_stream stream,
                              bool may_keep, ferry_error *err)
{
    ferry_spare spare = {allocation->memory, allocation->bytes, allocation->stream_id, NULL};
    if (stream != allocation->stream) {
        FERRY_TRY(open_meeting_point(depot, gpu, err));
        FERRY_TRY(ferry_stream_follow(gpu, depot->meeting_point, allocation->stream, err));
        FERRY_TRY(ferry_stream_follow(gpu, depot->meeting_point, stream, err));
        return gpu->backend->pool_free(gpu, depot->meeting_point, spare.memory, err);
    }
    if (!may_keep)
        return gpu->backend->pool_free(gpu, stream, spare.memory, err);

    if (depot->spare_count == FERRY_DEPOT_SPARES)
        FERRY_TRY(free_oldest_spare(depot, gpu, stream, spare.stream_id, err));
    FERRY_TRY(gpu->backend->event_record(gpu, stream, &spare.freed, err));
    depot->spares[depot->spare_count++] = spare;
    depot->spare_bytes += spare.bytes;
    return FERRY_OK;
}

ferry_status ferry_depot_clear(ferry_depot *depot, ferry_device *gpu, ferry_stream *meeting_point,
                               ferry_error *err)
{
    const ferry_status status = free_spares(depot, gpu, 0, FERRY_STREAM_NONE, 0, err);
    *meeting_point = depot->meeting_point;
    depot->meeting_point = NULL;
    return status;
}
