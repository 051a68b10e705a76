/* The header of one safetensors file, checked in full. */
#ifndef FERRY_CHECKPOINT_HEADER_H
#define FERRY_CHECKPOINT_HEADER_H

#include <tensorferry/checkpoint.h>

#include "checkpoint/source.h"

#define FERRY_METADATA_KEY "__metadata__"

typedef struct ferry_header {
    ferry_entry *entries; /* in the order of their data */
    size_t count;
    void *storage;    /* of their shapes and names */
    json_t *metadata; /* strings by key; may be NULL */
} ferry_header;

/* The entries' views point to the source's file or memory, and hold no reference to it. */
ferry_status ferry_header_read(const ferry_source *source, ferry_header *header, ferry_error *err);

void ferry_header_free(ferry_header *header);

#endif
