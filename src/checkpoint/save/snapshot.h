/* A copy in host memory of all that a save is to write. */
#ifndef FERRY_CHECKPOINT_SAVE_SNAPSHOT_H
#define FERRY_CHECKPOINT_SAVE_SNAPSHOT_H

#include <tensorferry/snapshot.h>

#include "checkpoint/save/manifest.h"

/* Zero is empty. */
struct ferry_snapshot {
    struct ferry_snapshot_block *blocks;
    size_t block_count;
    size_t block_capacity;
    void **copies; /* of each tensor; NULL for an empty one */
    size_t count;
    unsigned fork_count;
};

/*
 * Copies the manifest's tensors, and makes the copies their sources. The caller frees the snapshot,
 * also after a failure.
 */
ferry_status ferry_snapshot_take(ferry_snapshot *snapshot, ferry_manifest *manifest,
                                 const ferry_copy_options *options, ferry_error *err);

void ferry_snapshot_free(ferry_snapshot *snapshot);

#endif
