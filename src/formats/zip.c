/*
 * libzip parses the archive. It has no call that says where a member's header or data is, so those
 * offsets are taken from the reads that it asks for.
 */
#include "formats/zip.h"

#include <errno.h>
#include <stdlib.h>
#include <zip.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/reader.h"

#define LOCAL_HEADER_MAGIC "PK\x03\x04"

enum {
    /* libzip starts with half of this. Most directories are in the rest. */
    TAIL_BYTES = 128 << 10,
    /* This many local headers are read at the same time, each with the start of its data. */
    BATCH = 1024,
    PIECE_BYTES = 1024,
    /* The most that deflate can make of one byte: a match of 258 takes two bits. */
    LARGEST_RATIO = 1032,
};

/* What libzip reads through. */
typedef struct stream {
    ferry_reader reader;
    ferry_file_range piece; /* bytes that were read beforehand */
    uint64_t read_bytes;    /* outside the pieces */
    bool is_probing;        /* a seek then fails, once it has moved the reader */
    zip_error_t fault;
    ferry_status status; /* of the first read that failed */
    ferry_error *err;
} stream;

static zip_int64_t read_stream(stream *s, void *memory, uint64_t wanted)
{
    const uint64_t bytes = ferry_min(wanted, s->reader.file->size - s->reader.at);
    const uint64_t skipped = s->reader.at - s->piece.offset;
    const char *data = NULL;
    if (skipped < s->piece.bytes && bytes <= s->piece.bytes - skipped) {
        data = (const char *)s->piece.memory + skipped;
        s->reader.at += bytes;
    } else if (s->status == FERRY_OK) {
        s->read_bytes += bytes;
        if (s->read_bytes > FERRY_MAX_ZIP_DIRECTORY_BYTES)
            s->status = ferry_refuse_past_limit("the zip archive's directory",
                                                FERRY_MAX_ZIP_DIRECTORY_BYTES, "bytes", s->err);
        else
            s->status = ferry_reader_take(&s->reader, bytes, &data, s->err);
    }
    if (data == NULL)
        return -1;
    memcpy(memory, data, bytes);
    return (zip_int64_t)bytes;
}

static zip_int64_t serve(void *context, void *data, zip_uint64_t bytes, zip_source_cmd_t command)
{
    stream *s = context;
    const uint64_t size = s->reader.file->size;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_STAT:
        zip_stat_init(data);
        ((zip_stat_t *)data)->size = size;
        ((zip_stat_t *)data)->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_READ:
        return read_stream(s, data, bytes);
    case ZIP_SOURCE_SEEK: {
        const zip_int64_t to =
            zip_source_seek_compute_offset(s->reader.at, size, data, bytes, &s->fault);
        s->reader.at = to >= 0 ? (uint64_t)to : size;
        return to < 0 || s->is_probing ? -1 : 0;
    }
    case ZIP_SOURCE_TELL:
        return (zip_int64_t)s->reader.at;
    case ZIP_SOURCE_ERROR: /* libzip expects this of a seek to before a short file's start */
        zip_error_set(&s->fault, ZIP_ER_SEEK, EFBIG);
        return zip_error_to_data(&s->fault, data, bytes);
    default:
        return 0;
    }
}

/* Explains a failure of libzip's. `fault` may be NULL. */
static ferry_status refuse(const stream *s, const zip_error_t *fault, const char *part)
{
    FERRY_TRY(s->status);
    if (fault != NULL && zip_error_code_zip(fault) == ZIP_ER_MEMORY)
        return ferry_fail(s->err, FERRY_E_NOMEM, "out of host memory while reading a zip archive");
    return ferry_fail(s->err, FERRY_E_FORMAT, "the zip archive is cut short or damaged, in %s",
                      part);
}

/* ---- The central directory ---- */

static ferry_status check_member(const zip_stat_t *info, uint64_t file_bytes, ferry_error *err)
{
    const bool is_deflated = info->comp_method == ZIP_CM_DEFLATE;
    if (strlen(info->name) > FERRY_MAX_NAME_BYTES)
        return ferry_refuse_past_limit("its name", FERRY_MAX_NAME_BYTES, "bytes", err);
    if (info->encryption_method != ZIP_EM_NONE)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "it is encrypted: unpack it, and store it again without a password");
    if (!is_deflated && info->comp_method != ZIP_CM_STORE)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "its compression method is %d, and only deflate can be read",
                          info->comp_method);
    if (info->comp_size > file_bytes || (is_deflated ? info->size > info->comp_size * LARGEST_RATIO
                                                     : info->size != info->comp_size))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "it claims to hold %" PRIu64 " bytes in %" PRIu64 ", which cannot be",
                          info->size, info->comp_size);
    return FERRY_OK;
}

