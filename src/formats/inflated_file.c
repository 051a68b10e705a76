/*
 * A deflate stream can only be read forwards, but the engine's threads read ranges slightly out of
 * order. So copies of zlib's state are kept as points to resume from: one at each MiB, and one
 * where each read ended. The least recently used point makes room for a new one.
 */
#include "formats/inflated_file.h"

#define ZLIB_CONST
#include <pthread.h>
#include <zlib.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/numbers.h"
#include "formats/derived_file.h"
#include "formats/reader.h"

enum {
    POINT_SPACING = 1 << 20,
    POINTS = 512, /* of 40 kB each */
    DISCARD_BYTES = 64 << 10,
    FIRST_READ_BYTES = 256 << 10,
    READ_BYTES = 4 << 20,
};

/* It must not be moved, since zlib's state points back to `stream`. */
typedef struct point {
    z_stream stream;
    uint64_t member; /* its offset in the archive */
    uint64_t stored_at;
    uint64_t at;
    uint32_t crc;
    uint64_t last_use; /* 0 if the point is vacant */
} point;

struct ferry_inflater {
    atomic_size_t references;
    ferry_parent archive;
    ferry_source source;    /* of its files */
    atomic_uint reads;      /* that hold the lock or wait for it */
    atomic_uint fork_count; /* of the process that they are in */
    pthread_mutex_t lock;   /* guards all that follows, for the whole of a read */
    ferry_reader reader;
    uint64_t uses;
    size_t point_count;
    point points[POINTS];
    unsigned char discarded[DISCARD_BYTES];
};

typedef struct inflated_file {
    ferry_file file;
    ferry_inflater *inflater;
    ferry_deflated member;
} inflated_file;

static voidpf allocate(voidpf opaque, uInt count, uInt size)
{
    (void)opaque;
    return ferry_malloc(count, size, NULL);
}

static void release(voidpf opaque, voidpf memory)
{
    (void)opaque;
    ferry_free(memory);
}

static bool begin_stream(z_stream *stream)
{
    *stream = (z_stream){.zalloc = allocate, .zfree = release};
    return inflateInit2(stream, -MAX_WBITS) == Z_OK;
}

size_t ferry_inflate_start(const char *stored, size_t stored_bytes, char *memory, size_t room)
{
    z_stream stream;
    if (!begin_stream(&stream))
        return 0;
    stream.next_in = (const Bytef *)stored;
    stream.avail_in = (uInt)stored_bytes;
    stream.next_out = (Bytef *)memory;
    stream.avail_out = (uInt)room;
    inflate(&stream, Z_SYNC_FLUSH);
    inflateEnd(&stream);
    return room - stream.avail_out;
}

/* ---- Points ---- */

static bool copy_point(point *to, point *from)
{
    *to = *from;
    if (inflateCopy(&to->stream, &from->stream) == Z_OK)
        return true;
    to->last_use = 0;
    return false;
}

static void vacate(point *p)
{
    if (p->last_use != 0)
        inflateEnd(&p->stream);
    p->last_use = 0;
}

/* The member's last point that is not past `at`, or NULL. */
static point *find_point(ferry_inflater *in, uint64_t member, uint64_t at)
{
    point *best = NULL;
    for (point *p = in->points; p < in->points + in->point_count; p++) {
        if (p->last_use != 0 && p->member == member && p->at <= at &&
            (best == NULL || p->at > best->at))
            best = p;
    }
    return best;
}

/* A point only saves time, so a lack of memory for one is no failure. */
static void keep_point(ferry_inflater *in, point *cursor)
{
    point *oldest = in->points;
    for (point *p = in->points; p < in->points + in->point_count; p++)
        oldest = p->last_use < oldest->last_use ? p : oldest;
    if (in->point_count < POINTS && (in->point_count == 0 || oldest->last_use != 0))
        oldest = &in->points[in->point_count++];
    vacate(oldest);
    cursor->last_use = ++in->uses;
    copy_point(oldest, cursor);
}

/* ---- Reading ---- */

static ferry_status refuse(const inflated_file *f, const char *fault, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_FORMAT,
                      "%s: the deflated member at byte %" PRIu64 " is damaged: %s", f->file.path,
                      f->member.offset, fault);
}

static ferry_status refuse_for_memory(const inflated_file *f, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while inflating %s", f->file.path);
}

/* Fills `memory`, unless the stream ends first. */
static ferry_status inflate_some(const inflated_file *f, point *cursor, unsigned char *memory,
                                 size_t bytes, ferry_error *err)
{
    ferry_reader *reader = &f->inflater->reader;
    z_stream *stream = &cursor->stream;
    stream->next_out = memory;
    stream->avail_out = (uInt)bytes;
    for (int result = Z_OK; stream->avail_out > 0 && result != Z_STREAM_END;) {
        const uint64_t left = f->member.stored_bytes - cursor->stored_at;
        reader->at = f->member.offset + cursor->stored_at;
        const uint64_t offered = ferry_min(left, ferry_max(ferry_reader_buffered(reader), 1));
        const char *stored = NULL;
        FERRY_TRY(ferry_reader_take(reader, offered, &stored, err));
        stream->next_in = (const Bytef *)stored;
        stream->avail_in = (uInt)offered;
        result = inflate(stream, Z_NO_FLUSH);
        cursor->stored_at += offered - stream->avail_in;
        if (result == Z_MEM_ERROR)
            return refuse_for_memory(f, err);
        if (result != Z_OK && result != Z_STREAM_END)
            return refuse(f, stream->msg != NULL ? stream->msg : "it is cut short", err);
    }
    const size_t made = bytes - stream->avail_out;
    cursor->crc = (uint32_t)crc32(cursor->crc, memory, (uInt)made);
    cursor->at += made;
    return FERRY_OK;
}

