#include "formats/pytorch.h"

#include <stdio.h>

#include "formats/format.h"
#include "formats/pytorch_names.h"

/* ---- The zip archive: one folder, with "data.pkl", "byteorder" and "data/<key>" in it ---- */

typedef struct archive {
    ferry_zip *zip;
    ferry_zip_member *pickle;
    ferry_entry_list *list;
} archive;

ferry_zip_member *ferry_pytorch_zip_find_pickle(const ferry_zip *zip)
{
    for (size_t i = 0; i < zip->count; i++) {
        const char *slash = strchr(zip->members[i].name, '/');
        if (slash != NULL && strcmp(slash, "/data.pkl") == 0)
            return &zip->members[i];
    }
    return NULL;
}

static ferry_zip_member *find_record(const archive *a, const char *subfolder, const char *name)
{
    char path[2 * FERRY_MAX_NAME_BYTES];
    snprintf(path, sizeof(path), "%.*s/%s%s", (int)strcspn(a->pickle->name, "/"), a->pickle->name,
             subfolder, name);
    return ferry_zip_find(a->zip, path);
}

static ferry_status locate_in_archive(void *context, const ferry_torch_storage *storage,
                                      ferry_span *span, ferry_error *err)
{
    const archive *a = context;
    ferry_zip_member *member = find_record(a, "data/", storage->key);
    if (member == NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "the archive lacks its storage, \"data/%s\"",
                          ferry_shorten(storage->key).text);
    return ferry_zip_locate(a->zip, member, a->list, span, err);
}

static const ferry_file *file_of(const archive *a, const ferry_span *span)
{
    return span->derived != NULL ? span->derived : a->zip->file;
}

/* Files from before PyTorch 2.1 do not say, and PyTorch takes them for little-endian. */
static ferry_status read_byte_order(const archive *a, bool *is_big_endian, ferry_error *err)
{
    ferry_zip_member *member = find_record(a, "", "byteorder");
    if (member == NULL)
        return FERRY_OK;
    char order[sizeof("little")] = "";
    ferry_span span;
    FERRY_TRY(ferry_zip_locate(a->zip, member, a->list, &span, err));
    if (span.bytes < sizeof(order) && member->head_bytes == span.bytes)
        memcpy(order, member->head, span.bytes);
    else if (span.bytes < sizeof(order))
        FERRY_TRY(ferry_file_read(file_of(a, &span), span.offset, order, span.bytes, err));
    *is_big_endian = strcmp(order, "big") == 0;
    if (!*is_big_endian && strcmp(order, "little") != 0)
        return ferry_fail(err, FERRY_E_FORMAT, "its byteorder is neither little nor big");
    return FERRY_OK;
}

/* TorchScript's code has tensors without names. In a frozen model those are all the weights. */
static ferry_status note_constants(const archive *a, ferry_error *err)
{
    static const char name[] = "(constants)";
    if (find_record(a, "constants/", "0") == NULL)
        return FERRY_OK;
    if (a->list->count > 0)
        return ferry_list_leave_out(a->list, name, "tensors in TorchScript code", err);
    return ferry_list_add_unreadable(a->list, name,
                                     "a frozen TorchScript model has its weights in its code", err);
}

ferry_status ferry_pytorch_zip_list(ferry_zip *zip, ferry_zip_member *member,
                                    ferry_header_counts *total, ferry_entry_list *list,
                                    ferry_error *err)
{
    archive a = {.zip = zip, .pickle = member, .list = list};
    ferry_torch_storages storages = {.locate = locate_in_archive, .context = &a, .file = zip->file};
    ferry_span span;
    FERRY_TRY(read_byte_order(&a, &storages.is_big_endian, err));
    FERRY_TRY(ferry_zip_locate(zip, a.pickle, list, &span, err));
    if (span.bytes > FERRY_MAX_HEADER_BYTES)
        return ferry_refuse_past_limit("the pickle", FERRY_MAX_HEADER_BYTES, "bytes", err);

    ferry_reader reader = {
        .file = file_of(&a, &span), .at = span.offset, .first_bytes = span.bytes};
    ferry_pickle pickle = {0};
    ferry_pickled_id root = 0;
    ferry_status status =
        ferry_pickle_read(&pickle, &reader, span.offset + span.bytes, total, &root, err);
    ferry_reader_free(&reader);
    if (status == FERRY_OK)
        status = ferry_torch_list(&pickle, root, &storages, total, list, err);
    ferry_pickle_free(&pickle);
    return status == FERRY_OK ? note_constants(&a, err) : status;
}

/*
 * ---- Before 1.6: five pickles, and then each storage as its number of elements and its data ----
 *
 * The sizes in the pickle tell where each storage is, so opening reads none of those numbers. The
 * storages must end where the file does. They are little-endian, whatever machine wrote them.
 */

enum {
    MAGIC_NUMBER,
    VERSION,
    SYSTEM,
    SAVED_OBJECT,
    STORAGE_KEYS,
    PICKLE_COUNT,
};

