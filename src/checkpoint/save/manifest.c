#include "checkpoint/save/manifest.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"
#include "checkpoint/decoded.h"
#include "checkpoint/dequantize.h"
#include "checkpoint/pieces.h"
#include "checkpoint/scale_grid.h"
#include "tensor/dtype.h"
#include "tensor/view.h"

/* Such an item may be as long as a header, and so is not repeated in every shard. */
#define STORED_ONCE_PREFIX "tensorferry."

enum {
    LENGTH_BYTES = sizeof(uint64_t),
    WIDEST_BYTES = 8,
};

static ferry_status refuse_for_memory(ferry_error *err)
{
    return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while making the header");
}

/* Takes the reference to `value`, which is NULL if making it ran out of memory. */
static ferry_status set(json_t *object, const char *key, json_t *value, ferry_error *err)
{
    return json_object_set_new(object, key, value) == 0 ? FERRY_OK : refuse_for_memory(err);
}

static ferry_status check_text(const char *text, const char *what, ferry_error *err)
{
    if (text == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%s is NULL", what);
    json_error_t fault;
    json_t *string = json_pack_ex(&fault, 0, "s", text);
    const bool is_text = string != NULL || json_error_code(&fault) != json_error_invalid_utf8;
    json_decref(string);
    return is_text ? FERRY_OK : ferry_fail(err, FERRY_E_INVALID, "%s is not UTF-8", what);
}

static int compare_items(const void *a, const void *b)
{
    return strcmp(((const ferry_metadata_item *)a)->key, ((const ferry_metadata_item *)b)->key);
}

static ferry_status add_sorted(json_t *metadata, ferry_metadata_item *items, size_t count,
                               ferry_error *err)
{
    for (size_t i = 0; i < count; i++) {
        FERRY_TRY(check_text(items[i].key, "a metadata key", err));
        FERRY_TRY(check_text(items[i].value, "a metadata value", err));
    }
    qsort(items, count, sizeof(*items), compare_items);
    for (size_t i = 0; i < count; i++) {
        if (json_object_get(metadata, items[i].key) != NULL)
            return ferry_fail(err, FERRY_E_INVALID, "the metadata has \"%s\" twice", items[i].key);
        FERRY_TRY(set(metadata, items[i].key, json_string(items[i].value), err));
    }
    return FERRY_OK;
}

/* `*metadata` stays NULL if there is none. The caller releases it, also after a failure. */
static ferry_status read_metadata(const ferry_save_options *options, json_t **metadata,
                                  ferry_error *err)
{
    const size_t count = options->metadata_count;
    if (options->metadata == NULL && count > 0)
        return ferry_fail(err, FERRY_E_INVALID, "metadata is NULL but metadata_count is %zu",
                          count);
    if (options->metadata != NULL && count == 0)
        return ferry_fail(err, FERRY_E_INVALID, "metadata is given but metadata_count is 0");
    const bool is_stored = count > 0 || (options->flags & FERRY_SAVE_EMPTY_METADATA) != 0;
    if (is_stored && (*metadata = json_object()) == NULL)
        return refuse_for_memory(err);
    if (count == 0)
        return FERRY_OK;
    ferry_metadata_item *items = ferry_malloc(count, sizeof(*items), err);
    if (items == NULL)
        return FERRY_E_NOMEM;
    memcpy(items, options->metadata, count * sizeof(*items));
    const ferry_status status = add_sorted(*metadata, items, count, err);
    ferry_free(items);
    return status;
}

uint64_t ferry_stored_bytes(const ferry_pair *pair)
{
    uint64_t bytes = 0;
    return ferry_view_bytes(&pair->dst, &bytes, NULL) == FERRY_OK ? bytes : 0;
}

ferry_status ferry_as_writers_fault(ferry_status status, ferry_error *err)
{
    if (status != FERRY_E_FORMAT)
        return status;
    if (err != NULL)
        err->status = FERRY_E_INVALID;
    return FERRY_E_INVALID;
}

/* ---- Dividing the tensors among shards ---- */

typedef struct builder {
    ferry_manifest *manifest;
    int64_t *next_shape;
} builder;

static ferry_status open_shard(builder *b, ferry_error *err)
{
    ferry_manifest *m = b->manifest;
    if (m->shard_count == FERRY_MAX_SHARDS)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the shard size makes over %d shards, which is the limit: give a larger one",
            FERRY_MAX_SHARDS);
    FERRY_TRY(FERRY_RESERVE(m->shards, m->shard_capacity, m->shard_count + 1, err));
    m->shards[m->shard_count++] = (ferry_contents){.pairs = m->pairs + m->pair_count};
    return FERRY_OK;
}

