#include "formats/safetensors/limits.h"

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

typedef struct tally {
    const ferry_json_range *range;
    bool is_index;
    const ferry_shard_visitor *visitor;
    ferry_json_counts found;
    int depth;
    spelling string;    /* the latest, until a mark follows it */
    char mark;          /* the latest */
    bool is_in_section; /* an index's weight map, or a header's metadata */
    bool is_in_shape;
    int axes;
    spelling *shards; /* sorted, each once */
    size_t shard_count;
    size_t shard_capacity;
    ferry_error *err;
} tally;

static int compare(spelling a, spelling b)
{
    if (a.bytes != b.bytes)
        return a.bytes < b.bytes ? -1 : 1;
    return memcmp(a.text, b.text, a.bytes);
}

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
    size_t low = 0;
    for (size_t high = t->shard_count; low < high;) {
        const size_t middle = (low + high) / 2;
        const int order = compare(name, t->shards[middle]);
        if (order == 0)
            return FERRY_OK;
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    FERRY_TRY(FERRY_RESERVE(t->shards, t->shard_capacity, t->shard_count + 1, t->err));
    memmove(t->shards + low + 1, t->shards + low, (t->shard_count++ - low) * sizeof(name));
    t->shards[low] = name;
    return check(t, t->shard_count, FERRY_MAX_SHARDS, "shards");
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

/* Gives `end` if there is none. No branch depends on a backslash, so no text is slow to scan. */
static const char *find_closing_quote(const char *at, const char *end)
{
    for (unsigned escaped = 0; at < end && ((unsigned)(*at ^ '"') | escaped) != 0; at++)
        escaped = ~escaped & (*at == '\\');
    return at;
}

/* It stops early only where the parser must: after the root, or with more strings than marks. */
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
            t->string = (spelling){at + 1, (size_t)(close - at - 1)};
            at = close;
        } else if (is_mark[(unsigned char)*at]) {
            FERRY_TRY(count_mark(t, *at));
            if (t->depth < IN_ROOT)
                break;
        }
    }
    return FERRY_OK;
}

/* The parser overlooks one that follows a number. */
static ferry_status refuse_nul(const tally *t, const char *text)
{
    const ferry_json_range *e = t->range;
    const char *nul = memchr(text, '\0', e->bytes);
    if (nul == NULL)
        return FERRY_OK;
    return ferry_fail(t->err, FERRY_E_FORMAT, "%s: %s has bad JSON at byte %" PRIu64 ": a NUL",
                      e->file->path, e->what, e->offset + (uint64_t)(nul - text));
}

static ferry_status visit_shards(const tally *t)
{
    for (size_t i = 0; t->visitor != NULL && i < t->shard_count; i++)
        FERRY_TRY(t->visitor->visit(t->visitor->context, t->shards[i].text - 1,
                                    t->shards[i].bytes + 2, t->err));
    return FERRY_OK;
}

static ferry_status take(tally *t)
{
    const ferry_json_range *e = t->range;
    FERRY_TRY(check(t, e->bytes, FERRY_MAX_JSON_BYTES, "bytes"));
    char *text = ferry_malloc(e->bytes, 1, t->err);
    if (text == NULL)
        return FERRY_E_NOMEM;
    ferry_status status = ferry_file_read(e->file, e->offset, text, e->bytes, t->err);
    if (status == FERRY_OK)
        status = refuse_nul(t, text);
    if (status == FERRY_OK)
        status = count_text(t, text, text + e->bytes);
    if (status == FERRY_OK)
        status = visit_shards(t);
    ferry_free(t->shards);
    ferry_free(text);
    return status;
}

static ferry_status add(const tally *t, uint64_t *total, uint64_t count, int limit,
                        const char *things)
{
    *total += count;
    if (*total <= (uint64_t)limit)
        return FERRY_OK;
    return ferry_fail(t->err, FERRY_E_FORMAT,
                      "%s: the checkpoint's headers have over %d %s in all, which is the limit",
                      t->range->file->path, limit, things);
}

ferry_status ferry_json_count_header(ferry_json_counts *total, const ferry_json_range *header,
                                     ferry_error *err)
{
    tally t = {.range = header, .err = err};
    FERRY_TRY(add(&t, &total->bytes, header->bytes, FERRY_MAX_TOTAL_BYTES, "bytes"));
    FERRY_TRY(take(&t));
    FERRY_TRY(add(&t, &total->tensors, t.found.tensors, FERRY_MAX_TENSORS, "tensors"));
    FERRY_TRY(add(&t, &total->metadata_items, t.found.metadata_items, FERRY_MAX_METADATA_ITEMS,
                  "metadata items"));
    return add(&t, &total->values, t.found.values, FERRY_MAX_TOTAL_VALUES, "keys and values");
}

ferry_status ferry_json_check_index(const ferry_json_range *index,
                                    const ferry_shard_visitor *visitor, ferry_error *err)
{
    return take(&(tally){.range = index, .is_index = true, .visitor = visitor, .err = err});
}
