#include "checkpoint/save/destination.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/alloc.h"

/*
 * Models often have names like "Llama-3.2-1B". So in a copy of a folder, only an ending that is all
 * letters counts as an extension.
 */
static bool has_extension(const char *name, const ferry_origin *origin)
{
    const char *dot = strrchr(name, '.');
    if (dot == NULL || origin == NULL || origin->folder == NULL)
        return dot != NULL;
    while (isalpha((unsigned char)dot[1]))
        dot++;
    return dot[1] == '\0';
}

static ferry_status choose_kind(ferry_destination *d, const char *path, const char *name,
                                const ferry_origin *origin, const ferry_save_options *options,
                                ferry_error *err)
{
    struct stat facts;
    const bool exists = stat(path, &facts) == 0;
    const bool is_folder = exists ? S_ISDIR(facts.st_mode) : *name == '\0';
    const bool must_be_file = (options->flags & FERRY_SAVE_ONE_FILE) != 0;
    if (is_folder ? must_be_file : exists && !S_ISREG(facts.st_mode))
        return ferry_fail(err, FERRY_E_IO, "cannot save to %s: it is %s", path,
                          is_folder ? "a folder" : "not a regular file");

    const bool suits_folder =
        !has_extension(name, origin) ||
        (options->max_shard_bytes != 0 && !ferry_has_suffix(name, FERRY_WEIGHTS_SUFFIX));
    if (!is_folder && !must_be_file && ferry_is_json_name(name))
        d->kind = FERRY_TO_INDEX;
    else if (is_folder || (!must_be_file && !exists && suits_folder))
        d->kind = FERRY_TO_FOLDER;
    else
        d->kind = FERRY_TO_FILE;
    return FERRY_OK;
}

static int length_without(const char *name, const char *suffix)
{
    const size_t length = strlen(name);
    const bool has_suffix =
        length >= strlen(suffix) && strcasecmp(name + length - strlen(suffix), suffix) == 0;
    return (int)(has_suffix ? length - strlen(suffix) : length);
}

/* `name` is that of the one file, or else of the index. */
static void set_names(ferry_destination *d, const char *name)
{
    int length = (int)strlen(name);
    if (d->kind != FERRY_TO_FILE) {
        const int without_index = length_without(name, FERRY_INDEX_SUFFIX);
        length = without_index < length ? without_index : length_without(name, ".json");
    }
    d->index = ferry_name_join(name, "");
    snprintf(d->single.text, sizeof(d->single.text), "%.*s", length, name);
    d->stem_length =
        ferry_is_weights_name(d->single.text) ? length - (int)strlen(FERRY_WEIGHTS_SUFFIX) : length;
}

/* Some file systems refuse to flush a folder, because they have no need to. */
static bool sync_folder(int fd)
{
    return fsync(fd) == 0 || errno == EINVAL;
}