static ferry_status check_name(const ferry_manifest *m, const char *name, ferry_error *err)
{
    FERRY_TRY(check_text(name, "its name", err));
    if (strcmp(name, FERRY_METADATA_KEY) == 0)
        return ferry_fail(err, FERRY_E_INVALID, "the format keeps that name for the metadata");
    if (json_object_get(m->shard_of, name) != NULL)
        return ferry_fail(err, FERRY_E_INVALID, "the name is used twice");
    return FERRY_OK;
}

static ferry_status add_tensor(builder *b, const ferry_entry *tensor, ferry_error *err)
{
    ferry_manifest *m = b->manifest;
    const ferry_view *src = &tensor->view;
    uint64_t bytes = 0;
    FERRY_TRY(check_name(m, tensor->name, err));
    FERRY_TRY(ferry_view_bytes(src, &bytes, err));
    const ferry_dtype float_dtype = m->options.float_dtype;
    const ferry_quant_tensor *quantized = ferry_scales_get(&m->scales, tensor->name);
    if (ferry_dequantize_uses_up(quantized, float_dtype))
        return FERRY_OK;
    ferry_dtype dtype = src->dtype;
    FERRY_TRY(ferry_dequantize_choose_dtype(&m->scales, tensor, float_dtype, &dtype, err));
    const bool dequantizes = quantized != NULL && dtype != src->dtype;
    m->dequantizes |= dequantizes;
    if (dequantizes && quantized->decoded != NULL) {
        tensor = quantized->decoded;
        src = &tensor->view;
    }
    const ferry_view dst = ferry_view_of_shape(dtype, src->rank, b->next_shape);
    for (int axis = 0; axis < src->rank; axis++)
        *b->next_shape++ = src->shape[axis];
    FERRY_TRY(ferry_view_bytes(&dst, &bytes, err));
    m->data_bytes += bytes;
    if (m->data_bytes > INT64_MAX / 2)
        return ferry_fail(err, FERRY_E_INVALID, "the checkpoint's total size overflows");

    const uint64_t most = m->options.max_shard_bytes;
    const uint64_t taken = m->shards[m->shard_count - 1].data_bytes;
    if (most != 0 && taken > 0 && bytes > 0 && taken + bytes > most)
        FERRY_TRY(open_shard(b, err));
    FERRY_TRY(set(m->shard_of, tensor->name, json_integer((json_int_t)m->shard_count - 1), err));
    const char *kept_name = json_object_iter_key(json_object_iter_at(m->shard_of, tensor->name));
    ferry_scaling *scaling = NULL;
    if (dequantizes && quantized->decoded == NULL)
        FERRY_TRY(ferry_scale_grid_read(quantized, m->copy.stream, &scaling, err));
    m->pairs[m->pair_count++] =
        (ferry_pair){.dst = dst, .src = *src, .name = kept_name, .scaling = scaling};
    m->shards[m->shard_count - 1].pair_count++;
    m->shards[m->shard_count - 1].data_bytes += bytes;
    return FERRY_OK;
}

static ferry_status add_tensors(ferry_manifest *m, const ferry_entry *tensors, size_t count,
                                ferry_error *err)
{
    size_t axes = 0;
    for (size_t i = 0; i < count; i++)
        axes += ferry_min((unsigned)tensors[i].view.rank, FERRY_MAX_RANK);
    m->pairs = ferry_malloc(count, sizeof(*m->pairs), err);
    m->shapes = ferry_malloc(axes, sizeof(*m->shapes), err);
    m->shard_of = json_object();
    if (m->pairs == NULL || m->shapes == NULL || m->shard_of == NULL)
        return refuse_for_memory(err);

    builder b = {.manifest = m, .next_shape = m->shapes};
    ferry_status status = open_shard(&b, err);
    if (status == FERRY_OK && m->options.float_dtype != 0)
        status = ferry_decoded_find(&m->scales, tensors, count, m->original, err);
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        status = add_tensor(&b, &tensors[i], err);
        if (status != FERRY_OK)
            ferry_error_blame_tensor(err, tensors[i].name, i);
    }
    return status;
}

/* ---- Headers ---- */

/*
 * The format allows no padding, so the widest dtypes come first to keep every tensor aligned. Those
 * of one width are in the safetensors package's order, so that both write the same bytes.
 */
