#include "io/remote/http_file.h"

#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/interrupt.h"
#include "base/numbers.h"
#include "io/lock.h"
#include "io/remote/connection.h"
#include "kernels/copy.h"

enum {
    /* If the server ignores ranges, each read takes the file from its start, which suits a small
     * one. */
    LARGEST_FILE_WITHOUT_RANGES = 32 << 20,
    /* A longer range would not stay in the cache, and passing through it costs a third of the rate.
     */
    LONGEST_CACHED_RANGE = 1 << 20,
};

/* What tells one version of a file from the next. */
typedef struct version {
    char text[sizeof(((ferry_http_response *)NULL)->etag) +
              sizeof(((ferry_http_response *)NULL)->last_modified)];
} version;

typedef struct http_file {
    ferry_file base;
    ferry_http_settings settings;
    char *url;
    char *shortcut; /* see ferry_http_request; guarded by ferry_sources_lock */
    version version;
    char name[];
} http_file;

/* A weak tag may stay the same when the bytes change, so the time counts too. */
static version version_of(const ferry_http_response *response)
{
    const bool is_strong = response->etag[0] != '\0' && strncmp(response->etag, "W/", 2) != 0;
    version v;
    snprintf(v.text, sizeof(v.text), "%s %s", response->etag,
             is_strong ? "" : response->last_modified);
    return v;
}

static ferry_status refuse_rangeless(const char *name, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "cannot read %s: the server ignores Range requests, and the file is over %d "
                      "MiB; download it first, or use a server that supports ranges",
                      name, LARGEST_FILE_WITHOUT_RANGES >> 20);
}

/* Checks that the body is the file's own bytes, and starts at or before `offset`. */
static ferry_status check_body(const char *name, const ferry_http_response *response,
                               uint64_t offset, ferry_error *err)
{
    if (response->is_encoded)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "cannot read %s: the server sends it compressed (Content-Encoding), "
                          "which has no ranges; download it first",
                          name);
    if (response->status == 200) {
        const bool is_large = response->file_size != FERRY_HTTP_UNKNOWN &&
                              response->file_size > LARGEST_FILE_WITHOUT_RANGES;
        return is_large ? refuse_rangeless(name, err) : FERRY_OK;
    }
    /* A cache may round a range's start down. */
    if (response->file_size == FERRY_HTTP_UNKNOWN || response->first_byte > offset ||
        offset - response->first_byte > LARGEST_FILE_WITHOUT_RANGES)
        return ferry_fail(err, FERRY_E_IO,
                          "cannot read %s: the server's Content-Range does not give the range that "
                          "was asked for, and the file's size",
                          name);
    return FERRY_OK;
}

/* ---- Opening ---- */

typedef struct head_sink {
    ferry_http_sink sink;
    const char *name;
    uint64_t size;     /* or FERRY_HTTP_UNKNOWN, if only the end of the body will tell */
    uint64_t received; /* of the body; `head` keeps the start */
    char head[FERRY_LEAST_READ_AHEAD];
} head_sink;

static ferry_status begin_head(ferry_http_sink *sink, const ferry_http_response *response,
                               ferry_error *err)
{
    head_sink *h = (head_sink *)sink;
    h->received = 0;
    sink->is_full = response->status == 416; /* an empty file has no first byte */
    h->size = sink->is_full ? 0 : response->file_size;
    return sink->is_full ? FERRY_OK : check_body(h->name, response, 0, err);
}

static ferry_status write_head(ferry_http_sink *sink, const char *data, size_t bytes,
                               ferry_error *err)
{
    head_sink *h = (head_sink *)sink;
    if (h->received < sizeof(h->head))
        memcpy(h->head + h->received, data, ferry_min(bytes, sizeof(h->head) - h->received));
    h->received += bytes;
    sink->is_full = h->size != FERRY_HTTP_UNKNOWN && h->received > sizeof(h->head);
    return h->received > LARGEST_FILE_WITHOUT_RANGES ? refuse_rangeless(h->name, err) : FERRY_OK;
}

static ferry_status read_head(http_file *file, ferry_http_request *request, ferry_error *err)
{
    head_sink *h = ferry_malloc(1, sizeof(*h), err);
    if (h == NULL)
        return FERRY_E_NOMEM;
    h->sink = (ferry_http_sink){.end = sizeof(h->head), .begin = begin_head, .write = write_head};
    h->name = file->name;
    const ferry_status status = ferry_http_get(request, &h->sink, err);
    file->shortcut = request->shortcut;
    request->shortcut = NULL;
    if (status == FERRY_OK) {
        file->base.size = h->size != FERRY_HTTP_UNKNOWN ? h->size : h->received;
        file->version = version_of(&request->response);
        ferry_read_ahead_keep_head(
            &file->base, h->head,
            ferry_min(ferry_min(h->received, file->base.size), sizeof(h->head)));
    }
    ferry_free(h);
    return status;
}

