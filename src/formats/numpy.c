#include "formats/numpy.h"

#include <stdio.h>

#include "base/numbers.h"
#include "formats/format.h"
#include "formats/npy_header.h"
#include "formats/reader.h"
#include "formats/swapped_file.h"
#include "tensor/view.h"

#define MAGIC "\x93NUMPY"
#define SUFFIX ".npy"
#define UNNAMED "arr_0" /* as numpy.savez() calls its first array that has no name */

enum {
    MAGIC_BYTES = sizeof(MAGIC) - 1,
    LONGEST_PREAMBLE = MAGIC_BYTES + 2 + sizeof(uint32_t), /* with the version and a length */
    LONGEST_HEADER = 1000000,
    FIRST_READ_BYTES = 4096,
};

/* One array's bytes: a whole npy file, or a member of an archive. */
typedef struct array {
    ferry_file *listed;
    ferry_span span;
    const char *head; /* its first bytes, if they are at hand */
    size_t head_bytes;
    ferry_reader reader;
    ferry_npy_header header;
    uint64_t data_offset; /* within the span */
} array;

static bool sniff(const char *head)
{
    return memcmp(head, MAGIC, MAGIC_BYTES) == 0;
}

/* Gives the array's first bytes. */
static ferry_status read_start(array *a, uint64_t bytes, const char **start, ferry_error *err)
{
    if (bytes > a->span.bytes)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "it is cut short, in its npy header; download or copy the file again");
    if (bytes <= a->head_bytes) {
        *start = a->head;
        return FERRY_OK;
    }
    a->reader.file = a->span.derived != NULL ? a->span.derived : a->listed;
    a->reader.first_bytes = FIRST_READ_BYTES;
    a->reader.at = a->span.offset;
    return ferry_reader_take(&a->reader, bytes, start, err);
}

static ferry_status read_header(array *a, ferry_header_counts *total, ferry_error *err)
{
    const char *start = NULL;
    FERRY_TRY(read_start(a, LONGEST_PREAMBLE, &start, err));
    const int version = (unsigned char)start[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return ferry_fail(err, FERRY_E_FORMAT, "it is npy version %d, and only 1 to 3 can be read",
                          version);
    const size_t length_bytes = version == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    const size_t text_offset = MAGIC_BYTES + 2 + length_bytes;
    uint32_t length = 0;
    memcpy(&length, start + text_offset - length_bytes, length_bytes);
    length = le32toh(length);
    if (length > LONGEST_HEADER)
        return ferry_refuse_past_limit("the npy header", LONGEST_HEADER, "bytes", err);
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.bytes = length, .tensors = 1}, err));
    a->data_offset = text_offset + length;
    FERRY_TRY(read_start(a, a->data_offset, &start, err));
    return ferry_npy_header_parse(start + text_offset, length, &a->header, err);
}

static const char *without_byte_order(const char *descr)
{
    return descr + (descr[0] != '\0' && strchr("<>|=", descr[0]) != NULL);
}

/* What an array holds if that is not numbers, or else NULL. */
static const char *other_content(const ferry_npy_header *header)
{
    switch (*without_byte_order(header->descr)) {
    case '\0':
        return "structured array";
    case 'O':
        return "array of objects";
    case 'S':
    case 'U':
        return "array of strings";
    case 'M':
    case 'm':
        return "array of times";
    default:
        return NULL;
    }
}

static ferry_status find_dtype(const char *descr, ferry_dtype *dtype, ferry_error *err)
{
    static const char *const codes[] = {
        [FERRY_U8] = "u1",   [FERRY_I8] = "i1",  [FERRY_U16] = "u2", [FERRY_I16] = "i2",
        [FERRY_U32] = "u4",  [FERRY_I32] = "i4", [FERRY_U64] = "u8", [FERRY_I64] = "i8",
        [FERRY_F16] = "f2",  [FERRY_F32] = "f4", [FERRY_F64] = "f8", [FERRY_C64] = "c8",
        [FERRY_BOOL] = "b1",
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(codes); i++) {
        if (codes[i] != NULL && strcmp(without_byte_order(descr), codes[i]) == 0) {
            *dtype = (ferry_dtype)i;
            return FERRY_OK;
        }
    }
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "the NumPy dtype \"%s\" cannot be read: save the array as numbers or bools",
                      ferry_shorten(descr).text);
}

