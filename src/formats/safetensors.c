/* The safetensors format: the length of a JSON header in 8 bytes, the header, and then the data. */
#include "formats/format.h"

#include <endian.h>
#include <string.h>

#include "tensor/dtype.h"

/* A file that no format claims comes here too. */
#define NO_FORMAT "%s is not a safetensors file, nor one of PyTorch, GGUF or NumPy: "

enum {
    LENGTH_BYTES = sizeof(uint64_t)
};

static uint64_t length_at(const char *head)
{
    uint64_t length = 0;
    memcpy(&length, head, LENGTH_BYTES);
    return le64toh(length);
}

/* No JSON text can start like this, since the top bytes of the length are zero. */
static bool sniff(const char *head)
{
    const char first = head[LENGTH_BYTES];
    return length_at(head) <= FERRY_MAX_JSON_BYTES && first != '\0' &&
           strchr("{ \t\r\n", first) != NULL;
}

static ferry_status find_header(const ferry_file *file, ferry_json_range *header, ferry_error *err)
{
    char head[LENGTH_BYTES + 1];
    const uint64_t size = file->size;
    if (size < sizeof(head))
        return ferry_fail(err, FERRY_E_FORMAT, NO_FORMAT "it has only %" PRIu64 " bytes",
                          file->path, size);
    FERRY_TRY(ferry_file_read(file, 0, head, sizeof(head), err));
    const uint64_t length = length_at(head);
    if (length > FERRY_MAX_JSON_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT,
                          NO_FORMAT "its safetensors header would be %" PRIu64
                                    " bytes long, and the limit is %d",
                          file->path, length, FERRY_MAX_JSON_BYTES);
    if (!sniff(head))
        return ferry_fail(err, FERRY_E_FORMAT,
                          NO_FORMAT "its safetensors header does not start with '{'", file->path);
    if (length > size - LENGTH_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is cut short: %" PRIu64
                          " bytes of its header are missing; download or copy the file again",
                          file->path, length - (size - LENGTH_BYTES));
    *header = (ferry_json_range){
        .file = file, .offset = LENGTH_BYTES, .bytes = length, .what = "the header"};
    return FERRY_OK;
}

static ferry_status survey(const ferry_file *file, ferry_header_counts *total, ferry_error *err)
{
    ferry_json_range header;
    FERRY_TRY(find_header(file, &header, err));
    return ferry_json_count_header(total, &header, err);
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

/* Ignores unknown fields, as the reference reader does. The offset is within the data. */
static ferry_status read_entry(const json_t *fields, ferry_entry *entry, int64_t *sizes,
                               ferry_error *err)
{
    const char *dtype = json_string_value(json_object_get(fields, "dtype"));
    if (dtype == NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "it has no \"dtype\" string");
    if (!ferry_dtype_from_safetensors(dtype, &entry->view.dtype))
        return ferry_fail(err, FERRY_E_FORMAT, "the dtype \"%s\" is unknown",
                          ferry_shorten(dtype).text);

    const json_t *shape = json_object_get(fields, FERRY_SHAPE_KEY);
    if (json_array_size(shape) > FERRY_MAX_RANK)
        return ferry_refuse_past_limit("it", FERRY_MAX_RANK, "axes", err);
    if (!read_sizes(shape, sizes))
        return ferry_fail(err, FERRY_E_FORMAT, "\"shape\" must be a list of integers, 0 or more");
    entry->view.rank = (int)json_array_size(shape);
    entry->view.shape = entry->view.rank > 0 ? sizes : NULL;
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

static ferry_status read_entries(json_t *root, ferry_entry_list *list, ferry_error *err)
{
    const char *name = NULL;
    json_t *fields = NULL;
    json_object_foreach (root, name, fields) {
        int64_t sizes[FERRY_MAX_RANK];
        ferry_entry entry = {0};
        if (read_entry(fields, &entry, sizes, err) != FERRY_OK) {
            ferry_error_prefix(err, "tensor \"%s\"", ferry_shorten(name).text);
            return FERRY_E_FORMAT;
        }
        FERRY_TRY(ferry_list_add(list, name, &entry.view, INT64_MAX, err));
    }
    return FERRY_OK;
}

/* Takes the metadata out of `root`, which then holds only tensors. Some writers make it null. */
static ferry_status take_metadata(json_t *root, ferry_entry_list *list, ferry_error *err)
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
    list->metadata = json_is_object(metadata) ? json_incref(metadata) : NULL;
    json_object_del(root, FERRY_METADATA_KEY);
    return FERRY_OK;
}

static ferry_status check_coverage(const ferry_entry_list *list, uint64_t data_bytes,
                                   ferry_error *err)
{
    uint64_t end = 0;
    for (size_t i = 0; i < list->count; i++) {
        const ferry_entry *entry = &list->tensors[i].entry;
        if (entry->view.offset < end)
            return ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" overlaps tensor \"%s\"",
                              ferry_shorten(entry->name).text,
                              ferry_shorten(list->tensors[i - 1].entry.name).text);
        if (entry->view.offset > end)
            return ferry_fail(err, FERRY_E_FORMAT,
                              "%" PRIu64 " bytes before tensor \"%s\" belong to no tensor",
                              entry->view.offset - end, ferry_shorten(entry->name).text);
        end += entry->bytes;
    }
    if (end > data_bytes)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "it is cut short: %" PRIu64
                          " bytes are missing; download or copy the file again",
                          end - data_bytes);
    if (end < data_bytes)
        return ferry_fail(err, FERRY_E_FORMAT, "%" PRIu64 " bytes at its end belong to no tensor",
                          data_bytes - end);
    return FERRY_OK;
}

static ferry_status interpret(json_t *root, uint64_t data_bytes, ferry_entry_list *list,
                              ferry_error *err)
{
    FERRY_TRY(take_metadata(root, list, err));
    FERRY_TRY(read_entries(root, list, err));
    ferry_list_sort(list);
    return check_coverage(list, data_bytes, err);
}

static ferry_status list_entries(ferry_file *file, ferry_header_counts *total,
                                 ferry_entry_list *list, ferry_error *err)
{
    (void)total; /* the survey has added to it */
    ferry_json_range header;
    json_t *root = NULL;
    FERRY_TRY(find_header(file, &header, err));
    FERRY_TRY(ferry_json_parse(&header, &root, err));
    const uint64_t data_offset = header.offset + header.bytes;
    const ferry_status status = interpret(root, file->size - data_offset, list, err);
    json_decref(root);
    for (size_t i = 0; i < list->count; i++)
        list->tensors[i].entry.view.offset += data_offset;
    if (status != FERRY_OK && err != NULL) {
        ferry_error_prefix(err, "%s", file->path);
        err->status = status; /* a shape that is a bad argument elsewhere is a bad file here */
    }
    return status;
}

const ferry_file_format ferry_safetensors = {
    .sniff = sniff, .survey = survey, .list = list_entries};
