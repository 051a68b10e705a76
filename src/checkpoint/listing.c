#include "checkpoint/listing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "checkpoint/names.h"

static const char *separator_after(const char *folder)
{
    return ferry_has_suffix(folder, "/") ? "" : "/";
}

static int compare_entries(const void *a, const void *b)
{
    return strverscmp(((const ferry_folder_entry *)a)->name, ((const ferry_folder_entry *)b)->name);
}

/* This also leaves out the "._name" files that macOS puts beside the real ones. */
static void drop_hidden(ferry_folder *contents)
{
    size_t kept = 0;
    for (size_t i = 0; i < contents->count; i++) {
        if (contents->entries[i].name[0] == '.')
            ferry_free(contents->entries[i].name);
        else
            contents->entries[kept++] = contents->entries[i];
    }
    contents->count = kept;
}

ferry_status ferry_listing_open(ferry_listing *folder, const char *path, ferry_error *err)
{
    *folder = (ferry_listing){.path = path};
    FERRY_TRY(ferry_folder_list(path, &folder->contents, err));
    drop_hidden(&folder->contents);
    folder->count = (int)folder->contents.count;
    if (folder->count > 0)
        qsort(folder->contents.entries, folder->contents.count, sizeof(ferry_folder_entry),
              compare_entries);
    folder->prefix = ferry_format(err, "%s%s", path, separator_after(path));
    return folder->prefix != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

const char *ferry_listing_next(const ferry_listing *folder, int *at, ferry_name_filter *filter)
{
    while (*at < folder->count) {
        const char *name = ferry_listing_name(folder, (*at)++);
        if (filter(name))
            return name;
    }
    return NULL;
}

const char *ferry_listing_first(const ferry_listing *folder, ferry_name_filter *filter)
{
    return ferry_listing_next(folder, &(int){0}, filter);
}

static ferry_folder_entry *find(const ferry_listing *folder, const char *name)
{
    for (int i = 0; i < folder->count; i++) {
        if (strcmp(ferry_listing_name(folder, i), name) == 0)
            return &folder->contents.entries[i];
    }
    return NULL;
}

bool ferry_listing_has(const ferry_listing *folder, const char *name)
{
    return find(folder, name) != NULL;
}

ferry_path_kind ferry_listing_kind(const ferry_listing *folder, const char *name)
{
    if (ferry_path_is_local(folder->path)) {
        struct stat facts;
        if (stat(ferry_path_join(folder->path, name).text, &facts) != 0)
            return FERRY_PATH_UNKNOWN;
        return S_ISREG(facts.st_mode)   ? FERRY_PATH_FILE
               : S_ISDIR(facts.st_mode) ? FERRY_PATH_FOLDER
                                        : FERRY_PATH_UNKNOWN;
    }
    /* A name in a remote subfolder passes for a file, and opening it tells whether it is one. */
    ferry_path first;
    name = ferry_without_dot_slash(name);
    snprintf(first.text, sizeof(first.text), "%.*s", (int)strcspn(name, "/"), name);
    const ferry_folder_entry *entry = find(folder, first.text);
    if (entry == NULL)
        return FERRY_PATH_UNKNOWN;
    return strchr(name, '/') != NULL ? FERRY_PATH_FILE : entry->kind;
}

bool ferry_listing_may_read(const ferry_listing *folder, const char *name)
{
    const int needed = ferry_listing_kind(folder, name) == FERRY_PATH_FOLDER ? R_OK | X_OK : R_OK;
    return !ferry_path_is_local(folder->path) ||
           access(ferry_path_join(folder->path, name).text, needed) == 0;
}

void ferry_listing_hide(const ferry_listing *folder, const char *name)
{
    ferry_folder_entry *entry = find(folder, name);
    if (entry != NULL)
        entry->name[0] = '\0';
}

ferry_path ferry_path_join(const char *folder, const char *name)
{
    ferry_path path;
    if (snprintf(path.text, sizeof(path.text), "%s%s%s", folder, separator_after(folder), name) >=
        (int)sizeof(path.text))
        path.text[0] = '\0';
    return path;
}

void ferry_listing_close(ferry_listing *folder)
{
    ferry_folder_free(&folder->contents);
    ferry_free(folder->prefix);
}
