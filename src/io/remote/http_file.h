/* A file that is read by ranged requests, as those of HTTP, S3 and the hub all are. */
#ifndef FERRY_IO_REMOTE_HTTP_FILE_H
#define FERRY_IO_REMOTE_HTTP_FILE_H

#include "io/read_ahead.h"
#include "io/remote/http.h"

/* The members of a source whose `open` calls ferry_http_file_open(). */
#define FERRY_HTTP_FILE_MEMBERS                                                                    \
    .destroy = ferry_http_file_destroy, .read = ferry_read_ahead, .fetch = ferry_http_file_fetch,  \
    .is_cached = ferry_is_never_cached, .depth = FERRY_MAX_DEPTH,                                  \
    .cold_read_bytes = FERRY_REMOTE_READ_BYTES, .cold_gap_bytes = FERRY_HTTP_GAP_BYTES

/* Even a nearby server sends this much in less time than it takes to answer a request. */
enum {
    FERRY_HTTP_GAP_BYTES = 64 << 10
};

/*
 * Opens the file at `request->url` with one request, which also brings its first bytes. The file's
 * path is `request->name`. On success the file takes over `settings`, which the request points to,
 * and leaves them empty.
 */
ferry_status ferry_http_file_open(const ferry_source *source, ferry_http_request *request,
                                  ferry_http_settings *settings, ferry_file **file,
                                  ferry_error *err);

void ferry_http_file_destroy(ferry_file *file);

ferry_status ferry_http_file_fetch(const ferry_file *file, const ferry_file_range *ranges,
                                   size_t count, ferry_error *err);

#endif
