/*
 * Which files a save may remove. A file's name is not enough. A shard is removed only if the index
 * being replaced lists it or one of our saves wrote it, and no other index in the folder lists it.
 */
#ifndef FERRY_CHECKPOINT_SAVE_CLEANUP_H
#define FERRY_CHECKPOINT_SAVE_CLEANUP_H

#include "checkpoint/save/destination.h"

typedef struct ferry_cleanup {
    const ferry_destination *to;
    ferry_journal *journal;
    json_t *kept;           /* a set of the names that must stay; NULL is empty */
    bool is_single_a_shard; /* the old index lists the file that a one-file save would write */
} ferry_cleanup;

/* Records the old index's shards in the journal, and keeps those that other indexes list. */
ferry_status ferry_cleanup_survey(ferry_cleanup *cleanup, ferry_error *err);

/* Adds a name to those that must stay. */
ferry_status ferry_cleanup_keep(ferry_cleanup *cleanup, const char *name, ferry_error *err);

/* Removes the files of one kind that the journal names. Returns false if a removal failed. */
bool ferry_cleanup_remove(const ferry_cleanup *cleanup, ferry_record_kind kind);

void ferry_cleanup_free(ferry_cleanup *cleanup);

#endif
