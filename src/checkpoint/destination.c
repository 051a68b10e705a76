#include "checkpoint/destination.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"

static ferry_status choose_kind(ferry_destination *d, const char *path, const char *name,
                                const ferry_save_options *options, ferry_error *err)
{
    struct stat facts;
    const bool exists = stat(path, &facts) == 0;
    const bool is_folder = exists ? S_ISDIR(facts.st_mode) : *name == '\0';
    const bool must_be_file = (options->flags & FERRY_SAVE_ONE_FILE) != 0;
    if (is_folder ? must_be_file : exists && !S_ISREG(facts.st_mode))
        return ferry_fail(err, FERRY_E_IO, "cannot save to %s: it is %s", path,
                          is_folder ? "a folder" : "not a regular file");

    const bool suits_folder =
        strchr(name, '.') == NULL ||
        (options->max_shard_bytes != 0 && !ferry_has_suffix(name, FERRY_WEIGHTS_SUFFIX));
    if (!is_folder && !must_be_file && ferry_has_suffix(name, ".json"))
        d->kind = FERRY_TO_INDEX;
    else if (is_folder || (!must_be_file && !exists && suits_folder))
        d->kind = FERRY_TO_FOLDER;
    else
        d->kind = FERRY_TO_FILE;
    return FERRY_OK;
}

static int length_without(const char *name, const char *suffix)
{
    return (int)(strlen(name) - (ferry_has_suffix(name, suffix) ? strlen(suffix) : 0));
}

static void choose_names(ferry_destination *d, const char *name)
{
    if (d->kind == FERRY_TO_FOLDER)
        name = FERRY_MODEL_INDEX;
    const char *suffix = ferry_has_suffix(name, FERRY_INDEX_SUFFIX) ? FERRY_INDEX_SUFFIX : ".json";
    snprintf(d->index.text, sizeof(d->index.text), "%s", name);
    snprintf(d->single.text, sizeof(d->single.text), "%.*s",
             length_without(name, d->kind == FERRY_TO_FILE ? "" : suffix), name);
    d->stem_length = length_without(d->single.text, FERRY_WEIGHTS_SUFFIX);
}

/* Some file systems cannot, because they have no need to. */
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

/* `path` is cut at each slash in turn, and restored. */
static ferry_status make_folders(const ferry_destination *d, char *path, ferry_error *err)
{
    for (char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        FERRY_TRY(make_folder(d, path, err));
        *slash = '/';
    }
    return make_folder(d, path, err);
}

static ferry_status open_folder(ferry_destination *d, char *path, ferry_error *err)
{
    if (d->kind == FERRY_TO_FOLDER)
        FERRY_TRY(make_folders(d, path, err));
    char absolute[PATH_MAX];
    if (realpath(path, absolute) != NULL)
        d->folder = open(absolute, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (d->folder < 0 || fstat(d->folder, &d->folder_facts) != 0)
        return ferry_fail_errno(err, errno, "cannot save in %s", path);
    d->folder_path = ferry_format(err, "%s", absolute);
    return d->folder_path != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

ferry_status ferry_destination_open(ferry_destination *destination, const char *path,
                                    const ferry_save_options *options, size_t shard_count,
                                    ferry_error *err)
{
    *destination = (ferry_destination){
        .folder = -1, .is_durable = (options->flags & FERRY_SAVE_NOT_DURABLE) == 0};
    const char *slash = strrchr(path, '/');
    const char *name = slash != NULL ? slash + 1 : path;
    if (*path == '\0')
        return ferry_fail(err, FERRY_E_INVALID, "the path to save to is empty");
    if (strlen(name) > NAME_MAX || strlen(path) + sizeof("/..") > PATH_MAX)
        return ferry_fail_errno(err, ENAMETOOLONG, "cannot save to %.200s", path);
    FERRY_TRY(choose_kind(destination, path, name, options, err));
    if (destination->kind == FERRY_TO_FILE && shard_count > 1)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s is one file, but the tensors make %zu shards: give a folder", path,
                          shard_count);
    choose_names(destination, name);

    char folder[PATH_MAX] = ".";
    if (destination->kind == FERRY_TO_FOLDER)
        snprintf(folder, sizeof(folder), "%s", path);
    else if (slash != NULL)
        snprintf(folder, sizeof(folder), "%.*s", (int)(name - path), path);
    return open_folder(destination, folder, err);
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
