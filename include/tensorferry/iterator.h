/**
 * Loading a checkpoint one tensor at a time, in bounded memory, with the next ones on their way.
 * An iterator is for one thread at a time.
 */
#ifndef TENSORFERRY_ITERATOR_H
#define TENSORFERRY_ITERATOR_H

#include <tensorferry/checkpoint.h>

FERRY_BEGIN_DECLS

typedef struct ferry_load_iterator ferry_load_iterator;

/**
 * Makes an iterator over the tensors that ferry_checkpoint_load() gives for the same arguments, in
 * the same order. It checks every name, slice and cast, and reads nothing yet.
 *
 * The tensors that are on their way take at most `budget_bytes`, together with the one that was
 * given last. A tensor that does not fit is read only when it is asked for. 0 means 1 GiB.
 * `options->batch` must be NULL, and of `options->copy` only the stream is used.
 *
 * Lifetime: the checkpoint and the stream must outlast the iterator. The rest is read in the call.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_load_iterator_create(
    const ferry_checkpoint *checkpoint, ferry_device *device, const char *const *names,
    size_t count, const ferry_load_options *options, uint64_t budget_bytes,
    ferry_load_iterator **iterator, ferry_error *err);

/**
 * Gives the next tensor, or FERRY_END. The tensor has memory of its own, and the caller must
 * release it. `*name` lasts until the checkpoint is closed.
 *
 * Blocking: until the tensor has arrived, and as ferry_tensor_create() for those after it.
 * Errors:   also those of ferry_checkpoint_check_unchanged(). The next call tries the same tensor.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_load_iterator_next(ferry_load_iterator *iterator,
                                                                const char **name,
                                                                ferry_tensor **tensor,
                                                                ferry_error *err);

/**
 * Tensors that were given stay valid.
 * Blocking: cancels the reads that are under way, and waits for them to stop.
 */
FERRY_API void ferry_load_iterator_destroy(ferry_load_iterator *iterator);

FERRY_END_DECLS

#endif
