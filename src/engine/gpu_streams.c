#include "engine/gpu_streams.h"

#include <string.h>

enum {
    /* Each direction has twin engine_streams, and then an express one. */
    UP = 0,
    DOWN = 3,
    SMALL = 2,
    ACROSS = 6,
    /* Kernels may wait for busy multiprocessors, so they keep out of the DMAs' way. */
    KERNEL = 7,
    QUANTIZER = 9,
    STREAM_COUNT = 10,
    SPARE_STREAMS = 8,
};

typedef struct pace {
    int twin;
    uint64_t bytes;
} pace;

/* Opened by the first conversion that needs them. */
typedef struct buffer_pair {
    ferry_stream streams[2];
    char *memory; /* for both */
    size_t bytes; /* of each */
    size_t index;
} buffer_pair;

static struct engine_streams {
    /* Created in order, so the last says whether all are there. */
    _Atomic(ferry_stream) streams[STREAM_COUNT];
    pace up;
    pace down;
    buffer_pair buffers[2]; /* by whether they are for data from the GPU */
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

ferry_status ferry_convert_buffers_open(ferry_device *gpu, bool from_gpu, size_t bytes,
                                        ferry_error *err)
{
    buffer_pair *buffers = &engine_streams[gpu->index].buffers[from_gpu];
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

static ferry_stream dma_stream(const ferry_device *gpu, bool to_gpu, bool from_gpu, int which)
{
    const int first = to_gpu ? UP : DOWN;
    return engine_streams[gpu->index].streams[to_gpu && from_gpu ? ACROSS : first + which];
}

ferry_stream ferry_small_stream(const ferry_device *gpu, bool to_gpu, bool from_gpu)
{
    return dma_stream(gpu, to_gpu, from_gpu, SMALL);
}

ferry_stream ferry_bulk_stream(const ferry_device *gpu, bool to_gpu, bool from_gpu)
{
    return dma_stream(gpu, to_gpu, from_gpu, 0);
}

ferry_status ferry_next_stream(ferry_device *gpu, bool to_gpu, bool from_gpu, uint64_t bytes,
                               ferry_stream *stream, ferry_error *err)
{
    if (to_gpu && from_gpu) {
        *stream = engine_streams[gpu->index].streams[ACROSS];
        return FERRY_OK;
    }
    pace *p = to_gpu ? &engine_streams[gpu->index].up : &engine_streams[gpu->index].down;
    if (p->bytes + bytes > FERRY_BYTES_BETWEEN_CHANGES) {
        FERRY_TRY(ferry_stream_follow(gpu, dma_stream(gpu, to_gpu, from_gpu, !p->twin),
                                      dma_stream(gpu, to_gpu, from_gpu, p->twin), err));
        *p = (pace){.twin = !p->twin};
    }
    p->bytes += bytes;
    *stream = dma_stream(gpu, to_gpu, from_gpu, p->twin);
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

ferry_convert_buffer ferry_next_convert_buffer(const ferry_device *gpu, bool from_gpu)
{
    buffer_pair *buffers = &engine_streams[gpu->index].buffers[from_gpu];
    const size_t index = buffers->index++ % 2;
    return (ferry_convert_buffer){buffers->streams[index],
                                  buffers->memory + index * buffers->bytes};
}