/* Adds the next member, with the offset of its local header in place of its data's. */
static ferry_status add_member(ferry_zip *zip, zip_t *archive, stream *s)
{
    ferry_error *err = s->err;
    zip_stat_t info;
    if (zip_stat_index(archive, zip->count, 0, &info) != 0)
        return refuse(s, zip_get_error(archive), "its directory");
    const ferry_status status = check_member(&info, zip->file->size, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "member \"%s\"", ferry_shorten(info.name).text);
        return status;
    }

    s->reader.at = 0; /* where an empty member stays */
    s->is_probing = true;
    zip_file_t *opened =
        info.comp_size > 0 ? zip_fopen_index(archive, zip->count, ZIP_FL_COMPRESSED) : NULL;
    s->is_probing = false;
    if (opened != NULL)
        zip_fclose(opened);
    else if (info.comp_size > 0 && zip_error_code_zip(zip_get_error(archive)) != ZIP_ER_SEEK)
        return refuse(s, zip_get_error(archive), "its directory");

    if (s->reader.at == zip->file->size)
        return refuse(s, NULL, "its directory");

    FERRY_TRY(FERRY_RESERVE(zip->members, zip->capacity, zip->count + 1, err));
    ferry_zip_member *member = &zip->members[zip->count++];
    *member = (ferry_zip_member){.name = ferry_format(err, "%s", info.name),
                                 .data = {.offset = s->reader.at,
                                          .stored_bytes = info.comp_size,
                                          .bytes = info.size,
                                          .crc = info.crc},
                                 .is_deflated = info.comp_method == ZIP_CM_DEFLATE};
    return member->name != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* ---- The local headers, which tell where the data starts ---- */

typedef struct batch {
    size_t count;
    ferry_file_range pieces[BATCH]; /* of each member */
    ferry_file_range reads[BATCH];  /* the same, with those that touch joined */
    char memory[BATCH * PIECE_BYTES];
} batch;

static ferry_status read_pieces(const ferry_file *file, const ferry_zip_member *members, batch *b,
                                ferry_error *err)
{
    ferry_file_range *last = NULL;
    for (size_t i = 0; i < b->count; i++) {
        if (members[i].data.stored_bytes == 0)
            continue;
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

static ferry_status find_data(zip_t *archive, size_t index, stream *s, ferry_zip_member *member)
{
    const size_t magic_bytes = strlen(LOCAL_HEADER_MAGIC);
    if (s->piece.bytes < magic_bytes ||
        memcmp(s->piece.memory, LOCAL_HEADER_MAGIC, magic_bytes) != 0)
        return refuse(s, NULL, "a member's header");
    zip_file_t *opened = zip_fopen_index(archive, index, ZIP_FL_COMPRESSED);
    if (opened == NULL)
        return refuse(s, zip_get_error(archive), "a member's header");
    const bool is_read = zip_fread(opened, &(char){0}, 1) == 1;
    member->data.offset = s->reader.at - 1;
    zip_fclose(opened);
    if (!is_read)
        return refuse(s, NULL, "a member's data");
    keep_head(member, &s->piece);
    return FERRY_OK;
}

static ferry_status read_members(ferry_zip *zip, zip_t *archive, stream *s, batch *b,
                                 ferry_header_counts *total)
{
    const uint64_t count = (uint64_t)zip_get_num_entries(archive, 0);
    if (count > FERRY_MAX_HEADER_TENSORS)
        return ferry_refuse_past_limit("the zip archive", FERRY_MAX_HEADER_TENSORS, "members",
                                       s->err);
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.values = count}, s->err));
    while (zip->count < count) {
        FERRY_TRY(add_member(zip, archive, s));
        const ferry_header_counts name = {.bytes = strlen(zip->members[zip->count - 1].name)};
        FERRY_TRY(ferry_counts_add(total, &name, s->err));
    }

    for (size_t first = 0; first < count; first += BATCH) {
        ferry_zip_member *members = zip->members + first;
        b->count = ferry_min(BATCH, count - first);
        FERRY_TRY(read_pieces(zip->file, members, b, s->err));
        for (size_t i = 0; i < b->count; i++) {
            if (members[i].data.stored_bytes == 0)
                continue;
            s->piece = b->pieces[i];
            FERRY_TRY(find_data(archive, first + i, s, &members[i]));
        }
    }
    return FERRY_OK;
}

static ferry_status read_archive(ferry_zip *zip, stream *s, batch *b, ferry_header_counts *total)
{
    const size_t tail_bytes = ferry_min(zip->file->size, TAIL_BYTES);
    s->reader.at = zip->file->size - tail_bytes;
    FERRY_TRY(ferry_reader_fill(&s->reader, tail_bytes, s->err));
    s->reader.at = 0;

    zip_error_t fault;
    zip_error_init(&fault);
    zip_source_t *source = zip_source_function_create(serve, s, &fault);
    zip_t *archive = source != NULL ? zip_open_from_source(source, ZIP_RDONLY, &fault) : NULL;
    if (archive == NULL) {
        zip_source_free(source);
        return refuse(s, &fault, "the directory at its end");
    }
    const ferry_status status = read_members(zip, archive, s, b, total);
    zip_discard(archive);
    return status;
}

static int compare_offsets(const void *left, const void *right)
{
    const ferry_zip_member *a = left;
    const ferry_zip_member *b = right;
    if (a->data.offset != b->data.offset)
        return a->data.offset < b->data.offset ? -1 : 1;
    return strcmp(a->name, b->name);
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
