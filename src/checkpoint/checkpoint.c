/* Collecting the entries of a checkpoint's shards, and looking things up in it. */
#include "checkpoint/checkpoint.h"

#include <string.h>

#include "base/alloc.h"
#include "base/network_threads.h"
#include "base/numbers.h"
#include "io/local_file.h"

/* An open file stays readable after a save has replaced it, which is worth a few descriptors. */
enum {
    SHARDS_ALWAYS_OPEN = 8
};

/* Listing a shard may take much memory before it is counted, so only so many go at once. */
enum {
    SHARDS_LISTED_TOGETHER = 8
};

ferry_checkpoint *ferry_checkpoint_create(const char *name, ferry_error *err)
{
    const size_t name_bytes = strlen(name) + 1;
    ferry_checkpoint *checkpoint = ferry_calloc(1, sizeof(*checkpoint) + name_bytes, err);
    if (checkpoint != NULL)
        checkpoint->name = memcpy(checkpoint + 1, name, name_bytes);
    return checkpoint;
}

static ferry_status append_shard(ferry_checkpoint *checkpoint, ferry_file *file, const char *name,
                                 ferry_error *err)
{
    if (checkpoint->shard_count == FERRY_MAX_SHARDS)
        return ferry_fail(err, FERRY_E_FORMAT, "%s has over %d shards, which is the limit",
                          checkpoint->name, FERRY_MAX_SHARDS);
    FERRY_TRY(FERRY_RESERVE(checkpoint->shards, checkpoint->shard_capacity,
                            checkpoint->shard_count + 1, err));
    ferry_shard *shard = &checkpoint->shards[checkpoint->shard_count++];
    *shard = (ferry_shard){.file = ferry_file_retain(file), .name = ferry_format(err, "%s", name)};
    return shard->name != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* The shards that were appended last. Those of a server are read at the same time. */
typedef struct new_shards {
    ferry_checkpoint *checkpoint;
    ferry_shard *first;
} new_shards;

static ferry_status survey_shard(void *context, size_t index, ferry_error *err)
{
    const new_shards *added = context;
    ferry_shard *shard = &added->first[index];
    FERRY_TRY(ferry_file_format_find(shard->file, &shard->format, err));
    if (shard->format->survey == NULL)
        return FERRY_OK;
    return shard->format->survey(shard->file, &added->checkpoint->counts, err);
}

/* A survey leaves a remote header in memory. A format without one makes its requests now. */
static ferry_status list_if_remote(void *context, size_t index, ferry_error *err)
{
    const new_shards *added = context;
    ferry_shard *shard = &added->first[index];
    if (shard->format->survey != NULL || !ferry_file_is_remote(shard->file))
        return FERRY_OK;
    return ferry_checkpoint_list_shard(added->checkpoint, shard, err);
}

static ferry_status examine_last_shards(ferry_checkpoint *checkpoint, size_t count,
                                        ferry_error *err)
{
    const size_t first = checkpoint->shard_count - count;
    new_shards added = {.checkpoint = checkpoint, .first = &checkpoint->shards[first]};
    FERRY_TRY(ferry_network_for_each(count, count, survey_shard, &added, err));
    if (count > 1)
        FERRY_TRY(
            ferry_network_for_each(count, SHARDS_LISTED_TOGETHER, list_if_remote, &added, err));
    for (size_t i = ferry_max(first, SHARDS_ALWAYS_OPEN); i < checkpoint->shard_count; i++)
        FERRY_TRY(ferry_file_park_if_scarce(checkpoint->shards[i].file, err));
    return FERRY_OK;
}

ferry_status ferry_checkpoint_add_shard(ferry_checkpoint *checkpoint, ferry_file *file,
                                        const char *name, ferry_error *err)
{
    FERRY_TRY(append_shard(checkpoint, file, name, err));
    return examine_last_shards(checkpoint, 1, err);
}

static ferry_status open_together(ferry_checkpoint *checkpoint, const char *beside,
                                  const char *const *names, size_t count, ferry_error *err)
{
    char *paths[FERRY_MAX_DEPTH] = {0};
    ferry_file *files[FERRY_MAX_DEPTH] = {0};
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        if ((paths[i] = ferry_path_beside(beside, names[i], err)) == NULL)
            status = FERRY_E_NOMEM;
    }
    if (status == FERRY_OK)
        status = ferry_file_open_many(paths, count, &checkpoint->file_options, files, err);
    for (size_t i = 0; i < count; i++) {
        if (status == FERRY_OK)
            status = append_shard(checkpoint, files[i], names[i], err);
        ferry_file_close(files[i]);
        ferry_free(paths[i]);
    }
    return status == FERRY_OK ? examine_last_shards(checkpoint, count, err) : status;
}

ferry_status ferry_checkpoint_open_shards(ferry_checkpoint *checkpoint, const char *beside,
                                          const char *const *names, size_t count, ferry_error *err)
{
    if (beside == NULL)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s refers to other files, so it opens only by a path or a URL",
                          checkpoint->name);
    const size_t depth = ferry_open_depth(beside);
    for (size_t i = 0; i < count; i += depth)
        FERRY_TRY(open_together(checkpoint, beside, names + i, ferry_min(depth, count - i), err));
    return FERRY_OK;
}

