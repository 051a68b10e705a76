/*
 * The engine's own streams on each GPU. Apart from the quantizer's, they never wait for the
 * caller's work. So what is queued on them always finishes, and gives its staging back. While a GPU
 * is too full to create one, its handle is NULL, so the default stream stands in for it.
 */
#ifndef FERRY_ENGINE_GPU_STREAMS_H
#define FERRY_ENGINE_GPU_STREAMS_H

#include <tensorferry/quantize.h>

#include "backend/device.h"
#include "base/numbers.h"

/*
 * A copy engine stays with one stream for as long as that has work ready, whatever the priorities,
 * so a long transfer would shut out every other copy in the process. Changing to a second stream
 * lets them in, and costs the link 3 to 8 us.
 */
#define FERRY_BYTES_BETWEEN_CHANGES (24 * FERRY_MIB)

typedef enum ferry_direction {
    FERRY_UPWARD,   /* from the host to a GPU */
    FERRY_DOWNWARD, /* from a GPU to the host */
    FERRY_ACROSS,   /* from GPU memory to GPU memory */
} ferry_direction;

static inline ferry_direction ferry_direction_of(bool to_gpu, bool from_gpu)
{
    return !to_gpu ? FERRY_DOWNWARD : from_gpu ? FERRY_ACROSS : FERRY_UPWARD;
}

/* GPU memory that a chunk passes through to be converted. Its own stream keeps its uses apart. */
typedef struct ferry_convert_buffer {
    ferry_stream stream;
    void *memory;
} ferry_convert_buffer;

/* These four need the engine's lock. Buffers are only for the two directions of the link. */
bool ferry_gpu_streams_are_open(const ferry_device *gpu);
ferry_status ferry_gpu_streams_open(ferry_device *gpu, ferry_error *err);
ferry_status ferry_convert_buffers_open(ferry_device *gpu, ferry_direction direction, size_t bytes,
                                        ferry_error *err);
void ferry_gpu_streams_close_all(void);

/* Each direction of the link has two bulk streams, and then one for small transfers alone. */
enum {
    FERRY_BULK_STREAM = 0,
    FERRY_SMALL_STREAM = 2,
};

/* For a transfer that is small, or whose DMAs are all queued at once. */
ferry_stream ferry_dma_stream(const ferry_device *gpu, ferry_direction direction, int which);

/*
 * For the next `bytes` of a large transfer that is queued a chunk at a time. The stream is ordered
 * after the one that the last call gave. It needs the scheduler's lock.
 */
ferry_status ferry_next_stream(ferry_device *gpu, ferry_direction direction, uint64_t bytes,
                               ferry_stream *stream, ferry_error *err);

/* Even and odd indexes give two streams, so that one kernel starts while the last one ends. */
ferry_stream ferry_kernel_stream(const ferry_device *gpu, size_t index);

/*
 * A stream of FERRY_QUANTIZE_DEDICATED_STREAM, which its first use creates. Users hold these, so
 * they outlast ferry_gpu_streams_close_all(), and only tests close them.
 */
ferry_status ferry_dedicated_stream(ferry_device *gpu, ferry_quantizer_role role,
                                    ferry_stream *stream, ferry_error *err);
void ferry_dedicated_streams_close(void);

/* Lends an idle stream to one user. The stream must be idle again when it is given back. */
ferry_status ferry_spare_stream_take(ferry_device *gpu, ferry_stream *stream, ferry_error *err);
void ferry_spare_stream_give(ferry_device *gpu, ferry_stream stream);

/*
 * Two buffers alternate, so that one chunk's DMA runs beside the previous chunk's kernel. It needs
 * the scheduler's lock.
 */
ferry_convert_buffer ferry_next_convert_buffer(const ferry_device *gpu, ferry_direction direction);

#endif
