#include "formats/reader.h"

#include "base/alloc.h"
#include "base/numbers.h"

enum {
    FIRST_BYTES = 64 << 10,
    GROWTH = 4,
    /* A cached file is read through a buffer that stays in the CPU's cache. */
    MOST_CACHED_BYTES = 256 << 10,
    MOST_SLOW_BYTES = 8 << 20,
};

static ferry_status check_room(const ferry_reader *reader, uint64_t bytes, ferry_error *err)
{
    const uint64_t size = reader->file->size;
    if (reader->at > size || bytes > size - reader->at)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "it is cut short: %" PRIu64 " bytes are needed at byte %" PRIu64
                          ", but it has %" PRIu64 " in all; download or copy the file again",
                          bytes, reader->at, size);
    return FERRY_OK;
}

/* Reads grow for as long as each starts near the one before. */
static size_t choose_ahead(const ferry_reader *reader)
{
    const size_t first = reader->first_bytes != 0 ? reader->first_bytes : FIRST_BYTES;
    if (reader->at + reader->ahead_bytes <= reader->buffered_from ||
        reader->at >= reader->buffered_to + reader->ahead_bytes)
        return first;
    const bool is_slow = ferry_file_is_slow(reader->file, reader->buffered_to, 1);
    const size_t most = is_slow ? MOST_SLOW_BYTES : MOST_CACHED_BYTES;
    return ferry_max(first, ferry_min(GROWTH * reader->ahead_bytes, most));
}

ferry_status ferry_reader_fill(ferry_reader *reader, uint64_t bytes, ferry_error *err)
{
    FERRY_TRY(check_room(reader, bytes, err));
    const size_t ahead = choose_ahead(reader);
    const size_t wanted = ferry_min(ferry_max(bytes, ahead), reader->file->size - reader->at);
    FERRY_TRY(FERRY_RESERVE(reader->buffer, reader->capacity, wanted, err));

    const size_t kept = ferry_reader_buffered(reader);
    if (kept > 0)
        memmove(reader->buffer, reader->buffer + (reader->at - reader->buffered_from), kept);
    reader->buffered_from = reader->at;
    reader->buffered_to = reader->at + kept;
    FERRY_TRY(ferry_file_read(reader->file, reader->buffered_to, reader->buffer + kept,
                              wanted - kept, err));
    reader->buffered_to = reader->at + wanted;
    reader->ahead_bytes = ahead;
    return FERRY_OK;
}

ferry_status ferry_reader_skip(ferry_reader *reader, uint64_t bytes, ferry_error *err)
{
    FERRY_TRY(check_room(reader, bytes, err));
    reader->at += bytes;
    return FERRY_OK;
}

void ferry_reader_free(ferry_reader *reader)
{
    ferry_free(reader->buffer);
}
