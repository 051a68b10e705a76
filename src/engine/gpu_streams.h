/*
 * Rails: the engine's own streams on each GPU. Nothing on them ever waits for the caller's work, so
 * what is queued there always finishes, and gives its staging back. While a GPU is too full to
 * create one, its handle is NULL, so the default stream stands in for it.
 */
#ifndef FERRY_ENGINE_GPU_STREAMS_H
#define FERRY_ENGINE_GPU_STREAMS_H

#include "backend/device.h"
#include "base/numbers.h"

/*
 * A copy engine stays with one stream for as long as that has work ready, whatever the priorities,
 * so a long transfer would shut out every other copy in the process. Changing to a twin stream lets
 * them in, and costs the link 3 to 8 us.
 */
#define FERRY_BYTES_BETWEEN_CHANGES (24 * FERRY_MIB)

/* GPU memory that a chunk passes through to be converted. Its own stream keeps its uses apart. */
typedef struct ferry_convert_buffer {
    ferry_stream stream;
    void *memory;
} ferry_convert_buffer;

/* The engine serialises these four. */
bool ferry_gpu_streams_are_open(const ferry_device *gpu);
ferry_status ferry_gpu_streams_open(ferry_device *gpu, ferry_error *err);
ferry_status ferry_convert_buffers_open(ferry_device *gpu, bool from_gpu, size_t bytes,
                                        ferry_error *err);
void ferry_gpu_streams_close_all(void);

/* For DMAs that should not queue behind those of large transfers, given which ends are on a GPU. */
ferry_stream ferry_small_stream(const ferry_device *gpu, bool to_gpu, bool from_gpu);

/* For DMAs that the caller queues all at once. */
ferry_stream ferry_bulk_stream(const ferry_device *gpu, bool to_gpu, bool from_gpu);

/* For the next `bytes` of a large transfer, which follow the last. Needs the scheduler's lock. */
ferry_status ferry_next_stream(ferry_device *gpu, bool to_gpu, bool from_gpu, uint64_t bytes,
                               ferry_stream *stream, ferry_error *err);

/* Two are used in turn, so that one kernel starts while the last one ends. */
ferry_stream ferry_kernel_stream(const ferry_device *gpu, size_t index);

/* No stream, since it does wait for the caller's work: the quantizer's dedicated stream. */
ferry_stream ferry_quantizer_stream(const ferry_device *gpu);

/* A stream with no work, for one user. It must have none when it is given back either. */
ferry_status ferry_spare_stream_take(ferry_device *gpu, ferry_stream *stream, ferry_error *err);
void ferry_spare_stream_give(ferry_device *gpu, ferry_stream stream);

/* Two are used in turn, so that a DMA runs beside the last one's kernel. Needs the same lock. */
ferry_convert_buffer ferry_next_convert_buffer(const ferry_device *gpu, bool from_gpu);

#endif
