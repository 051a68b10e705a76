#include "formats/safetensors/header.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/sniff.h"
#include "tensor/dtype.h"

enum {
    LENGTH_BYTES = sizeof(uint64_t)
};

/* Where the next shape and the next name go in the header's storage. */
typedef struct cursor {
    int64_t *shape;
    char *name;
} cursor;

static ferry_status read_length(const ferry_file *file, uint64_t *length, ferry_error *err)
{
    char start[LENGTH_BYTES + 1] = "";
    FERRY_TRY(ferry_file_read(file, 0, start, ferry_min(file->size, sizeof(start)), err));
    memcpy(length, start, LENGTH_BYTES);
    *length = le64toh(*length);
    const char first = start[LENGTH_BYTES];
    const bool is_plausible =
        *length <= FERRY_MAX_JSON_BYTES && first != '\0' && strchr("{ \t\r\n", first) != NULL;
    if (is_plausible && *length <= file->size - LENGTH_BYTES)
        return FERRY_OK;

    if (is_plausible)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is cut short: %" PRIu64 " bytes of its header are missing",
                          file->path, *length - (file->size - LENGTH_BYTES));
    FERRY_TRY(ferry_refuse_foreign(file, "a safetensors file", err));
    if (file->size <= LENGTH_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is not a safetensors file: it has only %" PRIu64 " bytes", file->path,
                          file->size);
    if (start[0] == '{' && strnlen(start, sizeof(start)) == sizeof(start))
        return ferry_fail(
            err, FERRY_E_FORMAT,
            "%s is not a safetensors file: it looks like JSON, and is read as a shard "
            "index only if its name ends in .json",
            file->path);
    if (*length <= FERRY_MAX_JSON_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is not a safetensors file: its header does not start with '{'",
                          file->path);
    return ferry_fail(err, FERRY_E_FORMAT,
                      "%s is not a safetensors file: its header would be %" PRIu64
                      " bytes long, and the limit is %d",
                      file->path, *length, FERRY_MAX_JSON_BYTES);
}

static ferry_json_range json_of(const ferry_file *file, uint64_t length)
{
    return (ferry_json_range){file, LENGTH_BYTES, length, "the header"};
}

bool ferry_header_is_present(const ferry_file *file)
{
    return read_length(file, &(uint64_t){0}, NULL) == FERRY_OK;
}

ferry_status ferry_header_survey(const ferry_file *file, ferry_json_counts *counts,
                                 uint64_t *length, ferry_error *err)
{
    FERRY_TRY(read_length(file, length, err));
    const ferry_json_range json = json_of(file, *length);
    return ferry_json_count_header(counts, &json, err);
}

static bool read_sizes(const json_t *list, int64_t *sizes)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        sizes[i] = json_is_integer(item) ? json_integer_value(item) : -1;
        if (sizes[i] < 0)
            return false;
    }
    return json_is_array(list);
}

/* Unknown fields are ignored, as the reference reader does. The offset counts from the data. */
static ferry_status read_entry(const json_t *fields, ferry_entry *entry, cursor *at,
                               ferry_error *err)
{
    const char *dtype = json_string_value(json_object_get(fields, "dtype"));
    if (dtype == NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "it has no \"dtype\" string");
    if (!ferry_dtype_from_safetensors(dtype, &entry->view.dtype))
        return ferry_fail(err, FERRY_E_FORMAT, "the dtype \"%s\" is unknown",
                          ferry_shorten(dtype).text);

    const json_t *shape = json_object_get(fields, FERRY_SHAPE_KEY);
    if (!read_sizes(shape, at->shape))
        return ferry_fail(err, FERRY_E_FORMAT, "\"shape\" must be a list of integers, 0 or more");
    entry->view.rank = (int)json_array_size(shape);
    entry->view.shape = entry->view.rank > 0 ? at->shape : NULL;
    at->shape += entry->view.rank;
    FERRY_TRY(ferry_view_bytes(&entry->view, &entry->bytes, err));

    const json_t *offsets = json_object_get(fields, "data_offsets");
    int64_t range[2] = {0, 0};
    if (json_array_size(offsets) != 2 || !read_sizes(offsets, range) || range[0] > range[1])
        return ferry_fail(err, FERRY_E_FORMAT,
                          "\"data_offsets\" must be two integers, 0 or more and in order");
    if ((uint64_t)(range[1] - range[0]) != entry->bytes)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "its dtype and shape make %" PRIu64
                          " bytes, but its offsets span %" PRId64,
                          entry->bytes, range[1] - range[0]);
    entry->view.offset = (uint64_t)range[0];
    return FERRY_OK;
}

