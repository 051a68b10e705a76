/* The calls that open a checkpoint. */
#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "backend/device.h"
#include "base/alloc.h"
#include "base/interrupt.h"
#include "base/options.h"
#include "checkpoint/decoded.h"

enum {
    MOST_TRIES = 16
};

static ferry_status list_metadata(ferry_checkpoint *checkpoint, ferry_error *err)
{
    ferry_metadata_item *item = checkpoint->metadata_items =
        ferry_calloc(json_object_size(checkpoint->metadata), sizeof(*item), err);
    if (item == NULL)
        return FERRY_E_NOMEM;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (checkpoint->metadata, key, value)
        *item++ = (ferry_metadata_item){.key = key, .value = json_string_value(value)};
    return FERRY_OK;
}

/* If `status` is OK, completes `opened` and gives it to the caller. Otherwise closes it. */
static ferry_status finish(ferry_status status, ferry_checkpoint *opened,
                           ferry_checkpoint **checkpoint, ferry_error *err)
{
    if (status == FERRY_OK)
        status = list_metadata(opened, err);
    if (status == FERRY_OK)
        status =
            ferry_decoded_find(&opened->scales, opened->entries, opened->entry_count, opened, err);
    if (status == FERRY_OK)
        *checkpoint = opened;
    else
        ferry_checkpoint_close(opened);
    return status;
}

static ferry_status read_resolved(const char *path, const char *resolved, bool is_folder,
                                  ferry_read_mode read_mode, ferry_checkpoint **checkpoint,
                                  ferry_error *err)
{
    char *name = ferry_path_redact(path, err);
    ferry_checkpoint *opened = name != NULL ? ferry_checkpoint_create(name, err) : NULL;
    ferry_free(name);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    opened->file_options =
        (ferry_file_options){.struct_size = sizeof(ferry_file_options), .read_mode = read_mode};
    const ferry_status status = is_folder ? ferry_checkpoint_read_folder(opened, resolved, err)
                                          : ferry_checkpoint_read_file(opened, resolved, err);
    return finish(status, opened, checkpoint, err);
}

static ferry_status try_to_open(const char *path, ferry_read_mode read_mode,
                                ferry_checkpoint **checkpoint, ferry_error *err)
{
    char *resolved = NULL;
    bool is_folder = false;
    FERRY_TRY(ferry_path_resolve(path, &resolved, &is_folder, err));
    const ferry_status status =
        read_resolved(path, resolved, is_folder, read_mode, checkpoint, err);
    ferry_free(resolved);
    return status;
}

/*
 * A hash of the names and inodes of the weights and indexes in the folder at `path`, or beside the
 * file there. Every save changes it. It is 0 if nothing local is at `path`. The folder's time of
 * change would not do, since two changes within one tick of the clock get the same time.
 */
static uint64_t hash_files(const char *path)
{
    struct stat facts;
    if (!ferry_path_is_local(path) || stat(path, &facts) != 0)
        return 0;
    ferry_path parent;
    snprintf(parent.text, sizeof(parent.text), "%.*s.", ferry_folder_length(path), path);
    ferry_listing folder;
    ferry_listing_open(&folder, S_ISDIR(facts.st_mode) ? path : parent.text, NULL);
    uint64_t hash = facts.st_ino;
    for (int i = 0; i < folder.count; i++) {
        const char *name = ferry_listing_name(&folder, i);
        const bool matters = ferry_is_weights_name(name) || ferry_is_json_name(name);
        for (; matters && *name != '\0'; name++)
            hash = (hash + folder.contents.entries[i].inode) * 31 + (unsigned char)*name;
    }
    ferry_listing_close(&folder);
    return hash;
}

