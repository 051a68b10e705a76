/* libcurl, which is opened when it is first needed, so that only remote sources depend on it. */
#ifndef FERRY_IO_REMOTE_CURL_H
#define FERRY_IO_REMOTE_CURL_H

#define CURL_DISABLE_TYPECHECK /* its macros would rename the members below */
#include <curl/curl.h>

#include "base/error.h"

// clang-format off
#define FERRY_CURL_FUNCTIONS(X)                                                                    \
    X(global_init) X(free) X(slist_append) X(slist_free_all)                                       \
    X(easy_init) X(easy_cleanup) X(easy_reset) X(easy_setopt) X(easy_getinfo) X(easy_strerror)     \
    X(multi_init) X(multi_cleanup) X(multi_setopt) X(multi_add_handle) X(multi_remove_handle)      \
    X(multi_perform) X(multi_poll) X(multi_info_read)                                              \
    X(url) X(url_cleanup) X(url_get) X(url_set)
// clang-format on

#undef curl_easy_getinfo
#undef curl_easy_setopt
#undef curl_multi_setopt

extern struct ferry_curl {
#define FERRY_CURL_MEMBER(name) __typeof__(curl_##name) *(name);
    FERRY_CURL_FUNCTIONS(FERRY_CURL_MEMBER)
} ferry_curl;

/* Fills `ferry_curl`. */
ferry_status ferry_curl_open(ferry_error *err);

/*
 * Call these around any call that may reach the TLS library, and do not wait between them. A fork
 * waits for such calls, so the child inherits none of that library's locks. Once exit() has begun
 * to take the library apart, ferry_curl_enter() fails.
 */
ferry_status ferry_curl_enter(ferry_error *err);
void ferry_curl_leave(void);

#endif
