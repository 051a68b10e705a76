/*
 * GGUF, versions 2 and 3: the numbers of tensors and of metadata items, the items, a description of
 * each tensor, and then the data at the next multiple of the alignment.
 */
#include "formats/format.h"

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/gguf_values.h"
#include "formats/swapped_file.h"
#include "tensor/view.h"

#define MAGIC "GGUF"

enum {
    DEFAULT_ALIGNMENT = 32,
    LONGEST_NAME = 65535, /* the format's limit for a key */
};

typedef struct header {
    ferry_gguf_reader reader;
    uint64_t tensor_count;
    uint64_t item_count;
    uint64_t alignment;
    char *name; /* of the item or tensor that is being read */
    size_t name_capacity;
} header;

static bool sniff(const char *head)
{
    return memcmp(head, MAGIC, strlen(MAGIC)) == 0;
}

static void close_header(header *h)
{
    ferry_reader_free(&h->reader.bytes);
    ferry_free(h->name);
}

static ferry_status read_preamble(header *h)
{
    ferry_gguf_reader *r = &h->reader;
    uint64_t version = 0;
    r->bytes.at = strlen(MAGIC);
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint32_t), &version));
    r->is_big_endian = version != 0 && (version & UINT16_MAX) == 0; /* nothing else marks it */
    if (r->is_big_endian)
        version = __builtin_bswap32((uint32_t)version);
    if (version != 2 && version != 3)
        return ferry_fail(r->err, FERRY_E_FORMAT,
                          "it is GGUF version %" PRIu64 ", and only 2 and 3 can be read", version);
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint64_t), &h->tensor_count));
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint64_t), &h->item_count));
    if (h->tensor_count > FERRY_MAX_HEADER_TENSORS)
        return ferry_refuse_past_limit("the header", FERRY_MAX_HEADER_TENSORS, "tensors", r->err);
    if (h->item_count > FERRY_MAX_HEADER_ITEMS)
        return ferry_refuse_past_limit("the header", FERRY_MAX_HEADER_ITEMS, "metadata items",
                                       r->err);
    return FERRY_OK;
}

static ferry_status read_name(header *h)
{
    ferry_error *err = h->reader.err;
    const uint64_t start = h->reader.bytes.at;
    const char *text = NULL;
    uint64_t bytes = 0;
    FERRY_TRY(ferry_gguf_string(&h->reader, &text, &bytes));
    if (bytes > LONGEST_NAME)
        return ferry_refuse_past_limit("a name", LONGEST_NAME, "bytes", err);
    if (!ferry_is_text(text, bytes))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "the name at byte %" PRIu64 " is not UTF-8, or holds a NUL", start);
    FERRY_TRY(FERRY_RESERVE(h->name, h->name_capacity, bytes + 1, err));
    *(char *)mempcpy(h->name, text, bytes) = '\0';
    return FERRY_OK;
}

/* Notes the items that say how to read the file. */
static ferry_status apply_item(header *h, const ferry_gguf_summary *value, ferry_split *split)
{
    const struct {
        const char *key;
        uint64_t *field;
    } fields[] = {
        {"general.alignment", &h->alignment},
        {"split.count", &split->files},
        {"split.no", &split->index},
        {"split.tensors.count", &split->tensors},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(fields); i++) {
        if (strcmp(h->name, fields[i].key) != 0)
            continue;
        if (!value->is_count || value->count > UINT32_MAX)
            return ferry_fail(h->reader.err, FERRY_E_FORMAT,
                              "it must be an integer of 32 bits, 0 or more");
        *fields[i].field = value->count;
    }
    if (h->alignment == 0 || (h->alignment & (h->alignment - 1)) != 0)
        return ferry_fail(h->reader.err, FERRY_E_FORMAT, "it must be a power of two");
    return FERRY_OK;
}

