/* Opening a checkpoint, and looking things up in it. */
#include "checkpoint/checkpoint.h"

#include <string.h>
#include <sys/stat.h>

#include "backend/device.h"
#include "base/alloc.h"
#include "base/options.h"
#include "io/local_file.h"

/* An open file stays readable after a save has replaced it, which is worth a few descriptors. */
enum {
    SHARDS_ALWAYS_OPEN = 8
};

static ferry_status refuse_for_memory(const ferry_checkpoint *checkpoint, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while opening %s", checkpoint->name);
}

static ferry_status add_entry(ferry_checkpoint *checkpoint, const ferry_entry *entry,
                              ferry_error *err)
{
    const ferry_entry *twin = ferry_checkpoint_find(checkpoint, entry->name);
    if (twin != NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" is in both %s and %s",
                          ferry_shorten(entry->name).text, twin->view.file->path,
                          entry->view.file->path);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): it is an array of pointers
    FERRY_TRY(FERRY_RESERVE(checkpoint->entries, checkpoint->entry_capacity,
                            checkpoint->entry_count + 1, err));
    if (json_object_set_new(checkpoint->places, entry->name,
                            json_integer((json_int_t)checkpoint->entry_count)) != 0)
        return refuse_for_memory(checkpoint, err);
    checkpoint->entries[checkpoint->entry_count++] = entry;
    return FERRY_OK;
}

static ferry_status read_shard(ferry_checkpoint *checkpoint, ferry_shard *shard,
                               const json_t *weight_map, ferry_error *err)
{
    FERRY_TRY(ferry_header_read(shard->file, shard->header_bytes, &shard->header, err));
    for (size_t i = 0; i < shard->header.count; i++) {
        const ferry_entry *entry = &shard->header.entries[i];
        const char *home = json_string_value(json_object_get(weight_map, entry->name));
        if (home == NULL || strcmp(home, shard->name) == 0)
            FERRY_TRY(add_entry(checkpoint, entry, err));
    }
    checkpoint->has_metadata |= shard->header.metadata != NULL;
    if (shard->header.metadata != NULL &&
        json_object_update_missing(checkpoint->metadata, shard->header.metadata) != 0)
        return refuse_for_memory(checkpoint, err);
    return FERRY_OK;
}

ferry_status ferry_checkpoint_read_shards(ferry_checkpoint *checkpoint, const json_t *weight_map,
                                          ferry_error *err)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        FERRY_TRY(read_shard(checkpoint, &checkpoint->shards[i], weight_map, err));
    return FERRY_OK;
}

/* The checkpoint owns the shard at once, so closing it cleans up after any later failure. */
static ferry_status new_shard(ferry_checkpoint *checkpoint, const char *name, ferry_shard **shard,
                              ferry_error *err)
{
    if (checkpoint->shard_count == FERRY_MAX_SHARDS)
        return ferry_fail(err, FERRY_E_FORMAT, "%s has over %d shards, which is the limit",
                          checkpoint->name, FERRY_MAX_SHARDS);
    FERRY_TRY(FERRY_RESERVE(checkpoint->shards, checkpoint->shard_capacity,
                            checkpoint->shard_count + 1, err));
    *shard = &checkpoint->shards[checkpoint->shard_count++];
    **shard = (ferry_shard){.name = ferry_format(err, "%s", name)};
    return (*shard)->name != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

ferry_status ferry_checkpoint_add_shard(ferry_checkpoint *checkpoint, const char *folder,
                                        const char *name, ferry_error *err)
{
    ferry_shard *shard = NULL;
    FERRY_TRY(new_shard(checkpoint, name, &shard, err));
    char *path = ferry_format(err, "%s%s", folder, name);
    if (path == NULL)
        return FERRY_E_NOMEM;
    ferry_file *file = NULL;
    const ferry_status status = ferry_file_open(path, &checkpoint->file_options, &file, err);
    ferry_free(path);
    FERRY_TRY(status);
    shard->file = file;
    FERRY_TRY(ferry_header_survey(shard->file, &checkpoint->counts, &shard->header_bytes, err));
    return checkpoint->shard_count > SHARDS_ALWAYS_OPEN ? ferry_file_park_if_scarce(file, err)
                                                        : FERRY_OK;
}

ferry_status ferry_checkpoint_add_file(ferry_checkpoint *checkpoint, const char *folder,
                                       const char *name, ferry_error *err)
{
    FERRY_TRY(ferry_checkpoint_add_shard(checkpoint, folder, name, err));
    return ferry_checkpoint_read_shards(checkpoint, NULL, err);
}

/* A save that is told to write one file does so under any name. */
static ferry_status add_json_named(ferry_checkpoint *checkpoint, const char *path, ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path, NULL, &file, err));
    const bool has_header = ferry_header_is_present(file);
    ferry_file_close(file);
    return has_header ? ferry_checkpoint_add_file(checkpoint, "", path, err)
                      : ferry_checkpoint_add_index(checkpoint, path, err);
}

