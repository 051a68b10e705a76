/* A file format is a table of functions that list the tensors in a file. */
#ifndef FERRY_FORMATS_FORMAT_H
#define FERRY_FORMATS_FORMAT_H

#include <tensorferry/metadata.h>

#include "formats/entry_list.h"

enum {
    FERRY_SNIFF_BYTES = 256
};

typedef struct ferry_file_format {
    /* Whether a file is in this format, given its first FERRY_SNIFF_BYTES, padded with zeros. */
    bool (*sniff)(const char *head);
    /*
     * Optional, for a header that is much quicker to count than to parse. Adds it to the
     * checkpoint's counts, and fails past a limit. Every shard is surveyed before any is listed.
     */
    ferry_status (*survey)(const ferry_file *file, ferry_header_counts *total, ferry_error *err);
    /*
     * Checks the header in full, and that every tensor lies inside the file. Without a survey, it
     * adds to `total` as it goes. `list` starts empty; the caller frees it, also after a failure.
     */
    ferry_status (*list)(ferry_file *file, ferry_header_counts *total, ferry_entry_list *list,
                         ferry_error *err);
    /* Optional, for typed metadata. `key` is in the list's metadata. One allocation holds it all.
     */
    ferry_status (*read_value)(const ferry_file *file, const ferry_entry_list *list,
                               const char *key, ferry_value **value, ferry_error *err);
} ferry_file_format;

extern const ferry_file_format ferry_archive, ferry_gguf, ferry_npy, ferry_pytorch_legacy,
    ferry_safetensors;

/* What the first bytes of a file say about it. */
typedef struct ferry_sniffed {
    const ferry_file_format *format; /* NULL if no format claims the file */
    const char *kind;                /* else what the file is, such as "an HTML page"; or NULL */
    bool is_json;
    size_t bom_bytes; /* of the UTF-8 byte order mark that it starts with, if any */
} ferry_sniffed;

ferry_status ferry_sniff(const ferry_file *file, ferry_sniffed *sniffed, ferry_error *err);

/* The format to read the file with. Fails if the file is of a known kind that has no format. */
ferry_status ferry_file_format_find(const ferry_file *file, const ferry_file_format **format,
                                    ferry_error *err);

#endif