static ferry_status read_item(header *h, ferry_entry_list *list)
{
    ferry_error *err = h->reader.err;
    if (json_object_get(list->metadata, h->name) != NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "it occurs twice");
    const uint64_t start = h->reader.bytes.at;
    ferry_gguf_summary value;
    FERRY_TRY(ferry_gguf_summarise(&h->reader, &value));
    FERRY_TRY(ferry_json_put(&list->metadata, h->name, value.text, err));
    json_t *range = json_pack("[II]", (json_int_t)start, (json_int_t)(h->reader.bytes.at - start));
    FERRY_TRY(ferry_json_put(&list->value_ranges, h->name, range, err));
    return apply_item(h, &value, &list->split);
}

static bool find_plain_dtype(uint64_t ggml_type, ferry_dtype *dtype)
{
    static const struct {
        uint32_t ggml_type;
        ferry_dtype dtype;
    } plain[] = {{0, FERRY_F32},  {1, FERRY_F16},  {24, FERRY_I8},  {25, FERRY_I16},
                 {26, FERRY_I32}, {27, FERRY_I64}, {28, FERRY_F64}, {30, FERRY_BF16}};
    for (size_t i = 0; i < FERRY_COUNT_OF(plain); i++) {
        if (plain[i].ggml_type == ggml_type) {
            *dtype = plain[i].dtype;
            return true;
        }
    }
    return false;
}

/* The file has the innermost axis first. */
static ferry_status read_shape(ferry_gguf_reader *r, int64_t *shape, ferry_view *view)
{
    uint64_t rank = 0;
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint32_t), &rank));
    if (rank > FERRY_MAX_RANK)
        return ferry_refuse_past_limit("it", FERRY_MAX_RANK, "axes", r->err);
    *view = ferry_view_of_shape(FERRY_U8, (int)rank, shape);
    while (rank-- > 0) {
        uint64_t size = 0;
        FERRY_TRY(ferry_gguf_number(r, sizeof(uint64_t), &size));
        if (size > INT64_MAX / 2) /* no block takes 2 bytes for each element */
            return ferry_fail(r->err, FERRY_E_FORMAT, "an axis has the size %" PRIu64, size);
        shape[rank] = (int64_t)size;
    }
    return FERRY_OK;
}

/* The view of quantized blocks is of their bytes. Its offset is within the data. */
static ferry_status read_view(header *h, int64_t *shape, ferry_view *view,
                              const ferry_block_type **blocks)
{
    ferry_gguf_reader *r = &h->reader;
    uint64_t type = 0;
    FERRY_TRY(read_shape(r, shape, view));
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint32_t), &type));
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint64_t), &view->offset));
    if (view->offset % h->alignment != 0)
        return ferry_fail(r->err, FERRY_E_FORMAT,
                          "its offset is not a multiple of the alignment, %" PRIu64, h->alignment);
    if (find_plain_dtype(type, &view->dtype))
        return FERRY_OK;

    const ferry_block_type *b = *blocks = ferry_block_type_find((uint32_t)type);
    if (b == NULL)
        return ferry_fail(r->err, FERRY_E_FORMAT, "the ggml type %" PRIu64 " is unknown", type);
    if (r->is_big_endian)
        return ferry_fail(r->err, FERRY_E_UNSUPPORTED, "big-endian %s blocks cannot be read",
                          b->name);
    if (view->rank == 0 || shape[view->rank - 1] % b->elements != 0)
        return ferry_fail(r->err, FERRY_E_FORMAT, "its rows are not whole %s blocks of %d elements",
                          b->name, b->elements);
    shape[view->rank - 1] = shape[view->rank - 1] / b->elements * b->bytes;
    return FERRY_OK;
}

static ferry_status read_tensor(header *h, ferry_entry_list *list)
{
    int64_t shape[FERRY_MAX_RANK];
    ferry_view view;
    const ferry_block_type *blocks = NULL;
    FERRY_TRY(read_name(h));
    const ferry_status status = read_view(h, shape, &view, &blocks);
    if (status != FERRY_OK) {
        ferry_error_prefix(h->reader.err, "tensor \"%s\"", ferry_shorten(h->name).text);
        return status;
    }
    FERRY_TRY(ferry_list_add(list, h->name, &view, INT64_MAX, h->reader.err));
    list->tensors[list->count - 1].block_type = blocks;
    return FERRY_OK;
}

