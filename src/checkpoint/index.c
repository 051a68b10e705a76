/*
 * A shard index: JSON whose "weight_map" gives each tensor's file. Parsing a large one takes
 * seconds, so its counts names the shards, and theirs are taken first.
 */
#include "checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/sniff.h"

typedef struct shard_list {
    const char *path; /* of the index */
    char **names;
    size_t count;
    size_t capacity;
    ferry_error put_off; /* bad JSON may be its cause, so it counts only if the index is sound */
} shard_list;

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static ferry_status list_name(shard_list *list, const char *name, ferry_error *err)
{
    if (strlen(name) > FERRY_MAX_SHARD_NAME_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s: the shard \"%s\" has a name of over %d bytes, which is the limit",
                          list->path, ferry_shorten(name).text, FERRY_MAX_SHARD_NAME_BYTES);
    if (!ferry_stays_in_folder(name))
        return FERRY_OK; /* check_shard_names() can say whose shard it is */
    FERRY_TRY(FERRY_RESERVE(list->names, list->capacity, list->count + 1, err));
    if ((list->names[list->count] = ferry_format(err, "%s", name)) == NULL)
        return FERRY_E_NOMEM;
    list->count++;
    return FERRY_OK;
}

static ferry_status list_spelling(void *context, const char *quoted, size_t bytes, ferry_error *err)
{
    shard_list *list = context;
    json_t *name = json_loadb(quoted, bytes, JSON_DECODE_ANY, NULL);
    if (name == NULL) {
        ferry_error_set(&list->put_off, FERRY_E_NOMEM, "%s: out of memory while parsing the index",
                        list->path);
        return FERRY_OK;
    }
    const ferry_status status = list_name(list, json_string_value(name), err);
    json_decref(name);
    return status;
}

static void free_list(shard_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        ferry_free(list->names[i]);
    ferry_free(list->names);
}

static ferry_status add_shards(ferry_checkpoint *checkpoint, const shard_list *list,
                               ferry_error *err)
{
    if (list->count == 0)
        return FERRY_OK;
    const char *slash = strrchr(list->path, '/');
    char *folder =
        ferry_format(err, "%.*s", slash != NULL ? (int)(slash + 1 - list->path) : 0, list->path);
    ferry_status status = folder != NULL ? FERRY_OK : FERRY_E_NOMEM;
    qsort(list->names, list->count, sizeof(*list->names), compare_names);
    for (size_t i = 0; i < list->count && status == FERRY_OK; i++) {
        if (i == 0 || strcmp(list->names[i - 1], list->names[i]) != 0)
            status = ferry_checkpoint_add_shard(checkpoint, folder, list->names[i], err);
    }
    ferry_free(folder);
    return status;
}

static ferry_status survey(ferry_checkpoint *checkpoint, const ferry_json_range *index,
                           ferry_error *put_off, ferry_error *err)
{
    shard_list list = {.path = index->file->path};
    ferry_status status =
        ferry_json_check_index(index, &(ferry_shard_visitor){list_spelling, &list}, err);
    if (status == FERRY_OK && list.put_off.status == FERRY_OK &&
        add_shards(checkpoint, &list, &list.put_off) == FERRY_E_FORMAT)
        status = ferry_error_forward(err, &list.put_off); /* the fault is a shard's own */
    *put_off = list.put_off;
    free_list(&list);
    return status;
}

static ferry_status check_shard_names(const char *path, json_t *weight_map, ferry_error *err)
{
    if (!json_is_object(weight_map))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is not a shard index: it has no \"weight_map\" object", path);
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

/* Adds the shards, and gives the weight map to release, also after a failure. */
static ferry_status read_index(ferry_checkpoint *checkpoint, const ferry_file *file,
                               json_t **weight_map, ferry_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char start[sizeof(byte_order_mark)] = "";
    FERRY_TRY(ferry_refuse_foreign(file, "a shard index", err));
    FERRY_TRY(ferry_file_read(file, 0, start, ferry_min(file->size, sizeof(start) - 1), err));
    const size_t skipped = strcmp(start, byte_order_mark) == 0 ? strlen(start) : 0;
    const ferry_json_range json = {file, skipped, file->size - skipped, "the index"};
    ferry_error put_off;
    FERRY_TRY(survey(checkpoint, &json, &put_off, err));

    json_t *root = NULL;
    FERRY_TRY(ferry_range_parse_python(&json, &root, err));
    *weight_map = json_incref(json_object_get(root, FERRY_WEIGHT_MAP_KEY));
    json_decref(root);
    FERRY_TRY(check_shard_names(file->path, *weight_map, err));
    return ferry_error_forward(err, &put_off);
}

static ferry_status follow(ferry_checkpoint *checkpoint, const char *path, json_t *weight_map,
                           ferry_error *err)
{
    FERRY_TRY(ferry_checkpoint_read_shards(checkpoint, weight_map, err));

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

ferry_status ferry_checkpoint_add_index(ferry_checkpoint *checkpoint, const char *path,
                                        ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path, NULL, &file, err));
    json_t *weight_map = NULL;
    ferry_status status = read_index(checkpoint, file, &weight_map, err);
    ferry_file_close(file);
    if (status == FERRY_OK)
        status = follow(checkpoint, path, weight_map, err);
    json_decref(weight_map);
    return status;
}

static ferry_status add_to_set(const shard_list *list, json_t **names, ferry_error *err)
{
    for (size_t i = 0; i < list->count; i++) {
        if (*names == NULL)
            *names = json_object();
        if (json_object_set_new(*names, ferry_without_dot_slash(list->names[i]), json_null()) != 0)
            return ferry_fail(err, FERRY_E_NOMEM, "%s: out of memory while listing its shards",
                              list->path);
    }
    return FERRY_OK;
}

ferry_status ferry_index_list_shards(const char *path, json_t **names, ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path, NULL, &file, err));
    const ferry_json_range json = {.file = file, .bytes = file->size, .what = "the index"};
    shard_list list = {.path = path};
    ferry_status status =
        ferry_json_check_index(&json, &(ferry_shard_visitor){list_spelling, &list}, err);
    ferry_file_close(file);
    if (status == FERRY_OK)
        status = add_to_set(&list, names, err);
    free_list(&list);
    return status;
}
