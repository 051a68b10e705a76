#include "formats/zip.h"

#include <minizip/unzip.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/reader.h"

enum {
    /* minizip searches this much backwards, in small steps. Most directories are in it too. */
    TAIL_BYTES = 128 << 10,
    /* This many local headers are read at the same time, each with the start of its data. */
    BATCH = 1024,
    PIECE_BYTES = 1024,
    ENCRYPTED_FLAG = 1,
    /* The most that deflate can make of one byte: a match of 258 takes two bits. */
    LARGEST_RATIO = 1032,
};

/* What minizip reads through. */
typedef struct stream {
    ferry_reader reader;
    ferry_file_range piece; /* bytes that were read beforehand */
    bool is_probing;        /* a seek then only notes its target, and fails */
    uint64_t probed;
    ferry_status status; /* of the first read that failed */
    ferry_error *err;
} stream;

static voidpf open_stream(voidpf opaque, const void *name, int mode)
{
    (void)name;
    (void)mode;
    return opaque;
}

static uLong read_stream(voidpf opaque, voidpf handle, void *memory, uLong bytes)
{
    (void)handle;
    stream *s = opaque;
    const uint64_t skipped = s->reader.at - s->piece.offset;
    const uint64_t size = s->reader.file->size;
    const char *data = NULL;
    if (skipped < s->piece.bytes && bytes <= s->piece.bytes - skipped) {
        data = (const char *)s->piece.memory + skipped;
        s->reader.at += bytes;
    } else if (s->status == FERRY_OK && s->reader.at <= size && bytes <= size - s->reader.at) {
        s->status = ferry_reader_take(&s->reader, bytes, &data, s->err);
    }
    if (data == NULL)
        return 0;
    memcpy(memory, data, bytes);
    return bytes;
}

static ZPOS64_T tell_stream(voidpf opaque, voidpf handle)
{
    (void)handle;
    return ((const stream *)opaque)->reader.at;
}

static long seek_stream(voidpf opaque, voidpf handle, ZPOS64_T offset, int origin)
{
    (void)handle;
    stream *s = opaque;
    if (origin != ZLIB_FILEFUNC_SEEK_SET)
        offset += origin == ZLIB_FILEFUNC_SEEK_CUR ? s->reader.at : s->reader.file->size;
    *(s->is_probing ? &s->probed : &s->reader.at) = offset;
    return s->is_probing ? -1 : 0;
}

/* minizip asks after a short read, which it would otherwise fill with zeros. */
static int has_failed(voidpf opaque, voidpf handle)
{
    (void)opaque;
    (void)handle;
    return true;
}

static int close_stream(voidpf opaque, voidpf handle)
{
    (void)opaque;
    (void)handle;
    return 0;
}

/* Turns a result of minizip's into a status. */
static ferry_status check(const stream *s, int result, const char *part)
{
    if (s->status != FERRY_OK || result == UNZ_OK)
        return s->status;
    if (result == UNZ_INTERNALERROR)
        return ferry_fail(s->err, FERRY_E_NOMEM, "out of host memory while reading a zip archive");
    return ferry_fail(s->err, FERRY_E_FORMAT, "the zip archive is cut short or damaged, in %s",
                      part);
}

/* ---- The central directory ---- */

static ferry_status check_member(const unz_file_info64 *info, uint64_t file_bytes, ferry_error *err)
{
    const bool is_deflated = info->compression_method == Z_DEFLATED;
    if (info->flag & ENCRYPTED_FLAG)
        return ferry_fail(err, FERRY_E_UNSUPPORTED, "it is encrypted");
    if (!is_deflated && info->compression_method != 0)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "its compression method is %lu, and only deflate can be read",
                          info->compression_method);
    if (info->compressed_size > file_bytes ||
        (is_deflated ? info->uncompressed_size / LARGEST_RATIO > info->compressed_size
                     : info->uncompressed_size != info->compressed_size))
        return ferry_fail(
            err, FERRY_E_FORMAT, "it claims to hold %llu bytes in %llu, which cannot be",
            (unsigned long long)info->uncompressed_size, (unsigned long long)info->compressed_size);
    return FERRY_OK;
}