/* Inflates up to the offset `end`. With `memory` NULL, it keeps none of the bytes. */
static ferry_status advance(const inflated_file *f, point *cursor, uint64_t end,
                            unsigned char *memory, ferry_error *err)
{
    ferry_inflater *in = f->inflater;
    for (const uint64_t start = cursor->at; cursor->at < end;) {
        const uint64_t spacing = memory != NULL ? POINT_SPACING : DISCARD_BYTES;
        const uint64_t stop = ferry_min(end, ferry_align_up(cursor->at + 1, spacing));
        unsigned char *to = memory != NULL ? memory + (cursor->at - start) : in->discarded;
        FERRY_TRY(inflate_some(f, cursor, to, stop - cursor->at, err));
        if (cursor->at < stop)
            return refuse(f, "it is shorter than the archive says", err);
        if (stop % POINT_SPACING != 0)
            continue;
        const point *known = find_point(in, cursor->member, stop);
        if (known == NULL || known->at != stop)
            keep_point(in, cursor);
    }
    return FERRY_OK;
}

static ferry_status check_end(const inflated_file *f, point *cursor, ferry_error *err)
{
    FERRY_TRY(inflate_some(f, cursor, f->inflater->discarded, 1, err));
    if (cursor->at != f->member.bytes)
        return refuse(f, "it is longer than the archive says", err);
    return cursor->crc == f->member.crc ? FERRY_OK : refuse(f, "its CRC is wrong", err);
}

static ferry_status read_locked(const inflated_file *f, uint64_t offset, void *memory, size_t bytes,
                                ferry_error *err)
{
    ferry_inflater *in = f->inflater;
    point cursor = {.member = f->member.offset};
    point *from = find_point(in, cursor.member, offset);
    if (from != NULL ? !copy_point(&cursor, from) : !begin_stream(&cursor.stream))
        return refuse_for_memory(f, err);
    if (from != NULL)
        from->last_use = ++in->uses;
    if (from != NULL && from->at % POINT_SPACING != 0)
        vacate(from); /* the point at the end of this read replaces it */

    ferry_status status = advance(f, &cursor, offset, NULL, err);
    if (status == FERRY_OK)
        status = advance(f, &cursor, offset + bytes, memory, err);
    if (status == FERRY_OK && cursor.at == f->member.bytes)
        status = check_end(f, &cursor, err);
    else if (status == FERRY_OK && cursor.at % POINT_SPACING != 0)
        keep_point(in, &cursor);
    inflateEnd(&cursor.stream);
    return status;
}

static ferry_status read_inflated(const ferry_file *file, uint64_t offset, void *memory,
                                  size_t bytes, ferry_error *err)
{
    const inflated_file *f = (const inflated_file *)file;
    ferry_inflater *in = f->inflater;
    if (in->reads > 0) /* a read that a fork left behind would hold the lock for ever */
        FERRY_TRY(ferry_fork_check(in->fork_count, "deflated file that is being read", err));
    in->fork_count = ferry_fork_count();
    in->reads++;
    pthread_mutex_lock(&in->lock);
    const ferry_status status = read_locked(f, offset, memory, bytes, err);
    pthread_mutex_unlock(&in->lock);
    in->reads--;
    return status;
}

/* Inflating is as slow as a disk, and must not hold up the copiers. */
static bool is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    (void)file;
    (void)offset;
    (void)bytes;
    return false;
}

static void destroy(ferry_file *file)
{
    ferry_inflater_release(((inflated_file *)file)->inflater);
    ferry_free(file);
}

ferry_status ferry_inflater_create(ferry_file *archive, ferry_inflater **inflater, ferry_error *err)
{
    ferry_inflater *in = ferry_calloc(1, sizeof(*in), err);
    if (in == NULL)
        return FERRY_E_NOMEM;
    atomic_init(&in->references, 1);
    ferry_parent_hold(&in->archive, archive);
    /* Skipping a gap costs as much as reading it, and reads are served one at a time. */
    in->source = (ferry_source){.destroy = destroy,
                                .read = read_inflated,
                                .is_derived = true,
                                .is_cached = is_cached,
                                .cold_read_bytes = READ_BYTES,
                                .cold_gap_bytes = POINT_SPACING,
                                .depth = ferry_file_is_remote(archive) ? 1 : 0};
    pthread_mutex_init(&in->lock, NULL);
    in->reader = (ferry_reader){.file = in->archive.file, .first_bytes = FIRST_READ_BYTES};
    *inflater = in;
    return FERRY_OK;
}

void ferry_inflater_release(ferry_inflater *inflater)
{
    if (inflater == NULL || atomic_fetch_sub(&inflater->references, 1) != 1)
        return;
    for (size_t i = 0; i < inflater->point_count; i++)
        vacate(&inflater->points[i]);
    ferry_reader_free(&inflater->reader);
    pthread_mutex_destroy(&inflater->lock);
    ferry_parent_release(&inflater->archive);
    ferry_free(inflater);
}

ferry_status ferry_inflater_open(ferry_inflater *inflater, const ferry_deflated *member,
                                 ferry_file **file, ferry_error *err)
{
    inflated_file *f = ferry_malloc(1, sizeof(*f), err);
    if (f == NULL)
        return FERRY_E_NOMEM;
    atomic_fetch_add(&inflater->references, 1);
    *f = (inflated_file){.file = {.source = &inflater->source,
                                  .references = 1,
                                  .path = inflater->archive.file->path,
                                  .size = member->bytes,
                                  .identity = {(uintptr_t)inflater, member->offset}},
                         .inflater = inflater,
                         .member = *member};
    *file = &f->file;
    return FERRY_OK;
}
