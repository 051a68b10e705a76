#include "io/remote/aws.h"

#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "io/remote/url.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

typedef struct profile {
    const char *name;
    bool is_found;
    const char *helper; /* static: a key that asks for credentials from a program or a service */
} profile;

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (char *end = text + strlen(text); end > text && strchr(" \t\r", end[-1]) != NULL;)
        *--end = '\0';
    return text;
}

static ferry_status apply_key(ferry_aws *aws, profile *p, const char *key, const char *value,
                              ferry_error *err)
{
    static const char *const helpers[] = {"role_arn", "sso_session", "sso_start_url",
                                          "credential_process", "login_session"};
    const struct {
        const char *key;
        char **setting;
    } keys[] = {
        {"aws_access_key_id", &aws->http.access_key},
        {"aws_secret_access_key", &aws->http.secret_key},
        {"aws_session_token", &aws->http.session_token},
        {"region", &aws->http.region},
        {"ca_bundle", &aws->http.ca_file},
        {"endpoint_url", &aws->endpoint},
        {"addressing_style", &aws->addressing_style},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(helpers); i++) {
        if (strcasecmp(key, helpers[i]) == 0)
            p->helper = helpers[i];
    }
    for (size_t i = 0; i < FERRY_COUNT_OF(keys); i++) {
        if (strcasecmp(key, keys[i].key) == 0)
            return ferry_setting_set(keys[i].setting, value, err);
    }
    return FERRY_OK;
}

/* A section is "[NAME]" in the credentials, and "[profile NAME]" or "[default]" in the config. */
static bool is_section_of(char *title, const char *name)
{
    title[strcspn(title, "]")] = '\0';
    title = trim(title);
    const size_t word = strcspn(title, " \t");
    if (word == strlen("profile") && strncmp(title, "profile", word) == 0 && title[word] != '\0')
        title = trim(title + word);
    return strcmp(title, name) == 0;
}

/*
 * Settings for one service are indented under a key with no value. INI libraries know no such
 * blocks, and cut lines that are as long as a session token.
 */
static ferry_status apply_text(ferry_aws *aws, profile *p, char *text, ferry_error *err)
{
    bool is_in_profile = false;
    enum {
        NO_BLOCK,
        S3_BLOCK,
        OTHER_BLOCK
    } block = NO_BLOCK;
    size_t block_indent = 0;
    text += strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    for (char *line; (line = strsep(&text, "\n")) != NULL;) {
        const size_t indent = strspn(line, " \t");
        line = trim(line);
        char *equals = strchr(line, '=');
        if (*line == '[') {
            is_in_profile = is_section_of(line + 1, p->name);
            p->is_found |= is_in_profile;
            block = NO_BLOCK;
        } else if (is_in_profile && equals != NULL && *line != '#' && *line != ';') {
            *equals = '\0';
            const char *key = trim(line);
            if (block == NO_BLOCK || indent <= block_indent) {
                block = equals[1] != '\0'        ? NO_BLOCK
                        : strcmp(key, "s3") == 0 ? S3_BLOCK
                                                 : OTHER_BLOCK;
                block_indent = indent;
            }
            if (block != OTHER_BLOCK)
                FERRY_TRY(apply_key(aws, p, key, equals + 1, err));
        }
    }
    return FERRY_OK;
}

static ferry_status apply_file(ferry_aws *aws, profile *p, const char *variable,
                               const char *usual_path, ferry_error *err)
{
    char *path =
        ferry_home_path(FERRY_ENV(variable) != NULL ? FERRY_ENV(variable) : usual_path, "", err);
    char *text = NULL;
    ferry_status status = path != NULL ? ferry_settings_file_read(path, &text, err) : FERRY_E_NOMEM;
    if (text != NULL)
        status = apply_text(aws, p, text, err);
    ferry_free(text);
    ferry_free(path);
    return status;
}

