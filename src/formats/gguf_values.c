#include "formats/gguf_values.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/limits.h"
#include "formats/swapped_file.h"
#include "tensor/dtype.h"

enum {
    TYPE_STRING = 8,
    TYPE_ARRAY = 9,
    TYPE_COUNT = 13,
};

/* The other types, by their numbers. */
static const ferry_dtype dtypes[TYPE_COUNT] = {
    [0] = FERRY_U8,   [1] = FERRY_I8,   [2] = FERRY_U16,  [3] = FERRY_I16,
    [4] = FERRY_U32,  [5] = FERRY_I32,  [6] = FERRY_F32,  [7] = FERRY_BOOL,
    [10] = FERRY_U64, [11] = FERRY_I64, [12] = FERRY_F64,
};

static size_t bytes_of(ferry_dtype dtype)
{
    return (size_t)ferry_dtype_bits(dtype) / 8;
}

ferry_status ferry_gguf_number(ferry_gguf_reader *r, size_t bytes, uint64_t *number)
{
    FERRY_TRY(ferry_reader_number(&r->bytes, bytes, number, r->err));
    if (r->is_big_endian)
        *number = __builtin_bswap64(*number) >> (64 - 8 * bytes);
    return FERRY_OK;
}

/* Reads the number of things that follow, each of which has at least `item_bytes`. */
static ferry_status read_count(ferry_gguf_reader *r, size_t item_bytes, uint64_t *count)
{
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint64_t), count));
    if (*count > FERRY_MAX_HEADER_BYTES ||
        r->bytes.at + *count * item_bytes > FERRY_MAX_HEADER_BYTES)
        return ferry_refuse_past_limit("the header", FERRY_MAX_HEADER_BYTES, "bytes", r->err);
    return FERRY_OK;
}

ferry_status ferry_gguf_string(ferry_gguf_reader *r, const char **text, uint64_t *bytes)
{
    FERRY_TRY(read_count(r, 1, bytes));
    return ferry_reader_take(&r->bytes, *bytes, text, r->err);
}

static ferry_status read_type(ferry_gguf_reader *r, uint64_t *type)
{
    FERRY_TRY(ferry_gguf_number(r, sizeof(uint32_t), type));
    if (*type >= TYPE_COUNT)
        return ferry_fail(r->err, FERRY_E_FORMAT, "the value type %" PRIu64 " is unknown", *type);
    return FERRY_OK;
}

/* ---- One walk, which measures a value or else stores it ---- */

typedef struct store {
    char *memory; /* NULL while measuring */
    size_t used;
} store;

static void *reserve(store *s, size_t bytes)
{
    const size_t start = s->used;
    s->used += ferry_align_up(bytes, sizeof(uint64_t));
    return s->memory != NULL ? s->memory + start : NULL;
}

/* A string or numbers, whose count and dtype are set. */
static ferry_status walk_data(ferry_gguf_reader *r, store *s, ferry_value *value)
{
    const size_t bytes = value->count * bytes_of(value->dtype);
    const bool is_string = value->kind == FERRY_VALUE_STRING;
    char *copy = reserve(s, bytes + is_string);
    value->data = copy;
    if (copy == NULL)
        return ferry_reader_skip(&r->bytes, bytes, r->err);

    const char *data = NULL;
    FERRY_TRY(ferry_reader_take(&r->bytes, bytes, &data, r->err));
    memcpy(copy, data, bytes);
    if (is_string)
        copy[bytes] = '\0';
    if (r->is_big_endian)
        ferry_swap_words(copy, bytes, bytes_of(value->dtype));
    for (size_t i = 0; value->dtype == FERRY_BOOL && i < bytes; i++)
        copy[i] = (char)(copy[i] != 0);
    return FERRY_OK;
}

/*
 * Measures up to `most` strings that are whole in the reader's buffer, and counts them. Opening a
 * model passes over some 400,000, which one at a time would slow a load onto a GPU.
 */
