/** A copy of tensors in host memory, to be saved while the tensors themselves go on changing. */
#ifndef TENSORFERRY_SNAPSHOT_H
#define TENSORFERRY_SNAPSHOT_H

#include <tensorferry/copy.h>

FERRY_BEGIN_DECLS

typedef struct ferry_snapshot ferry_snapshot;

/**
 * Copies tensors that may live anywhere. Their names are only for messages, and may be NULL. The
 * memory comes from the pinned pool as far as the cap allows, so a later snapshot of the same
 * tensors reuses it. A forked child may destroy the snapshot, but does not have that memory.
 *
 * Blocking: until the data has arrived.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_snapshot_create(const ferry_entry *tensors,
                                                             size_t count,
                                                             const ferry_copy_options *options,
                                                             ferry_snapshot **snapshot,
                                                             ferry_error *err);

/** The dense, row-major copy of `tensors[index]`. NULL if that is empty, or past the end. */
FERRY_API void *ferry_snapshot_data(const ferry_snapshot *snapshot, size_t index);

FERRY_API void ferry_snapshot_destroy(ferry_snapshot *snapshot);

FERRY_END_DECLS

#endif
