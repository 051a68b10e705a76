/* Parsing a file in small steps, with few and large reads: one read may be a network request. */
#ifndef FERRY_FORMATS_READER_H
#define FERRY_FORMATS_READER_H

#include <endian.h>
#include <string.h>

#include "io/file.h"

/* Set `file`, and any of the next two fields. The rest starts as zeros. */
typedef struct ferry_reader {
    const ferry_file *file;
    uint64_t at;        /* the offset of the next byte; it may be moved freely */
    size_t first_bytes; /* to read after a jump; 0 for a default. Later reads grow. */

    char *buffer;
    size_t capacity;
    uint64_t buffered_from;
    uint64_t buffered_to;
    size_t ahead_bytes; /* the size of the latest read */
} ferry_reader;

/* Whether reading the range would wait for a disk or a network. */
static inline bool ferry_file_is_slow(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    return file->source->is_cached != NULL && !file->source->is_cached(file, offset, bytes);
}

/* For ferry_reader_take(). */
ferry_status ferry_reader_fill(ferry_reader *reader, uint64_t bytes, ferry_error *err);

/* How many bytes the reader can give without a read. */
static inline uint64_t ferry_reader_buffered(const ferry_reader *reader)
{
    const bool is_inside = reader->at >= reader->buffered_from && reader->at < reader->buffered_to;
    return is_inside ? reader->buffered_to - reader->at : 0;
}

/*
 * Gives the next bytes, which last until the next call. The caller bounds their number. Past the
 * end of the file it fails with FERRY_E_FORMAT, in a message that does not name the file.
 */
static inline ferry_status ferry_reader_take(ferry_reader *reader, uint64_t bytes,
                                             const char **data, ferry_error *err)
{
    if (bytes > ferry_reader_buffered(reader))
        FERRY_TRY(ferry_reader_fill(reader, bytes, err));
    *data = bytes > 0 ? reader->buffer + (reader->at - reader->buffered_from) : "";
    reader->at += bytes;
    return FERRY_OK;
}

/* Reads a little-endian unsigned number of up to 8 bytes. */
static inline ferry_status ferry_reader_number(ferry_reader *reader, size_t bytes, uint64_t *number,
                                               ferry_error *err)
{
    const char *data = NULL;
    FERRY_TRY(ferry_reader_take(reader, bytes, &data, err));
    *number = 0;
    memcpy(number, data, bytes);
    *number = le64toh(*number);
    return FERRY_OK;
}

/* Fails as ferry_reader_take() does, and reads nothing. */
ferry_status ferry_reader_skip(ferry_reader *reader, uint64_t bytes, ferry_error *err);

void ferry_reader_free(ferry_reader *reader);

#endif