static ferry_status make_folder(const ferry_destination *d, const char *path, ferry_error *err)
{
    if (access(path, F_OK) == 0)
        return FERRY_OK;
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return ferry_fail_errno(err, errno, "cannot create the folder %s", path);
    if (!d->is_durable)
        return FERRY_OK;

    char above[PATH_MAX];
    snprintf(above, sizeof(above), "%s/..", path);
    const int fd = open(above, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const ferry_status status = fd < 0 || sync_folder(fd)
                                    ? FERRY_OK
                                    : ferry_fail_errno(err, errno, "cannot flush %s", above);
    if (fd >= 0)
        close(fd);
    return status;
}

static ferry_status make_folders(const ferry_destination *d, const char *path, ferry_error *err)
{
    for (const char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        ferry_path above;
        snprintf(above.text, sizeof(above.text), "%.*s", (int)(slash - path), path);
        FERRY_TRY(make_folder(d, above.text, err));
    }
    return make_folder(d, path, err);
}

static ferry_status open_folder(ferry_destination *d, const char *path, ferry_error *err)
{
    char absolute[PATH_MAX];
    if (realpath(path, absolute) != NULL)
        d->folder = open(absolute, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (d->folder < 0 || fstat(d->folder, &d->folder_facts) != 0)
        return ferry_fail_errno(err, errno, "cannot save in %s", path);
    d->folder_path = ferry_format(err, "%s", absolute);
    return d->folder_path != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

static const char *last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != NULL ? slash + 1 : path;
}

static ferry_path parent_of(const char *path)
{
    ferry_path parent = {"."};
    if (last_part(path) != path)
        snprintf(parent.text, sizeof(parent.text), "%.*s", (int)(last_part(path) - path), path);
    return parent;
}

static ferry_status open_file_or_index(ferry_destination *d, const char *path, ferry_error *err)
{
    set_names(d, last_part(path));
    return open_folder(d, parent_of(path).text, err);
}

/* ---- Naming a folder's checkpoint ---- */

typedef struct naming {
    ferry_folder_facts facts;
    const char *stem; /* unless the config names a file */
} naming;

/* A name that no library looks for opens again only if it is the folder's only checkpoint. */
static bool can_take_stem(const ferry_listing *folder, const char *stem)
{
    const ferry_file_name single = ferry_name_join(stem, FERRY_WEIGHTS_SUFFIX);
    return stem[0] != '\0' &&
           (ferry_listing_first(folder, ferry_is_weights_name) == NULL ||
            ferry_listing_has(folder, single.text) ||
            ferry_listing_has(folder, ferry_name_join(single.text, FERRY_INDEX_SUFFIX).text));
}

static void follow_origin(ferry_destination *d, const ferry_listing *folder,
                          const ferry_origin *origin, naming *n)
{
    const bool is_unclaimed = n->facts.convention == NULL && n->facts.configured.text[0] == '\0';
    /* The config of one library's model would misdescribe a folder of another's. */
    d->takes_companions = is_unclaimed || n->facts.convention == origin->facts.convention;
    d->differs_in_quantization = n->facts.has_config && origin->facts.has_config &&
                                 n->facts.is_quantized != origin->facts.is_quantized;
    if (d->takes_companions && !ferry_listing_has(folder, FERRY_CONFIG_FILE))
        n->facts.configured = origin->facts.configured;
    if (!is_unclaimed)
        return;
    n->facts.convention = origin->facts.convention;
    if (n->facts.convention == NULL && can_take_stem(folder, origin->stem.text))
        n->stem = origin->stem.text;
}

/* diffusers reads a pipeline's weights from its subfolders, so it would keep the old ones. */
static ferry_status refuse_pipeline(const ferry_listing *folder, const naming *n, ferry_error *err)
{
    const bool is_named =
        n->facts.convention != NULL || strcmp(n->stem, ferry_transformers.stem) != 0;
    if (is_named || !ferry_listing_has(folder, "model_index.json"))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s is a diffusers pipeline: save to the subfolder of one of its models",
                      folder->path);
}

static ferry_status choose_naming(ferry_destination *d, const char *path,
                                  const ferry_origin *origin, naming *n, ferry_error *err)
{
    ferry_listing folder = {0};
    ferry_status status = FERRY_OK;
    if (access(path, F_OK) == 0) {
        status = ferry_listing_open(&folder, path, err);
        if (status == FERRY_OK)
            status = ferry_folder_examine(&folder, &n->facts, err);
    }
    if (status == FERRY_OK && origin != NULL && origin->folder != NULL)
        follow_origin(d, &folder, origin, n);
    if (n->facts.convention != NULL)
        n->stem = n->facts.convention->stem;
    if (status == FERRY_OK)
        status = refuse_pipeline(&folder, n, err);
    ferry_listing_close(&folder);
    return status;
}

static ferry_status open_configured(ferry_destination *d, const char *path, const char *name,
                                    bool has_shards, ferry_error *err)
{
    d->kind = ferry_is_index_name(name) ? FERRY_TO_INDEX : FERRY_TO_FILE;
    if (d->kind == FERRY_TO_FILE && has_shards)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the config for %s names one file, %s, but the tensors make shards: "
                          "leave out the shard size",
                          path, name);
    const ferry_path configured = ferry_path_join(path, name);
    if (configured.text[0] == '\0')
        return ferry_fail_errno(err, ENAMETOOLONG, "cannot save to %.200s", path);
    FERRY_TRY(make_folders(d, parent_of(configured.text).text, err));
    return open_file_or_index(d, configured.text, err);
}