static ferry_status read_entries(json_t *root, ferry_header *header, ferry_error *err)
{
    const char *name = NULL;
    json_t *fields = NULL;
    size_t axes = 0;
    size_t name_bytes = 0;
    json_object_foreach (root, name, fields) {
        axes += json_array_size(json_object_get(fields, FERRY_SHAPE_KEY));
        name_bytes += strlen(name) + 1;
    }
    header->entries = ferry_calloc(json_object_size(root), sizeof(*header->entries), err);
    header->storage = ferry_malloc(1, axes * sizeof(int64_t) + name_bytes, err);
    if (header->entries == NULL || header->storage == NULL)
        return FERRY_E_NOMEM;

    cursor at = {header->storage, (char *)header->storage + axes * sizeof(int64_t)};
    json_object_foreach (root, name, fields) {
        ferry_entry *entry = &header->entries[header->count++];
        entry->name = at.name;
        at.name = stpcpy(at.name, name) + 1;
        if (read_entry(fields, entry, &at, err) != FERRY_OK) {
            ferry_error_prefix(err, "tensor \"%s\"", ferry_shorten(name).text);
            return FERRY_E_FORMAT;
        }
    }
    return FERRY_OK;
}

/* Takes it out of `root`, which then holds only tensors. Some writers put null there. */
static ferry_status take_metadata(json_t *root, ferry_header *header, ferry_error *err)
{
    json_t *metadata = json_object_get(root, FERRY_METADATA_KEY);
    if (metadata != NULL && !json_is_null(metadata) && !json_is_object(metadata))
        return ferry_fail(err, FERRY_E_FORMAT, FERRY_METADATA_KEY " is not an object");
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (metadata, key, value) {
        if (!json_is_string(value))
            return ferry_fail(err, FERRY_E_FORMAT, FERRY_METADATA_KEY " \"%s\" is not a string",
                              ferry_shorten(key).text);
    }
    header->metadata = json_is_object(metadata) ? json_incref(metadata) : NULL;
    json_object_del(root, FERRY_METADATA_KEY);
    return FERRY_OK;
}

static int compare_places(const void *left, const void *right)
{
    const ferry_entry *a = left;
    const ferry_entry *b = right;
    if (a->view.offset != b->view.offset)
        return a->view.offset < b->view.offset ? -1 : 1;
    if (a->bytes != b->bytes)
        return a->bytes < b->bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

static ferry_status check_coverage(const ferry_header *header, uint64_t data_bytes,
                                   ferry_error *err)
{
    uint64_t end = 0;
    for (size_t i = 0; i < header->count; i++) {
        const ferry_entry *entry = &header->entries[i];
        if (entry->view.offset < end)
            return ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" overlaps tensor \"%s\"",
                              ferry_shorten(entry->name).text, ferry_shorten(entry[-1].name).text);
        if (entry->view.offset > end)
            return ferry_fail(err, FERRY_E_FORMAT,
                              "%" PRIu64 " bytes before tensor \"%s\" belong to no tensor",
                              entry->view.offset - end, ferry_shorten(entry->name).text);
        end += entry->bytes;
    }
    if (end > data_bytes)
        return ferry_fail(err, FERRY_E_FORMAT, "it is cut short: %" PRIu64 " bytes are missing",
                          end - data_bytes);
    if (end < data_bytes)
        return ferry_fail(err, FERRY_E_FORMAT, "%" PRIu64 " bytes at its end belong to no tensor",
                          data_bytes - end);
    return FERRY_OK;
}

static ferry_status interpret(json_t *root, const ferry_file *file, uint64_t data_offset,
                              ferry_header *header, ferry_error *err)
{
    FERRY_TRY(take_metadata(root, header, err));
    FERRY_TRY(read_entries(root, header, err));
    qsort(header->entries, header->count, sizeof(*header->entries), compare_places);
    FERRY_TRY(check_coverage(header, file->size - data_offset, err));
    for (size_t i = 0; i < header->count; i++) {
        ferry_view *view = &header->entries[i].view;
        view->file = file->memory == NULL ? (ferry_file *)file : NULL;
        view->data = (void *)file->memory;
        view->offset += data_offset;
    }
    return FERRY_OK;
}

ferry_status ferry_header_read(const ferry_file *file, uint64_t length, ferry_header *header,
                               ferry_error *err)
{
    const ferry_json_range json = json_of(file, length);
    json_t *root = NULL;
    FERRY_TRY(ferry_json_parse(&json, &root, err));

    *header = (ferry_header){0};
    const ferry_status status = interpret(root, file, LENGTH_BYTES + length, header, err);
    json_decref(root);
    if (status != FERRY_OK) {
        ferry_header_free(header);
        ferry_error_prefix(err, "%s", file->path);
        if (err != NULL)
            err->status = status; /* a shape that is a bad argument elsewhere is a bad file here */
    }
    return status;
}

void ferry_header_free(ferry_header *header)
{
    ferry_free(header->entries);
    ferry_free(header->storage);
    json_decref(header->metadata);
    *header = (ferry_header){0};
}
