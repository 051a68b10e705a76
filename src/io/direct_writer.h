/*
 * Writing a new file around the page cache, in any order and from any number of threads.
 *
 * A direct write must cover whole pages, but tensors start anywhere. So each thread gathers its
 * bytes in an aligned buffer, and leaves those of a page that it shares in a partial_page. Whoever
 * completes the partial_page writes that page along with its own.
 */
#ifndef FERRY_IO_DIRECT_WRITER_H
#define FERRY_IO_DIRECT_WRITER_H

#include "io/file.h"

/* Every byte of the file must then be written exactly once. A no-op without direct writes. */
ferry_status ferry_direct_begin(ferry_file *file, ferry_error *err);

/* After the last writer, and before closing: writes the last page if `status` is OK, and ends. */
ferry_status ferry_direct_end(ferry_file *file, ferry_status status, ferry_error *err);

/* One thread's writes to any file. Set `file`, and leave the rest zero. */
typedef struct ferry_writer {
    const ferry_file *file;
    char *buffer;   /* it starts at the page that `begin` is in */
    uint64_t begin; /* of the bytes gathered there */
    uint64_t end;
} ferry_writer;

ferry_status ferry_writer_put(ferry_writer *writer, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err);

/* Writes what is gathered if `status` is OK, and gives up the buffer. */
ferry_status ferry_writer_finish(ferry_writer *writer, ferry_status status, ferry_error *err);

#endif
