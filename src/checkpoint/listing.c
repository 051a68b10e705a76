#include "checkpoint/listing.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "checkpoint/names.h"

static const char *separator_after(const char *folder)
{
    return ferry_has_suffix(folder, "/") ? "" : "/";
}

/* This also leaves out the "._name" files that macOS puts beside the real ones. */
static int is_visible(const struct dirent *file)
{
    return file->d_name[0] != '.';
}

ferry_status ferry_listing_open(ferry_listing *folder, const char *path, ferry_error *err)
{
    *folder = (ferry_listing){.path = path};
    const int count = scandir(path, &folder->files, is_visible, versionsort);
    if (count < 0)
        return ferry_fail_errno(err, errno, "cannot list %s", path);
    folder->count = count;
    folder->prefix = ferry_format(err, "%s%s", path, separator_after(path));
    return folder->prefix != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

const char *ferry_listing_next(const ferry_listing *folder, int *at, ferry_name_filter *filter)
{
    while (*at < folder->count) {
        const char *name = folder->files[(*at)++]->d_name;
        if (filter(name))
            return name;
    }
    return NULL;
}

const char *ferry_listing_first(const ferry_listing *folder, ferry_name_filter *filter)
{
    return ferry_listing_next(folder, &(int){0}, filter);
}

bool ferry_listing_has(const ferry_listing *folder, const char *name)
{
    for (int i = 0; i < folder->count; i++) {
        if (strcmp(folder->files[i]->d_name, name) == 0)
            return true;
    }
    return false;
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
    for (int i = 0; i < folder->count; i++)
        free(folder->files[i]);
    free(folder->files);
    ferry_free(folder->prefix);
}
