#include "formats/limits.h"

#include <string.h>
#include <strings.h>

#include <tensorferry/view.h>

#include "base/alloc.h"

/* The depths of {"tensor": {"shape": [axis]}}. */
enum {
    IN_ROOT = 1,
    IN_MEMBER = 2,
    IN_FIELD = 3,
};

enum {
    LONGEST_ESCAPE = sizeof("\\u0000") - 1 /* for each byte that it stands for */
};

/* A string as it is spelled between its quotes. */
typedef struct spelling {
    const char *text;
    size_t bytes;
} spelling;

/* The state of one scan through a text. */
typedef struct tally {
    const ferry_json_range *range;
    bool is_index;
    ferry_header_counts found;
    int depth;
    spelling string;    /* the latest string, until a mark follows it */
    char mark;          /* the latest mark: a bracket, a colon or a comma */
    bool is_in_section; /* an index's weight map, or a header's metadata */
    bool is_in_shape;
    int axes;
    json_t *shards; /* see ferry_json_check_index() */
    ferry_error *err;
} tally;

/* JSON lets any letter of the word, which is ASCII, be written as an escape. */
static bool spells(spelling string, const char *word)
{
    static const char hex[] = "0123456789abcdef";
    size_t at = 0;
    for (; *word != '\0' && at < string.bytes; word++) {
        const char escape[] = {'\\', 'u', '0', '0', hex[*word / 16], hex[*word % 16]};
        if (string.text[at] == *word)
            at++;
        else if (string.bytes - at >= sizeof(escape) &&
                 strncasecmp(string.text + at, escape, sizeof(escape)) == 0)
            at += sizeof(escape);
        else
            return false;
    }
    return *word == '\0' && at == string.bytes;
}

static ferry_status check(const tally *t, uint64_t count, int limit, const char *things)
{
    if (count <= (uint64_t)limit)
        return FERRY_OK;
    return ferry_fail(t->err, FERRY_E_FORMAT, "%s: %s has over %d %s, which is the limit",
                      t->range->file->path, t->range->what, limit, things);
}

static ferry_status count_shard(tally *t, spelling name)
{
    FERRY_TRY(check(t, name.bytes / LONGEST_ESCAPE, FERRY_MAX_SHARD_NAME_BYTES,
                    "bytes in a shard's name"));
    char key[(FERRY_MAX_SHARD_NAME_BYTES + 1) * LONGEST_ESCAPE];
    *(char *)mempcpy(key, name.text, name.bytes) = '\0';
    if (json_object_get(t->shards, key) != NULL)
        return FERRY_OK;
    json_t *decoded = json_loadb(name.text - 1, name.bytes + 2, JSON_DECODE_ANY, NULL);
    FERRY_TRY(ferry_json_put(&t->shards, key, decoded != NULL ? decoded : json_null(), t->err));
    if (json_string_length(decoded) > FERRY_MAX_SHARD_NAME_BYTES)
        return ferry_fail(t->err, FERRY_E_FORMAT,
                          "%s: the shard \"%s\" has a name of over %d bytes, which is the limit",
                          t->range->file->path, ferry_shorten(json_string_value(decoded)).text,
                          FERRY_MAX_SHARD_NAME_BYTES);
    return check(t, json_object_size(t->shards), FERRY_MAX_SHARDS, "shards");
}

static ferry_status count_key(tally *t, spelling key)
{
    if (t->depth == IN_ROOT) {
        t->is_in_section = spells(key, t->is_index ? FERRY_WEIGHT_MAP_KEY : FERRY_METADATA_KEY);
        t->is_in_shape = false;
        t->found.tensors += !t->is_index && !t->is_in_section;
    } else if (t->depth == IN_MEMBER && t->is_in_section) {
        t->found.tensors += t->is_index;
        t->found.metadata_items += !t->is_index;
    } else if (t->depth == IN_MEMBER) {
        t->is_in_shape = !t->is_index && spells(key, FERRY_SHAPE_KEY);
        t->axes = 1;
    }
    return check(t, t->found.tensors, t->is_index ? FERRY_MAX_TENSORS : FERRY_MAX_HEADER_TENSORS,
                 "tensors");
}

/* Each key and each value comes after an opening bracket, a colon or a comma. */
static ferry_status count_mark(tally *t, char mark)
{
    const spelling before = t->string;
    const bool ends_member = t->mark == ':' && before.bytes > 0 && t->depth == IN_MEMBER;
    t->string = (spelling){0};
    t->mark = mark;
    if (ends_member && t->is_index && t->is_in_section)
        FERRY_TRY(count_shard(t, before));
    if (mark == '}' || mark == ']') {
        t->depth--;
        return FERRY_OK;
    }
    if (mark == '{' || mark == '[')
        FERRY_TRY(check(t, (uint64_t)++t->depth, FERRY_MAX_JSON_DEPTH, "levels of nesting"));
    else if (mark == ':')
        FERRY_TRY(count_key(t, before));
    else if (t->depth == IN_FIELD && t->is_in_shape)
        FERRY_TRY(check(t, (uint64_t)++t->axes, FERRY_MAX_RANK, "axes in one shape"));
    return check(t, ++t->found.values, FERRY_MAX_JSON_VALUES, "keys and values");
}

