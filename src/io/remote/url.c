#include "io/remote/url.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "io/remote/curl.h"

static bool is_unreserved(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           strchr("-._~", c) != NULL;
}

char *ferry_url_escape(const char *text, const char *kept, ferry_error *err)
{
    char *escaped = ferry_calloc(strlen(text) + 1, 3, err);
    for (char *out = escaped; out != NULL && *text != '\0'; text++) {
        if (is_unreserved(*text) || strchr(kept, *text) != NULL)
            *out++ = *text;
        else
            out += snprintf(out, sizeof("%00"), "%%%02X", (unsigned char)*text);
    }
    return escaped;
}

void ferry_url_unescape(char *text)
{
    char *out = text;
    for (const char *at = text; *at != '\0'; at++) {
        const bool is_escape =
            at[0] == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2]);
        const long code = is_escape ? strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : 0;
        *out++ = (char)(code != 0 ? code : *at);
        at += code != 0 ? 2 : 0;
    }
    *out = '\0';
}

static const char *authority_of(const char *url)
{
    const char *separator = strstr(url, "://");
    return separator != NULL ? separator + strlen("://") : url;
}

char *ferry_url_redact(const char *url, ferry_error *err)
{
    const char *authority = authority_of(url);
    const char *at_sign = memrchr(authority, '@', strcspn(authority, "/?#"));
    const char *host = at_sign != NULL ? at_sign + 1 : authority;
    char *redacted =
        ferry_format(err, "%.*s%.*s", (int)(authority - url), url, (int)strcspn(host, "?#"), host);
    if (redacted != NULL)
        ferry_url_unescape(redacted);
    return redacted;
}

char *ferry_url_beside(const char *url, const char *name, ferry_error *err)
{
    const char *authority = authority_of(url);
    const size_t length = strcspn(authority, "?#");
    const char *slash = memrchr(authority, '/', length);
    const char *folder_end = slash != NULL ? slash : authority + length;
    char *escaped = ferry_url_escape(name, "/", err);
    char *beside = escaped != NULL ? ferry_format(err, "%.*s/%s%s", (int)(folder_end - url), url,
                                                  escaped, authority + length)
                                   : NULL;
    ferry_free(escaped);
    return beside;
}

ferry_status ferry_url_find_origin(const char *url, const char *what, ferry_url_origin *origin,
                                   ferry_error *err)
{
    FERRY_TRY(ferry_curl_open(err));
    CURLU *parsed = ferry_curl.url();
    if (parsed == NULL)
        return ferry_fail(err, FERRY_E_NOMEM, "libcurl is out of memory");
    char *scheme = NULL;
    char *host = NULL;
    char *port = NULL;
    const bool is_valid =
        ferry_curl.url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
        ferry_curl.url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
        (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0) &&
        ferry_curl.url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
        ferry_curl.url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
        snprintf(origin->text, sizeof(origin->text), "%s://%s:%s", scheme, host, port) <
            (int)sizeof(origin->text);
    origin->is_secure = is_valid && strcmp(scheme, "https") == 0;
    ferry_curl.free(port);
    ferry_curl.free(host);
    ferry_curl.free(scheme);
    ferry_curl.url_cleanup(parsed);
    return is_valid ? FERRY_OK
                    : ferry_fail(err, FERRY_E_INVALID, "%s is not a valid HTTP or HTTPS URL", what);
}