/* Adds minizip's current member, with the offset of its local header in place of its data's. */
static ferry_status add_member(ferry_zip *zip, unzFile archive, stream *s,
                               ferry_header_counts *total)
{
    ferry_error *err = s->err;
    unz_file_info64 info;
    char name[FERRY_MAX_NAME_BYTES + 1];
    FERRY_TRY(check(s,
                    unzGetCurrentFileInfo64(archive, &info, name, sizeof(name), NULL, 0, NULL, 0),
                    "its directory"));
    if (info.size_filename > FERRY_MAX_NAME_BYTES)
        return ferry_refuse_past_limit("a member's name", FERRY_MAX_NAME_BYTES, "bytes", err);
    const uint64_t record_bytes = info.size_filename + info.size_file_extra;
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.bytes = record_bytes}, err));
    const ferry_status status = check_member(&info, zip->file->size, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "member \"%s\"", ferry_shorten(name).text);
        return status;
    }

    /* minizip tells where a local header is only by seeking to it. */
    s->is_probing = true;
    unzOpenCurrentFile2(archive, NULL, NULL, true);
    s->is_probing = false;
    if (s->probed >= zip->file->size)
        return check(s, UNZ_BADZIPFILE, "its directory");

    FERRY_TRY(FERRY_RESERVE(zip->members, zip->capacity, zip->count + 1, err));
    ferry_zip_member *member = &zip->members[zip->count++];
    *member = (ferry_zip_member){.name = ferry_format(err, "%s", name),
                                 .data = {.offset = s->probed,
                                          .stored_bytes = info.compressed_size,
                                          .bytes = info.uncompressed_size,
                                          .crc = (uint32_t)info.crc},
                                 .is_deflated = info.compression_method == Z_DEFLATED};
    return member->name != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* ---- The local headers, which tell where the data starts ---- */

typedef struct batch {
    size_t count;
    unz64_file_pos positions[BATCH];
    ferry_file_range pieces[BATCH]; /* of each member */
    ferry_file_range reads[BATCH];  /* the same, with those that touch joined */
    char memory[BATCH * PIECE_BYTES];
} batch;

static ferry_status read_pieces(const ferry_file *file, const ferry_zip_member *members, batch *b,
                                ferry_error *err)
{
    ferry_file_range *last = NULL;
    for (size_t i = 0; i < b->count; i++) {
        const uint64_t offset = members[i].data.offset;
        const size_t bytes = ferry_min(PIECE_BYTES, file->size - offset);
        if (last == NULL || offset < last->offset || offset > last->offset + last->bytes) {
            last = last != NULL ? last + 1 : b->reads;
            *last = (ferry_file_range){.offset = offset, .memory = b->memory + i * PIECE_BYTES};
        }
        last->bytes = ferry_max(last->bytes, offset + bytes - last->offset);
        b->pieces[i] = (ferry_file_range){.offset = offset,
                                          .memory = (char *)last->memory + (offset - last->offset),
                                          .bytes = bytes};
    }
    return ferry_file_read_many(file, b->reads, last != NULL ? (size_t)(last - b->reads) + 1 : 0,
                                err);
}

static void keep_head(ferry_zip_member *member, const ferry_file_range *piece)
{
    const uint64_t skipped = ferry_min(member->data.offset - piece->offset, piece->bytes);
    const char *stored = (const char *)piece->memory + skipped;
    const size_t stored_bytes = ferry_min(piece->bytes - skipped, member->data.stored_bytes);
    const size_t room = ferry_min(sizeof(member->head), member->data.bytes);
    if (member->is_deflated) {
        member->head_bytes = ferry_inflate_start(stored, stored_bytes, member->head, room);
    } else {
        member->head_bytes = ferry_min(stored_bytes, room);
        memcpy(member->head, stored, member->head_bytes);
    }
}

/* It goes through the last members in order, and so leaves minizip's current member as it was. */
static ferry_status find_data(ferry_zip *zip, unzFile archive, stream *s, batch *b)
{
    ferry_zip_member *members = zip->members + zip->count - b->count;
    FERRY_TRY(read_pieces(zip->file, members, b, s->err));
    for (size_t i = 0; i < b->count; i++) {
        FERRY_TRY(check(s, unzGoToFilePos64(archive, &b->positions[i]), "its directory"));
        s->piece = b->pieces[i];
        FERRY_TRY(check(s, unzOpenCurrentFile2(archive, NULL, NULL, true), "a member's header"));
        s->piece = (ferry_file_range){0};
        members[i].data.offset = unzGetCurrentFileZStreamPos64(archive);
        unzCloseCurrentFile(archive);
        keep_head(&members[i], &b->pieces[i]);
    }
    b->count = 0;
    return FERRY_OK;
}

