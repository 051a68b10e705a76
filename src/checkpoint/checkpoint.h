/* The inside of a checkpoint, and the steps that put one together. */
#ifndef FERRY_CHECKPOINT_CHECKPOINT_H
#define FERRY_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/header.h"

typedef struct ferry_shard {
    ferry_file *file; /* NULL in memory */
    char *name;       /* as the index or the folder has it */
    ferry_header header;
} ferry_shard;

typedef struct ferry_metadata_item {
    const char *key;
    const char *value;
} ferry_metadata_item;

struct ferry_checkpoint {
    char *name; /* for messages */
    ferry_file_options file_options;
    ferry_shard *shards;
    size_t shard_count;
    size_t shard_capacity;
    const ferry_entry **entries;
    size_t entry_count;
    size_t entry_capacity;
    json_t *places; /* each entry's index, by name */
    json_t *metadata;
    ferry_metadata_item *metadata_items;
};

/*
 * Opens the file `name` in `folder`, which is "" or ends in a slash, and adds its tensors, except
 * those that `weight_map` (which may be NULL) puts in another shard.
 */
ferry_status ferry_checkpoint_add_shard(ferry_checkpoint *checkpoint, const char *folder,
                                        const char *name, const json_t *weight_map,
                                        ferry_error *err);

/* index.c */
ferry_status ferry_checkpoint_add_index(ferry_checkpoint *checkpoint, const char *path,
                                        ferry_error *err);

/* folder.c */
ferry_status ferry_checkpoint_add_folder(ferry_checkpoint *checkpoint, const char *path,
                                         ferry_error *err);

bool ferry_has_suffix(const char *text, const char *suffix);

#endif
