#include "engine/gpu_streams.h"

#include <string.h>

enum {
    /* Each direction has twin rails, and then an express one. */
    UP = 0,
    DOWN = 3,
    EXPRESS = 2,
    ACROSS = 6,
    /* Kernels may wait for busy multiprocessors, so they keep out of the DMAs' way. */
    KERNEL = 7,
    SIDING = 9,
    RAIL_COUNT = 10,
    SPARE_STREAMS = 8,
};

typedef struct pace {
    int twin;
    uint64_t bytes;
} pace;

/* Opened by the first conversion that needs them. */
typedef struct dock_pair {
    ferry_stream streams[2];
    char *memory; /* for both */
    size_t bytes; /* of each */
    size_t turn;
} dock_pair;

static struct rails {
    /* Created in order, so the last says whether all are there. */
    _Atomic(ferry_stream) streams[RAIL_COUNT];
    pace up;
    pace down;
    dock_pair docks[2]; /* by whether they are for data from the GPU */
} rails[FERRY_MAX_GPUS];

static _Atomic(ferry_stream) spare_streams[FERRY_MAX_GPUS][SPARE_STREAMS];

bool ferry_rails_are_open(const ferry_device *gpu)
{
    return rails[gpu->index].streams[RAIL_COUNT - 1] != NULL;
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

ferry_status ferry_rails_open(ferry_device *gpu, ferry_error *err)
{
    for (size_t i = 0; i < RAIL_COUNT; i++) {
        ferry_stream stream = rails[gpu->index].streams[i];
        FERRY_TRY(create_if_room(gpu, &stream, err));
        if (stream == NULL)
            break;
        rails[gpu->index].streams[i] = stream;
    }
    return FERRY_OK;
}

ferry_status ferry_docks_open(ferry_device *gpu, bool from_gpu, size_t bytes, ferry_error *err)
{
    dock_pair *docks = &rails[gpu->index].docks[from_gpu];
    if (docks->memory != NULL)
        return FERRY_OK;
    void *memory = NULL;
    FERRY_TRY(create_streams(gpu, docks->streams, 2, err));
    FERRY_TRY(gpu->backend->alloc(gpu, 2 * bytes, &memory, err));
    docks->memory = memory;
    docks->bytes = bytes;
    return FERRY_OK;
}

static void close_rails(ferry_device *gpu, const struct rails *r)
{
    for (size_t i = 0; i < RAIL_COUNT; i++)
        destroy_streams(gpu, &(ferry_stream){r->streams[i]}, 1);
    for (const dock_pair *docks = r->docks; docks < r->docks + 2; docks++) {
        destroy_streams(gpu, docks->streams, 2);
        if (docks->memory != NULL)
            gpu->backend->free(gpu, docks->memory, 2 * docks->bytes);
    }
}

void ferry_rails_close_all(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        const bool is_lost = ferry_device_is_lost(ferry_gpu(index));
        for (size_t i = 0; i < SPARE_STREAMS; i++) {
            ferry_stream spare = atomic_exchange(&spare_streams[index][i], NULL);
            destroy_streams(ferry_gpu(index), &spare, !is_lost);
        }
        if (!is_lost)
            close_rails(ferry_gpu(index), &rails[index]);
        memset(&rails[index], 0, sizeof(rails[index]));
    }
}

static ferry_stream dma_rail(const ferry_device *gpu, bool to_gpu, bool from_gpu, int which)
{
    const int first = to_gpu ? UP : DOWN;
    return rails[gpu->index].streams[to_gpu && from_gpu ? ACROSS : first + which];
}

ferry_stream ferry_rail_express(const ferry_device *gpu, bool to_gpu, bool from_gpu)
{
    return dma_rail(gpu, to_gpu, from_gpu, EXPRESS);
}

ferry_stream ferry_rail_bulk(const ferry_device *gpu, bool to_gpu, bool from_gpu)
{
    return dma_rail(gpu, to_gpu, from_gpu, 0);
}

ferry_status ferry_rail_paced(ferry_device *gpu, bool to_gpu, bool from_gpu, uint64_t bytes,
                              ferry_stream *stream, ferry_error *err)
{
    if (to_gpu && from_gpu) {
        *stream = rails[gpu->index].streams[ACROSS];
        return FERRY_OK;
    }
    pace *p = to_gpu ? &rails[gpu->index].up : &rails[gpu->index].down;
    if (p->bytes + bytes > FERRY_BYTES_BETWEEN_CHANGES) {
        FERRY_TRY(ferry_stream_follow(gpu, dma_rail(gpu, to_gpu, from_gpu, !p->twin),
                                      dma_rail(gpu, to_gpu, from_gpu, p->twin), err));
        *p = (pace){.twin = !p->twin};
    }
    p->bytes += bytes;
    *stream = dma_rail(gpu, to_gpu, from_gpu, p->twin);
    return FERRY_OK;
}

ferry_stream ferry_rail_for_kernel(const ferry_device *gpu, size_t turn)
{
    return rails[gpu->index].streams[KERNEL + turn % 2];
}

ferry_stream ferry_siding(const ferry_device *gpu)
{
    return rails[gpu->index].streams[SIDING];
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

ferry_dock ferry_next_dock(const ferry_device *gpu, bool from_gpu)
{
    dock_pair *docks = &rails[gpu->index].docks[from_gpu];
    const size_t turn = docks->turn++ % 2;
    return (ferry_dock){docks->streams[turn], docks->memory + turn * docks->bytes};
}
