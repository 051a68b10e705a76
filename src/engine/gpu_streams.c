#include "engine/gpu_streams.h"

#include <string.h>

enum {
    /* Each direction of the link has two streams for large transfers, and then one for small. */
    PER_DIRECTION = 3,
    SMALL = 2,
    ACROSS = 6,
    /* Kernels may wait for busy multiprocessors, so they have two streams that no DMA is behind. */
    KERNEL = 7,
    QUANTIZER = 9,
    STREAM_COUNT = 10,
    SPARE_STREAMS = 8,
};

/* Which of a direction's two large streams is in use, and how much it has been given. */
typedef struct alternation {
    int current;
    uint64_t bytes;
} alternation;

/* Opened by the first conversion that needs them. */
typedef struct buffer_pair {
    ferry_stream streams[2];
    char *memory; /* of both */
    size_t bytes; /* of each */
    size_t uses;
} buffer_pair;

static struct engine_streams {
    _Atomic(ferry_stream)
        streams[STREAM_COUNT]; /* made in order, so the last says whether all are there */
    alternation alternations[FERRY_ACROSS]; /* by direction */
    buffer_pair buffers[FERRY_ACROSS];      /* by direction */
} engine_streams[FERRY_MAX_GPUS];

static _Atomic(ferry_stream) spare_streams[FERRY_MAX_GPUS][SPARE_STREAMS];

bool ferry_gpu_streams_are_open(const ferry_device *gpu)
{
    return engine_streams[gpu->index].streams[STREAM_COUNT - 1] != NULL;
}

static ferry_status create_streams(ferry_device *gpu, ferry_stream *streams, size_t count,
                                   ferry_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (streams[i] == NULL)
            FERRY_TRY(gpu->backend->stream_create(gpu, &streams[i], err));
    }
    return FERRY_OK;
}

static void destroy_streams(ferry_device *gpu, const ferry_stream *streams, size_t count)
{
    for (size_t i = 0; i < count && streams[i] != NULL; i++)
        gpu->backend->stream_destroy(gpu, streams[i]);
}

/* Leaves `*stream` NULL, which is the default stream, if the GPU is too full for another. */
static ferry_status create_if_room(ferry_device *gpu, ferry_stream *stream, ferry_error *err)
{
    ferry_error failure;
    const ferry_status status = create_streams(gpu, stream, 1, &failure);
    return status == FERRY_OK || status == FERRY_E_NOMEM ? FERRY_OK
                                                         : ferry_error_forward(err, &failure);
}

ferry_status ferry_gpu_streams_open(ferry_device *gpu, ferry_error *err)
{
    for (size_t i = 0; i < STREAM_COUNT; i++) {
        ferry_stream stream = engine_streams[gpu->index].streams[i];
        FERRY_TRY(create_if_room(gpu, &stream, err));
        if (stream == NULL)
            break;
        engine_streams[gpu->index].streams[i] = stream;
    }
    return FERRY_OK;
}

ferry_status ferry_convert_buffers_open(ferry_device *gpu, ferry_direction direction, size_t bytes,
                                        ferry_error *err)
{
    buffer_pair *buffers = &engine_streams[gpu->index].buffers[direction];
    if (buffers->memory != NULL)
        return FERRY_OK;
    void *memory = NULL;
    FERRY_TRY(create_streams(gpu, buffers->streams, 2, err));
    FERRY_TRY(gpu->backend->alloc(gpu, 2 * bytes, &memory, err));
    buffers->memory = memory;
    buffers->bytes = bytes;
    return FERRY_OK;
}

static void close_rails(ferry_device *gpu, const struct engine_streams *r)
{
    for (size_t i = 0; i < STREAM_COUNT; i++)
        destroy_streams(gpu, &(ferry_stream){r->streams[i]}, 1);
    for (const buffer_pair *buffers = r->buffers; buffers < r->buffers + 2; buffers++) {
        destroy_streams(gpu, buffers->streams, 2);
        if (buffers->memory != NULL)
            gpu->backend->free(gpu, buffers->memory, 2 * buffers->bytes);
    }
}

void ferry_gpu_streams_close_all(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        const bool is_lost = ferry_device_is_lost(ferry_gpu(index));
        for (size_t i = 0; i < SPARE_STREAMS; i++) {
            ferry_stream spare = atomic_exchange(&spare_streams[index][i], NULL);
            destroy_streams(ferry_gpu(index), &spare, !is_lost);
        }
        if (!is_lost)
            close_rails(ferry_gpu(index), &engine_streams[index]);
        memset(&engine_streams[index], 0, sizeof(engine_streams[index]));
    }
}

static ferry_stream dma_stream(const ferry_device *gpu, ferry_direction direction, int which)
{
    const int index = direction == FERRY_ACROSS ? ACROSS : (int)direction * PER_DIRECTION + which;
    return engine_streams[gpu->index].streams[index];
}

ferry_stream ferry_small_stream(const ferry_device *gpu, ferry_direction direction)
{
    return dma_stream(gpu, direction, SMALL);
}

ferry_stream ferry_bulk_stream(const ferry_device *gpu, ferry_direction direction)
{
    return dma_stream(gpu, direction, 0);
}

ferry_status ferry_next_stream(ferry_device *gpu, ferry_direction direction, uint64_t bytes,
                               ferry_stream *stream, ferry_error *err)
{
    *stream = dma_stream(gpu, direction, 0);
    if (direction == FERRY_ACROSS)
        return FERRY_OK;
    alternation *a = &engine_streams[gpu->index].alternations[direction];
    if (a->bytes + bytes > FERRY_BYTES_BETWEEN_CHANGES) {
        FERRY_TRY(ferry_stream_follow(gpu, dma_stream(gpu, direction, 1 - a->current),
                                      dma_stream(gpu, direction, a->current), err));
        *a = (alternation){.current = 1 - a->current};
    }
    a->bytes += bytes;
    *stream = dma_stream(gpu, direction, a->current);
    return FERRY_OK;
}

ferry_stream ferry_kernel_stream(const ferry_device *gpu, size_t index)
{
    return engine_streams[gpu->index].streams[KERNEL + index % 2];
}

ferry_stream ferry_quantizer_stream(const ferry_device *gpu)
{
    return engine_streams[gpu->index].streams[QUANTIZER];
}

ferry_status ferry_spare_stream_take(ferry_device *gpu, ferry_stream *stream, ferry_error *err)
{
    *stream = NULL;
    for (size_t i = 0; i < SPARE_STREAMS && *stream == NULL; i++)
        *stream = atomic_exchange(&spare_streams[gpu->index][i], NULL);
    return create_if_room(gpu, stream, err);
}

void ferry_spare_stream_give(ferry_device *gpu, ferry_stream stream)
{
    for (size_t i = 0; i < SPARE_STREAMS && stream != NULL; i++)
        stream = atomic_exchange(&spare_streams[gpu->index][i], stream);
    destroy_streams(gpu, &stream, 1);
}

ferry_convert_buffer ferry_next_convert_buffer(const ferry_device *gpu, ferry_direction direction)
{
    buffer_pair *buffers = &engine_streams[gpu->index].buffers[direction];
    const size_t index = buffers->uses++ % 2;
    return (ferry_convert_buffer){
        buffers->streams[index],
        buffers->memory + (FERRY_WAITS(convert_buffers_apart) ? index * buffers->bytes : 0)};
}
