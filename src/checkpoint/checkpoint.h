/* The inside of a checkpoint, and the steps by which open.c, folder.c and index.c fill it. */
#ifndef FERRY_CHECKPOINT_CHECKPOINT_H
#define FERRY_CHECKPOINT_CHECKPOINT_H

#include <tensorferry/save.h>

#include "checkpoint/convention.h"
#include "checkpoint/scales.h"
#include "formats/format.h"

/* The folder that a checkpoint was opened from, for ferry_checkpoint_save_like(). */
typedef struct ferry_origin {
    char *folder; /* absolute; NULL if the path was that of a file or an index */
    ferry_folder_facts facts;
    ferry_file_name stem;      /* of the files' names, if no library uses that stem; or empty */
    ferry_file_name only_file; /* that was opened, if no library uses its name; or empty */
} ferry_origin;

typedef struct ferry_shard {
    ferry_file *file; /* retained */
    char *name;       /* as the index or the folder has it */
    const ferry_file_format *format;
    ferry_entry_list list; /* it holds the entries' names and shapes */
    bool is_listed;
} ferry_shard;

struct ferry_checkpoint {
    const char *name; /* for messages; it is in the checkpoint's own allocation */
    ferry_file_options file_options;
    ferry_file in_memory; /* the file of the only shard, if the checkpoint was opened in memory */
    ferry_origin origin;
    ferry_header_counts counts;
    ferry_shard *shards;
    size_t shard_count;
    size_t shard_capacity;
    ferry_entry_list joined; /* holds the names and shapes of tensors that are stored in pieces */
    ferry_entry *entries;
    size_t entry_count;
    size_t entry_capacity;
    const ferry_block_type **block_types; /* of each entry; NULL for plain elements */
    size_t block_type_capacity;
    json_t *indexes;                     /* each entry's index, by name */
    json_t *metadata;                    /* NULL if no shard has any */
    ferry_metadata_item *metadata_items; /* the same as an array */
    ferry_metadata_item *left_out;       /* each object's name and type */
    size_t left_out_count;
    size_t left_out_capacity;
    ferry_scales scales;
    ferry_tensor **tensors; /* of an extract, which has no shards: each entry's memory and name */
};

/* An empty one, which the caller closes. `name` is copied. */
ferry_checkpoint *ferry_checkpoint_create(const char *name, ferry_error *err);

/* ferry_checkpoint_find() for a name that a user gave, with an error if there is no such tensor. */
ferry_status ferry_checkpoint_require(const ferry_checkpoint *checkpoint, const char *name,
                                      const ferry_entry **entry, ferry_error *err);

/* `entry` is one of the checkpoint's own. NULL unless its bytes are quantized blocks. */
static inline const ferry_block_type *
ferry_checkpoint_block_type(const ferry_checkpoint *checkpoint, const ferry_entry *entry)
{
    return checkpoint->block_types[entry - checkpoint->entries];
}

/* Appends an entry, whose view is in `file` unless it has a file of its own. */
ferry_status ferry_checkpoint_add_entry(ferry_checkpoint *checkpoint, ferry_file *file,
                                        const ferry_listed *listed, ferry_error *err);

/* Finds the file's format and surveys its header. */
ferry_status ferry_checkpoint_add_shard(ferry_checkpoint *checkpoint, ferry_file *file,
                                        const char *name, ferry_error *err);

/*
 * Opens and adds shards, remote ones at the same time. `beside` is the ferry_file_location() of a
 * file in their folder, or the folder's path with its slash.
 */
ferry_status ferry_checkpoint_open_shards(ferry_checkpoint *checkpoint, const char *beside,
                                          const char *const *names, size_t count, ferry_error *err);

/* Fills the shard's list, unless that has been done. */
ferry_status ferry_checkpoint_list_shard(ferry_checkpoint *checkpoint, ferry_shard *shard,
                                         ferry_error *err);

/*
 * Lists the entries and metadata of the shards, once all are added. It leaves out the tensors that
 * `weight_map` (which may be NULL) puts in another shard.
 */
ferry_status ferry_checkpoint_read_shards(ferry_checkpoint *checkpoint, const json_t *weight_map,
                                          ferry_error *err);

/* index.c: fills the checkpoint from one file, which is a shard index or the only shard. */
ferry_status ferry_checkpoint_read_file(ferry_checkpoint *checkpoint, const char *path,
                                        ferry_error *err);

/* index.c: the same for a file that is open. */
ferry_status ferry_checkpoint_read_content(ferry_checkpoint *checkpoint, ferry_file *file,
                                           ferry_error *err);

/*
 * index.c: adds the names of an index's shards to the set `*names`, which is created if it is NULL.
 * No shard is opened. The caller releases the set, also after a failure.
 */
ferry_status ferry_index_list_shards(const char *path, json_t **names, ferry_error *err);

/*
 * split.c: if the first shard is a file of a split GGUF and has a path, checks that the shards are
 * all its files. If it is the only shard, the others are added first.
 */
ferry_status ferry_checkpoint_complete_split(ferry_checkpoint *checkpoint, ferry_error *err);

/* folder.c: fills the checkpoint from the files of a model folder. */
ferry_status ferry_checkpoint_read_folder(ferry_checkpoint *checkpoint, const char *path,
                                          ferry_error *err);

#endif
