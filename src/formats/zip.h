/* The members of a zip archive, and where their bytes are. */
#ifndef FERRY_FORMATS_ZIP_H
#define FERRY_FORMATS_ZIP_H

#include "formats/entry_list.h"
#include "formats/inflated_file.h"

enum {
    FERRY_ZIP_HEAD_BYTES = 192 /* room for a usual npy header */
};

typedef struct ferry_zip_member {
    char *name;
    ferry_deflated data; /* if the member is stored, both its sizes are the same */
    bool is_deflated;
    ferry_file *inflated; /* once it has been asked for; the list holds it */
    /* Its first bytes, which come with its header and so save a read. There may be fewer. */
    char head[FERRY_ZIP_HEAD_BYTES];
    size_t head_bytes;
} ferry_zip_member;

/* Zero is empty. */
typedef struct ferry_zip {
    ferry_file *file;
    ferry_zip_member *members; /* in the order of their data; empty ones have the offset 0 */
    size_t count;
    size_t capacity;
    json_t *indexes;          /* each member's index, by name */
    ferry_inflater *inflater; /* NULL until a deflated member is asked for */
} ferry_zip;

/* Messages do not name the file. The caller closes `zip`, also after a failure. */
ferry_status ferry_zip_open(ferry_zip *zip, ferry_file *file, ferry_header_counts *total,
                            ferry_error *err);

/* NULL if there is no such member. */
ferry_zip_member *ferry_zip_find(const ferry_zip *zip, const char *name);

/* Gives the member's bytes, inflated by a file that `list` keeps if they are deflated. */
ferry_status ferry_zip_locate(ferry_zip *zip, ferry_zip_member *member, ferry_entry_list *list,
                              ferry_span *span, ferry_error *err);

void ferry_zip_close(ferry_zip *zip);

#endif
