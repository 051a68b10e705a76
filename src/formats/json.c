#include "formats/json.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/utf8.h"

typedef struct reader {
    const ferry_json_range *range;
    uint64_t done;
    ferry_status status;
    ferry_error *err;
} reader;

static ferry_status refuse_for_memory(const ferry_json_range *range, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_NOMEM, "%s: out of memory while parsing %s", range->file->path,
                      range->what);
}

/*
 * If the parser cannot double its buffer for a long string, it carries on, and overruns the buffer
 * at the closing quote. malloc() may set errno and yet succeed, so the shortage is confirmed.
 */
static bool is_parser_out_of_memory(const reader *r)
{
    if (errno != ENOMEM)
        return false;
    void *room = ferry_malloc(2, r->done, NULL);
    const bool is_short = room == NULL;
    ferry_free(room);
    errno = 0;
    return is_short;
}

static size_t feed(void *buffer, size_t capacity, void *context)
{
    reader *r = context;
    const ferry_json_range *range = r->range;
    const size_t bytes = ferry_min(capacity, range->bytes - r->done);
    if (is_parser_out_of_memory(r))
        r->status = refuse_for_memory(range, r->err);
    else
        r->status = ferry_file_read(range->file, range->offset + r->done, buffer, bytes, r->err);
    r->done += bytes;
    return r->status == FERRY_OK ? bytes : SIZE_MAX;
}

/* The parser quotes the text up to its fault, which may be the first byte of a character. */
static void drop_broken_quote(json_error_t *fault)
{
    json_t *as_utf8 = json_string(fault->text);
    char *quote = strstr(fault->text, " near '");
    if (as_utf8 == NULL && quote != NULL)
        *quote = '\0';
    json_decref(as_utf8);
}

static ferry_status explain(const ferry_json_range *range, json_error_t *fault, ferry_error *err)
{
    /* Where an allocation fails, the parser often reports nothing at all, or blames the text. */
    if (errno == ENOMEM || fault->text[0] == '\0' ||
        json_error_code(fault) == json_error_out_of_memory)
        return refuse_for_memory(range, err);
    drop_broken_quote(fault);
    const bool has_nul = json_error_code(fault) == json_error_null_character;
    return ferry_fail(err, FERRY_E_FORMAT, "%s: %s has bad JSON at byte %" PRIu64 ": %s",
                      range->file->path, range->what, range->offset + (uint64_t)fault->position,
                      has_nul ? "a string holds a NUL character" : fault->text);
}

ferry_status ferry_json_parse(const ferry_json_range *range, json_t **object, ferry_error *err)
{
    reader r = {.range = range, .err = err};
    json_error_t fault;
    errno = 0;
    json_t *root = json_load_callback(feed, &r, JSON_REJECT_DUPLICATES, &fault);
    if (r.status == FERRY_OK && root == NULL)
        r.status = explain(range, &fault, err);
    if (r.status == FERRY_OK && !json_is_object(root))
        r.status = ferry_fail(err, FERRY_E_FORMAT, "%s: %s is not a JSON object", range->file->path,
                              range->what);
    if (r.status == FERRY_OK)
        *object = root;
    else
        json_decref(root);
    return r.status;
}

/* Overwrites each NaN and Infinity outside the strings with a padded 0. False if there is none. */
static bool zero_non_finite(char *text)
{
    bool has_any = false;
    bool is_in_string = false;
    for (char *at = text; *at != '\0'; at++) {
        const char *word = *at == 'N' ? "NaN" : "Infinity";
        if (*at == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            at += at[0] == '\\' && at[1] != '\0';
        } else if (strncmp(at, word, strlen(word)) == 0) {
            memset(at, ' ', strlen(word));
            *at = '0';
            has_any = true;
        }
    }
    return has_any;
}

ferry_status ferry_json_parse_python(const ferry_json_range *range, json_t **object,
                                     ferry_error *err)
{
    const ferry_status strict = ferry_json_parse(range, object, err);
    if (strict != FERRY_E_FORMAT)
        return strict;
    const size_t bytes = range->offset + range->bytes;
    char *text = ferry_calloc(1, bytes + 1, err);
    if (text == NULL)
        return FERRY_E_NOMEM;
    const ferry_file file = ferry_memory_file(text, bytes, range->file->path);
    ferry_json_range edited = *range;
    edited.file = &file;
    ferry_status status = ferry_file_read(range->file, 0, text, bytes, err);
    if (status == FERRY_OK)
        status = zero_non_finite(text) ? ferry_json_parse(&edited, object, err) : strict;
    ferry_free(text);
    return status;
}

ferry_status ferry_json_put(json_t **object, const char *key, json_t *value, ferry_error *err)
{
    if (*object == NULL)
        *object = json_object();
    if (json_object_set_new_nocheck(*object, key, value) != 0)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory for a table of names");
    return FERRY_OK;
}

bool ferry_is_text(const char *text, size_t bytes)
{
    size_t ascii = 0;
    while (ascii < bytes && text[ascii] != '\0' && (text[ascii] & 0x80) == 0)
        ascii++;
    if (ascii == bytes)
        return true;
    json_error_t fault;
    json_t *string = json_pack_ex(&fault, 0, "s%", text, bytes);
    const bool is_utf8 = string != NULL || json_error_code(&fault) != json_error_invalid_utf8;
    json_decref(string);
    return is_utf8 && memchr(text, '\0', bytes) == NULL;
}

ferry_short_name ferry_shorten(const char *name)
{
    ferry_short_name shortened;
    const size_t room = sizeof(shortened.text) - sizeof("...");
    const size_t kept = ferry_utf8_start(name, strnlen(name, room));
    snprintf(shortened.text, sizeof(shortened.text), "%.*s%s", (int)kept, name,
             name[kept] != '\0' ? "..." : "");
    if (!ferry_is_text(name, kept)) {
        for (char *at = shortened.text; *at != '\0'; at++)
            *at = (char)((*at & 0x80) == 0 ? *at : '?');
    }
    return shortened;
}
