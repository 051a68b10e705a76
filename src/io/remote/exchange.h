/* One GET and its response, with no redirect and no retry. */
#ifndef FERRY_IO_REMOTE_EXCHANGE_H
#define FERRY_IO_REMOTE_EXCHANGE_H

#include "io/remote/settings.h"

#define FERRY_HTTP_UNKNOWN UINT64_MAX

/* What a response says, apart from its body. Text that it lacks is empty. */
typedef struct ferry_http_response {
    int status;             /* 0 if none came */
    uint64_t first_byte;    /* of the body within the file; FERRY_HTTP_UNKNOWN if it is malformed */
    uint64_t file_size;     /* or FERRY_HTTP_UNKNOWN */
    bool is_encoded;        /* the body is compressed, so its offsets are not the file's */
    uint64_t retry_after_s; /* or 0 */
    char etag[256];
    char last_modified[64];
    char bucket_region[64];
    char error_code[64]; /* the service's own, such as "NoSuchKey": letters, digits and dots only */
} ferry_http_response;

/* Takes the body of a successful response. A request that is tried again calls `begin` again. */
typedef struct ferry_http_sink ferry_http_sink;
struct ferry_http_sink {
    /* The range to ask for; none if `end` is 0. To resume after a fault, `write` moves `offset`. */
    uint64_t offset;
    uint64_t end;
    bool resumes; /* the request goes on until `offset` is at `end` */
    bool is_full; /* `begin` or `write` sets this to hang up, as a success */
    ferry_status (*begin)(ferry_http_sink *sink, const ferry_http_response *response,
                          ferry_error *err);
    ferry_status (*write)(ferry_http_sink *sink, const char *data, size_t bytes, ferry_error *err);
};

/* Why a response did not arrive whole. */
typedef enum ferry_http_fault {
    FERRY_HTTP_NO_FAULT,
    FERRY_HTTP_DROPPED,
    FERRY_HTTP_STALLED,
    FERRY_HTTP_UNREACHABLE,
    FERRY_HTTP_HOPELESS, /* trying again would not help, as with a bad certificate */
} ferry_http_fault;

typedef struct ferry_http_outcome {
    ferry_http_response response;
    ferry_http_fault fault;
    char cause[300]; /* of the fault; it holds no URL and no secret */
    char *redirect;  /* an absolute URL, which the caller frees; or NULL */
} ferry_http_outcome;

/* Whether the sink takes the response. Status 416 is how a server says that a file is too short. */
static inline bool ferry_http_is_answer(int status)
{
    return status == 200 || status == 206 || status == 416;
}

/* It fails only for the sink's failure, an interrupt or a lack of memory. The rest is the outcome.
 */
ferry_status ferry_http_exchange(const ferry_http_settings *settings, const char *url,
                                 bool sends_credentials, ferry_http_sink *sink,
                                 ferry_http_outcome *outcome, ferry_error *err);

#endif
