#include "io/remote/settings.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "io/file.h"

enum {
    DEFAULT_TIMEOUT_SECONDS = 20,
    DEFAULT_RETRIES = 5,
    LARGEST_SETTINGS_FILE = 16 << 20,
};

#define SPACE " \t\r\n"

const char *ferry_env_first(const char *const *names)
{
    for (; *names != NULL; names++) {
        const char *value = getenv(*names); // NOLINT(concurrency-mt-unsafe)
        if (value != NULL && *value != '\0')
            return value;
    }
    return NULL;
}

ferry_status ferry_setting_set(char **setting, const char *value, ferry_error *err)
{
    value = value != NULL ? value + strspn(value, SPACE) : "";
    size_t length = strlen(value);
    while (length > 0 && strchr(SPACE, value[length - 1]) != NULL)
        length--;
    if (length == 0)
        return FERRY_OK;
    char *copy = ferry_format(err, "%.*s", (int)length, value);
    if (copy == NULL)
        return FERRY_E_NOMEM;
    ferry_free(*setting);
    *setting = copy;
    return FERRY_OK;
}

ferry_status ferry_secret_check(const char *secret, const char *what, ferry_error *err)
{
    for (; secret != NULL && *secret != '\0'; secret++) {
        if ((unsigned char)*secret < ' ' || (unsigned char)*secret > '~')
            return ferry_fail(err, FERRY_E_INVALID,
                              "%s has a character that is not printable ASCII: check it for a line "
                              "end or a pasted quote",
                              what);
    }
    return FERRY_OK;
}

char *ferry_home_path(const char *path, const char *rest, ferry_error *err)
{
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0'))
        return ferry_format(err, "%s%s", path, rest);
    const char *home = FERRY_ENV("HOME");
    struct passwd user;
    struct passwd *found = NULL;
    char strings[4096];
    if (home == NULL && getpwuid_r(getuid(), &user, strings, sizeof(strings), &found) == 0 &&
        found != NULL)
        home = user.pw_dir;
    return ferry_format(err, "%s%s%s", home != NULL ? home : "", path + 1, rest);
}

ferry_status ferry_settings_file_read(const char *path, char **text, ferry_error *err)
{
    *text = NULL;
    ferry_file *file = NULL;
    ferry_error failure;
    if (access(path, R_OK) != 0)
        return FERRY_OK;
    if (ferry_file_open(path, NULL, &file, &failure) != FERRY_OK) /* such as /dev/null */
        return failure.status == FERRY_E_NOMEM ? ferry_error_forward(err, &failure) : FERRY_OK;
    ferry_status status = FERRY_E_NOMEM;
    if (file->size > LARGEST_SETTINGS_FILE)
        status = ferry_fail(err, FERRY_E_INVALID, "%s is too large to hold settings", path);
    else if ((*text = ferry_calloc(1, file->size + 1, err)) != NULL)
        status = ferry_file_read(file, 0, *text, file->size, err);
    ferry_file_close(file);
    if (status != FERRY_OK) {
        ferry_free(*text);
        *text = NULL;
    }
    return status;
}

/* Leaves `*number` alone if the variable is not set. */
static ferry_status read_number(const char *name, unsigned least, unsigned most, unsigned *number,
                                ferry_error *err)
{
    const char *text = FERRY_ENV(name);
    if (text == NULL)
        return FERRY_OK;
    char *end = NULL;
    const unsigned long value = strtoul(text, &end, 10);
    if (*end != '\0' || value < least || value > most)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s is \"%s\"; it must be a whole number from %u to %u", name, text,
                          least, most);
    *number = (unsigned)value;
    return FERRY_OK;
}

ferry_status ferry_http_settings_read(ferry_http_settings *settings, ferry_error *err)
{
    *settings = (ferry_http_settings){.retries = DEFAULT_RETRIES};
    unsigned seconds = DEFAULT_TIMEOUT_SECONDS;
    FERRY_TRY(read_number("TENSORFERRY_TIMEOUT", 1, 86400, &seconds, err));
    FERRY_TRY(read_number("TENSORFERRY_RETRIES", 0, 100, &settings->retries, err));
    settings->timeout_ns = seconds * FERRY_SECOND;
    FERRY_TRY(ferry_setting_set(&settings->ca_folder, FERRY_ENV("SSL_CERT_DIR"), err));
    return ferry_setting_set(&settings->ca_file,
                             FERRY_ENV("CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"),
                             err);
}

void ferry_http_settings_free(ferry_http_settings *settings)
{
    ferry_free(settings->bearer_token);
    ferry_free(settings->access_key);
    ferry_free(settings->secret_key);
    ferry_free(settings->session_token);
    ferry_free(settings->region);
    ferry_free(settings->ca_file);
    ferry_free(settings->ca_folder);
    *settings = (ferry_http_settings){0};
}
