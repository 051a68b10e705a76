/* The names in a folder of any source, without the hidden ones, in natural order. */
#ifndef FERRY_CHECKPOINT_LISTING_H
#define FERRY_CHECKPOINT_LISTING_H

#include <limits.h>

#include "io/path.h"

typedef struct ferry_listing {
    const char *path; /* borrowed */
    char *prefix;     /* the path, ending in a slash */
    ferry_folder contents;
    int count;
} ferry_listing;

typedef bool ferry_name_filter(const char *name);

typedef struct ferry_path {
    char text[PATH_MAX];
} ferry_path;

/* The caller closes the listing, also after a failure. */
ferry_status ferry_listing_open(ferry_listing *folder, const char *path, ferry_error *err);

static inline const char *ferry_listing_name(const ferry_listing *folder, int index)
{
    return folder->contents.entries[index].name;
}

/* The next name from position `*at` on that passes `filter`, or NULL. */
const char *ferry_listing_next(const ferry_listing *folder, int *at, ferry_name_filter *filter);

const char *ferry_listing_first(const ferry_listing *folder, ferry_name_filter *filter);

bool ferry_listing_has(const ferry_listing *folder, const char *name);

/*
 * What is at `name`, which may be in a subfolder. Links are followed. FERRY_PATH_UNKNOWN stands for
 * nothing, and for anything but a file or a folder.
 */
ferry_path_kind ferry_listing_kind(const ferry_listing *folder, const char *name);

/* False only for a local file or folder whose permissions keep this process out. */
bool ferry_listing_may_read(const ferry_listing *folder, const char *name);

/* Makes `name` empty in the listing, so that no filter finds it. */
void ferry_listing_hide(const ferry_listing *folder, const char *name);

/* If the path would be too long, the result is empty, which names no file. */
ferry_path ferry_path_join(const char *folder, const char *name);

void ferry_listing_close(ferry_listing *folder);

#endif
