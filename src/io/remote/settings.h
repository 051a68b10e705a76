/* How to talk to a server, and the environment that says so. */
#ifndef FERRY_IO_REMOTE_SETTINGS_H
#define FERRY_IO_REMOTE_SETTINGS_H

#include "base/error.h"

/* It owns its strings, each of which may be NULL. */
typedef struct ferry_http_settings {
    char *bearer_token;
    char *access_key; /* with a key, requests are signed for S3 */
    char *secret_key;
    char *session_token;
    char *region;
    char *ca_file;
    char *ca_folder;
    uint64_t timeout_ns; /* of silence */
    unsigned retries;
    const char *refusal_hint; /* static: what to do if the server denies access */
} ferry_http_settings;

/* The caller frees the settings, also after a failure. */
ferry_status ferry_http_settings_read(ferry_http_settings *settings, ferry_error *err);

void ferry_http_settings_free(ferry_http_settings *settings);

/* The first of these variables that is set and not empty, or NULL. */
#define FERRY_ENV(...) ferry_env_first((const char *const[]){__VA_ARGS__, NULL})
const char *ferry_env_first(const char *const *names);

/* Sets `*setting` to a copy of `value` without the space around it. NULL or "" changes nothing. */
ferry_status ferry_setting_set(char **setting, const char *value, ferry_error *err);

/* Refuses a secret that would not stay one header's text. The message calls it `what`. */
ferry_status ferry_secret_check(const char *secret, const char *what, ferry_error *err);

/* A new string: `path` with a leading "~" expanded, and then `rest`. NULL for lack of memory. */
char *ferry_home_path(const char *path, const char *rest, ferry_error *err);

/* Reads a short local file into a new string, which stays NULL if the file cannot be opened. */
ferry_status ferry_settings_file_read(const char *path, char **text, ferry_error *err);

#endif
