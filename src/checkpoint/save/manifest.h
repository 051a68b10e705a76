/* What a save is to write: its tensors checked, dealt into shards and given their places. */
#ifndef FERRY_CHECKPOINT_SAVE_MANIFEST_H
#define FERRY_CHECKPOINT_SAVE_MANIFEST_H

#include "checkpoint/checkpoint.h"

/* The contents of one file. */
typedef struct ferry_contents {
    char *text; /* all that comes before the tensors */
    size_t text_bytes;
    ferry_pair *pairs; /* in the file's order; each destination lacks only the file */
    size_t pair_count;
    uint64_t data_bytes;
} ferry_contents;

/* It owns all that it points to, except what the sources do. Zero is empty. */
typedef struct ferry_manifest {
    ferry_pair *pairs;
    size_t pair_count;
    ferry_contents *shards; /* at least one */
    size_t shard_count;
    uint64_t data_bytes;
    json_t *homes; /* each tensor's shard number, by name */
    int64_t *shapes;
} ferry_manifest;

/* The caller frees the manifest, also after a failure. */
ferry_status ferry_manifest_make(ferry_manifest *manifest, const ferry_entry *tensors, size_t count,
                                 const ferry_save_options *options, ferry_error *err);

/* The index for shards of these names. The caller frees its text. */
ferry_status ferry_manifest_index(const ferry_manifest *manifest, char *const *shard_names,
                                  ferry_contents *index, ferry_error *err);

void ferry_manifest_free(ferry_manifest *manifest);

/* The size of one of its tensors, as stored. */
uint64_t ferry_stored_bytes(const ferry_pair *pair);

#endif
