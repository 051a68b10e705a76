/* URLs as text. Each string that is returned is the caller's to free, or NULL for lack of memory.
 */
#ifndef FERRY_IO_REMOTE_URL_H
#define FERRY_IO_REMOTE_URL_H

#include "base/error.h"

/* Percent-encodes all but the unreserved characters of RFC 3986, and those in `kept`. */
char *ferry_url_escape(const char *text, const char *kept, ferry_error *err);

/* Decodes in place. "%00" stays as it is. */
void ferry_url_unescape(char *text);

/* The URL as a user reads it: decoded, and without its user, password, query and fragment. */
char *ferry_url_redact(const char *url, ferry_error *err);

/* The URL of `name` in the same folder, with the same query. */
char *ferry_url_beside(const char *url, const char *name, ferry_error *err);

/* A URL's scheme, host and port, such as "https://example.org:443". */
typedef struct ferry_url_origin {
    char text[300];
    bool is_secure;
} ferry_url_origin;

/*
 * Fails unless `url` is a well-formed one for HTTP or HTTPS. The message calls it `what`, since in
 * a malformed URL a password cannot be told from the rest.
 */
ferry_status ferry_url_find_origin(const char *url, const char *what, ferry_url_origin *origin,
                                   ferry_error *err);

#endif
