#include "engine/gpu_streams.h"

#include <string.h>

enum {
    /* Indexes of a GPU's streams. Those of the upward and the downward direction come first. */
    PER_DIRECTION = 3,
    ACROSS = 6,
    /* Kernels may wait for busy multiprocessors, so they have two streams with no DMAs. */
    KERNEL = 7,
    STREAM_COUNT = 9,
    SPARE_STREAMS = 8,
    QUANTIZER_STREAMS = FERRY_QUANTIZER_DOWNLOADS + 1,
};

/* Which of a direction's two large streams is in use, and how much it has been given. */
typedef struct alternation {
    int current;
    uint64_t bytes;
} alternation;

/* A direction's two convert buffers, which the first conversion that needs them opens. */
typedef struct buffer_pair {
    ferry_stream streams[2];
    char *memory; /* of both */
    size_t bytes; /* of each */
    size_t uses;
} buffer_pair;

static struct engine_streams {
    /* These are made in order, so all exist if the last does. */
    _Atomic(ferry_stream) streams[STREAM_COUNT];
    alternation alternations[FERRY_ACROSS]; /* by direction */
    buffer_pair buffers[FERRY_ACROSS];      /* by direction */
} engine_streams[FERRY_MAX_GPUS];

static _Atomic(ferry_stream) spare_streams[FERRY_MAX_GPUS][SPARE_STREAMS];
static _Atomic(ferry_stream) dedicated_streams[FERRY_MAX_GPUS][QUANTIZER_STREAMS];

bool ferry_gpu_streams_are_open(const ferry_device *gpu)
{
    return engine_streams[gpu->index].streams[STREAM_COUNT - 1] != NULL;
}

static void destroy_stream(ferry_device *gpu, ferry_stream stream)
{
    if (stream != NULL && !ferry_device_is_lost(gpu))
        gpu->backend->stream_destroy(gpu, stream);
}

/* Creates `*stream` if it is NULL. It stays NULL, the default stream, if the GPU is too full. */
static ferry_status create_if_room(ferry_device *gpu, ferry_stream *stream, ferry_error *err)
{
    ferry_error failure;
    const ferry_status status =
        *stream == NULL ? gpu->backend->stream_create(gpu, stream, &failure) : FERRY_OK;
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
    for (size_t i = 0; i < 2; i++) {
        if (buffers->streams[i] == NULL)
            FERRY_TRY(gpu->backend->stream_create(gpu, &buffers->streams[i], err));
    }
    FERRY_TRY(gpu->backend->alloc(gpu, 2 * bytes, &memory, err));
    buffers->memory = memory;
    buffers->bytes = bytes;
    return FERRY_OK;
}

void ferry_gpu_streams_close_all(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        ferry_device *gpu = ferry_gpu(index);
        struct engine_streams *own = &engine_streams[index];
        for (size_t i = 0; i < SPARE_STREAMS; i++)
            destroy_stream(gpu, atomic_exchange(&spare_streams[index][i], NULL));
        for (size_t i = 0; i < STREAM_COUNT; i++)
            destroy_stream(gpu, own->streams[i]);
        for (const buffer_pair *pair = own->buffers; pair < own->buffers + FERRY_ACROSS; pair++) {
            destroy_stream(gpu, pair->streams[0]);
            destroy_stream(gpu, pair->streams[1]);
            if (pair->memory != NULL && !ferry_device_is_lost(gpu))
                gpu->backend->free(gpu, pair->memory, 2 * pair->bytes);
        }
        memset(own, 0, sizeof(*own));
    }
}

ferry_stream ferry_dma_stream(const ferry_device *gpu, ferry_direction direction, int which)
{
    const int index = direction == FERRY_ACROSS ? ACROSS : (int)direction * PER_DIRECTION + which;
    return engine_streams[gpu->index].streams[index];
}

ferry_status ferry_next_stream(ferry_device *gpu, ferry_direction direction, uint64_t bytes,
                               ferry_stream *stream, ferry_error *err)
{
    *stream = ferry_dma_stream(gpu, direction, FERRY_BULK_STREAM);
    if (direction == FERRY_ACROSS)
        return FERRY_OK;
    alternation *a = &engine_streams[gpu->index].alternations[direction];
    if (a->bytes + bytes > FERRY_BYTES_BETWEEN_CHANGES) {
        FERRY_TRY(ferry_stream_follow(gpu, ferry_dma_stream(gpu, direction, 1 - a->current),
                                      ferry_dma_stream(gpu, direction, a->current), err));
        *a = (alternation){.current = 1 - a->current};
    }
    a->bytes += bytes;
    *stream = ferry_dma_stream(gpu, direction, a->current);
    return FERRY_OK;
}

ferry_stream ferry_kernel_stream(const ferry_device *gpu, size_t index)
{
    return engine_streams[gpu->index].streams[KERNEL + index % 2];
}

ferry_status ferry_dedicated_stream(ferry_device *gpu, ferry_quantizer_role role,
                                    ferry_stream *stream, ferry_error *err)
{
    _Atomic(ferry_stream) *kept = &dedicated_streams[gpu->index][role];
    if (*kept == NULL) {
        ferry_stream made = NULL;
        FERRY_TRY(gpu->backend->stream_create(gpu, &made, err));
        if (!atomic_compare_exchange_strong(kept, &(ferry_stream){NULL}, made))
            destroy_stream(gpu, made); /* another thread was first */
    }
    *stream = *kept;
    return FERRY_OK;
}

void ferry_dedicated_streams_close(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        for (size_t role = 0; role < QUANTIZER_STREAMS; role++)
            destroy_stream(ferry_gpu(index),
                           atomic_exchange(&dedicated_streams[index][role], NULL));
    }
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
    destroy_stream(gpu, stream);
}

ferry_convert_buffer ferry_next_convert_buffer(const ferry_device *gpu, ferry_direction direction)
{
    buffer_pair *buffers = &engine_streams[gpu->index].buffers[direction];
    const size_t index = buffers->uses++ % 2;
    return (ferry_convert_buffer){
        .stream = buffers->streams[index],
        .memory =
            buffers->memory + (FERRY_WAITS(convert_buffers_apart) ? index * buffers->bytes : 0)};
}
