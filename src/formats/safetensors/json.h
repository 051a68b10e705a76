/* The bytes of one file of a checkpoint, on disk or in memory, and parsing JSON out of them. */
#ifndef FERRY_FORMATS_SAFETENSORS_JSON_H
#define FERRY_FORMATS_SAFETENSORS_JSON_H

#include <jansson.h>

#include "io/file.h"

typedef struct ferry_source {
    ferry_file *file; /* or else `memory` */
    const char *memory;
    uint64_t bytes;
    const char *name; /* for messages */
} ferry_source;

/* A range of a source that should hold one JSON object. */
typedef struct ferry_json_range {
    const ferry_source *source;
    uint64_t offset;
    uint64_t bytes;
    const char *what; /* for messages, such as "the header" */
} ferry_json_range;

static inline ferry_source ferry_file_source(ferry_file *file)
{
    return (ferry_source){.file = file, .bytes = file->size, .name = file->path};
}

/* The range must be inside the source. */
ferry_status ferry_source_read(const ferry_source *source, uint64_t offset, void *memory,
                               size_t bytes, ferry_error *err);

/* No key may occur twice. Its counts comes first: nothing here bounds the time or the memory. */
ferry_status ferry_json_parse(const ferry_json_range *range, json_t **object, ferry_error *err);

/* The same for a text from Python's json module, whose NaN and Infinity are read as 0. */
ferry_status ferry_range_parse_python(const ferry_json_range *range, json_t **object,
                                      ferry_error *err);

typedef struct ferry_short_name {
    char text[200];
} ferry_short_name;

/* A name from a file, cut short so that a message still has room for its cause. */
ferry_short_name ferry_shorten(const char *name);

#endif