ferry_status ferry_checkpoint_add_entry(ferry_checkpoint *checkpoint, ferry_file *file,
                                        const ferry_listed *listed, ferry_error *err)
{
    ferry_entry entry = listed->entry;
    const json_t *twin = json_object_get(checkpoint->indexes, entry.name);
    if (twin != NULL) {
        const ferry_file *other = checkpoint->entries[json_integer_value(twin)].view.file;
        if (other == NULL || other->path == file->path || file->memory != NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "%s: two tensors have the name \"%s\"",
                              file->path, ferry_shorten(entry.name).text);
        return ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" is in both %s and %s",
                          ferry_shorten(entry.name).text, other->path, file->path);
    }
    FERRY_TRY(FERRY_RESERVE(checkpoint->entries, checkpoint->entry_capacity,
                            checkpoint->entry_count + 1, err));
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers
    FERRY_TRY(FERRY_RESERVE(checkpoint->block_types, checkpoint->block_type_capacity,
                            checkpoint->entry_count + 1, err));
    if (entry.view.file == NULL) {
        /* Tensors in host memory are plain views of it, so that they take the routes of memory. */
        entry.view.data = (void *)file->memory;
        entry.view.file = file->memory == NULL ? file : NULL;
    }
    json_t *index = json_integer((json_int_t)checkpoint->entry_count);
    checkpoint->block_types[checkpoint->entry_count] = listed->block_type;
    checkpoint->entries[checkpoint->entry_count++] = entry;
    return ferry_json_put(&checkpoint->indexes, entry.name, index, err);
}

static ferry_status merge_left_out(ferry_checkpoint *checkpoint, json_t *left_out, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(checkpoint->left_out, checkpoint->left_out_capacity,
                            checkpoint->left_out_count + json_object_size(left_out), err));
    const char *name = NULL;
    json_t *what = NULL;
    json_object_foreach (left_out, name, what)
        checkpoint->left_out[checkpoint->left_out_count++] =
            (ferry_metadata_item){.key = name, .value = json_string_value(what)};
    return FERRY_OK;
}

static ferry_status merge_list(ferry_checkpoint *checkpoint, const ferry_shard *shard,
                               const json_t *weight_map, ferry_error *err)
{
    const ferry_entry_list *list = &shard->list;
    for (size_t i = 0; i < list->count; i++) {
        const json_t *listed_in = json_object_get(weight_map, list->tensors[i].entry.name);
        if (listed_in == NULL || strcmp(json_string_value(listed_in), shard->name) == 0)
            FERRY_TRY(ferry_checkpoint_add_entry(checkpoint, shard->file, &list->tensors[i], err));
    }
    if (list->metadata != NULL && checkpoint->metadata == NULL)
        checkpoint->metadata = json_object();
    if (list->metadata != NULL &&
        json_object_update_missing(checkpoint->metadata, list->metadata) != 0)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while opening %s",
                          checkpoint->name);
    return merge_left_out(checkpoint, list->left_out, err);
}

ferry_status ferry_checkpoint_list_shard(ferry_checkpoint *checkpoint, ferry_shard *shard,
                                         ferry_error *err)
{
    if (shard->is_listed)
        return FERRY_OK;
    shard->is_listed = true;
    return shard->format->list(shard->file, &checkpoint->counts, &shard->list, err);
}

ferry_status ferry_checkpoint_read_shards(ferry_checkpoint *checkpoint, const json_t *weight_map,
                                          ferry_error *err)
{
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        total_bytes += checkpoint->shards[i].file->size;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        ferry_shard *shard = &checkpoint->shards[i];
        shard->file->sibling_bytes = total_bytes - shard->file->size;
        FERRY_TRY(ferry_checkpoint_list_shard(checkpoint, shard, err));
        FERRY_TRY(merge_list(checkpoint, shard, weight_map, err));
        ferry_list_drop_tensors(&shard->list);
    }
    return FERRY_OK;
}

void ferry_checkpoint_close(ferry_checkpoint *checkpoint)
{
    if (checkpoint == NULL)
        return;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        ferry_list_free(&checkpoint->shards[i].list);
        ferry_free(checkpoint->shards[i].name);
        ferry_file_close(checkpoint->shards[i].file);
    }
    ferry_list_free(&checkpoint->joined);
    ferry_scales_free(&checkpoint->scales);
    for (size_t i = 0; checkpoint->tensors != NULL && i < checkpoint->entry_count; i++)
        ferry_tensor_release(checkpoint->tensors[i]);
    ferry_free(checkpoint->tensors);
    json_decref(checkpoint->indexes);
    json_decref(checkpoint->metadata);
    ferry_free(checkpoint->metadata_items);
    ferry_free(checkpoint->left_out);
    ferry_free(checkpoint->block_types);
    ferry_free(checkpoint->entries);
    ferry_free(checkpoint->shards);
    ferry_free(checkpoint->origin.folder);
    ferry_free(checkpoint);
}

size_t ferry_checkpoint_count(const ferry_checkpoint *checkpoint)
{
    return checkpoint != NULL ? checkpoint->entry_count : 0;
}

const ferry_entry *ferry_checkpoint_entry(const ferry_checkpoint *checkpoint, size_t index)
{
    return index < ferry_checkpoint_count(checkpoint) ? &checkpoint->entries[index] : NULL;
}

const ferry_entry *ferry_checkpoint_find(const ferry_checkpoint *checkpoint, const char *name)
{
    const json_t *index = checkpoint != NULL ? json_object_get(checkpoint->indexes, name) : NULL;
    return index != NULL ? &checkpoint->entries[json_integer_value(index)] : NULL;
}

ferry_status ferry_checkpoint_require(const ferry_checkpoint *checkpoint, const char *name,
                                      const ferry_entry **entry, ferry_error *err)
{
    if (name == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "a name to load from %s is NULL", checkpoint->name);
    *entry = ferry_checkpoint_find(checkpoint, name);
    if (*entry != NULL)
        return FERRY_OK;
    FERRY_TRY(ferry_checkpoint_check_readable(checkpoint, name, err));
    return ferry_fail(err, FERRY_E_NOT_FOUND, "%s has no tensor \"%s\"", checkpoint->name, name);
}