static ferry_status open_model_folder(ferry_destination *d, const char *path,
                                      const ferry_origin *origin, bool has_shards, ferry_error *err)
{
    naming n = {.stem = ferry_transformers.stem};
    FERRY_TRY(choose_naming(d, path, origin, &n, err));
    if (n.facts.configured.text[0] != '\0')
        return open_configured(d, path, n.facts.configured.text, has_shards, err);
    d->convention = n.facts.convention;
    if (d->convention != NULL && !d->convention->reads_shards && has_shards)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s is for %s, which reads only one file, but the tensors make shards: "
                          "leave out the shard size",
                          path, d->convention->library);
    set_names(d, ferry_name_join(n.stem, FERRY_WEIGHTS_SUFFIX FERRY_INDEX_SUFFIX).text);
    FERRY_TRY(make_folders(d, path, err));
    return open_folder(d, path, err);
}

/* ---- The calls ---- */

static ferry_status begin(ferry_destination *d, const char *path, bool is_durable, ferry_error *err)
{
    *d = (ferry_destination){.folder = -1, .is_durable = is_durable};
    if (*path == '\0')
        return ferry_fail(err, FERRY_E_INVALID, "the path to save to is empty");
    if (ferry_path_scheme_length(path) > 0)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "cannot save over %.*s://: save to a local path, and upload that",
                          ferry_path_scheme_length(path), path);
    if (strlen(last_part(path)) > NAME_MAX || strlen(path) + sizeof("/..") > PATH_MAX)
        return ferry_fail_errno(err, ENAMETOOLONG, "cannot save to %.200s", path);
    return FERRY_OK;
}

ferry_status ferry_destination_open(ferry_destination *destination, const char *path,
                                    const ferry_origin *origin, const ferry_save_options *options,
                                    size_t shard_count, ferry_error *err)
{
    FERRY_TRY(begin(destination, path, (options->flags & FERRY_SAVE_NOT_DURABLE) == 0, err));
    FERRY_TRY(choose_kind(destination, path, last_part(path), origin, options, err));
    if (destination->kind == FERRY_TO_FOLDER)
        return open_model_folder(destination, path, origin, shard_count > 1, err);
    if (destination->kind == FERRY_TO_FILE && shard_count > 1)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s is one file, but the tensors make %zu shards: give a folder", path,
                          shard_count);
    return open_file_or_index(destination, path, err);
}

ferry_status ferry_destination_open_for_shards(ferry_destination *destination, const char *path,
                                               const ferry_save_options *options, ferry_error *err)
{
    FERRY_TRY(begin(destination, path, (options->flags & FERRY_SAVE_NOT_DURABLE) == 0, err));
    destination->kind = FERRY_TO_FOLDER;
    return open_model_folder(destination, path, NULL, true, err);
}

ferry_status ferry_destination_open_folder(ferry_destination *destination, const char *path,
                                           bool is_durable, ferry_error *err)
{
    FERRY_TRY(begin(destination, path, is_durable, err));
    destination->kind = FERRY_TO_FOLDER;
    FERRY_TRY(make_folders(destination, path, err));
    return open_folder(destination, path, err);
}

ferry_status ferry_destination_sync(const ferry_destination *destination, ferry_error *err)
{
    if (!destination->is_durable || sync_folder(destination->folder))
        return FERRY_OK;
    return ferry_fail_errno(err, errno, "cannot flush %s", destination->folder_path);
}

bool ferry_destination_has(const ferry_destination *destination, const char *name)
{
    struct stat facts;
    return fstatat(destination->folder, name, &facts, AT_SYMLINK_NOFOLLOW) == 0;
}

bool ferry_destination_remove(const ferry_destination *destination, const char *name)
{
    return unlinkat(destination->folder, name, 0) == 0 || errno == ENOENT;
}

ferry_status ferry_destination_fail(const ferry_destination *destination, const char *verb,
                                    const char *name, ferry_error *err)
{
    return ferry_fail_errno(err, errno, "cannot %s %s/%s", verb, destination->folder_path, name);
}

void ferry_destination_close(ferry_destination *destination)
{
    if (destination->folder >= 0)
        close(destination->folder);
    ferry_free(destination->folder_path);
}
