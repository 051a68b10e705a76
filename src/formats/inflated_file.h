/* Deflated members of an archive as files that can be read at any offset, in bounded memory. */
#ifndef FERRY_FORMATS_INFLATED_FILE_H
#define FERRY_FORMATS_INFLATED_FILE_H

#include "io/file.h"

typedef struct ferry_deflated {
    uint64_t offset; /* in the archive */
    uint64_t stored_bytes;
    uint64_t bytes;
    uint32_t crc;
} ferry_deflated;

/* What the members of one archive share, so that the memory does not grow with their number. */
typedef struct ferry_inflater ferry_inflater;

ferry_status ferry_inflater_create(ferry_file *archive, ferry_inflater **inflater,
                                   ferry_error *err);

/* The inflater lasts until its files are closed too. It may be NULL. */
void ferry_inflater_release(ferry_inflater *inflater);

/* A read that reaches the file's end also checks its size and CRC, and fails with FERRY_E_FORMAT.
 */
ferry_status ferry_inflater_open(ferry_inflater *inflater, const ferry_deflated *member,
                                 ferry_file **file, ferry_error *err);

/* Inflates as much as it can from the start of a stream, and gives the number of bytes. */
size_t ferry_inflate_start(const char *stored, size_t stored_bytes, char *memory, size_t room);

#endif
