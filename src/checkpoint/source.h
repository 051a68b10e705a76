/* The bytes of one file of a checkpoint, on disk or in memory, and parsing JSON out of them. */
#ifndef FERRY_CHECKPOINT_SOURCE_H
#define FERRY_CHECKPOINT_SOURCE_H

#include <jansson.h>

#include "base/file.h"

enum {
    FERRY_MAX_JSON_BYTES = 100000000, /* the safetensors format's own limit */
    FERRY_MAX_JSON_VALUES = 1 << 22,  /* about half a million tensors */
};

typedef struct ferry_source {
    ferry_file *file; /* or else `memory` */
    const char *memory;
    uint64_t bytes;
    const char *name; /* for messages */
} ferry_source;

static inline ferry_source ferry_file_source(ferry_file *file)
{
    return (ferry_source){.file = file, .bytes = file->size, .name = file->path};
}

/* The range must be inside the source. */
ferry_status ferry_source_read(const ferry_source *source, uint64_t offset, void *memory,
                               size_t bytes, ferry_error *err);

/*
 * Parses a range that holds one JSON object with no key twice. It is streamed, so junk is refused
 * at its first bad byte. `what` names the range in messages.
 */
ferry_status ferry_source_parse(const ferry_source *source, uint64_t offset, uint64_t bytes,
                                const char *what, json_t **object, ferry_error *err);

#endif
