/*
 * The source for hf://, the Hugging Face hub. A revision is first turned into its commit, and the
 * paths of all further files name that commit. The cache of the hub's client is read, never
 * written.
 */
#include "io/remote/http_file.h"

#include <jansson.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "io/lock.h"
#include "io/path.h"
#include "io/remote/hub_path.h"
#include "io/remote/hub_settings.h"
#include "io/remote/url.h"

extern const ferry_source ferry_hub_source;

typedef struct hub {
    const char *name; /* for messages */
    ferry_hub_path path;
    ferry_hub_settings settings;
    char *repo_cache; /* the repository's folder in the cache */
    json_t *files;    /* the commit's "siblings", once asked for; NULL if only the cache is known */
} hub;

/* The caller calls release(), also after a failure. */
static ferry_status locate(hub *h, const char *path, ferry_error *err)
{
    *h = (hub){.name = path};
    FERRY_TRY(ferry_hub_path_parse(path, &h->path, err));
    FERRY_TRY(ferry_hub_settings_read(&h->settings, err));
    const char *repo = h->path.repo;
    const char *slash = repo + strcspn(repo, "/");
    h->repo_cache =
        ferry_format(err, "%s/%s--%.*s%s%s", h->settings.cache, h->path.type, (int)(slash - repo),
                     repo, *slash == '/' ? "--" : "", slash + (*slash == '/'));
    return h->repo_cache != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

static void release(hub *h)
{
    ferry_hub_settings_free(&h->settings);
    ferry_free(h->repo_cache);
    json_decref(h->files);
}

static void set_commit(hub *h, const char *commit)
{
    snprintf(h->path.revision, sizeof(h->path.revision), "%s", commit);
}

static char *pinned_path(const hub *h, ferry_error *err)
{
    return ferry_format(err, FERRY_HUB_PREFIX "%s@%s%s%s", h->path.address, h->path.revision,
                        h->path.file[0] != '\0' ? "/" : "", h->path.file);
}

/* ---- The cache ---- */

typedef struct cached {
    char path[2 * PATH_MAX];
    ferry_path_kind kind; /* unknown if nothing is there */
} cached;

static void look_in_cache(const hub *h, const char *name, cached *c)
{
    struct stat facts;
    snprintf(c->path, sizeof(c->path), "%s/snapshots/%s/%s%s%s", h->repo_cache, h->path.revision,
             h->path.file, *name != '\0' ? "/" : "", name);
    c->kind = !ferry_hub_is_commit(h->path.revision) || stat(c->path, &facts) != 0
                  ? FERRY_PATH_UNKNOWN
              : S_ISDIR(facts.st_mode) ? FERRY_PATH_FOLDER
                                       : FERRY_PATH_FILE;
}

static ferry_path_kind kind_in_cache(const hub *h, const char *name)
{
    cached c;
    look_in_cache(h, name, &c);
    return c.kind;
}

/* Takes the commit that the revision had when the hub's client last asked, if it ever did. */
static ferry_status pin_from_cache(hub *h, ferry_error *err)
{
    char *path = ferry_format(err, "%s/refs/%s", h->repo_cache, h->path.revision);
    char *commit = NULL;
    const ferry_status status =
        path != NULL ? ferry_settings_file_read(path, &commit, err) : FERRY_E_NOMEM;
    if (commit != NULL) {
        commit[strcspn(commit, " \r\n")] = '\0';
        if (ferry_hub_is_commit(commit) && !ferry_hub_is_commit(h->path.revision))
            set_commit(h, commit);
    }
    ferry_free(commit);
    ferry_free(path);
    return status;
}

static ferry_status refuse_offline(const hub *h, ferry_error *err)
{
    return ferry_fail(
        err, FERRY_E_NOT_FOUND,
        "%s is not in the hub's cache at %s, and HF_HUB_OFFLINE is set: unset it to download",
        h->name, h->settings.cache);
}

/* ---- The hub's list of a commit's files ---- */

/*
 * A commit never changes, so the last answer is kept: opening a folder asks for it several times.
 * It is an array of the repository's URL, the commit and its files, guarded by ferry_sources_lock.
 */
static json_t *last_answer;

static bool recall_files(hub *h, const char *repo_url)
{
    pthread_mutex_lock(&ferry_sources_lock);
    if (last_answer != NULL &&
        strcmp(json_string_value(json_array_get(last_answer, 0)), repo_url) == 0 &&
        strcmp(json_string_value(json_array_get(last_answer, 1)), h->path.revision) == 0)
        h->files = json_incref(json_array_get(last_answer, 2));
    pthread_mutex_unlock(&ferry_sources_lock);
    return h->files != NULL;
}

static void remember_files(const hub *h, const char *repo_url)
{
    json_t *answer = json_pack("[ssO]", repo_url, h->path.revision, h->files);
    pthread_mutex_lock(&ferry_sources_lock);
    json_t *older = last_answer;
    last_answer = answer;
    pthread_mutex_unlock(&ferry_sources_lock);
    json_decref(older);
}

static ferry_status read_answer(hub *h, const char *text, size_t bytes, ferry_error *err)
{
    json_t *root = json_loadb(text, bytes, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    const char *commit = json_string_value(json_object_get(root, "sha"));
    json_t *files = json_object_get(root, "siblings");
    const bool is_sound = commit != NULL && ferry_hub_is_commit(commit) && json_is_array(files);
    if (is_sound) {
        if (!ferry_hub_is_commit(h->path.revision))
            set_commit(h, commit);
        h->files = json_incref(files);
    }
    json_decref(root);
    return is_sound ? FERRY_OK
                    : ferry_fail(err, FERRY_E_IO,
                                 "cannot read %s: the hub's answer has no commit and list of files",
                                 h->name);
}

/* `*is_down` tells a hub that gave no answer from one that said no. */
static ferry_status ask_for_files(hub *h, bool *is_down, ferry_error *err)
{
    char *repo_url =
        ferry_format(err, "%s/api/%s/%s", h->settings.endpoint, h->path.type, h->path.repo);
    char *revision = repo_url != NULL ? ferry_url_escape(h->path.revision, "", err) : NULL;
    char *url = revision != NULL ? ferry_format(err, "%s/revision/%s", repo_url, revision) : NULL;
    ferry_status status = url != NULL ? FERRY_OK : FERRY_E_NOMEM;
    if (status == FERRY_OK && !recall_files(h, repo_url)) {
        ferry_http_request request = {.settings = &h->settings.http, .url = url, .name = h->name};
        char *text = NULL;
        size_t bytes = 0;
        status = ferry_http_get_text(&request, &text, &bytes, err);
        const int answer = request.response.status;
        *is_down = status == FERRY_E_IO && (answer == 0 || answer == 429 || answer >= 500);
        if (status == FERRY_OK && (status = read_answer(h, text, bytes, err)) == FERRY_OK)
            remember_files(h, repo_url);
        ferry_free(text);
    }
    ferry_free(url);
    ferry_free(revision);
    ferry_free(repo_url);
    return status;
}

/* Finds the commit and its files. Offline, or if the hub is down, the cache stands in. */
static ferry_status pin(hub *h, ferry_error *err)
{
    bool is_down = h->settings.is_offline;
    ferry_error failure;
    if ((is_down ? refuse_offline(h, &failure) : ask_for_files(h, &is_down, &failure)) == FERRY_OK)
        return FERRY_OK;
    if (is_down)
        FERRY_TRY(pin_from_cache(h, err));
    return is_down && kind_in_cache(h, "") != FERRY_PATH_UNKNOWN
               ? FERRY_OK
               : ferry_error_forward(err, &failure);
}

/* What follows the hub's path in the name of its file at `index`, or NULL if that is elsewhere. */
static const char *name_within(const hub *h, size_t index)
{
    const char *name =
        json_string_value(json_object_get(json_array_get(h->files, index), "rfilename"));
    const size_t length = strlen(h->path.file);
    if (name == NULL || length == 0)
        return name;
    return strncmp(name, h->path.file, length) == 0 && name[length] == '/' ? name + length + 1
                                                                           : NULL;
}

static ferry_status list_answer(const hub *h, ferry_folder *folder, ferry_error *err)
{
    json_t *seen = json_object();
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < json_array_size(h->files) && status == FERRY_OK; i++) {
        const char *name = name_within(h, i);
        const size_t length = name != NULL ? strcspn(name, "/") : 0;
        char first[NAME_MAX + 1];
        if (length == 0 || length > NAME_MAX)
            continue;
        snprintf(first, sizeof(first), "%.*s", (int)length, name);
        if (json_object_get(seen, first) != NULL)
            continue;
        const ferry_path_kind kind = name[length] == '/' ? FERRY_PATH_FOLDER : FERRY_PATH_FILE;
        if (json_object_set_new_nocheck(seen, first, json_null()) == 0)
            status = ferry_folder_add(folder, first, length, kind, 0, err);
        else
            status = ferry_fail(err, FERRY_E_NOMEM, "out of host memory while listing %s", h->name);
    }
    json_decref(seen);
    return status;
}

static ferry_status list_cache(const hub *h, ferry_folder *folder, ferry_error *err)
{
    cached c;
    look_in_cache(h, "", &c);
    FERRY_TRY(ferry_folder_list(c.path, folder, err));
    for (size_t i = 0; i < folder->count; i++)
        folder->entries[i].kind = kind_in_cache(h, folder->entries[i].name);
    return FERRY_OK;
}

/* ---- The table ---- */

static ferry_status list(const char *path, ferry_folder *folder, ferry_error *err)
{
    hub h;
    ferry_status status = locate(&h, path, err);
    if (status == FERRY_OK)
        status = pin(&h, err);
    if (status == FERRY_OK)
        status = h.files != NULL ? list_answer(&h, folder, err) : list_cache(&h, folder, err);
    release(&h);
    return status;
}

static bool names_folder(const hub *h)
{
    if (h->files == NULL)
        return kind_in_cache(h, "") == FERRY_PATH_FOLDER;
    for (size_t i = 0; i < json_array_size(h->files); i++) {
        if (name_within(h, i) != NULL)
            return true;
    }
    return h->path.file[0] == '\0';
}

static ferry_status resolve(const char *path, char **resolved, bool *is_folder, ferry_error *err)
{
    hub h;
    ferry_status status = locate(&h, path, err);
    if (status == FERRY_OK && kind_in_cache(&h, "") != FERRY_PATH_FILE)
        status = pin(&h, err);
    if (status == FERRY_OK) {
        *is_folder = names_folder(&h);
        status = (*resolved = pinned_path(&h, err)) != NULL ? FERRY_OK : FERRY_E_NOMEM;
    }
    release(&h);
    return status;
}

static ferry_status open_pinned(hub *h, const char *pinned, const ferry_file_options *options,
                                ferry_file **file, ferry_error *err)
{
    cached c;
    look_in_cache(h, "", &c);
    if (c.kind == FERRY_PATH_FILE)
        return ferry_file_open(c.path, options, file, err);
    if (h->settings.is_offline)
        return refuse_offline(h, err);
    if (h->path.file[0] == '\0')
        return ferry_fail(err, FERRY_E_IO, "%s is a folder", h->name);
    char *escaped = ferry_url_escape(h->path.file, "/", err);
    char *url = escaped != NULL ? ferry_format(err, "%s/%s/resolve/%s/%s", h->settings.endpoint,
                                               h->path.address, h->path.revision, escaped)
                                : NULL;
    ferry_http_request request = {.settings = &h->settings.http, .url = url, .name = pinned};
    const ferry_status status = url != NULL ? ferry_http_file_open(&ferry_hub_source, &request,
                                                                   &h->settings.http, file, err)
                                            : FERRY_E_NOMEM;
    ferry_free(url);
    ferry_free(escaped);
    return status;
}

static ferry_status open_path(const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    hub h;
    char *pinned = NULL;
    ferry_status status = locate(&h, path, err);
    if (status == FERRY_OK && !ferry_hub_is_commit(h.path.revision))
        status = pin(&h, err);
    if (status == FERRY_OK)
        status = (pinned = pinned_path(&h, err)) != NULL
                     ? open_pinned(&h, pinned, options, file, err)
                     : FERRY_E_NOMEM;
    if (status == FERRY_OK) /* the neighbours of a cached file may be only on the hub */
        (*file)->location = pinned;
    else
        ferry_free(pinned);
    release(&h);
    return status;
}

const ferry_source ferry_hub_source = {.prefix = FERRY_HUB_PREFIX,
                                       .open = open_path,
                                       .resolve = resolve,
                                       .list = list,
                                       FERRY_HTTP_FILE_MEMBERS};