static size_t position_of(ferry_dtype dtype)
{
    static const ferry_dtype order[] = {
        FERRY_U64,     FERRY_I64,         FERRY_F64,         FERRY_C64,     FERRY_F32,
        FERRY_U32,     FERRY_I32,         FERRY_BF16,        FERRY_F16,     FERRY_U16,
        FERRY_I16,     FERRY_F8_E5M2FNUZ, FERRY_F8_E4M3FNUZ, FERRY_F8_E8M0, FERRY_F8_E4M3FN,
        FERRY_F8_E5M2, FERRY_I8,          FERRY_U8,          FERRY_F6_E3M2, FERRY_F6_E2M3,
        FERRY_F4_E2M1, FERRY_BOOL};
    size_t position = 0;
    while (position < FERRY_COUNT_OF(order) && order[position] != dtype)
        position++;
    return position;
}

static int compare_pairs(const void *left, const void *right)
{
    const ferry_pair *a = left;
    const ferry_pair *b = right;
    if (a->dst.dtype == b->dst.dtype)
        return strcmp(a->name, b->name);
    return position_of(a->dst.dtype) < position_of(b->dst.dtype) ? -1 : 1;
}

/* NULL if there is no memory. */
static json_t *describe(const ferry_view *view, uint64_t end)
{
    json_t *shape = json_array();
    for (int axis = 0; axis < view->rank; axis++) {
        if (json_array_append_new(shape, json_integer(view->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{ss so s[II]}", "dtype", ferry_dtype_safetensors_name(view->dtype),
                     FERRY_SHAPE_KEY, shape, "data_offsets", (json_int_t)view->offset,
                     (json_int_t)end);
}

/* The JSON goes after `lead` bytes, padded with spaces. */
static ferry_status set_text(ferry_contents *contents, const json_t *root, size_t flags,
                             size_t lead, ferry_error *err)
{
    const size_t bytes = json_dumpb(root, NULL, 0, flags);
    contents->text_bytes = lead + ferry_align_up(bytes, WIDEST_BYTES);
    contents->text = ferry_malloc(1, contents->text_bytes, err);
    if (contents->text == NULL)
        return FERRY_E_NOMEM;
    memset(contents->text, ' ', contents->text_bytes);
    return bytes > 0 && json_dumpb(root, contents->text + lead, bytes, flags) == bytes
               ? FERRY_OK
               : refuse_for_memory(err);
}

/*
 * Applies the reader's limits, so that whatever is saved can be opened. `total` adds up the headers
 * of all shards, and is NULL for an index.
 */
static ferry_status check_limits(const ferry_contents *contents, ferry_header_counts *total,
                                 ferry_error *err)
{
    const size_t lead = total != NULL ? LENGTH_BYTES : 0;
    const ferry_file file = ferry_memory_file(contents->text, contents->text_bytes, "cannot save");
    const ferry_json_range json = {&file, lead, file.size - lead,
                                   total != NULL ? "one file's header" : "the index"};
    return ferry_as_writers_fault(total != NULL ? ferry_json_count_header(total, &json, err)
                                                : ferry_json_check_index(&json, NULL, err),
                                  err);
}

/* `metadata` may be NULL. */
static ferry_status lay_out(ferry_contents *shard, json_t *header, json_t *metadata,
                            ferry_error *err)
{
    qsort(shard->pairs, shard->pair_count, sizeof(*shard->pairs), compare_pairs);
    if (metadata != NULL)
        FERRY_TRY(set(header, FERRY_METADATA_KEY, json_incref(metadata), err));
    uint64_t end = 0;
    for (ferry_pair *pair = shard->pairs; pair < shard->pairs + shard->pair_count; pair++) {
        pair->dst.offset = end;
        end += ferry_stored_bytes(pair);
        FERRY_TRY(set(header, pair->name, describe(&pair->dst, end), err));
    }
    FERRY_TRY(set_text(shard, header, JSON_COMPACT, LENGTH_BYTES, err));

    const uint64_t length = htole64(shard->text_bytes - LENGTH_BYTES);
    memcpy(shard->text, &length, LENGTH_BYTES);
    for (size_t i = 0; i < shard->pair_count; i++)
        shard->pairs[i].dst.offset += shard->text_bytes;
    return FERRY_OK;
}

static void drop_items_stored_once(json_t *metadata)
{
    for (void *at = json_object_iter(metadata); at != NULL;) {
        const char *key = json_object_iter_key(at);
        at = json_object_iter_next(metadata, at);
        if (strncmp(key, STORED_ONCE_PREFIX, strlen(STORED_ONCE_PREFIX)) == 0)
            json_object_del(metadata, key);
    }
}

ferry_status ferry_manifest_make(ferry_manifest *manifest, const ferry_entry *tensors, size_t count,
                                 const ferry_save_options *options, unsigned known_flags,
                                 ferry_error *err)
{
    ferry_save_options *chosen = &manifest->options;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_save_options, chosen, options, err));
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &manifest->copy, chosen->copy, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_save_options, chosen->flags, known_flags, 0, err));
    FERRY_TRY(ferry_float_dtype_check(chosen->float_dtype, err));
    FERRY_TRY(add_tensors(manifest, tensors, count, err));
    json_t *metadata = NULL;
    ferry_status status = read_metadata(chosen, &metadata, err);
    ferry_header_counts counts = {0};
    for (size_t i = 0; i < manifest->shard_count && status == FERRY_OK; i++) {
        json_t *header = json_object();
        status = lay_out(&manifest->shards[i], header, metadata, err);
        json_decref(header);
        drop_items_stored_once(metadata);
        if (status == FERRY_OK)
            status = check_limits(&manifest->shards[i], &counts, err);
    }
    json_decref(metadata);
    return status;
}

