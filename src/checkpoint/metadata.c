/* The calls for what a checkpoint holds besides its tensors. */
#include "checkpoint/checkpoint.h"

#include <string.h>

#include "base/alloc.h"

bool ferry_checkpoint_has_metadata(const ferry_checkpoint *checkpoint)
{
    return checkpoint != NULL && checkpoint->metadata != NULL;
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

static ferry_status copy_string(const json_t *text, ferry_value **value, ferry_error *err)
{
    const size_t bytes = json_string_length(text);
    ferry_value *copy = ferry_malloc(1, sizeof(*copy) + bytes + 1, err);
    if (copy == NULL)
        return FERRY_E_NOMEM;
    *copy = (ferry_value){.kind = FERRY_VALUE_STRING,
                          .count = bytes,
                          .data = memcpy(copy + 1, json_string_value(text), bytes + 1)};
    *value = copy;
    return FERRY_OK;
}

ferry_status ferry_checkpoint_read_value(const ferry_checkpoint *checkpoint, const char *key,
                                         ferry_value **value, ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    FERRY_REQUIRE(key, err);
    FERRY_REQUIRE(value, err);
    const json_t *text = json_object_get(checkpoint->metadata, key);
    if (text == NULL)
        return ferry_fail(err, FERRY_E_NOT_FOUND, "%s has no metadata \"%s\"", checkpoint->name,
                          ferry_shorten(key).text);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const ferry_shard *shard = &checkpoint->shards[i];
        if (shard->format->read_value != NULL && json_object_get(shard->list.metadata, key) == text)
            return shard->format->read_value(shard->file, &shard->list, key, value, err);
    }
    return copy_string(text, value, err);
}

void ferry_value_free(ferry_value *value)
{
    ferry_free(value);
}

const char *ferry_checkpoint_block_type_name(const ferry_checkpoint *checkpoint, const char *name)
{
    const ferry_entry *entry = ferry_checkpoint_find(checkpoint, name);
    const ferry_block_type *type =
        entry != NULL ? ferry_checkpoint_block_type(checkpoint, entry) : NULL;
    return type != NULL ? type->name : NULL;
}

bool ferry_checkpoint_left_out(const ferry_checkpoint *checkpoint, size_t index, const char **name,
                               const char **what)
{
    if (checkpoint == NULL || index >= checkpoint->left_out_count)
        return false;
    if (name != NULL)
        *name = checkpoint->left_out[index].key;
    if (what != NULL)
        *what = checkpoint->left_out[index].value;
    return true;
}

ferry_status ferry_checkpoint_check_readable(const ferry_checkpoint *checkpoint, const char *name,
                                             ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    if (name == NULL && checkpoint->shard_count == 1 && checkpoint->shards->list.split.files > 1)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s is one file of a split model, whose other files are found only by a "
                          "path or a URL; its own tensors load by their names",
                          checkpoint->name);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const ferry_shard *shard = &checkpoint->shards[i];
        json_t *reasons = shard->list.unreadable;
        void *found = name != NULL ? json_object_iter_at(reasons, name) : json_object_iter(reasons);
        if (found != NULL)
            return ferry_fail(err, FERRY_E_UNSUPPORTED,
                              "%s: tensor \"%s\": %s; any other tensors load only by their names",
                              shard->file->path, ferry_shorten(json_object_iter_key(found)).text,
                              json_string_value(json_object_iter_value(found)));
    }
    return FERRY_OK;
}
