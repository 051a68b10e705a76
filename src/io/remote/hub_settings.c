#include "io/remote/hub_settings.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "io/remote/url.h"

static bool is_true(const char *value)
{
    return value != NULL && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                             strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

/* `chosen` if it is not NULL, and otherwise `in_home` within the client's folder. */
static char *path_for(const char *chosen, const char *in_home, ferry_error *err)
{
    if (chosen != NULL)
        return ferry_home_path(chosen, "", err);
    if (FERRY_ENV("HF_HOME") != NULL)
        return ferry_home_path(FERRY_ENV("HF_HOME"), in_home, err);
    const char *caches = FERRY_ENV("XDG_CACHE_HOME");
    char *home = ferry_home_path(caches != NULL ? caches : "~/.cache", "/huggingface", err);
    char *path = home != NULL ? ferry_format(err, "%s%s", home, in_home) : NULL;
    ferry_free(home);
    return path;
}

static ferry_status read_token(char **token, ferry_error *err)
{
    if (is_true(FERRY_ENV("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return FERRY_OK;
    FERRY_TRY(ferry_setting_set(token, FERRY_ENV("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), err));
    if (*token != NULL)
        return FERRY_OK;
    char *path = path_for(FERRY_ENV("HF_TOKEN_PATH"), "/token", err);
    char *text = NULL;
    ferry_status status = path != NULL ? ferry_settings_file_read(path, &text, err) : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_setting_set(token, text, err);
    ferry_free(text);
    ferry_free(path);
    return status;
}

ferry_status ferry_hub_settings_read(ferry_hub_settings *s, ferry_error *err)
{
    *s = (ferry_hub_settings){.is_offline =
                                  is_true(FERRY_ENV("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))};
    FERRY_TRY(ferry_http_settings_read(&s->http, err));
    const char *timeout = FERRY_ENV("HF_HUB_DOWNLOAD_TIMEOUT");
    const long seconds = timeout != NULL ? strtol(timeout, NULL, 10) : 0;
    if (seconds > 0 && seconds <= INT32_MAX && FERRY_ENV("TENSORFERRY_TIMEOUT") == NULL)
        s->http.timeout_ns = (uint64_t)seconds * FERRY_SECOND;

    FERRY_TRY(read_token(&s->http.bearer_token, err));
    FERRY_TRY(ferry_secret_check(s->http.bearer_token, "the hub's token", err));
    s->http.refusal_hint = s->http.bearer_token != NULL
                               ? "the token in use may have no access to it"
                               : "if it exists and is private or gated, set HF_TOKEN";

    FERRY_TRY(ferry_setting_set(&s->endpoint, "https://huggingface.co", err));
    FERRY_TRY(ferry_setting_set(&s->endpoint, FERRY_ENV("HF_ENDPOINT"), err));
    for (char *end = s->endpoint + strlen(s->endpoint); end > s->endpoint && end[-1] == '/';)
        *--end = '\0';
    s->cache = path_for(FERRY_ENV("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "/hub", err);
    if (s->cache == NULL)
        return FERRY_E_NOMEM;
    return s->is_offline || FERRY_ENV("HF_ENDPOINT") == NULL
               ? FERRY_OK
               : ferry_url_find_origin(s->endpoint, "HF_ENDPOINT", &(ferry_url_origin){0}, err);
}

void ferry_hub_settings_free(ferry_hub_settings *settings)
{
    ferry_http_settings_free(&settings->http);
    ferry_free(settings->endpoint);
    ferry_free(settings->cache);
}
