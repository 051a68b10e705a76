/* A file format is a table of functions that list the tensors in a file. */
#ifndef FERRY_FORMATS_FORMAT_H
#define FERRY_FORMATS_FORMAT_H

#include <tensorferry/view.h>

#include "formats/limits.h"

/* What one file holds. Zero is empty. */
typedef struct ferry_entry_list {
    ferry_entry *entries; /* in the order of their data; each view has an offset but no file yet */
    size_t count;
    void *storage;    /* one allocation, for the entries' names, shapes and strides */
    json_t *metadata; /* an object of strings, or NULL */
} ferry_entry_list;

enum {
    FERRY_SNIFF_BYTES = 256
};

typedef struct ferry_file_format {
    /* Whether a file is in this format, given its first FERRY_SNIFF_BYTES, padded with zeros. */
    bool (*sniff)(const char *head);
    /*
     * Adds the file's header to the checkpoint's counts, and fails past a limit. Every shard is
     * surveyed before any is listed, so that a checkpoint that is too large costs little time.
     */
    ferry_status (*survey)(const ferry_file *file, ferry_header_counts *total, ferry_error *err);
    /*
     * Checks the header in full, and that every tensor lies inside the file. `list` starts empty,
     * and the caller frees what it holds, also after a failure.
     */
    ferry_status (*list)(const ferry_file *file, ferry_entry_list *list, ferry_error *err);
} ferry_file_format;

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
