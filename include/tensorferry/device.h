/** Devices, their streams, and where a pointer lives. */
#ifndef TENSORFERRY_DEVICE_H
#define TENSORFERRY_DEVICE_H

#include <tensorferry/status.h>

FERRY_BEGIN_DECLS

/** The CPU or one GPU. Handles last as long as the process, and compare equal by address. */
typedef struct ferry_device ferry_device;

/** A cudaStream_t or CUstream of a GPU's primary context. NULL is the legacy default stream. */
typedef void *ferry_stream;

/** In place of a stream: the transfer depends on no GPU work, and starts at once. */
#define FERRY_STREAM_NONE ((ferry_stream)UINTPTR_MAX) // NOLINT(performance-no-int-to-ptr)

typedef enum ferry_place {
    FERRY_PLACE_PAGEABLE = 0,
    FERRY_PLACE_PINNED = 1,
    FERRY_PLACE_DEVICE = 2, /**< A GPU's memory, managed memory included. */
    FERRY_PLACE_FILE = 3
} ferry_place;

/** Owned by the library, and valid for good. */
typedef struct ferry_device_info {
    char name[16];   /**< "cpu" or "cuda:N". */
    char model[128]; /**< "NVIDIA H200"; for the CPU, the instruction set that copies use. */
    uint64_t memory_bytes;
    int numa_node; /**< -1 if unknown. */
    bool is_gpu;
} ferry_device_info;

/**
 * Counts the GPUs, which initialises the CUDA driver but creates no context.
 * Errors: FERRY_E_UNAVAILABLE if there is none, with the reason.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_gpu_count(int *count, ferry_error *err);

/**
 * Finds "cpu", "cuda" (the first GPU) or "cuda:N". NULL means the first GPU if there is one, and
 * otherwise the CPU. "cpu" never touches CUDA; a GPU's primary context is retained on first use.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_device_get(const char *name, ferry_device **device,
                                                        ferry_error *err);

FERRY_API const ferry_device_info *ferry_device_describe(const ferry_device *device);

/**
 * Tells where the byte at `pointer` lives; host memory belongs to the CPU device. Either output may
 * be NULL. It does not initialise CUDA.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_locate(const void *pointer, ferry_place *place,
                                                    ferry_device **device, ferry_error *err);

/**
 * Tells whether all the work on one of the device's streams has ended, without waiting. For the CPU
 * device and for FERRY_STREAM_NONE it has. A stream whose GPU has failed is never idle.
 *
 * Errors: FERRY_E_UNSUPPORTED if the stream is being captured into a graph, as for the next call.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_stream_query(ferry_device *device, ferry_stream stream,
                                                          bool *is_idle, ferry_error *err);

/**
 * Waits for the work that is on one of the device's streams. For a wait with a time-out, use
 * ferry_stream_mark().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_stream_sync(ferry_device *device, ferry_stream stream,
                                                         ferry_error *err);

/**
 * From now on, the calling thread's CUDA calls do not invalidate a graph capture that another
 * thread began in the default, global mode. It is for a thread that prepares input beside the main
 * one; the library's own threads and calls need no such step. For the CPU device it does nothing.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_thread_relax_capture_mode(ferry_device *device,
                                                                       ferry_error *err);

FERRY_END_DECLS

#endif