static ferry_status open_path(const char *path, ferry_read_mode read_mode,
                              ferry_checkpoint **checkpoint, ferry_error *err)
{
    /*
     * A save may replace the files while they are being opened, so that a shard seems to be missing
     * or the folder ambiguous. Such a failure stands only if the files were the same before and
     * after the try. They are first looked at after a failure, so success costs nothing.
     */
    ferry_error failure;
    uint64_t files = 0;
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        const ferry_status status = try_to_open(path, read_mode, checkpoint, &failure);
        if (status == FERRY_OK)
            return FERRY_OK;
        const uint64_t before = files;
        if (status == FERRY_E_NOT_FOUND || status == FERRY_E_INVALID)
            files = hash_files(path);
        if (files == before)
            break;
    }
    return ferry_error_forward(err, &failure);
}

static ferry_status read_options(const ferry_checkpoint_options *options,
                                 ferry_checkpoint_options *chosen, ferry_interrupt *interrupt,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_checkpoint_options, chosen, options, err));
    *interrupt =
        (ferry_interrupt){.keep_waiting = chosen->keep_waiting, .context = chosen->context};
    return FERRY_CHECK_FLAGS(ferry_checkpoint_options, 0, 0, chosen->reserved, err);
}

ferry_status ferry_checkpoint_open(const char *path, const ferry_checkpoint_options *options,
                                   ferry_checkpoint **checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    FERRY_REQUIRE(checkpoint, err);
    ferry_checkpoint_options chosen;
    ferry_interrupt interrupt;
    FERRY_TRY(read_options(options, &chosen, &interrupt, err));
    ferry_interrupt_begin(&interrupt);
    const ferry_status status = open_path(path, chosen.read_mode, checkpoint, err);
    ferry_interrupt_end(&interrupt);
    return status;
}

ferry_status ferry_checkpoint_open_file(ferry_file *file, const ferry_checkpoint_options *options,
                                        ferry_checkpoint **checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(file, err);
    FERRY_REQUIRE(checkpoint, err);
    ferry_checkpoint_options chosen;
    ferry_interrupt interrupt;
    FERRY_TRY(read_options(options, &chosen, &interrupt, err));
    ferry_checkpoint *opened = ferry_checkpoint_create(file->path, err);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    opened->file_options = (ferry_file_options){.struct_size = sizeof(ferry_file_options),
                                                .read_mode = chosen.read_mode};
    ferry_interrupt_begin(&interrupt);
    const ferry_status status =
        finish(ferry_checkpoint_read_content(opened, file, err), opened, checkpoint, err);
    ferry_interrupt_end(&interrupt);
    return status;
}

const char *ferry_checkpoint_name(const ferry_checkpoint *checkpoint)
{
    return checkpoint != NULL ? checkpoint->name : NULL;
}

bool ferry_checkpoint_is_remote(const ferry_checkpoint *checkpoint)
{
    for (size_t i = 0; checkpoint != NULL && i < checkpoint->shard_count; i++) {
        if (ferry_file_is_remote(checkpoint->shards[i].file))
            return true;
    }
    return false;
}

ferry_status ferry_checkpoint_check_unchanged(const ferry_checkpoint *checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const ferry_file *file = checkpoint->shards[i].file;
        if (file->source->check_unchanged != NULL)
            FERRY_TRY(file->source->check_unchanged(file, err));
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_open_memory(const void *data, size_t bytes,
                                          ferry_checkpoint **checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(data, err);
    FERRY_REQUIRE(checkpoint, err);
    ferry_place place = FERRY_PLACE_PAGEABLE;
    FERRY_TRY(ferry_locate(data, &place, NULL, err));
    if (place == FERRY_PLACE_DEVICE)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a checkpoint cannot be opened in GPU memory: copy it to the host first");
    ferry_checkpoint *opened = ferry_checkpoint_create("the checkpoint in memory", err);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    opened->in_memory = ferry_memory_file(data, bytes, opened->name);
    ferry_status status = ferry_checkpoint_add_shard(opened, &opened->in_memory, opened->name, err);
    if (status == FERRY_OK)
        status = ferry_checkpoint_read_shards(opened, NULL, err);
    return finish(status, opened, checkpoint, err);
}
