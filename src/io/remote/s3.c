/* The source for s3://bucket/key. A prefix that ends at a slash is a folder. */
#include "io/remote/http_file.h"

#include <string.h>

#include "base/alloc.h"
#include "io/remote/aws.h"
#include "io/remote/s3_listing.h"
#include "io/remote/url.h"

#define PREFIX "s3://"

enum {
    MOST_PAGES = 100 /* of up to 1000 names each */
};

extern const ferry_source ferry_s3_source;

typedef struct object {
    const char *path;
    char bucket[256];
    const char *key;
    ferry_aws aws;
    char *url;
    ferry_http_request request;
} object;

/* The caller calls release(), also after a failure. */
static ferry_status locate(object *o, const char *path, ferry_error *err)
{
    const char *bucket = path + strlen(PREFIX);
    const size_t length = strspn(bucket, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                         "0123456789.-_");
    *o = (object){.path = path, .key = bucket + length + (bucket[length] == '/')};
    if (length == 0 || length >= sizeof(o->bucket) || *bucket == '.' ||
        (bucket[length] != '/' && bucket[length] != '\0'))
        return ferry_fail(err, FERRY_E_INVALID,
                          "an S3 path is s3://bucket/key, and a bucket's name has only letters, "
                          "digits, dots, hyphens and underscores");
    memcpy(o->bucket, bucket, length);
    return ferry_aws_read(&o->aws, err);
}

static bool names_prefix(const object *o)
{
    return *o->key == '\0' || o->key[strlen(o->key) - 1] == '/';
}

static void release(object *o)
{
    ferry_aws_free(&o->aws);
    ferry_free(o->url);
}