/* Gives `end` if no quote closes. No branch depends on a backslash, so no text is slow to scan. */
static const char *find_closing_quote(const char *at, const char *end)
{
    for (unsigned escaped = 0; at < end && ((unsigned)(*at ^ '"') | escaped) != 0; at++)
        escaped = ~escaped & (*at == '\\');
    return at;
}

/* Stops early only where the parser will: after the root, or at more strings than marks. */
static ferry_status count_text(tally *t, const char *text, const char *end)
{
    static const bool is_mark[256] = {
        ['{'] = true, ['}'] = true, ['['] = true, [']'] = true, [':'] = true, [','] = true};
    uint64_t strings = 0;
    for (const char *at = text; at < end; at++) {
        if (*at == '"') {
            const char *close = find_closing_quote(at + 1, end);
            if (close == end || ++strings > t->found.values)
                break;
            t->string = (spelling){.text = at + 1, .bytes = (size_t)(close - at - 1)};
            at = close;
        } else if (is_mark[(unsigned char)*at]) {
            FERRY_TRY(count_mark(t, *at));
            if (t->depth < IN_ROOT)
                break;
        }
    }
    return FERRY_OK;
}

/* The parser overlooks a NUL that follows a number. */
static ferry_status refuse_nul(const tally *t, const char *text)
{
    const ferry_json_range *range = t->range;
    const char *nul = memchr(text, '\0', range->bytes);
    if (nul == NULL)
        return FERRY_OK;
    return ferry_fail(t->err, FERRY_E_FORMAT, "%s: %s has bad JSON at byte %" PRIu64 ": a NUL",
                      range->file->path, range->what, range->offset + (uint64_t)(nul - text));
}

static ferry_status scan(tally *t)
{
    const ferry_json_range *range = t->range;
    FERRY_TRY(check(t, range->bytes, FERRY_MAX_JSON_BYTES, "bytes"));
    char *text = ferry_malloc(range->bytes, 1, t->err);
    if (text == NULL)
        return FERRY_E_NOMEM;
    ferry_status status = ferry_file_read(range->file, range->offset, text, range->bytes, t->err);
    if (status == FERRY_OK)
        status = refuse_nul(t, text);
    if (status == FERRY_OK)
        status = count_text(t, text, text + range->bytes);
    ferry_free(text);
    return status;
}

static ferry_status add_count(uint64_t *total, uint64_t count, int limit, const char *things,
                              ferry_error *err)
{
    if (__atomic_add_fetch(total, count, __ATOMIC_RELAXED) <= (uint64_t)limit)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_FORMAT,
                      "the checkpoint's headers have over %d %s in all, which is the limit", limit,
                      things);
}

ferry_status ferry_counts_add(ferry_header_counts *total, const ferry_header_counts *added,
                              ferry_error *err)
{
    FERRY_TRY(add_count(&total->bytes, added->bytes, FERRY_MAX_TOTAL_BYTES, "bytes", err));
    FERRY_TRY(add_count(&total->tensors, added->tensors, FERRY_MAX_TENSORS, "tensors", err));
    FERRY_TRY(add_count(&total->metadata_items, added->metadata_items, FERRY_MAX_METADATA_ITEMS,
                        "metadata items", err));
    return add_count(&total->values, added->values, FERRY_MAX_TOTAL_VALUES, "keys and values", err);
}

ferry_status ferry_blame_file(const ferry_file *file, ferry_status status, ferry_error *err)
{
    if (status == FERRY_E_FORMAT || status == FERRY_E_UNSUPPORTED)
        ferry_error_prefix(err, "%s", file->path);
    return status;
}

ferry_status ferry_json_count_header(ferry_header_counts *total, const ferry_json_range *header,
                                     ferry_error *err)
{
    const ferry_header_counts length = {.bytes = header->bytes};
    FERRY_TRY(ferry_blame_file(header->file, ferry_counts_add(total, &length, err), err));
    tally t = {.range = header, .err = err};
    FERRY_TRY(scan(&t));
    return ferry_blame_file(header->file, ferry_counts_add(total, &t.found, err), err);
}

ferry_status ferry_json_check_index(const ferry_json_range *index, json_t **shards,
                                    ferry_error *err)
{
    tally t = {.range = index, .is_index = true, .err = err};
    const ferry_status status = scan(&t);
    if (shards != NULL)
        *shards = t.shards;
    else
        json_decref(t.shards);
    return status;
}
