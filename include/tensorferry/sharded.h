/**
 * Saving one checkpoint from several processes, called ranks, each of which has pieces of the
 * tensors. All must see the same folder. The caller does the communicating:
 *
 *  1. One process begins the save.
 *  2. After that, each rank writes its pieces, and sends that process the number of its shard.
 *  3. That process commits the numbers.
 *
 * The folder holds the old checkpoint until the commit, and then the new one, whichever process
 * fails or is killed. ferry_checkpoint_open() gives the whole tensors, and any slice of them can be
 * loaded. Of saves to one folder that overlap in time, the last to commit stands.
 *
 * These calls take ferry_save_options with no `max_shard_bytes` or `float_dtype`, and with no flag
 * but FERRY_SAVE_NOT_DURABLE, on which they should agree.
 */
#ifndef TENSORFERRY_SHARDED_H
#define TENSORFERRY_SHARDED_H

#include <tensorferry/save.h>

FERRY_BEGIN_DECLS

typedef struct ferry_sharded_save ferry_sharded_save;

/**
 * A rectangular part of a tensor. The pieces of all ranks must tile it, as by cutting its first
 * axis, then each part along the second, and so on; any grid does. An empty piece is ignored, but
 * an empty tensor is stored by the one piece that starts at its origin.
 */
typedef struct ferry_piece {
    const char *name; /**< The whole tensor's. */
    ferry_view view;
    const int64_t *whole_shape; /**< `view.rank` sizes, or NULL if the piece is all the tensor. */
    const int64_t *start;       /**< With `whole_shape`: the index of the piece's first element. */
} ferry_piece;

/**
 * Creates the folder, and removes what killed saves have left there. The caller must release
 * `save`. Errors: FERRY_E_IO if the file system cannot rename.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_sharded_save_begin(const char *path,
                                                                const ferry_save_options *options,
                                                                ferry_sharded_save **save,
                                                                ferry_error *err);

/**
 * Writes pieces, which may live anywhere, to a hidden file in the folder. `*shard` gets its number.
 * The metadata goes into that file.
 *
 * Blocking: until the file is whole.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_sharded_save_write(const char *path,
                                                                const ferry_piece *pieces,
                                                                size_t count,
                                                                const ferry_save_options *options,
                                                                uint64_t *shard, ferry_error *err);

/**
 * Checks the shards as a reader would, and makes them the folder's checkpoint. The metadata goes
 * into the index, and overrides that of the shards.
 *
 * Blocking: until the checkpoint is in place.
 * Errors:   FERRY_E_NOT_FOUND if a shard is not in the folder. FERRY_E_INVALID if the pieces do not
 *           tile their tensors, or pass a limit.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_sharded_save_commit(ferry_sharded_save *save,
                                                                 const uint64_t *shards,
                                                                 size_t count,
                                                                 const ferry_save_options *options,
                                                                 ferry_error *err);

/** Ends the save. If no other is under way, the shards that were not committed are removed. */
FERRY_API void ferry_sharded_save_release(ferry_sharded_save *save);

FERRY_END_DECLS

#endif