static ferry_status place_tensors(const header *h, ferry_file *file, ferry_entry_list *list,
                                  ferry_error *err)
{
    const uint64_t data_offset = ferry_align_up(h->reader.bytes.at, h->alignment);
    const ferry_entry *previous = NULL;
    ferry_list_sort(list);
    for (size_t i = 0; i < list->count; i++) {
        ferry_entry *entry = &list->tensors[i].entry;
        entry->view.offset += data_offset;
        if (entry->bytes == 0) {
            entry->view.offset = ferry_min(entry->view.offset, file->size);
            continue;
        }
        if (previous != NULL && entry->view.offset < previous->view.offset + previous->bytes)
            return ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" overlaps tensor \"%s\"",
                              ferry_shorten(entry->name).text, ferry_shorten(previous->name).text);
        if (h->reader.is_big_endian)
            FERRY_TRY(ferry_view_swap_bytes(&entry->view, file, list, err));
        previous = entry;
    }
    const uint64_t end = previous != NULL ? previous->view.offset + previous->bytes : 0;
    if (end > file->size)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "it is cut short: %" PRIu64
                          " bytes are missing; download or copy the file again",
                          end - file->size);
    return FERRY_OK;
}

static ferry_status read_header(header *h, ferry_file *file, ferry_header_counts *total,
                                ferry_entry_list *list, ferry_error *err)
{
    FERRY_TRY(read_preamble(h));
    FERRY_TRY(ferry_counts_add(
        total, &(ferry_header_counts){.tensors = h->tensor_count, .metadata_items = h->item_count},
        err));
    for (uint64_t i = 0; i < h->item_count; i++) {
        FERRY_TRY(read_name(h));
        const ferry_status status = read_item(h, list);
        if (status != FERRY_OK) {
            ferry_error_prefix(err, "metadata \"%s\"", ferry_shorten(h->name).text);
            return status;
        }
    }
    for (uint64_t i = 0; i < h->tensor_count; i++)
        FERRY_TRY(read_tensor(h, list));
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.bytes = h->reader.bytes.at}, err));
    return place_tensors(h, file, list, err);
}

static ferry_status list_entries(ferry_file *file, ferry_header_counts *total,
                                 ferry_entry_list *list, ferry_error *err)
{
    header h = {.reader = {.bytes = {.file = file}, .err = err}, .alignment = DEFAULT_ALIGNMENT};
    const ferry_status status = read_header(&h, file, total, list, err);
    list->is_big_endian = h.reader.is_big_endian;
    close_header(&h);
    return ferry_blame_file(file, status, err);
}

/* The value is read only once, so it cannot change between being measured and being stored. */
static ferry_status read_value(const ferry_file *file, const ferry_entry_list *list,
                               const char *key, ferry_value **value, ferry_error *err)
{
    const json_t *range = json_object_get(list->value_ranges, key);
    const uint64_t offset = (uint64_t)json_integer_value(json_array_get(range, 0));
    const size_t bytes = (size_t)json_integer_value(json_array_get(range, 1));
    char *stored = ferry_malloc(1, bytes, err);
    if (stored == NULL)
        return FERRY_E_NOMEM;
    const ferry_file copy = ferry_memory_file(stored, bytes, file->path);
    ferry_gguf_reader r = {
        .bytes = {.file = &copy}, .is_big_endian = list->is_big_endian, .err = err};
    ferry_status status = ferry_file_read(file, offset, stored, bytes, err);
    if (status == FERRY_OK)
        status = ferry_gguf_decode(&r, value);
    ferry_reader_free(&r.bytes);
    ferry_free(stored);
    return ferry_blame_file(file, status, err);
}

const ferry_file_format ferry_gguf = {
    .sniff = sniff, .list = list_entries, .read_value = read_value};