/* `key` is as it is stored, and `query` is encoded. */
static ferry_status prepare(object *o, const char *key, const char *query, ferry_error *err)
{
    char *bucket_url = ferry_aws_bucket_url(&o->aws, o->bucket, err);
    char *escaped = bucket_url != NULL ? ferry_url_escape(key, "/", err) : NULL;
    ferry_free(o->url);
    o->url = escaped != NULL ? ferry_format(err, "%s/%s%s", bucket_url, escaped, query) : NULL;
    ferry_free(escaped);
    ferry_free(bucket_url);
    o->request = (ferry_http_request){.settings = &o->aws.http, .url = o->url, .name = o->path};
    return o->url != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* After a failure: takes the bucket's region from the response, if it names another. */
static bool changes_region(object *o)
{
    const char *region = o->request.response.bucket_region;
    return *region != '\0' && strchr(region, '.') == NULL &&
           strcmp(region, o->aws.http.region) != 0 &&
           ferry_setting_set(&o->aws.http.region, region, NULL) == FERRY_OK;
}

/* ---- Objects ---- */

static ferry_status try_to_open(object *o, ferry_file **file, ferry_error *err)
{
    FERRY_TRY(prepare(o, o->key, "", err));
    return ferry_http_file_open(&ferry_s3_source, &o->request, &o->aws.http, file, err);
}

static ferry_status open_object(object *o, ferry_file **file, ferry_error *err)
{
    if (names_prefix(o))
        return ferry_fail(err, FERRY_E_IO, "%s is a folder", o->path);
    const ferry_status status = try_to_open(o, file, err);
    return status == FERRY_E_IO && changes_region(o) ? try_to_open(o, file, err) : status;
}

static ferry_status open_path(const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    (void)options;
    object o;
    ferry_status status = locate(&o, path, err);
    if (status == FERRY_OK)
        status = open_object(&o, file, err);
    release(&o);
    return status;
}

/* ---- Prefixes ---- */

/* libcurl before 8.3 signs a query as it is written, so its keys must be in order. */
static char *query_for(const char *prefix, const char *token, ferry_error *err)
{
    char *escaped_prefix = ferry_url_escape(prefix, "", err);
    char *escaped_token = ferry_url_escape(token != NULL ? token : "", "", err);
    char *query = escaped_prefix != NULL && escaped_token != NULL
                      ? ferry_format(err, "?%s%s%sdelimiter=%%2F&list-type=2%s%s",
                                     token != NULL ? "continuation-token=" : "", escaped_token,
                                     token != NULL ? "&" : "", *prefix != '\0' ? "&prefix=" : "",
                                     escaped_prefix)
                      : NULL;
    ferry_free(escaped_token);
    ferry_free(escaped_prefix);
    return query;
}

/* Replaces `*token`, which is NULL for the first page, with that of the next. */
static ferry_status list_page(object *o, const char *prefix, char **token, ferry_folder *folder,
                              ferry_error *err)
{
    char *query = query_for(prefix, *token, err);
    char *xml = NULL;
    size_t bytes = 0;
    ferry_status status = query != NULL ? prepare(o, "", query, err) : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_http_get_text(&o->request, &xml, &bytes, err);
    if (status == FERRY_OK) {
        ferry_free(*token);
        status = ferry_s3_listing_parse(xml, bytes, prefix, o->path, folder, token, err);
    }
    ferry_free(xml);
    ferry_free(query);
    return status;
}

/* With `wants_any`, it stops once it has a name. */
static ferry_status list_prefix(object *o, bool wants_any, ferry_folder *folder, ferry_error *err)
{
    char *prefix = ferry_format(err, "%s%s", o->key, names_prefix(o) ? "" : "/");
    if (prefix == NULL)
        return FERRY_E_NOMEM;
    char *token = NULL;
    ferry_status status = list_page(o, prefix, &token, folder, err);
    if (status == FERRY_E_IO && changes_region(o))
        status = list_page(o, prefix, &token, folder, err);
    for (int pages = 1; status == FERRY_OK && token != NULL && !(wants_any && folder->count > 0);
         pages++) {
        if (pages < MOST_PAGES && folder->count <= MOST_PAGES * 1000)
            status = list_page(o, prefix, &token, folder, err);
        else
            status =
                ferry_fail(err, FERRY_E_UNSUPPORTED,
                           "%s has over %d pages of names, which is the limit: give the key of "
                           "a file or of a shard index",
                           o->path, MOST_PAGES);
    }
    ferry_free(token);
    ferry_free(prefix);
    return status;
}

static ferry_status list(const char *path, ferry_folder *folder, ferry_error *err)
{
    object o;
    ferry_status status = locate(&o, path, err);
    if (status == FERRY_OK)
        status = list_prefix(&o, false, folder, err);
    release(&o);
    return status;
}

static ferry_status has_names(const char *path, bool *has_any, ferry_error *err)
{
    object o;
    ferry_folder folder = {0};
    ferry_status status = locate(&o, path, err);
    if (status == FERRY_OK)
        status = list_prefix(&o, true, &folder, err);
    *has_any = status == FERRY_OK && folder.count > 0;
    ferry_folder_free(&folder);
    release(&o);
    return status;
}

static ferry_status examine(object *o, bool *is_folder, ferry_error *err)
{
    *is_folder = names_prefix(o);
    if (*is_folder)
        return FERRY_OK;
    ferry_file *file = NULL;
    ferry_error failure = {0};
    const ferry_status opened = open_object(o, &file, &failure);
    /*
     * Some servers give a folder as an empty object. And without the right to list the whole
     * bucket, a key that is missing gets 403.
     */
    const bool may_be_folder =
        opened == FERRY_OK ? file->size == 0
                           : opened == FERRY_E_NOT_FOUND || o->request.response.status == 403;
    ferry_file_close(file);
    ferry_error unlisted;
    const ferry_status listed = may_be_folder ? has_names(o->path, is_folder, &unlisted) : FERRY_OK;
    if (listed == FERRY_E_CANCELLED || listed == FERRY_E_NOMEM)
        return ferry_error_forward(err, &unlisted);
    return *is_folder || opened == FERRY_OK ? FERRY_OK : ferry_error_forward(err, &failure);
}

static ferry_status resolve(const char *path, char **resolved, bool *is_folder, ferry_error *err)
{
    (void)resolved;
    object o;
    ferry_status status = locate(&o, path, err);
    if (status == FERRY_OK)
        status = examine(&o, is_folder, err);
    release(&o);
    return status;
}

const ferry_source ferry_s3_source = {
    .prefix = PREFIX, .open = open_path, .resolve = resolve, .list = list, FERRY_HTTP_FILE_MEMBERS};
