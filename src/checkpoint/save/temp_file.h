/* Writing one file of a checkpoint so that no reader sees a part of it. */
#ifndef FERRY_CHECKPOINT_SAVE_TEMP_FILE_H
#define FERRY_CHECKPOINT_SAVE_TEMP_FILE_H

#include "checkpoint/save/destination.h"
#include "checkpoint/save/manifest.h"

typedef struct ferry_draft {
    ferry_file_name name;   /* that it is going to have */
    ferry_file_name hidden; /* that it has until then; empty to write a new file in place */
    enum {
        FERRY_DRAFT_ABSENT,
        FERRY_DRAFT_HIDDEN,
        FERRY_DRAFT_PLACED,
    } state;
} ferry_draft;

/* A hidden name that no other save uses. */
ferry_file_name ferry_draft_name(const ferry_destination *destination, const char *purpose,
                                 size_t number);

/* Never overwrites a file. After a failure, the caller removes the draft. */
ferry_status ferry_draft_write(ferry_draft *draft, const ferry_destination *destination,
                               const ferry_contents *contents, const ferry_copy_options *options,
                               ferry_error *err);

/* Gives a written draft its name, replacing the file that has it. */
ferry_status ferry_draft_place(ferry_draft *draft, const ferry_destination *destination,
                               ferry_error *err);

/* Creates an empty file and renames it. The caller removes it, also after a failure. */
ferry_status ferry_draft_try_rename(ferry_draft *probe, const ferry_destination *destination,
                                    bool *can_rename, ferry_error *err);

/* Removes the file, if the draft has created one. False if it stays. */
bool ferry_draft_remove(ferry_draft *draft, const ferry_destination *destination);

#endif