/* `strides` is filled for Fortran order. */
static ferry_status describe(const array *a, int64_t *strides, ferry_view *view, ferry_error *err)
{
    const ferry_npy_header *header = &a->header;
    ferry_dtype dtype = FERRY_U8;
    FERRY_TRY(find_dtype(header->descr, &dtype, err));
    *view = ferry_view_of_shape(dtype, header->rank, header->shape);
    view->file = a->span.derived;
    view->offset = a->span.offset + a->data_offset;

    uint64_t bytes = 0;
    const uint64_t present = a->span.bytes - a->data_offset;
    if (ferry_view_bytes(view, &bytes, NULL) != FERRY_OK)
        return ferry_fail(err, FERRY_E_FORMAT, "its size overflows");
    if (bytes != present)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%sits dtype and shape make %" PRIu64 " bytes, but it has %" PRIu64,
                          bytes > present ? "it is cut short: " : "", bytes, present);
    int64_t step = ferry_dtype_bits(dtype) / 8;
    for (int axis = 0; header->is_fortran_order && axis < header->rank; axis++) {
        strides[axis] = step;
        step *= header->shape[axis];
        view->strides = strides;
    }
    return FERRY_OK;
}

static ferry_status add_array(const array *a, const char *name, ferry_entry_list *list,
                              ferry_error *err)
{
    int64_t strides[FERRY_MAX_RANK];
    ferry_view view;
    FERRY_TRY(describe(a, strides, &view, err));
    if (a->header.descr[0] == '>')
        FERRY_TRY(ferry_view_swap_bytes(&view, a->listed, list, err));
    return ferry_list_add(list, name, &view, a->span.offset + a->span.bytes, err);
}

/* ---- npy ---- */

static ferry_status list_npy(ferry_file *file, ferry_header_counts *total, ferry_entry_list *list,
                             ferry_error *err)
{
    array a = {.listed = file, .span = {.bytes = file->size}};
    ferry_status status = read_header(&a, total, err);
    ferry_reader_free(&a.reader);
    if (status == FERRY_OK && other_content(&a.header) != NULL)
        status = ferry_fail(err, FERRY_E_UNSUPPORTED, "its %s is not a tensor",
                            other_content(&a.header));
    if (status == FERRY_OK)
        status = add_array(&a, UNNAMED, list, err);
    return ferry_blame_file(file, status, err);
}

const ferry_file_format ferry_npy = {.sniff = sniff, .list = list_npy};

/* ---- npz ---- */

static size_t length_without_suffix(const char *name)
{
    const char *extension = strrchr(name, '.');
    return extension != NULL && strcmp(extension, SUFFIX) == 0 ? (size_t)(extension - name)
                                                               : strlen(name);
}

bool ferry_npz_is(const ferry_zip *zip)
{
    for (size_t i = 0; i < zip->count; i++) {
        const ferry_zip_member *m = &zip->members[i];
        if (m->name[length_without_suffix(m->name)] != '\0' || sniff(m->head))
            return true;
    }
    return zip->count == 0;
}

static ferry_status add_member(array *a, const char *member, ferry_header_counts *total,
                               ferry_entry_list *list, ferry_error *err)
{
    const char *start = NULL;
    if (a->span.bytes >= MAGIC_BYTES)
        FERRY_TRY(read_start(a, MAGIC_BYTES, &start, err));
    char name[FERRY_MAX_NAME_BYTES + 1];
    snprintf(name, sizeof(name), "%.*s", (int)length_without_suffix(member), member);
    if (start == NULL || !sniff(start)) {
        /* macOS adds such members when it zips a folder, and names them like the arrays. */
        if (strcmp(name, member) != 0 && strncmp(member, "__MACOSX/", strlen("__MACOSX/")) != 0)
            return ferry_fail(err, FERRY_E_FORMAT, "it is not an npy file");
        return ferry_list_leave_out(list, member, "file", err);
    }
    FERRY_TRY(read_header(a, total, err));
    if (other_content(&a->header) != NULL)
        return ferry_list_leave_out(list, name, other_content(&a->header), err);
    ferry_error refusal;
    return find_dtype(a->header.descr, &(ferry_dtype){0}, &refusal) == FERRY_OK
               ? add_array(a, name, list, err)
               : ferry_list_add_unreadable(list, name, refusal.message, err);
}

ferry_status ferry_npz_list(ferry_zip *zip, ferry_header_counts *total, ferry_entry_list *list,
                            ferry_error *err)
{
    for (size_t i = 0; i < zip->count; i++) {
        ferry_zip_member *member = &zip->members[i];
        array a = {.listed = zip->file, .head = member->head, .head_bytes = member->head_bytes};
        FERRY_TRY(ferry_zip_locate(zip, member, list, &a.span, err));
        const ferry_status status = add_member(&a, member->name, total, list, err);
        ferry_reader_free(&a.reader);
        if (status != FERRY_OK) {
            ferry_error_prefix(err, "member \"%s\"", ferry_shorten(member->name).text);
            return status;
        }
    }
    return FERRY_OK;
}