static ferry_status add_path(ferry_checkpoint *checkpoint, const char *path, ferry_error *err)
{
    struct stat facts;
    if (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode))
        return ferry_checkpoint_add_folder(checkpoint, path, err);
    if (ferry_is_json_name(path))
        return add_json_named(checkpoint, path, err);
    return ferry_checkpoint_add_file(checkpoint, "", path, err);
}

static ferry_status add_memory(ferry_checkpoint *checkpoint, const void *data, size_t bytes,
                               ferry_error *err)
{
    ferry_place place = FERRY_PLACE_PAGEABLE;
    FERRY_TRY(ferry_locate(data, &place, NULL, err));
    if (place == FERRY_PLACE_DEVICE)
        return ferry_fail(err, FERRY_E_INVALID, "a checkpoint cannot be opened in GPU memory");
    ferry_shard *shard = NULL;
    FERRY_TRY(new_shard(checkpoint, checkpoint->name, &shard, err));
    checkpoint->in_memory = ferry_memory_file(data, bytes, checkpoint->name);
    shard->file = &checkpoint->in_memory;
    FERRY_TRY(ferry_header_survey(shard->file, &checkpoint->counts, &shard->header_bytes, err));
    return ferry_checkpoint_read_shards(checkpoint, NULL, err);
}

static ferry_status begin(const char *name, ferry_checkpoint **checkpoint, ferry_error *err)
{
    ferry_checkpoint *c = *checkpoint = ferry_calloc(1, sizeof(*c), err);
    if (c == NULL)
        return FERRY_E_NOMEM;
    c->name = ferry_format(err, "%s", name);
    if (c->name == NULL)
        return FERRY_E_NOMEM;
    c->places = json_object();
    c->metadata = json_object();
    return c->places != NULL && c->metadata != NULL ? FERRY_OK : refuse_for_memory(c, err);
}

static ferry_status list_metadata(ferry_checkpoint *checkpoint, ferry_error *err)
{
    ferry_metadata_item *item = checkpoint->metadata_items =
        ferry_calloc(json_object_size(checkpoint->metadata), sizeof(*item), err);
    if (item == NULL)
        return FERRY_E_NOMEM;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (checkpoint->metadata, key, value)
        *item++ = (ferry_metadata_item){key, json_string_value(value)};
    return FERRY_OK;
}

static ferry_status end(ferry_status status, ferry_checkpoint *opened,
                        ferry_checkpoint **checkpoint, ferry_error *err)
{
    if (status == FERRY_OK)
        status = list_metadata(opened, err);
    if (status == FERRY_OK)
        status = ferry_scales_find(&opened->scales, opened->entries, opened->entry_count, err);
    if (status == FERRY_OK)
        *checkpoint = opened;
    else
        ferry_checkpoint_close(opened);
    return status;
}

