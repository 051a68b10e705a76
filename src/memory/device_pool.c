#include "memory/device_pool.h"

#include <string.h>

static ferry_status open_join_stream(ferry_device_pool *cache, ferry_device *gpu, ferry_error *err)
{
    return cache->join_stream == NULL ? gpu->backend->stream_create(gpu, &cache->join_stream, err)
                                      : FERRY_OK;
}

static void remove_cached(ferry_device_pool *cache, ferry_device *gpu, size_t index)
{
    ferry_cached_block *cached = &cache->cached_blocks[index];
    gpu->backend->event_destroy(gpu, cached->freed);
    cache->cached_bytes -= cached->bytes;
    memmove(cached, cached + 1, (--cache->cached_count - index) * sizeof(*cached));
}

/* Uses `stream` if the block came from it, so that the driver can reuse it there at once. */
static ferry_status free_oldest_cached(ferry_device_pool *cache, ferry_device *gpu,
                                       ferry_stream stream, uint64_t stream_id, ferry_error *err)
{
    const ferry_cached_block *oldest = cache->cached_blocks;
    if (stream == FERRY_STREAM_NONE || oldest->stream_id != stream_id) {
        FERRY_TRY(open_join_stream(cache, gpu, err));
        stream = cache->join_stream;
        FERRY_TRY(FERRY_WAIT(trim_for_cached_block,
                             gpu->backend->stream_wait(gpu, stream, oldest->freed, err)));
    }
    FERRY_TRY(gpu->backend->pool_free(gpu, stream, oldest->memory, err));
    remove_cached(cache, gpu, 0);
    return FERRY_OK;
}

static ferry_status free_cached_blocks(ferry_device_pool *cache, ferry_device *gpu,
                                       uint64_t keep_bytes, ferry_stream stream, uint64_t stream_id,
                                       ferry_error *err)
{
    while (cache->cached_bytes > keep_bytes)
        FERRY_TRY(free_oldest_cached(cache, gpu, stream, stream_id, err));
    return FERRY_OK;
}

static bool take_cached(ferry_device_pool *cache, ferry_device *gpu, uint64_t stream_id,
                        ferry_allocation *a)
{
    for (size_t i = cache->cached_count; i-- > 0;) {
        if (cache->cached_blocks[i].bytes == a->bytes &&
            (cache->cached_blocks[i].stream_id == stream_id ||
             !FERRY_WAITS(reuse_for_other_stream))) {
            a->memory = cache->cached_blocks[i].memory;
            remove_cached(cache, gpu, i);
            return true;
        }
    }
    return false;
}

ferry_status ferry_device_pool_take(ferry_device_pool *cache, ferry_device *gpu, uint64_t capacity,
                                    uint64_t room, ferry_allocation *allocation, ferry_error *err)
{
    const size_t bytes = allocation->bytes;
    ferry_stream stream = allocation->stream;
    const uint64_t id = allocation->stream_id;
    if (bytes <= room && take_cached(cache, gpu, id, allocation))
        return FERRY_OK;
    FERRY_TRY(ferry_stream_check(gpu, stream, err));
    if (bytes <= room) {
        FERRY_TRY(free_cached_blocks(cache, gpu, room - bytes, stream, id, err));
        if (cache->pool == NULL)
            FERRY_TRY(gpu->backend->pool_create(gpu, capacity, &cache->pool, err));
    }

    ferry_driver_pool pool = bytes <= room ? cache->pool : NULL;
    if (cache->cached_count > 0 &&
        gpu->backend->pool_alloc(gpu, pool, stream, bytes, &allocation->memory, NULL) == FERRY_OK)
        return FERRY_OK;
    FERRY_TRY(free_cached_blocks(cache, gpu, 0, stream, id, err)); /* to make room */
    return gpu->backend->pool_alloc(gpu, pool, stream, bytes, &allocation->memory, err);
}

ferry_status ferry_device_pool_give(ferry_device_pool *cache, ferry_device *gpu,
                                    const ferry_allocation *allocation, ferry_stream stream,
                                    bool may_keep, ferry_error *err)
{
    ferry_cached_block cached = {.memory = allocation->memory,
                                 .bytes = allocation->bytes,
                                 .stream_id = allocation->stream_id};
    if (stream != allocation->stream) {
        FERRY_TRY(open_join_stream(cache, gpu, err));
        FERRY_TRY(FERRY_WAIT(free_for_taking_stream, ferry_stream_follow(gpu, cache->join_stream,
                                                                         allocation->stream, err)));
        FERRY_TRY(FERRY_WAIT(free_for_freeing_stream,
                             ferry_stream_follow(gpu, cache->join_stream, stream, err)));
        return gpu->backend->pool_free(gpu, cache->join_stream, cached.memory, err);
    }
    if (!may_keep)
        return gpu->backend->pool_free(gpu, stream, cached.memory, err);

    if (cache->cached_count == FERRY_CACHED_BLOCKS)
        FERRY_TRY(free_oldest_cached(cache, gpu, stream, cached.stream_id, err));
    FERRY_TRY(gpu->backend->event_record(gpu, stream, &cached.freed, err));
    cache->cached_blocks[cache->cached_count++] = cached;
    cache->cached_bytes += cached.bytes;
    return FERRY_OK;
}

ferry_status ferry_device_pool_clear(ferry_device_pool *cache, ferry_device *gpu,
                                     ferry_stream *join_stream, ferry_error *err)
{
    const ferry_status status = free_cached_blocks(cache, gpu, 0, FERRY_STREAM_NONE, 0, err);
    *join_stream = cache->join_stream;
    cache->join_stream = NULL;
    return status;
}
