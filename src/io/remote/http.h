/* A GET that follows redirects, and is tried again after faults that may pass. */
#ifndef FERRY_IO_REMOTE_HTTP_H
#define FERRY_IO_REMOTE_HTTP_H

#include "io/remote/exchange.h"

typedef struct ferry_http_request {
    const ferry_http_settings *settings;
    const char *url;  /* the credentials go only to its scheme, host and port */
    const char *name; /* for messages */
    /*
     * Where `url` last led, or NULL: the request starts there, for as long as that works. The
     * request replaces it, and the caller frees it.
     */
    char *shortcut;
    ferry_http_response response; /* the last, also after a failure */
} ferry_http_request;

/* Errors: FERRY_E_NOT_FOUND, FERRY_E_CANCELLED or FERRY_E_IO, and never FERRY_E_TIMEOUT. */
ferry_status ferry_http_get(ferry_http_request *request, ferry_http_sink *sink, ferry_error *err);

/* Gets a listing or the like into a new string, which the caller frees, also after a failure. */
ferry_status ferry_http_get_text(ferry_http_request *request, char **text, size_t *bytes,
                                 ferry_error *err);

#endif