enum {
    LEGACY_VERSION = 1001,
    SNIFFED_BYTES = 32, /* the magic number follows the protocol, and perhaps a frame's size */
};

typedef struct legacy_file {
    ferry_file *file;
    ferry_pickle pickle;
    ferry_pickled_id roots[PICKLE_COUNT];
    json_t *sizes;   /* of the storages, by their keys */
    json_t *offsets; /* the same */
} legacy_file;

static bool sniff_legacy(const char *head)
{
    static const char binary[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    static const char decimal[] = "L119547037146038801333356L\n"; /* in protocol 1 */
    return (head[0] == '\x80' && memmem(head, SNIFFED_BYTES, binary, strlen(binary)) != NULL) ||
           strncmp(head, decimal, strlen(decimal)) == 0;
}

static ferry_status measure_storages(legacy_file *f, ferry_error *err)
{
    for (ferry_pickled_id id = 0; id < f->pickle.value_count; id++) {
        if (!ferry_torch_is_storage(&f->pickle, id))
            continue;
        ferry_torch_storage storage;
        const ferry_status status = ferry_torch_read_storage(&f->pickle, id, &storage, err);
        if (status != FERRY_OK) {
            ferry_error_prefix(err, "a tensor");
            return status;
        }
        if (json_object_get(f->sizes, storage.key) != NULL)
            continue;
        if (json_object_size(f->sizes) == FERRY_MAX_HEADER_TENSORS)
            return ferry_refuse_past_limit("the pickle", FERRY_MAX_HEADER_TENSORS, "storages", err);
        FERRY_TRY(
            ferry_json_put(&f->sizes, storage.key, json_integer((json_int_t)storage.bytes), err));
    }
    return FERRY_OK;
}

static ferry_status place_storages(legacy_file *f, uint64_t offset, ferry_error *err)
{
    const uint64_t size = f->file->size;
    FERRY_FOR_EACH_ITEM (item, &f->pickle, f->roots[STORAGE_KEYS]) {
        const char *key = ferry_pickle_text(&f->pickle, item->value);
        const json_t *bytes = key != NULL ? json_object_get(f->sizes, key) : NULL;
        if (bytes == NULL || json_object_get(f->offsets, key) != NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "its list of storages is damaged");
        offset += sizeof(uint64_t);
        FERRY_TRY(ferry_json_put(&f->offsets, key, json_integer((json_int_t)offset), err));
        offset += (uint64_t)json_integer_value(bytes);
        if (offset > size)
            return ferry_fail(err, FERRY_E_FORMAT,
                              "it is cut short: at least %" PRIu64
                              " bytes are missing; download or copy the file again",
                              offset - size);
    }
    if (offset < size)
        return ferry_fail(err, FERRY_E_FORMAT, "%" PRIu64 " bytes at its end belong to no tensor",
                          size - offset);
    return FERRY_OK;
}

static ferry_status locate_in_legacy(void *context, const ferry_torch_storage *storage,
                                     ferry_span *span, ferry_error *err)
{
    const legacy_file *f = context;
    const json_t *offset = json_object_get(f->offsets, storage->key);
    if (offset == NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "the file lacks its storage");
    *span = (ferry_span){.offset = (uint64_t)json_integer_value(offset),
                         .bytes =
                             (uint64_t)json_integer_value(json_object_get(f->sizes, storage->key))};
    return FERRY_OK;
}

static ferry_status read_legacy(legacy_file *f, ferry_reader *reader, ferry_header_counts *total,
                                ferry_entry_list *list, ferry_error *err)
{
    for (int i = 0; i < PICKLE_COUNT; i++)
        FERRY_TRY(ferry_pickle_read(&f->pickle, reader, f->file->size, total, &f->roots[i], err));
    const ferry_pickled *version = &f->pickle.values[f->roots[VERSION]];
    if (version->kind != FERRY_PICKLED_INT || version->integer != LEGACY_VERSION)
        return ferry_fail(err, FERRY_E_FORMAT, "its version of PyTorch's format is not %d",
                          LEGACY_VERSION);
    FERRY_TRY(measure_storages(f, err));
    FERRY_TRY(place_storages(f, reader->at, err));
    const ferry_torch_storages storages = {
        .locate = locate_in_legacy, .context = f, .file = f->file};
    return ferry_torch_list(&f->pickle, f->roots[SAVED_OBJECT], &storages, total, list, err);
}

static ferry_status list_legacy(ferry_file *file, ferry_header_counts *total,
                                ferry_entry_list *list, ferry_error *err)
{
    legacy_file f = {.file = file};
    ferry_reader reader = {.file = file};
    const ferry_status status = read_legacy(&f, &reader, total, list, err);
    ferry_reader_free(&reader);
    ferry_pickle_free(&f.pickle);
    json_decref(f.sizes);
    json_decref(f.offsets);
    return ferry_blame_file(file, status, err);
}

const ferry_file_format ferry_pytorch_legacy = {.sniff = sniff_legacy, .list = list_legacy};
