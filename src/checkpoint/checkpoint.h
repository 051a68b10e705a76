/* The inside of a checkpoint, and the steps that put one together. */
#ifndef FERRY_CHECKPOINT_CHECKPOINT_H
#define FERRY_CHECKPOINT_CHECKPOINT_H

#include <tensorferry/save.h>

#include "checkpoint/convention.h"
#include "checkpoint/scales.h"
#include "formats/safetensors/header.h"

/* The folder that a checkpoint was opened as. */
typedef struct ferry_origin {
    char *folder; /* absolute; NULL if it was opened as a file or an index */
    ferry_folder_facts facts;
    ferry_file_name stem; /* of its files' names, if that is not a library's; or empty */
} ferry_origin;

typedef struct ferry_shard {
    ferry_file *file;
    char *name; /* as the index or the folder has it */
    uint64_t header_bytes;
    ferry_header header;
} ferry_shard;

struct ferry_checkpoint {
    char *name; /* for messages */
    ferry_file_options file_options;
    ferry_file in_memory; /* the file of the only shard, if the checkpoint was opened in memory */
    ferry_origin origin;
    bool has_metadata;
    ferry_json_counts counts;
    ferry_shard *shards;
    size_t shard_count;
    size_t shard_capacity;
    const ferry_entry **entries;
    size_t entry_count;
    size_t entry_capacity;
    json_t *places; /* each entry's index, by name */
    json_t *metadata;
    ferry_metadata_item *metadata_items;
    ferry_scales scales;
};

/* Opens the file `name` in `folder`, which is "" or ends in a slash, and takes its counts. */
ferry_status ferry_checkpoint_add_shard(ferry_checkpoint *checkpoint, const char *folder,
                                        const char *name, ferry_error *err);

/*
 * Parses the shards once all are added, so that no time goes into a checkpoint that is past a
 * limit. It leaves out the tensors that `weight_map` (which may be NULL) puts in another shard.
 */
ferry_status ferry_checkpoint_read_shards(ferry_checkpoint *checkpoint, const json_t *weight_map,
                                          ferry_error *err);

/* Both steps, for a checkpoint of one file. */
ferry_status ferry_checkpoint_add_file(ferry_checkpoint *checkpoint, const char *folder,
                                       const char *name, ferry_error *err);

/* index.c */
ferry_status ferry_checkpoint_add_index(ferry_checkpoint *checkpoint, const char *path,
                                        ferry_error *err);

/*
 * Adds the names of an index's shards to the set `*names`, which is created if it is NULL. No shard
 * is opened. The caller releases the set, also after a failure.
 */
ferry_status ferry_index_list_shards(const char *path, json_t **names, ferry_error *err);

/* folder.c */
ferry_status ferry_checkpoint_add_folder(ferry_checkpoint *checkpoint, const char *path,
                                         ferry_error *err);

#endif
