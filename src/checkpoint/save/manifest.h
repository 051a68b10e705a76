/* What a save is to write: its tensors checked, divided among shards and given their offsets. */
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
    char *written; /* the hidden name of a file that a rank has written; the rest is then empty */
} ferry_contents;

/* A manifest owns all that it points to, except what the source views point to. Zero is empty. */
typedef struct ferry_manifest {
    /* Set before the manifest is made: the checkpoint whose weights it may decode; or NULL. */
    const ferry_checkpoint *original;
    ferry_save_options options; /* the caller's, whose pointers last only as long as the call */
    ferry_copy_options copy;    /* from `options.copy` */
    ferry_pair *pairs;
    size_t pair_count;
    ferry_contents *shards; /* at least one, unless ranks have written them */
    size_t shard_count;
    size_t shard_capacity;
    uint64_t data_bytes;
    json_t *shard_of; /* each tensor's shard number, by name */
    json_t *section;  /* for the index, if ranks have written the shards; see pieces.h */
    int64_t *shapes;
    ferry_scales scales; /* owns the sources of decoded weights; its entries are the caller's */
    bool dequantizes;
} ferry_manifest;

/*
 * Checks the tensors and the caller's options, which may be NULL and may have only `known_flags`.
 * The caller frees the manifest, also after a failure.
 */
ferry_status ferry_manifest_make(ferry_manifest *manifest, const ferry_entry *tensors, size_t count,
                                 const ferry_save_options *options, unsigned known_flags,
                                 ferry_error *err);

/* The same for shards that ranks have written, once the manifest's `options` are set. */
ferry_status ferry_manifest_make_for_written(ferry_manifest *manifest, ferry_error *err);

/* Adds one of those shards, by its hidden name and its entries. */
ferry_status ferry_manifest_add_written(ferry_manifest *manifest, const char *name,
                                        const ferry_entry *entries, size_t count, ferry_error *err);

/* The index for shards of these names. The caller frees its text. */
ferry_status ferry_manifest_index(const ferry_manifest *manifest, char *const *shard_names,
                                  ferry_contents *index, ferry_error *err);

void ferry_manifest_free(ferry_manifest *manifest);

/* Gives `status`, but what is a bad file to a reader is a bad argument to a writer. */
ferry_status ferry_as_writers_fault(ferry_status status, ferry_error *err);

/* The size of one of a manifest's tensors, as stored. */
uint64_t ferry_stored_bytes(const ferry_pair *pair);

#endif
