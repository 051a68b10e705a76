/* The header of one safetensors file, checked in full. */
#ifndef FERRY_FORMATS_SAFETENSORS_HEADER_H
#define FERRY_FORMATS_SAFETENSORS_HEADER_H

#include <tensorferry/checkpoint.h>

#include "formats/safetensors/limits.h"

typedef struct ferry_header {
    ferry_entry *entries; /* in the order of their data */
    size_t count;
    void *storage;    /* of their shapes and names */
    json_t *metadata; /* strings by key; may be NULL */
} ferry_header;

/* Whether the file starts as a safetensors file does, which no JSON text can. */
bool ferry_header_is_present(const ferry_file *file);

/* Gives the length of the header's JSON, and adds it to the counts, without parsing it. */
ferry_status ferry_header_survey(const ferry_file *file, ferry_json_counts *counts,
                                 uint64_t *length, ferry_error *err);

/* The entries' views point to the file's file or memory, and hold no reference to it. */
ferry_status ferry_header_read(const ferry_file *file, uint64_t length, ferry_header *header,
                               ferry_error *err);

void ferry_header_free(ferry_header *header);

#endif