static size_t measure_buffered_strings(ferry_gguf_reader *r, store *s, size_t most)
{
    const uint64_t buffered = ferry_reader_buffered(&r->bytes);
    if (buffered == 0 || r->is_big_endian || r->bytes.at + buffered > FERRY_MAX_HEADER_BYTES)
        return 0;
    const char *data = r->bytes.buffer + (r->bytes.at - r->bytes.buffered_from);
    uint64_t done = 0;
    size_t count = 0;
    size_t used = 0;
    for (uint64_t length = 0; count < most && done + sizeof(length) <= buffered; count++) {
        memcpy(&length, data + done, sizeof(length));
        length = le64toh(length);
        if (length > buffered - done - sizeof(length))
            break;
        done += sizeof(length) + length;
        used += ferry_align_up(length + 1, sizeof(uint64_t));
    }
    r->bytes.at += done;
    s->used += used;
    return count;
}

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited
static ferry_status walk(ferry_gguf_reader *r, uint64_t type, int depth, store *s,
                         ferry_value *value)
{
    if (type == TYPE_STRING) {
        *value = (ferry_value){.kind = FERRY_VALUE_STRING, .dtype = FERRY_U8};
        FERRY_TRY(read_count(r, 1, &value->count));
        return walk_data(r, s, value);
    }
    if (type != TYPE_ARRAY) {
        *value = (ferry_value){.kind = FERRY_VALUE_NUMBER, .dtype = dtypes[type], .count = 1};
        return walk_data(r, s, value);
    }
    if (depth == FERRY_MAX_JSON_DEPTH)
        return ferry_refuse_past_limit("it", FERRY_MAX_JSON_DEPTH, "levels of nesting", r->err);
    FERRY_TRY(read_type(r, &type));
    if (type != TYPE_STRING && type != TYPE_ARRAY) {
        *value = (ferry_value){.kind = FERRY_VALUE_NUMBERS, .dtype = dtypes[type]};
        FERRY_TRY(read_count(r, bytes_of(value->dtype), &value->count));
        return walk_data(r, s, value);
    }
    *value = (ferry_value){.kind = FERRY_VALUE_LIST};
    FERRY_TRY(read_count(r, sizeof(uint64_t), &value->count));
    ferry_value *items = reserve(s, value->count * sizeof(*items));
    value->data = items;
    ferry_value unkept;
    for (size_t i = 0; i < value->count; i++) {
        if (items == NULL && type == TYPE_STRING)
            i += measure_buffered_strings(r, s, value->count - i - 1);
        FERRY_TRY(walk(r, type, depth + 1, s, items != NULL ? &items[i] : &unkept));
    }
    return FERRY_OK;
}

ferry_status ferry_gguf_decode(ferry_gguf_reader *r, ferry_value **value)
{
    uint64_t type = 0;
    FERRY_TRY(read_type(r, &type));
    const uint64_t start = r->bytes.at;
    store s = {.used = sizeof(ferry_value)};
    FERRY_TRY(walk(r, type, 0, &s, &(ferry_value){0}));

    ferry_value *root = ferry_malloc(1, s.used, r->err);
    if (root == NULL)
        return FERRY_E_NOMEM;
    s = (store){.memory = (char *)root, .used = sizeof(ferry_value)};
    r->bytes.at = start;
    const ferry_status status = walk(r, type, 0, &s, root);
    if (status == FERRY_OK)
        *value = root;
    else
        ferry_free(root);
    return status;
}

/* ---- Values as text ---- */

/* The shortest text that gives the number back, with a point whatever the locale is. */
static json_t *float_text(double number, bool is_single)
{
    enum {
        LEAST_DIGITS = 6,
        MOST_DIGITS = 17
    };
    char text[32];
    for (int digits = LEAST_DIGITS; digits <= MOST_DIGITS; digits++) {
        snprintf(text, sizeof(text), "%.*g", digits, number);
        if ((is_single ? strtof(text, NULL) : strtod(text, NULL)) == number)
            break;
    }
    char *comma = strchr(text, ',');
    if (comma != NULL)
        *comma = '.';
    return json_string(text);
}

static ferry_gguf_summary summarise_number(ferry_dtype dtype, uint64_t bits)
{
    const union {
        uint64_t bits;
        float f32;
        double f64;
    } number = {.bits = bits};
    if (dtype == FERRY_BOOL)
        return (ferry_gguf_summary){.text = json_string(bits != 0 ? "true" : "false")};
    if (ferry_dtype_is_float(dtype))
        return (ferry_gguf_summary){.text = dtype == FERRY_F32 ? float_text(number.f32, true)
                                                               : float_text(number.f64, false)};
    const uint64_t sign = UINT64_C(1) << (8 * bytes_of(dtype) - 1);
    if (ferry_dtype_is_signed_integer(dtype) && bits >= sign)
        return (ferry_gguf_summary){.text = json_sprintf("-%" PRIu64, 2 * sign - bits)};
    return (ferry_gguf_summary){
        .text = json_sprintf("%" PRIu64, bits), .is_count = true, .count = bits};
}

ferry_status ferry_gguf_summarise(ferry_gguf_reader *r, ferry_gguf_summary *summary)
{
    uint64_t type = 0;
    FERRY_TRY(read_type(r, &type));
    *summary = (ferry_gguf_summary){0};
    if (type == TYPE_STRING) {
        const char *text = NULL;
        uint64_t bytes = 0;
        FERRY_TRY(ferry_gguf_string(r, &text, &bytes));
        summary->text = ferry_is_text(text, bytes) ? json_stringn_nocheck(text, bytes)
                                                   : json_sprintf("<%" PRIu64 " bytes>", bytes);
    } else if (type == TYPE_ARRAY) {
        ferry_value array;
        FERRY_TRY(walk(r, type, 0, &(store){0}, &array));
        summary->text = json_sprintf("<array of %zu>", array.count);
    } else {
        uint64_t bits = 0;
        FERRY_TRY(ferry_gguf_number(r, bytes_of(dtypes[type]), &bits));
        *summary = summarise_number(dtypes[type], bits);
    }
    return FERRY_OK;
}
