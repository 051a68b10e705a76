/*
 * Writing tensors whose source is a file in another order of axes. A copy between two files goes in
 * the destination's order, and would gather a few bytes from each row of such a source at a time.
 * So these pass through a window of host memory, which is filled in the source's order.
 */
#ifndef FERRY_CHECKPOINT_SAVE_TRANSPOSED_H
#define FERRY_CHECKPOINT_SAVE_TRANSPOSED_H

#include <tensorferry/copy.h>

#include "base/numbers.h"

/* A deflated source is inflated once for each window. */
#define FERRY_TRANSPOSE_WINDOW_BYTES (256 * FERRY_MIB)

/* As ferry_copy_many(), for destinations that are dense and in a file. `options` may be NULL. */
ferry_status ferry_write_pairs(const ferry_pair *pairs, size_t count, uint64_t window_bytes,
                               const ferry_copy_options *options, ferry_error *err);

#endif
