/* Where a save goes: what its path means, and the folder that it works in. */
#ifndef FERRY_CHECKPOINT_SAVE_DESTINATION_H
#define FERRY_CHECKPOINT_SAVE_DESTINATION_H

#include <sys/stat.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/save/journal.h"

typedef struct ferry_destination {
    enum {
        FERRY_TO_FILE,
        FERRY_TO_INDEX,
        FERRY_TO_FOLDER,
    } kind;
    bool is_durable;
    const ferry_convention *convention; /* of a folder's library, or NULL */
    bool takes_companions;              /* files such as the config, from the origin's folder */
    bool differs_in_quantization;       /* of its config and the origin's, only one is quantized */
    char *folder_path; /* absolute, since the working directory may change meanwhile */
    int folder;        /* or -1 */
    struct stat folder_facts;
    ferry_file_name single; /* what the checkpoint is called as one file */
    ferry_file_name index;
    int stem_length; /* how much of `single` starts the names of shards */
} ferry_destination;

/*
 * A folder that does not say what its checkpoint is called takes the name from `origin`, which may
 * be NULL. The caller closes the destination, also after a failure.
 */
ferry_status ferry_destination_open(ferry_destination *destination, const char *path,
                                    const ferry_origin *origin, const ferry_save_options *options,
                                    size_t shard_count, ferry_error *err);

/* The same for a path that is a model folder whatever its name, and is to get an index. */
ferry_status ferry_destination_open_for_shards(ferry_destination *destination, const char *path,
                                               const ferry_save_options *options, ferry_error *err);

/* The same for a folder that is to get other files than a checkpoint. */
ferry_status ferry_destination_open_folder(ferry_destination *destination, const char *path,
                                           bool is_durable, ferry_error *err);

/* Makes the changes to the folder's names durable, if that was asked for. */
ferry_status ferry_destination_sync(const ferry_destination *destination, ferry_error *err);

bool ferry_destination_has(const ferry_destination *destination, const char *name);

/* False if the file is still there. */
bool ferry_destination_remove(const ferry_destination *destination, const char *name);

/* Reports the failure in errno as "cannot <verb> <folder>/<name>". */
ferry_status ferry_destination_fail(const ferry_destination *destination, const char *verb,
                                    const char *name, ferry_error *err);

void ferry_destination_close(ferry_destination *destination);

#endif
