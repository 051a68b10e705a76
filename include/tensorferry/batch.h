/**
 * Batches: many tensors allocated together and filled by one transfer. To copy into or out of
 * memory that you allocated yourself, see ferry_copy_many().
 *
 * A batch is for one thread at a time, and its placeholders must be left alone during an apply.
 */
#ifndef TENSORFERRY_BATCH_H
#define TENSORFERRY_BATCH_H

#include <tensorferry/copy.h>
#include <tensorferry/tensor.h>

FERRY_BEGIN_DECLS

typedef struct ferry_batch ferry_batch;

typedef struct ferry_batch_options {
    size_t struct_size;
    /** Of every tensor's address: a power of two, up to 2 MiB. The default is 256. */
    size_t alignment;
    /**
     * Nonzero: use blocks of at most this size, so that one surviving tensor holds little memory. A
     * larger tensor gets a block to itself. The default is one block for each device.
     */
    uint64_t slab_bytes;
    /** Take CPU tensors from the pinned pool, for this device. The default is pageable memory. */
    ferry_device *pin_for;
} ferry_batch_options;

FERRY_API FERRY_NODISCARD ferry_status ferry_batch_create(const ferry_batch_options *options,
                                                          ferry_batch **batch, ferry_error *err);

/**
 * Asks for a copy of `src` on `device`, and gives a placeholder: a dense tensor with the dtype and
 * shape of `src` but no memory yet. The caller must release it. `src` may live anywhere, so a batch
 * for the CPU device is a download. `name` may be NULL.
 *
 * Lifetime: `src` and `name` are copied. The memory behind `src` is read by the apply.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_batch_add(ferry_batch *batch, ferry_device *device,
                                                       const ferry_view *src, const char *name,
                                                       ferry_tensor **tensor, ferry_error *err);

/**
 * Changes the dtype, layout and scaling of one of the batch's placeholders, any number of times
 * until the apply. NULL restores what ferry_batch_add() gave. A failure changes nothing.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_batch_set_form(ferry_batch *batch,
                                                            ferry_tensor *placeholder,
                                                            const ferry_form *form,
                                                            ferry_error *err);

/**
 * Allocates the blocks, copies everything, and binds the placeholders, which lie in each block in
 * the order they were added. The batch is then empty, and can be used again.
 *
 * Blocking: until the data has arrived.
 * Errors:   no placeholder is bound and no memory is held. The batch may be applied again.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_batch_apply(ferry_batch *batch,
                                                         const ferry_copy_options *options,
                                                         ferry_error *err);

/** Tensors outlive their batch. Those that were not applied stay placeholders. */
FERRY_API void ferry_batch_destroy(ferry_batch *batch);

FERRY_END_DECLS

#endif