static ferry_status read_members(ferry_zip *zip, unzFile archive, stream *s, batch *b,
                                 ferry_header_counts *total)
{
    unz_global_info64 info;
    FERRY_TRY(check(s, unzGetGlobalInfo64(archive, &info), "its directory"));
    if (info.number_entry > FERRY_MAX_HEADER_TENSORS)
        return ferry_refuse_past_limit("the zip archive", FERRY_MAX_HEADER_TENSORS, "members",
                                       s->err);
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.values = info.number_entry}, s->err));
    b->count = 0;
    for (uint64_t i = 0; i < info.number_entry; i++) {
        FERRY_TRY(check(s, i == 0 ? unzGoToFirstFile(archive) : unzGoToNextFile(archive),
                        "its directory"));
        FERRY_TRY(add_member(zip, archive, s, total));
        unzGetFilePos64(archive, &b->positions[b->count++]);
        if (b->count == BATCH || i + 1 == info.number_entry)
            FERRY_TRY(find_data(zip, archive, s, b));
    }
    return FERRY_OK;
}

static ferry_status read_archive(ferry_zip *zip, stream *s, batch *b, ferry_header_counts *total)
{
    const size_t tail_bytes = ferry_min(zip->file->size, TAIL_BYTES);
    s->reader.at = zip->file->size - tail_bytes;
    FERRY_TRY(ferry_reader_fill(&s->reader, tail_bytes, s->err));
    zlib_filefunc64_def calls = {.zopen64_file = open_stream,
                                 .zread_file = read_stream,
                                 .ztell64_file = tell_stream,
                                 .zseek64_file = seek_stream,
                                 .zclose_file = close_stream,
                                 .zerror_file = has_failed,
                                 .opaque = s};
    unzFile archive = unzOpen2_64("", &calls);
    if (archive == NULL)
        return check(s, UNZ_BADZIPFILE, "the directory at its end");
    const ferry_status status = read_members(zip, archive, s, b, total);
    unzClose(archive);
    return status;
}

static int compare_offsets(const void *left, const void *right)
{
    const uint64_t a = ((const ferry_zip_member *)left)->data.offset;
    const uint64_t b = ((const ferry_zip_member *)right)->data.offset;
    return (a > b) - (a < b);
}

/* Members that overlap are how a small archive inflates to far more than deflate alone allows. */
static ferry_status index_members(ferry_zip *zip, ferry_error *err)
{
    if (zip->count > 0)
        qsort(zip->members, zip->count, sizeof(*zip->members), compare_offsets);
    for (size_t i = 0; i < zip->count; i++) {
        const ferry_zip_member *member = &zip->members[i];
        const bool is_last = i + 1 == zip->count;
        const char *fault = NULL;
        if (member->data.offset + member->data.stored_bytes >
            (is_last ? zip->file->size : member[1].data.offset))
            fault = is_last ? "is cut short" : "overlaps the next";
        else if (ferry_zip_find(zip, member->name) != NULL)
            fault = "occurs twice";
        if (fault != NULL)
            return ferry_fail(err, FERRY_E_FORMAT, "member \"%s\" %s",
                              ferry_shorten(member->name).text, fault);
        FERRY_TRY(ferry_json_put(&zip->indexes, member->name, json_integer((json_int_t)i), err));
    }
    return FERRY_OK;
}

ferry_status ferry_zip_open(ferry_zip *zip, ferry_file *file, ferry_header_counts *total,
                            ferry_error *err)
{
    *zip = (ferry_zip){.file = file};
    batch *b = ferry_malloc(1, sizeof(*b), err);
    if (b == NULL)
        return FERRY_E_NOMEM;
    stream s = {.reader = {.file = file}, .err = err};
    const ferry_status status = read_archive(zip, &s, b, total);
    ferry_reader_free(&s.reader);
    ferry_free(b);
    return status == FERRY_OK ? index_members(zip, err) : status;
}

ferry_zip_member *ferry_zip_find(const ferry_zip *zip, const char *name)
{
    const json_t *index = json_object_get(zip->indexes, name);
    return index != NULL ? &zip->members[json_integer_value(index)] : NULL;
}

ferry_status ferry_zip_locate(ferry_zip *zip, ferry_zip_member *member, ferry_entry_list *list,
                              ferry_span *span, ferry_error *err)
{
    if (member->is_deflated && member->inflated == NULL) {
        if (zip->inflater == NULL)
            FERRY_TRY(ferry_inflater_create(zip->file, &zip->inflater, err));
        ferry_file *inflated = NULL;
        FERRY_TRY(ferry_inflater_open(zip->inflater, &member->data, &inflated, err));
        FERRY_TRY(ferry_list_keep_file(list, inflated, err));
        member->inflated = inflated;
    }
    *span = (ferry_span){.derived = member->inflated,
                         .offset = member->is_deflated ? 0 : member->data.offset,
                         .bytes = member->data.bytes};
    return FERRY_OK;
}

void ferry_zip_close(ferry_zip *zip)
{
    for (size_t i = 0; i < zip->count; i++)
        ferry_free(zip->members[i].name);
    ferry_free(zip->members);
    json_decref(zip->indexes);
    ferry_inflater_release(zip->inflater);
}
