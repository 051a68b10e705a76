#include "checkpoint/source.h"

#include <string.h>

#include "base/numbers.h"

typedef struct reader {
    const ferry_source *source;
    const char *what;
    uint64_t offset;
    uint64_t end;
    size_t values;
    bool is_in_string;
    bool is_escaped;
    ferry_status status;
    ferry_error *err;
} reader;

ferry_status ferry_source_read(const ferry_source *source, uint64_t offset, void *memory,
                               size_t bytes, ferry_error *err)
{
    if (source->file != NULL)
        return ferry_file_read(source->file, offset, memory, bytes, err);
    memcpy(memory, source->memory + offset, bytes);
    return FERRY_OK;
}

/* Three bytes of text can cost the parser hundreds, so a limit on bytes alone bounds nothing. */
static void count_values(reader *r, const char *text, size_t bytes)
{
    for (const char *at = text; at < text + bytes; at++) {
        if (r->is_escaped)
            r->is_escaped = false;
        else if (*at == '"')
            r->is_in_string = !r->is_in_string;
        else if (r->is_in_string)
            r->is_escaped = *at == '\\';
        else
            r->values += *at == ',' || *at == '[' || *at == '{';
    }
}

static size_t feed(void *buffer, size_t capacity, void *context)
{
    reader *r = context;
    const size_t bytes = ferry_min(capacity, r->end - r->offset);
    r->status = ferry_source_read(r->source, r->offset, buffer, bytes, r->err);
    if (r->status != FERRY_OK)
        return SIZE_MAX;
    r->offset += bytes;
    count_values(r, buffer, bytes);
    if (r->values > FERRY_MAX_JSON_VALUES) {
        r->status =
            ferry_fail(r->err, FERRY_E_FORMAT, "%s: %s has over %d values, which is the limit",
                       r->source->name, r->what, FERRY_MAX_JSON_VALUES);
        return SIZE_MAX;
    }
    return bytes;
}

static ferry_status explain(const reader *r, const json_error_t *fault, uint64_t offset)
{
    /* Where an allocation fails, the parser often reports nothing at all. */
    if (fault->text[0] == '\0' || json_error_code(fault) == json_error_out_of_memory)
        return ferry_fail(r->err, FERRY_E_NOMEM, "%s: out of memory while parsing %s",
                          r->source->name, r->what);
    const bool has_nul = json_error_code(fault) == json_error_null_character;
    return ferry_fail(r->err, FERRY_E_FORMAT, "%s: %s has bad JSON at byte %" PRIu64 ": %s",
                      r->source->name, r->what, offset + (uint64_t)fault->position,
                      has_nul ? "a string holds a NUL character" : fault->text);
}

ferry_status ferry_source_parse(const ferry_source *source, uint64_t offset, uint64_t bytes,
                                const char *what, json_t **object, ferry_error *err)
{
    if (bytes > FERRY_MAX_JSON_BYTES)
        return ferry_fail(err, FERRY_E_FORMAT, "%s: %s is %" PRIu64 " bytes long; the limit is %d",
                          source->name, what, bytes, FERRY_MAX_JSON_BYTES);

    reader r = {
        .source = source, .what = what, .offset = offset, .end = offset + bytes, .err = err};
    json_error_t fault;
    json_t *root = json_load_callback(feed, &r, JSON_REJECT_DUPLICATES, &fault);
    if (r.status == FERRY_OK && root == NULL)
        r.status = explain(&r, &fault, offset);
    if (r.status == FERRY_OK && !json_is_object(root))
        r.status =
            ferry_fail(err, FERRY_E_FORMAT, "%s: %s is not a JSON object", source->name, what);
    if (r.status == FERRY_OK)
        *object = root;
    else
        json_decref(root);
    return r.status;
}