/* ---- Shards that ranks have written ---- */

ferry_status ferry_manifest_make_for_written(ferry_manifest *manifest, ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &manifest->copy, manifest->options.copy, err));
    json_t *metadata = NULL;
    const ferry_status status = read_metadata(&manifest->options, &metadata, err);
    manifest->section = json_pack("{si}", "version", FERRY_SECTION_VERSION);
    if (status == FERRY_OK && metadata != NULL)
        return set(manifest->section, "metadata", metadata, err);
    json_decref(metadata);
    return status == FERRY_OK && manifest->section == NULL ? refuse_for_memory(err) : status;
}

ferry_status ferry_manifest_add_written(ferry_manifest *manifest, const char *name,
                                        const ferry_entry *entries, size_t count, ferry_error *err)
{
    const size_t number = manifest->shard_count;
    FERRY_TRY(FERRY_RESERVE(manifest->shards, manifest->shard_capacity, number + 1, err));
    char *written = ferry_format(err, "%s", name);
    if (written == NULL)
        return FERRY_E_NOMEM;
    manifest->shards[manifest->shard_count++] = (ferry_contents){.written = written};
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(ferry_json_put(&manifest->shard_of, entries[i].name,
                                 json_integer((json_int_t)number), err));
    return FERRY_OK;
}

/* ---- The index ---- */

static ferry_status fill_index(const ferry_manifest *manifest, char *const *shard_names,
                               json_t *root, ferry_contents *index, ferry_error *err)
{
    if (root == NULL)
        return refuse_for_memory(err);
    if (manifest->shard_count > 0)
        FERRY_TRY(check_text(shard_names[0], "the name of the index", err));
    json_t *weight_map = json_object_get(root, FERRY_WEIGHT_MAP_KEY);
    const char *name = NULL;
    json_t *number = NULL;
    json_object_foreach (manifest->shard_of, name, number)
        FERRY_TRY(set(weight_map, name, json_string(shard_names[json_integer_value(number)]), err));
    FERRY_TRY(set_text(index, root, JSON_INDENT(2), 0, err));
    return check_limits(index, NULL, err);
}

ferry_status ferry_manifest_index(const ferry_manifest *manifest, char *const *shard_names,
                                  ferry_contents *index, ferry_error *err)
{
    /* transformers needs "metadata". Given that, it would take the pieces for unknown weights. */
    json_t *root =
        manifest->section != NULL
            ? json_pack("{sO s{}}", FERRY_SECTION_KEY, manifest->section, FERRY_WEIGHT_MAP_KEY)
            : json_pack("{s{sI} s{}}", "metadata", "total_size", (json_int_t)manifest->data_bytes,
                        FERRY_WEIGHT_MAP_KEY);
    const ferry_status status = fill_index(manifest, shard_names, root, index, err);
    json_decref(root);
    return status;
}

void ferry_manifest_free(ferry_manifest *manifest)
{
    for (size_t i = 0; i < manifest->shard_count; i++) {
        ferry_free(manifest->shards[i].text);
        ferry_free(manifest->shards[i].written);
    }
    for (size_t i = 0; i < manifest->pair_count; i++)
        ferry_free((void *)manifest->pairs[i].scaling);
    ferry_free(manifest->shards);
    ferry_free(manifest->pairs);
    ferry_free(manifest->shapes);
    ferry_scales_free(&manifest->scales);
    json_decref(manifest->shard_of);
    json_decref(manifest->section);
    *manifest = (ferry_manifest){0};
}
