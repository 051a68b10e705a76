/* Writing one file of a checkpoint so that no reader sees a part of it. */
#ifndef FERRY_CHECKPOINT_SAVE_TEMP_FILE_H
#define FERRY_CHECKPOINT_SAVE_TEMP_FILE_H

#include "checkpoint/save/destination.h"
#include "checkpoint/save/manifest.h"

typedef struct ferry_temp_file {
    ferry_file_name name;   /* that it is going to have */
    ferry_file_name hidden; /* that it has until then; empty to write a new file in place */
    enum {
        FERRY_TEMP_FILE_ABSENT,
        FERRY_TEMP_FILE_HIDDEN,
        FERRY_TEMP_FILE_PLACED,
    } state;
} ferry_temp_file;

/* A hidden name that no other save uses. */
ferry_file_name ferry_temp_file_name(const ferry_destination *destination, const char *purpose,
                                     size_t number);

/* Never overwrites a file. After a failure, the caller calls ferry_temp_file_remove(). */
ferry_status ferry_temp_file_write(ferry_temp_file *temp_file, const ferry_destination *destination,
                                   const ferry_contents *contents,
                                   const ferry_copy_options *options, ferry_error *err);

/* Gives a written file its final name, replacing any file of that name. */
ferry_status ferry_temp_file_place(ferry_temp_file *temp_file, const ferry_destination *destination,
                                   ferry_error *err);

/* Creates an empty file and renames it. The caller removes the probe, also after a failure. */
ferry_status ferry_temp_file_try_rename(ferry_temp_file *probe,
                                        const ferry_destination *destination, bool *can_rename,
                                        ferry_error *err);

/* Removes the file, if one was created. Returns false if it is still there. */
bool ferry_temp_file_remove(ferry_temp_file *temp_file, const ferry_destination *destination);

#endif
