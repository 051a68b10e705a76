/* The table of functions that a back end fills in. It is private, so it can change freely. */
#ifndef FERRY_BACKEND_BACKEND_H
#define FERRY_BACKEND_BACKEND_H

#include <stdatomic.h>

#include <tensorferry/device.h>

#include "backend/move.h"
#include "backend/row_copy.h"
#include "base/error.h"
#include "kernels/packing/segment.h"
#include "kernels/quantizer/columns.h"
#include "tensor/decoding.h"

enum {
    FERRY_MAX_GPUS = 64, /* so that a set of them fits a uint64_t */
    FERRY_MAX_DEVICES = FERRY_MAX_GPUS + 1,
    FERRY_DEVICE_ALIGNMENT = 256,
    /* GPU memory is mapped in aligned granules of this size, which hold nothing else. */
    FERRY_GRANULE = 2 << 20,
    /* The driver puts an upload of this much pageable memory into the stream's queue itself. */
    FERRY_MOST_INLINE_BYTES = 64 << 10,
};

typedef void *ferry_event;
typedef void *ferry_driver_pool;

/* What is known about the memory around an address. Pageable memory has no bounds. */
typedef struct ferry_region {
    ferry_place place;
    int gpu;        /* the GPU that holds the memory, or that pinned it */
    uint64_t begin; /* of the allocation */
    uint64_t end;
    uint64_t mapped_begin; /* of the mapping, which small allocations share */
    uint64_t mapped_end;
} ferry_region;

typedef struct ferry_backend ferry_backend;

struct ferry_device {
    const ferry_backend *backend;
    int index;
    ferry_device_info info;
    atomic_bool is_open;
    bool has_pools;               /* set by `open` */
    bool has_virtual_memory;      /* likewise */
    atomic_bool has_kernels;      /* whether `convert`, `decode` and the codecs work */
    atomic_bool can_move;         /* whether `move` and `copy_rows` work */
    atomic_bool may_load_kernels; /* the last try failed for a reason that may pass */
    ferry_error kernels_error;    /* of the last try; device.c's lock guards it */
    _Atomic uint64_t peers_tried; /* a bit for each GPU that `connect` has answered for */
    _Atomic uint64_t peers;       /* a bit for each GPU that this one is connected to */
};

/*
 * Every entry may be called from any thread. Only `alloc`, `free`, `pin`, `unpin`, `map`, `unmap`
 * and those named `sync` may wait for the device. When one of the last or `event_query` fails, the
 * work that the call asked about no longer touches memory.
 */
struct ferry_backend {
    ferry_status (*describe)(int index, ferry_device_info *info, ferry_error *err);
    ferry_status (*alloc)(ferry_device *device, size_t bytes, void **memory, ferry_error *err);
    void (*free)(ferry_device *device, void *memory, size_t bytes);

    /* The rest is for GPUs only. */
    ferry_status (*count)(int *count, ferry_error *err);
    ferry_status (*open)(ferry_device *device, ferry_error *err);
    /* Sets `can_move`. After any failure but FERRY_E_UNSUPPORTED, it will be called again. */
    ferry_status (*load_kernels)(ferry_device *device, ferry_error *err);
    /*
     * Must not initialise the driver: until someone has, all memory is pageable. Gives
     * FERRY_E_UNAVAILABLE if the driver cannot answer.
     */
    ferry_status (*locate)(uint64_t address, ferry_region *region, ferry_error *err);
    /* Lets `device` copy straight to `peer`. After FERRY_E_NOMEM, it will be called again. */
    ferry_status (*connect)(ferry_device *device, ferry_device *peer);

    /* Keeps the calling thread, from now on, from breaking graph captures on other threads. */
    ferry_status (*relax_capture_mode)(ferry_device *device, ferry_error *err);

    /* Pinned memory serves every GPU of the back end. */
    ferry_status (*pin)(ferry_device *device, void *memory, size_t bytes, ferry_error *err);
    ferry_status (*unpin)(ferry_device *device, void *memory, ferry_error *err);

    /*
     * Addresses and their pages, apart. Sizes are whole granules, and each call takes a whole
     * reservation. New pages hold anything. No queued work may use pages that are being unmapped.
     */
    ferry_status (*reserve)(ferry_device *device, size_t bytes, uint64_t *address,
                            ferry_error *err);
    void (*unreserve)(ferry_device *device, uint64_t address, size_t bytes);
    ferry_status (*map)(ferry_device *device, uint64_t address, size_t bytes, ferry_error *err);
    void (*unmap)(ferry_device *device, uint64_t address, size_t bytes);
    /* Waits for the work on all of the GPU's streams, whoever made them. */
    ferry_status (*sync)(ferry_device *device, ferry_error *err);

