/* Parsing JSON out of a file, and using jansson's objects as tables of names. */
#ifndef FERRY_FORMATS_JSON_H
#define FERRY_FORMATS_JSON_H

#include <jansson.h>

#include "io/file.h"

/* A range of a file that should hold one JSON object. */
typedef struct ferry_json_range {
    const ferry_file *file;
    uint64_t offset;
    uint64_t bytes;
    const char *what; /* for messages, such as "the header" */
} ferry_json_range;

/* Refuses a repeated key. Time and memory are unbounded, so check with limits.h first. */
ferry_status ferry_json_parse(const ferry_json_range *range, json_t **object, ferry_error *err);

/* The same for a text from Python's json module, whose NaN and Infinity are read as 0. */
ferry_status ferry_json_parse_python(const ferry_json_range *range, json_t **object,
                                     ferry_error *err);

/*
 * Sets `key`, which need not be UTF-8, in `*object`, which is created if it is NULL. It takes over
 * `value`, also after a failure. A `value` of NULL counts as a lack of memory.
 */
ferry_status ferry_json_put(json_t **object, const char *key, json_t *value, ferry_error *err);

/* Whether the bytes are UTF-8 with no NUL. */
bool ferry_is_text(const char *text, size_t bytes);

typedef struct ferry_short_name {
    char text[200];
} ferry_short_name;

/*
 * A name from a file, cut short so that a message still has room for its cause. If it is not UTF-8,
 * each byte that is not ASCII becomes a question mark.
 */
ferry_short_name ferry_shorten(const char *name);

#endif
