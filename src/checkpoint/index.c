/* A shard index: JSON whose "weight_map" gives each tensor's file. */
#include "checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "checkpoint/foreign.h"

enum {
    MOST_SHARD_NAME_BYTES = 512 /* twice what a file's name can have, and a message holds it */
};

static ferry_status read_weight_map(const ferry_source *source, json_t **weight_map,
                                    ferry_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char start[sizeof(byte_order_mark)] = "";
    FERRY_TRY(ferry_refuse_foreign(source, "a shard index", err));
    FERRY_TRY(
        ferry_source_read(source, 0, start, ferry_min(source->bytes, sizeof(start) - 1), err));
    const size_t skipped = strcmp(start, byte_order_mark) == 0 ? strlen(start) : 0;
    const ferry_excerpt json = {source, skipped, source->bytes - skipped, "the index"};
    FERRY_TRY(ferry_census_check_index(&json, err));

    json_t *root = NULL;
    FERRY_TRY(ferry_excerpt_parse(&json, &root, err));
    *weight_map = json_incref(json_object_get(root, FERRY_WEIGHT_MAP_KEY));
    json_decref(root);
    return FERRY_OK;
}

/* Judged by the name alone: in a Hugging Face cache, every shard is a link out of its folder. */
static bool stays_in_folder(const char *name)
{
    if (name[0] == '\0' || name[0] == '/')
        return false;
    for (const char *part = name; *part != '\0'; part += strspn(part, "/")) {
        const size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", length) == 0)
            return false;
        part += length;
    }
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Fills `names` with every tensor's shard, sorted. */
static ferry_status list_shards(const char *path, json_t *weight_map, const char **names,
                                ferry_error *err)
{
    size_t count = 0;
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach (weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (name == NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "%s: the shard of tensor \"%s\" is not a string",
                              path, ferry_shorten(tensor).text);
        if (json_string_length(shard) > MOST_SHARD_NAME_BYTES)
            return ferry_fail(
                err, FERRY_E_FORMAT,
                "%s: the shard \"%s\" has a name of over %d bytes, which is the limit", path,
                ferry_shorten(name).text, MOST_SHARD_NAME_BYTES);
        if (!stays_in_folder(name))
            return ferry_fail(
                err, FERRY_E_FORMAT,
                "%s: the shard \"%s\" of tensor \"%s\" is not a file inside the folder", path,
                ferry_shorten(name).text, ferry_shorten(tensor).text);
        names[count++] = name;
    }
    qsort(names, count, sizeof(*names), compare_names);
    return FERRY_OK;
}

static ferry_status add_shards(ferry_checkpoint *checkpoint, const char *path, json_t *weight_map,
                               ferry_error *err)
{
    const size_t count = json_object_size(weight_map);
    const char *slash = strrchr(path, '/');
    char *folder = ferry_format(err, "%.*s", slash != NULL ? (int)(slash + 1 - path) : 0, path);
    const char **names = ferry_calloc(count, sizeof(*names), err);
    ferry_status status =
        folder != NULL && names != NULL ? list_shards(path, weight_map, names, err) : FERRY_E_NOMEM;
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        if (i == 0 || compare_names(&names[i - 1], &names[i]) != 0)
            status = ferry_checkpoint_add_shard(checkpoint, folder, names[i], err);
    }
    ferry_free(names);
    ferry_free(folder);
    return status;
}

static ferry_status follow(ferry_checkpoint *checkpoint, const char *path, json_t *weight_map,
                           ferry_error *err)
{
    if (!json_is_object(weight_map))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is not a shard index: it has no \"weight_map\" object", path);
    checkpoint->has_index = true;
    FERRY_TRY(add_shards(checkpoint, path, weight_map, err));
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
    const ferry_source source = ferry_file_source(file);
    json_t *weight_map = NULL;
    ferry_status status = read_weight_map(&source, &weight_map, err);
    ferry_file_close(file);
    if (status == FERRY_OK)
        status = follow(checkpoint, path, weight_map, err);
    json_decref(weight_map);
    return status;
}
