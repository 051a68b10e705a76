#include "io/remote/hub_path.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "io/remote/url.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"

bool ferry_hub_is_commit(const char *revision)
{
    return strlen(revision) == 40 && strspn(revision, "0123456789abcdef") == 40;
}

static bool skip(const char **text, const char *start)
{
    const bool has_start = strncmp(*text, start, strlen(start)) == 0;
    *text += has_start ? strlen(start) : 0;
    return has_start;
}

/* Whether no part between its slashes is empty, "." or "..". */
static bool is_plain(const char *path)
{
    for (size_t length = 0;; path += length + 1) {
        length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") >= length)
            return false;
        if (path[length] == '\0')
            return true;
    }
}

static bool take(char *part, size_t room, const char **text, size_t length)
{
    snprintf(part, room, "%.*s", (int)length, *text);
    *text += length;
    return length < room;
}

/* The hub's own references have slashes. In any other revision, a slash is written "%2F". */
static size_t revision_length(const char *revision)
{
    const char *rest = revision;
    if (!skip(&rest, "refs/pr/"))
        skip(&rest, "refs/convert/");
    return (size_t)(rest - revision) + strcspn(rest, "/");
}

static bool parse(const char *at, ferry_hub_path *p)
{
    p->type = skip(&at, "datasets/") ? "datasets" : skip(&at, "spaces/") ? "spaces" : NULL;
    const bool is_model = p->type == NULL;
    if (is_model) {
        skip(&at, "models/");
        p->type = "models";
    }
    size_t length = strspn(at, NAME_CHARACTERS); /* the oldest models have no organisation */
    if (at[length] == '/' && at[length + 1] != '\0')
        length += 1 + strspn(at + length + 1, NAME_CHARACTERS);
    if (!take(p->repo, sizeof(p->repo), &at, length) || !is_plain(p->repo))
        return false;
    snprintf(p->address, sizeof(p->address), "%s%s%s", is_model ? "" : p->type, is_model ? "" : "/",
             p->repo);

    snprintf(p->revision, sizeof(p->revision), "main");
    if (skip(&at, "@") && !take(p->revision, sizeof(p->revision), &at, revision_length(at)))
        return false;
    ferry_url_unescape(p->revision);
    if (!is_plain(p->revision) || (*at != '\0' && !skip(&at, "/")))
        return false;
    length = strlen(at);
    length -= length > 0 && at[length - 1] == '/';
    return take(p->file, sizeof(p->file), &at, length) && (length == 0 || is_plain(p->file));
}

ferry_status ferry_hub_path_parse(const char *path, ferry_hub_path *parsed, ferry_error *err)
{
    if (parse(path + strlen(FERRY_HUB_PREFIX), parsed))
        return FERRY_OK;
    const bool may_hold_secret = strpbrk(path + strlen(FERRY_HUB_PREFIX), ":?") != NULL;
    return ferry_fail(err, FERRY_E_INVALID, "%s is not of the form hf://org/name[@revision][/path]",
                      may_hold_secret ? "the path" : path);
}
