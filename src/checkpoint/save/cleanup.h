/*
 * Which files a save may remove. A name proves nothing: a shard goes only if the index that is
 * being replaced lists it or a save of ours wrote it, and no other index in the folder lists it.
 */
#ifndef FERRY_CHECKPOINT_SAVE_CLEANUP_H
#define FERRY_CHECKPOINT_SAVE_CLEANUP_H

#include "checkpoint/save/destination.h"

typedef struct ferry_cleanup {
    const ferry_destination *to;
    ferry_journal *journal;
    json_t *spared;         /* a set of the names that must stay; NULL is empty */
    bool is_single_a_shard; /* the old index lists the file that a one-file save would write */
} ferry_cleanup;

/* Records the old index's shards in the journal, and spares those that other indexes list. */
ferry_status ferry_cleanup_survey(ferry_cleanup *cleanup, ferry_error *err);

ferry_status ferry_cleanup_spare(ferry_cleanup *cleanup, const char *name, ferry_error *err);

/* Removes the files of one kind that the journal names. False if one of them could not be. */
bool ferry_cleanup_remove(const ferry_cleanup *cleanup, ferry_record_kind kind);

void ferry_cleanup_free(ferry_cleanup *cleanup);

#endif
