/* The sources for http:// and https://. */
#include "io/remote/http_file.h"

#include <string.h>

#include "base/alloc.h"
#include "io/remote/url.h"

/* Encodes what a browser would in a URL that someone typed, such as a space. */
static ferry_status normalise(const char *path, char **url, ferry_error *err)
{
    if ((*url = ferry_url_escape(path, "!#$%&'()*+,/:;=?@[]", err)) == NULL)
        return FERRY_E_NOMEM;
    return ferry_url_find_origin(*url, "the path", &(ferry_url_origin){0}, err);
}

static ferry_status resolve(const char *path, char **resolved, bool *is_folder, ferry_error *err)
{
    (void)is_folder;
    return normalise(path, resolved, err);
}

static ferry_status open_url(const char *url, const char *name, ferry_file **file, ferry_error *err)
{
    if (name[strlen(name) - 1] == '/' && strchr(url, '?') == NULL)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s is a folder, which HTTP cannot list: give the URL of a file or of a "
                          "shard index",
                          name);
    ferry_http_settings settings;
    ferry_http_request request = {.settings = &settings, .url = url, .name = name};
    ferry_status status = ferry_http_settings_read(&settings, err);
    if (status == FERRY_OK)
        status = ferry_http_file_open(ferry_source_of(url), &request, &settings, file, err);
    ferry_http_settings_free(&settings);
    return status;
}

static ferry_status open_path(const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    (void)options;
    char *url = NULL;
    char *name = NULL;
    ferry_status status = normalise(path, &url, err);
    if (status == FERRY_OK)
        status = (name = ferry_url_redact(url, err)) != NULL ? open_url(url, name, file, err)
                                                             : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        (*file)->location = url;
    else
        ferry_free(url);
    ferry_free(name);
    return status;
}

#define WEB_SOURCE(scheme)                                                                         \
    {                                                                                              \
        .prefix = (scheme), .open = open_path, .resolve = resolve, .beside = ferry_url_beside,     \
        .redact = ferry_url_redact, FERRY_HTTP_FILE_MEMBERS                                        \
    }

const ferry_source ferry_http_source = WEB_SOURCE("http://");
const ferry_source ferry_https_source = WEB_SOURCE("https://");
