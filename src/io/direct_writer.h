/*
 * Writing a new file around the page cache, in any order and from any number of threads.
 *
 * A direct write must cover whole pages, but tensors start anywhere. So each thread gathers its
 * bytes in an aligned buffer. If it has only a part of a page, it leaves that part in a shared
 * list. The thread that adds the last part of such a page writes the page along with its own.
 */
#ifndef FERRY_IO_DIRECT_WRITER_H
#define FERRY_IO_DIRECT_WRITER_H

#include "io/file.h"

/*
 * Every byte of the file, which is a local one, must then be written exactly once. It does nothing
 * if the file system has no direct writes.
 */
ferry_status ferry_direct_writes_begin(ferry_file *file, ferry_error *err);

/* Call it after the last writer and before closing. If `status` is OK, it writes the last page. */
ferry_status ferry_direct_writes_end(ferry_file *file, ferry_status status, ferry_error *err);

/* One thread's writes to any file. Set `file`, and leave the rest zero. */
typedef struct ferry_writer {
    const ferry_file *file;
    char *buffer;   /* mirrors the file from the start of the page that `begin` is in */
    uint64_t begin; /* the range of the file that is gathered in the buffer */
    uint64_t end;
} ferry_writer;

ferry_status ferry_writer_put(ferry_writer *writer, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err);

/* Writes what is gathered if `status` is OK, and gives up the buffer. */
ferry_status ferry_writer_finish(ferry_writer *writer, ferry_status status, ferry_error *err);

#endif