ferry_status ferry_http_file_open(const ferry_source *source, ferry_http_request *request,
                                  ferry_http_settings *settings, ferry_file **file,
                                  ferry_error *err)
{
    const size_t name_bytes = strlen(request->name) + 1;
    http_file *opened = ferry_calloc(1, sizeof(*opened) + name_bytes, err);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    ferry_connections_retain();
    /* Nothing writes such a file, so no overlap depends on knowing two handles for the same. */
    opened->base = (ferry_file){.source = source,
                                .references = 1,
                                .path = memcpy(opened->name, request->name, name_bytes),
                                .identity = {(uintptr_t)opened}};
    opened->url = ferry_format(err, "%s", request->url);
    const ferry_status status =
        opened->url != NULL ? read_head(opened, request, err) : FERRY_E_NOMEM;
    if (status != FERRY_OK) {
        ferry_http_file_destroy(&opened->base);
        return status;
    }
    opened->settings = *settings;
    *settings = (ferry_http_settings){0};
    *file = &opened->base;
    return FERRY_OK;
}

void ferry_http_file_destroy(ferry_file *file)
{
    http_file *f = (http_file *)file;
    ferry_read_ahead_forget(file);
    ferry_http_settings_free(&f->settings);
    ferry_free(f->shortcut);
    ferry_free(f->url);
    ferry_free(f);
    ferry_connections_release();
}

/* ---- Reading ---- */

typedef struct range_sink {
    ferry_http_sink sink;
    const http_file *file;
    const ferry_file_range *range; /* the one that holds `sink.offset` */
    uint64_t position;             /* in the file, of the body's next byte */
} range_sink;

static ferry_status begin_ranges(ferry_http_sink *sink, const ferry_http_response *response,
                                 ferry_error *err)
{
    range_sink *r = (range_sink *)sink;
    const http_file *file = r->file;
    if (response->status == 416 || strcmp(version_of(response).text, file->version.text) != 0 ||
        (response->file_size != FERRY_HTTP_UNKNOWN && response->file_size != file->base.size))
        return ferry_fail(err, FERRY_E_IO,
                          "%s changed on the server while it was in use: open it again",
                          file->name);
    if (response->status == 200 && file->base.size > LARGEST_FILE_WITHOUT_RANGES)
        return refuse_rangeless(file->name, err);
    r->position = response->first_byte;
    return check_body(file->name, response, sink->offset, err);
}

static ferry_status write_ranges(ferry_http_sink *sink, const char *data, size_t bytes,
                                 ferry_error *err)
{
    (void)err;
    range_sink *r = (range_sink *)sink;
    const uint64_t reached = r->position + bytes;
    while (sink->offset < ferry_min(reached, sink->end)) {
        const uint64_t stop = ferry_min(reached, ferry_range_end(r->range));
        ferry_host_copy(ferry_isa_best(),
                        r->range->bytes > LONGEST_CACHED_RANGE ? FERRY_STORE_STREAMED
                                                               : FERRY_STORE_CACHED,
                        (char *)r->range->memory + (sink->offset - r->range->offset),
                        data + (sink->offset - r->position), stop - sink->offset);
        ferry_interrupt_report_bytes(stop - sink->offset);
        sink->offset = stop;
        if (stop == ferry_range_end(r->range) && stop < sink->end)
            sink->offset = (++r->range)->offset;
    }
    ferry_copy_fence();
    r->position = reached;
    sink->is_full = reached > sink->end;
    return FERRY_OK;
}

ferry_status ferry_http_file_fetch(const ferry_file *file, const ferry_file_range *ranges,
                                   size_t count, ferry_error *err)
{
    http_file *f = (http_file *)file;
    range_sink r = {.sink = {.offset = ranges->offset,
                             .end = ferry_range_end(&ranges[count - 1]),
                             .resumes = true,
                             .begin = begin_ranges,
                             .write = write_ranges},
                    .file = f,
                    .range = ranges};
    ferry_http_request request = {.settings = &f->settings, .url = f->url, .name = f->name};
    pthread_mutex_lock(&ferry_sources_lock);
    request.shortcut = f->shortcut != NULL ? ferry_format(NULL, "%s", f->shortcut) : NULL;
    pthread_mutex_unlock(&ferry_sources_lock);

    const ferry_status status = ferry_http_get(&request, &r.sink, err);
    char *unused = request.shortcut;
    if (status == FERRY_OK) {
        pthread_mutex_lock(&ferry_sources_lock);
        unused = f->shortcut;
        f->shortcut = request.shortcut;
        pthread_mutex_unlock(&ferry_sources_lock);
    }
    ferry_free(unused);
    return status;
}
