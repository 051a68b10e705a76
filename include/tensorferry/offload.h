/**
 * Offloading: tensors wait in pinned host memory, packed without loss, and come back any number of
 * times. A GPU packs and unpacks while the bytes cross, so real bfloat16 weights travel faster than
 * the link. F16, BF16 and F32 are packed, wherever that pays; other dtypes are kept as they are.
 */
#ifndef TENSORFERRY_OFFLOAD_H
#define TENSORFERRY_OFFLOAD_H

#include <tensorferry/copy.h>
#include <tensorferry/tensor.h>
#include <tensorferry/ticket.h>

FERRY_BEGIN_DECLS

/** Offloaded tensors. They never change, so threads may share them. */
typedef struct ferry_stash ferry_stash;

enum ferry_offload_flags {
    FERRY_OFFLOAD_RAW = 1 /**< Pack nothing. */
};

typedef struct ferry_offload_options {
    size_t struct_size;
    ferry_stream stream; /**< Followed as by a copy. */
    /**
     * The memory lies near this device. The default is a GPU that has some of the tensors, or else
     * as for ferry_device_get(NULL). For the CPU it is not pinned, and no GPU can restore from it.
     */
    ferry_device *pin_for;
    unsigned flags;
    int reserved; /**< Must be 0. */
    /**
     * Blocking calls only. It counts unpacked bytes, and is called after each window or GiB, and
     * once on success. While a window takes long to fill, it is called again with the same count.
     */
    ferry_progress_fn progress;
    void *progress_context;
    /** NULL, or the dtype in which to keep each tensor. It is cast as by a copy, through a window.
     */
    const ferry_dtype *dtypes;
} ferry_offload_options;

enum ferry_restore_flags {
    FERRY_RESTORE_CAST =
        1 /**< A destination may have another dtype, and is cast to as by a copy. */
};

typedef struct ferry_restore_options {
    size_t struct_size;
    ferry_stream stream; /**< Followed as by a copy. */
    /**
     * GPU memory for the packed bytes to pass through, in place of up to 64 MiB of scratch. It is
     * 16-byte aligned, and in use for as long as the destinations, which must all be on its GPU. It
     * needs room for the largest tensor rounded up to 16 bytes, or 1 MiB if that is less. From four
     * times that, unpacking overlaps the link.
     */
    void *workspace;
    uint64_t workspace_bytes;
    size_t first; /**< The index in the stash of the first tensor to restore. */
    unsigned flags;
    int reserved; /**< Must be 0. */
} ferry_restore_options;

/**
 * Makes a stash of tensors, which may be on any devices or in files, with any strides but no
 * layout. An entry's name may be NULL. Tensors that are in files, strided or unaligned pass through
 * a window of up to 128 MiB of host memory, or 32 MiB of their GPU's scratch.
 *
 * Blocking: until the tensors have been read, and may be freed.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_offload(const ferry_entry *tensors, size_t count,
                                                     const ferry_offload_options *options,
                                                     ferry_stash **stash, ferry_error *err);

/**
 * Starts the same, and also gives a ticket to release. Restoring gives FERRY_E_BUSY until that is
 * done, and afterwards its failure, if it had one. Cancelling stops it within a window or a GiB.
 *
 * Blocking: waits for no stream.
 * Lifetime: the tensors' memory must stay valid and unchanged until FERRY_DONE.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_offload_async(const ferry_entry *tensors, size_t count,
                                                           const ferry_offload_options *options,
                                                           ferry_stash **stash,
                                                           ferry_ticket **ticket, ferry_error *err);

/** The memory goes back to the pinned pool once the work that uses it is over. */
FERRY_API void ferry_stash_release(ferry_stash *stash);

FERRY_API size_t ferry_stash_count(const ferry_stash *stash);

/** A tensor's name, dtype, shape and unpacked size, for as long as the stash. NULL past the end. */
FERRY_API const ferry_entry *ferry_stash_entry(const ferry_stash *stash, size_t index);

/** The packed size, or 0 until the stash is whole. The pool rounds up what it gives. */
FERRY_API uint64_t ferry_stash_bytes(const ferry_stash *stash);

/**
 * Writes `count` consecutive tensors of the stash, each to a view of its dtype and shape on any
 * device. A view may have any strides but no layout, and passes through a window as in an offload.
 *
 * Blocking: until the data has arrived.
 * Errors:   the whole list is checked first, and no two destinations may overlap.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_restore(ferry_stash *stash,
                                                     const ferry_view *destinations, size_t count,
                                                     const ferry_restore_options *options,
                                                     ferry_error *err);

/**
 * Starts the same and gives a ticket to release. Cancelling stops it before the next GPU, or
 * within a window or a GiB on the host. A restore to one GPU is all in its queue, and goes on.
 *
 * Order:    if the destinations are all on one GPU, this is work on the stream, and later work
 *           there follows it. Otherwise wait for the ticket.
 * Lifetime: the destinations are in use until FERRY_DONE. The stash may be released meanwhile.
 * Blocking: waits for no stream.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_restore_async(ferry_stash *stash,
                                                           const ferry_view *destinations,
                                                           size_t count,
                                                           const ferry_restore_options *options,
                                                           ferry_ticket **ticket, ferry_error *err);

/**
 * ferry_restore() into new tensors, which share one block on `device` and have no names. The caller
 * must release each.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_restore_new(ferry_stash *stash, ferry_device *device,
                                                         size_t count,
                                                         const ferry_restore_options *options,
                                                         ferry_tensor **tensors, ferry_error *err);

FERRY_END_DECLS

#endif