/* The keys come as a set, so a profile's token never goes with the environment's key. */
static ferry_status apply_variables(ferry_aws *aws, profile *p, ferry_error *err)
{
    ferry_http_settings *s = &aws->http;
    if (FERRY_ENV("AWS_ACCESS_KEY_ID") != NULL) {
        ferry_free(s->secret_key);
        ferry_free(s->session_token);
        s->secret_key = s->session_token = NULL;
        p->helper = NULL;
        FERRY_TRY(ferry_setting_set(&s->access_key, FERRY_ENV("AWS_ACCESS_KEY_ID"), err));
        FERRY_TRY(ferry_setting_set(&s->secret_key, FERRY_ENV("AWS_SECRET_ACCESS_KEY"), err));
        FERRY_TRY(ferry_setting_set(&s->session_token, FERRY_ENV("AWS_SESSION_TOKEN"), err));
    }
    FERRY_TRY(ferry_setting_set(&s->region, FERRY_ENV("AWS_REGION", "AWS_DEFAULT_REGION"), err));
    FERRY_TRY(ferry_setting_set(&s->region, s->region == NULL ? "us-east-1" : NULL, err));
    FERRY_TRY(ferry_setting_set(&s->ca_file, FERRY_ENV("AWS_CA_BUNDLE"), err));
    return ferry_setting_set(&aws->endpoint, FERRY_ENV("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
                             err);
}

static ferry_status check(const ferry_aws *aws, const profile *p, ferry_error *err)
{
    const ferry_http_settings *s = &aws->http;
    /* A role changes who the keys beside it stand for. The other helpers yield to keys. */
    if (p->helper != NULL && (s->access_key == NULL || strcmp(p->helper, "role_arn") == 0))
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "the AWS profile \"%s\" uses %s, which is not supported: set its keys with "
            "eval \"$(aws configure export-credentials --format env)\"",
            p->name, p->helper);
    if (s->access_key != NULL && s->secret_key == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "there is an AWS access key, but no secret key: set "
                          "AWS_SECRET_ACCESS_KEY too, or the profile's aws_secret_access_key");
    if (strlen(s->region) > 63 ||
        s->region[strspn(s->region, HOST_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ_")] != '\0')
        return ferry_fail(err, FERRY_E_INVALID,
                          "\"%s\" is not an AWS region: set AWS_REGION to a name such as us-east-1",
                          s->region);
    FERRY_TRY(ferry_secret_check(s->access_key, "the AWS access key", err));
    FERRY_TRY(ferry_secret_check(s->session_token, "the AWS session token", err));
    return aws->endpoint != NULL
               ? ferry_url_find_origin(aws->endpoint, "the S3 endpoint (AWS_ENDPOINT_URL)",
                                       &(ferry_url_origin){0}, err)
               : FERRY_OK;
}

ferry_status ferry_aws_read(ferry_aws *aws, ferry_error *err)
{
    *aws = (ferry_aws){0};
    const char *chosen = FERRY_ENV("AWS_PROFILE", "AWS_DEFAULT_PROFILE");
    profile p = {.name = chosen != NULL ? chosen : "default"};
    FERRY_TRY(ferry_http_settings_read(&aws->http, err));
    FERRY_TRY(apply_file(aws, &p, "AWS_CONFIG_FILE", "~/.aws/config", err));
    FERRY_TRY(apply_file(aws, &p, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", err));
    if (!p.is_found && strcmp(p.name, "default") != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the AWS profile \"%s\" is in neither the config nor the credentials "
                          "file: add it there, or change AWS_PROFILE",
                          p.name);
    FERRY_TRY(apply_variables(aws, &p, err));
    aws->http.refusal_hint = aws->http.access_key != NULL
                                 ? NULL
                                 : "the request was anonymous, since no AWS_ACCESS_KEY_ID or "
                                   "profile with keys was found";
    return check(aws, &p, err);
}

void ferry_aws_free(ferry_aws *aws)
{
    ferry_http_settings_free(&aws->http);
    ferry_free(aws->endpoint);
    ferry_free(aws->addressing_style);
}

char *ferry_aws_bucket_url(const ferry_aws *aws, const char *bucket, ferry_error *err)
{
    const char *usual = aws->endpoint != NULL ? "path" : "virtual";
    const char *style = aws->addressing_style != NULL && strcmp(aws->addressing_style, "auto") != 0
                            ? aws->addressing_style
                            : usual;
    /* A certificate's wildcard does not cover a name with a dot. */
    const bool is_in_host =
        strcmp(style, "virtual") == 0 && bucket[strspn(bucket, HOST_CHARACTERS)] == '\0';
    const char *region = aws->http.region;
    char *endpoint = aws->endpoint != NULL
                         ? ferry_format(err, "%s", aws->endpoint)
                         : ferry_format(err, "https://s3.%s.amazonaws.com%s", region,
                                        strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    if (endpoint == NULL)
        return NULL;
    for (char *end = endpoint + strlen(endpoint); end[-1] == '/';)
        *--end = '\0';
    const char *host = endpoint + strcspn(endpoint, "/");
    host += strspn(host, "/");
    char *url = is_in_host
                    ? ferry_format(err, "%.*s%s.%s", (int)(host - endpoint), endpoint, bucket, host)
                    : ferry_format(err, "%s/%s", endpoint, bucket);
    ferry_free(endpoint);
    return url;
}
