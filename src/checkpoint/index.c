/*
 * A shard index: JSON whose "weight_map" gives each tensor's file. Parsing a large one takes
 * seconds. So a quick scan finds the shards' names, and the shards are checked against the limits
 * first.
 */
#include "checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "checkpoint/pieces.h"

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Opens the shards in the order of their names. `spellings` is from ferry_json_check_index(). */
static ferry_status open_shards(ferry_checkpoint *checkpoint, const ferry_file *index,
                                json_t *spellings, ferry_error *err)
{
    const char **names = ferry_malloc(json_object_size(spellings), sizeof(*names), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    ferry_status status = FERRY_OK;
    size_t count = 0;
    const char *spelling = NULL;
    json_t *name = NULL;
    json_object_foreach (spellings, spelling, name) {
        if (!json_is_string(name))
            status = ferry_fail(err, FERRY_E_NOMEM, "%s: out of memory while parsing the index",
                                index->path);
        else if (ferry_stays_in_folder(json_string_value(name))) /* see check_shard_names() */
            names[count++] = json_string_value(name);
    }
    qsort(names, count, sizeof(*names), compare_names);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++) {
        if (distinct == 0 || strcmp(names[distinct - 1], names[i]) != 0)
            names[distinct++] = names[i];
    }
    if (status == FERRY_OK)
        status = ferry_checkpoint_open_shards(checkpoint, ferry_file_location(index), names,
                                              distinct, err);
    ferry_free(names);
    return status;
}

/*
 * Bad JSON in the index can make a shard seem to be missing, or its name fail to decode. Such an
 * error goes to `deferred`, and is reported only if the index then turns out to be sound.
 */
static ferry_status survey(ferry_checkpoint *checkpoint, const ferry_json_range *index,
                           ferry_error *deferred, ferry_error *err)
{
    json_t *spellings = NULL;
    ferry_status status = ferry_json_check_index(index, &spellings, err);
    if (status == FERRY_OK &&
        open_shards(checkpoint, index->file, spellings, deferred) == FERRY_E_FORMAT)
        status = ferry_error_forward(err, deferred); /* the fault is in the shard itself */
    json_decref(spellings);
    return status;
}

static ferry_status check_shard_names(const char *path, json_t *weight_map, ferry_error *err)
{
    if (!json_is_object(weight_map))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is JSON, but is not a shard index: it has no \"weight_map\" object",
                          path);
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach (weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (name == NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "%s: the shard of tensor \"%s\" is not a string",
                              path, ferry_shorten(tensor).text);
        if (!ferry_stays_in_folder(name))
            return ferry_fail(
                err, FERRY_E_FORMAT,
                "%s: the shard \"%s\" of tensor \"%s\" is not a file inside the folder", path,
                ferry_shorten(name).text, ferry_shorten(tensor).text);
    }
    return FERRY_OK;
}

static ferry_status follow(ferry_checkpoint *checkpoint, const char *path, json_t *weight_map,
                           const ferry_error *deferred, ferry_error *err)
{
    FERRY_TRY(check_shard_names(path, weight_map, err));
    FERRY_TRY(ferry_error_forward(err, deferred));
    FERRY_TRY(ferry_checkpoint_read_shards(checkpoint, weight_map, err));

    /* An index of pickles also lists what is not a tensor, such as a module's extra state. */
    for (size_t i = 0; i < checkpoint->left_out_count; i++)
        json_object_del(weight_map, checkpoint->left_out[i].key);
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach (weight_map, tensor, shard) {
        if (ferry_checkpoint_find(checkpoint, tensor) == NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "%s puts tensor \"%s\" in %s, which lacks it",
                              path, ferry_shorten(tensor).text,
                              ferry_shorten(json_string_value(shard)).text);
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_read_content(ferry_checkpoint *checkpoint, ferry_file *file,
                                           ferry_error *err)
{
    ferry_sniffed sniffed;
    FERRY_TRY(ferry_sniff(file, &sniffed, err));
    /* The name matters only if the content is not recognised: it says what the user expected. */
    if (sniffed.format != NULL || !(sniffed.is_json || ferry_is_json_name(file->path))) {
        FERRY_TRY(ferry_checkpoint_add_shard(checkpoint, file, file->path, err));
        FERRY_TRY(ferry_checkpoint_complete_split(checkpoint, err));
        return ferry_checkpoint_read_shards(checkpoint, NULL, err);
    }
    if (sniffed.kind != NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "%s is not a shard index: it is %s", file->path,
                          sniffed.kind);

    const ferry_json_range index = {.file = file,
                                    .offset = sniffed.bom_bytes,
                                    .bytes = file->size - sniffed.bom_bytes,
                                    .what = "the index"};
    ferry_error deferred = {0};
    json_t *root = NULL;
    FERRY_TRY(survey(checkpoint, &index, &deferred, err));
    FERRY_TRY(ferry_json_parse_python(&index, &root, err));
    ferry_status status =
        follow(checkpoint, file->path, json_object_get(root, FERRY_WEIGHT_MAP_KEY), &deferred, err);
    const json_t *section = json_object_get(root, FERRY_SECTION_KEY);
    if (status == FERRY_OK && section != NULL)
        status =
            ferry_blame_file(file, ferry_checkpoint_read_section(checkpoint, section, err), err);
    json_decref(root);
    return status;
}

ferry_status ferry_checkpoint_read_file(ferry_checkpoint *checkpoint, const char *path,
                                        ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path, &checkpoint->file_options, &file, err));
    const ferry_status status = ferry_checkpoint_read_content(checkpoint, file, err);
    ferry_file_close(file);
    return status;
}

ferry_status ferry_index_list_shards(const char *path, json_t **names, ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path, NULL, &file, err));
    const ferry_json_range index = {.file = file, .bytes = file->size, .what = "the index"};
    json_t *spellings = NULL;
    ferry_status status = ferry_json_check_index(&index, &spellings, err);
    ferry_file_close(file);
    const char *spelling = NULL;
    json_t *shard = NULL;
    json_object_foreach (spellings, spelling, shard) {
        const char *name = json_string_value(shard);
        if (status == FERRY_OK && name != NULL && ferry_stays_in_folder(name))
            status = ferry_json_put(names, ferry_without_dot_slash(name), json_null(), err);
    }
    json_decref(spellings);
    return status;
}
