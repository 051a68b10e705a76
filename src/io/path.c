#include "io/path.h"

#include <string.h>

#include "base/alloc.h"

bool ferry_path_is_local(const char *path)
{
    return ferry_source_of(path)->prefix[0] == '\0';
}

int ferry_path_scheme_length(const char *path)
{
    const size_t length =
        strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
    return strncmp(path + length, "://", 3) == 0 ? (int)length : 0;
}

ferry_status ferry_path_resolve(const char *path, char **resolved, bool *is_folder,
                                ferry_error *err)
{
    const ferry_source *source = ferry_source_of(path);
    *resolved = NULL;
    *is_folder = false;
    if (source->resolve != NULL)
        FERRY_TRY(source->resolve(path, resolved, is_folder, err));
    if (*resolved == NULL)
        *resolved = ferry_format(err, "%s", path);
    return *resolved != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

char *ferry_path_beside(const char *path, const char *name, ferry_error *err)
{
    const ferry_source *source = ferry_source_of(path);
    while (!ferry_path_is_local(path) && strncmp(name, "./", 2) == 0) /* a server would keep it */
        name += 2;
    if (source->beside != NULL)
        return source->beside(path, name, err);
    const char *slash = strrchr(path, '/');
    return ferry_format(err, "%.*s%s", slash != NULL ? (int)(slash + 1 - path) : 0, path, name);
}

char *ferry_path_redact(const char *path, ferry_error *err)
{
    const ferry_source *source = ferry_source_of(path);
    return source->redact != NULL ? source->redact(path, err) : ferry_format(err, "%s", path);
}

ferry_status ferry_folder_list(const char *path, ferry_folder *folder, ferry_error *err)
{
    const ferry_source *source = ferry_source_of(path);
    *folder = (ferry_folder){0};
    if (source->list == NULL)
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "a folder cannot be listed over %s: give the path of a file or of a shard index",
            source->prefix);
    return source->list(path, folder, err);
}

ferry_status ferry_folder_add(ferry_folder *folder, const char *name, size_t length,
                              ferry_path_kind kind, uint64_t inode, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(folder->entries, folder->capacity, folder->count + 1, err));
    char *copy = ferry_format(err, "%.*s", (int)length, name);
    if (copy == NULL)
        return FERRY_E_NOMEM;
    folder->entries[folder->count++] =
        (ferry_folder_entry){.name = copy, .kind = kind, .inode = inode};
    return FERRY_OK;
}

void ferry_folder_free(ferry_folder *folder)
{
    for (size_t i = 0; i < folder->count; i++)
        ferry_free(folder->entries[i].name);
    ferry_free(folder->entries);
    *folder = (ferry_folder){0};
}