    ferry_status (*stream_create)(ferry_device *device, ferry_stream *stream, ferry_error *err);
    void (*stream_destroy)(ferry_device *device, ferry_stream stream);
    /*
     * Sets `*gpu` to -1 for a handle such as NULL, which means a stream of whichever GPU is in use.
     */
    ferry_status (*stream_owner)(ferry_stream stream, int *gpu, ferry_error *err);
    /* Refuses a stream that is being captured into a graph. */
    ferry_status (*stream_check)(ferry_device *device, ferry_stream stream, ferry_error *err);
    /* Checks like `stream_check`, and gives an id that, unlike the handle, is never reused. */
    ferry_status (*stream_identify)(ferry_device *device, ferry_stream stream, uint64_t *id,
                                    ferry_error *err);
    /* For a checked stream. Also false on a failure, which the stream's next call will report. */
    bool (*stream_is_idle)(ferry_device *device, ferry_stream stream);
    ferry_status (*stream_sync)(ferry_device *device, ferry_stream stream, ferry_error *err);
    /* The event may be of another GPU, and may be destroyed straight afterwards. */
    ferry_status (*stream_wait)(ferry_device *device, ferry_stream stream, ferry_event event,
                                ferry_error *err);

    /*
     * Makes an event that happens after the work now on the stream. On a GPU with no memory left
     * for an event, the call waits for the stream instead.
     */
    ferry_status (*event_record)(ferry_device *device, ferry_stream stream, ferry_event *event,
                                 ferry_error *err);
    ferry_status (*event_query)(ferry_device *device, ferry_event event, bool *has_happened,
                                ferry_error *err);
    void (*event_sync)(ferry_device *device, ferry_event event);
    void (*event_destroy)(ferry_device *device, ferry_event event);

    /*
     * The driver's stream-ordered memory pools. A pool keeps up to `keep_bytes` of freed memory.
     * Pools are never destroyed: destroying one while some of its memory is in use crashes the real
     * driver, whatever its manual says.
     */
    ferry_status (*pool_create)(ferry_device *device, uint64_t keep_bytes, ferry_driver_pool *pool,
                                ferry_error *err);
    /* Returns the pool's free memory to the system, and sets a new `keep_bytes`. */
    ferry_status (*pool_trim)(ferry_device *device, ferry_driver_pool pool, uint64_t keep_bytes,
                              ferry_error *err);
    /* Both take effect in stream order. A NULL pool is the one that the whole process shares. */
    ferry_status (*pool_alloc)(ferry_device *device, ferry_driver_pool pool, ferry_stream stream,
                               size_t bytes, void **memory, ferry_error *err);
    ferry_status (*pool_free)(ferry_device *device, ferry_stream stream, void *memory,
                              ferry_error *err);

    /*
     * Queues a DMA. `dst` and `src` each lie within one allocation, of this GPU or the host. If
     * either is pageable, the call blocks, except that it reads a source of up to
     * FERRY_MOST_INLINE_BYTES at once and does not wait for the stream.
     */
    ferry_status (*copy)(ferry_device *device, ferry_stream stream, uint64_t dst, uint64_t src,
                         size_t bytes, ferry_error *err);
    /* Queues a fill of this GPU's memory with zeros. It needs no kernels. */
    ferry_status (*zero)(ferry_device *device, ferry_stream stream, uint64_t address, size_t bytes,
                         ferry_error *err);
    /* Copies from this GPU's memory to that of a connected peer, however either was allocated. */
    ferry_status (*copy_to_peer)(ferry_device *device, ferry_stream stream, ferry_device *peer,
                                 uint64_t dst, uint64_t src, size_t bytes, ferry_error *err);
    /* Does many copies with one kernel. `table` is pinned, and is read when the kernel runs. */
    ferry_status (*move)(ferry_device *device, ferry_stream stream, const ferry_move *table,
                         size_t count, ferry_error *err);
    /* Copies rows with one kernel. Each end is pinned or this GPU's, and `copy` is not empty. */
    ferry_status (*copy_rows)(ferry_device *device, ferry_stream stream, const ferry_row_copy *copy,
                              ferry_error *err);
    /*
     * Both ends of `box` are in this GPU's memory. The box and its affines are read during the
     * call.
     */
    ferry_status (*convert)(ferry_device *device, ferry_stream stream, const ferry_box *box,
                            ferry_error *err);
    /*
     * Decodes blocks to a float of 16 bits or more. `d` is read during the call, and all its memory
     * is this GPU's. Its blocks have been redirected, fit a slot, and are whole strips.
     */
    ferry_status (*decode)(ferry_device *device, ferry_stream stream, const ferry_decoding *d,
                           ferry_error *err);
    /*
     * Quantizes or unquantizes. All pointers are in this GPU's memory, and `columns` is read during
     * the call. `workspace` must have at least `columns_workspace()` bytes.
     */
    ferry_status (*code_columns)(ferry_device *device, ferry_stream stream,
                                 const ferry_columns *columns, uint64_t workspace,
                                 ferry_error *err);
    size_t (*columns_workspace)(ferry_device *device, const ferry_columns *columns);
    /*
     * Measures, packs or unpacks. Each segment's values and packed bytes are in this GPU's memory.
     * The `segments` array is read during the call.
     */
    ferry_status (*code_segments)(ferry_device *device, ferry_stream stream,
                                  ferry_segment_step step, const ferry_segment *segments,
                                  size_t count, ferry_error *err);
    /*
     * Writes each segment's digest at its `packed`; see kernels/hash.h. The key, the values and the
     * digests are in this GPU's memory, and only the values may be unaligned.
     */
    ferry_status (*hash_segments)(ferry_device *device, ferry_stream stream,
                                  const ferry_segment *segments, size_t count, uint64_t key,
                                  ferry_error *err);
};

extern const ferry_backend ferry_cpu_backend;
extern const ferry_backend ferry_cuda_backend;

#endif