static ferry_status try_to_open(const char *path, ferry_read_mode read_mode,
                                ferry_checkpoint **checkpoint, ferry_error *err)
{
    ferry_checkpoint *opened = NULL;
    ferry_status status = begin(path, &opened, err);
    if (status == FERRY_OK) {
        opened->file_options.struct_size = sizeof(opened->file_options);
        opened->file_options.read_mode = read_mode;
        status = add_path(opened, path, err);
    }
    return end(status, opened, checkpoint, err);
}

enum {
    MOST_TRIES = 16
};

ferry_status ferry_checkpoint_open(const char *path, const ferry_checkpoint_options *options,
                                   ferry_checkpoint **checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    FERRY_REQUIRE(checkpoint, err);
    ferry_checkpoint_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_checkpoint_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_checkpoint_options, 0, 0, chosen.reserved, err));

    /* A save may replace the files between our reading the index and opening its shards. Then the
     * next try either succeeds, or fails on other names. */
    ferry_error failure = {0};
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        const ferry_error before = failure;
        if (try_to_open(path, chosen.read_mode, checkpoint, &failure) == FERRY_OK)
            return FERRY_OK;
        if ((failure.status != FERRY_E_NOT_FOUND && failure.status != FERRY_E_INVALID) ||
            strcmp(failure.message, before.message) == 0)
            break;
    }
    return ferry_error_forward(err, &failure);
}

ferry_status ferry_checkpoint_open_memory(const void *data, size_t bytes,
                                          ferry_checkpoint **checkpoint, ferry_error *err)
{
    FERRY_REQUIRE(data, err);
    FERRY_REQUIRE(checkpoint, err);
    ferry_checkpoint *opened = NULL;
    ferry_status status = begin("the checkpoint in memory", &opened, err);
    if (status == FERRY_OK)
        status = add_memory(opened, data, bytes, err);
    return end(status, opened, checkpoint, err);
}

void ferry_checkpoint_close(ferry_checkpoint *checkpoint)
{
    if (checkpoint == NULL)
        return;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        ferry_header_free(&checkpoint->shards[i].header);
        ferry_file_close(checkpoint->shards[i].file);
        ferry_free(checkpoint->shards[i].name);
    }
    ferry_scales_free(&checkpoint->scales);
    json_decref(checkpoint->places);
    json_decref(checkpoint->metadata);
    ferry_free(checkpoint->metadata_items);
    ferry_free(checkpoint->entries);
    ferry_free(checkpoint->shards);
    ferry_free(checkpoint->origin.folder);
    ferry_free(checkpoint->name);
    ferry_free(checkpoint);
}

size_t ferry_checkpoint_count(const ferry_checkpoint *checkpoint)
{
    return checkpoint != NULL ? checkpoint->entry_count : 0;
}

const ferry_entry *ferry_checkpoint_entry(const ferry_checkpoint *checkpoint, size_t index)
{
    return index < ferry_checkpoint_count(checkpoint) ? checkpoint->entries[index] : NULL;
}

const ferry_entry *ferry_checkpoint_find(const ferry_checkpoint *checkpoint, const char *name)
{
    const json_t *place = checkpoint != NULL ? json_object_get(checkpoint->places, name) : NULL;
    return place != NULL ? checkpoint->entries[json_integer_value(place)] : NULL;
}

bool ferry_checkpoint_has_metadata(const ferry_checkpoint *checkpoint)
{
    return checkpoint != NULL && checkpoint->has_metadata;
}

bool ferry_checkpoint_metadata(const ferry_checkpoint *checkpoint, size_t index, const char **key,
                               const char **value)
{
    if (checkpoint == NULL || index >= json_object_size(checkpoint->metadata))
        return false;
    if (key != NULL)
        *key = checkpoint->metadata_items[index].key;
    if (value != NULL)
        *value = checkpoint->metadata_items[index].value;
    return true;
}
