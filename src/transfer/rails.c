#include "transfer/rails.h"

#include "base/numbers.h"

enum {
    /* Each direction has twin rails, and then an express one. */
    UP = 0,
    DOWN = 3,
    EXPRESS = 2,
    ACROSS = 6,
    /* Kernels may wait for busy multiprocessors, so they keep out of the DMAs' way. */
    KERNEL = 7,
    DOCKS = 9, /* two for each direction */
    RAIL_COUNT = 13,
};

/*
 * A copy engine stays with one stream for as long as that has work ready, whatever the priorities,
 * so a long transfer would shut out every other copy in the process. Changing to the twin rail lets
 * them in, and costs the link 3 to 8 us.
 */
#define BYTES_BETWEEN_CHANGES (24 * FERRY_MIB)

typedef struct pace {
    int twin;
    uint64_t bytes;
} pace;

static struct rails {
    ferry_stream streams[RAIL_COUNT]; /* created in order, so the last says whether all are there */
    pace up;
    pace down;
    struct {
        char *memory; /* for both; NULL until a conversion needs it */
        size_t bytes; /* of each */
        size_t turn;
    } docks[2]; /* by whether they are for data from the GPU */
} rails[FERRY_MAX_GPUS];

bool ferry_rails_are_open(const ferry_device *gpu)
{
    return rails[gpu->index].streams[RAIL_COUNT - 1] != NULL;
}

ferry_status ferry_rails_open(ferry_device *gpu, ferry_error *err)
{
    ferry_stream *streams = rails[gpu->index].streams;
    for (int rail = 0; rail < RAIL_COUNT; rail++) {
        if (streams[rail] == NULL)
            FERRY_TRY(gpu->backend->stream_create(gpu, &streams[rail], err));
    }
    return FERRY_OK;
}

ferry_status ferry_docks_open(ferry_device *gpu, bool from_gpu, size_t bytes, ferry_error *err)
{
    if (rails[gpu->index].docks[from_gpu].memory != NULL)
        return FERRY_OK;
    void *memory = NULL;
    FERRY_TRY(gpu->backend->alloc(gpu, 2 * bytes, &memory, err));
    rails[gpu->index].docks[from_gpu].memory = memory;
    rails[gpu->index].docks[from_gpu].bytes = bytes;
    return FERRY_OK;
}

void ferry_rails_close_all(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        ferry_device *gpu = ferry_gpu(index);
        for (int rail = 0; rail < RAIL_COUNT; rail++) {
            if (rails[index].streams[rail] != NULL && !ferry_device_is_lost(gpu))
                gpu->backend->stream_destroy(gpu, rails[index].streams[rail]);
        }
        for (int from_gpu = 0; from_gpu < 2; from_gpu++) {
            if (rails[index].docks[from_gpu].memory != NULL && !ferry_device_is_lost(gpu))
                gpu->backend->free(gpu, rails[index].docks[from_gpu].memory,
                                   2 * rails[index].docks[from_gpu].bytes);
        }
        rails[index] = (struct rails){0};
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
    if (p->bytes + bytes > BYTES_BETWEEN_CHANGES) {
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

ferry_dock ferry_next_dock(const ferry_device *gpu, bool from_gpu)
{
    struct rails *r = &rails[gpu->index];
    const size_t turn = r->docks[from_gpu].turn++ % 2;
    return (ferry_dock){r->streams[DOCKS + 2 * (size_t)from_gpu + turn],
                        r->docks[from_gpu].memory + turn * r->docks[from_gpu].bytes};
}
