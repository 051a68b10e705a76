/* The names in a folder, without the hidden ones, in natural order. */
#ifndef FERRY_CHECKPOINT_LISTING_H
#define FERRY_CHECKPOINT_LISTING_H

#include <dirent.h>

#include "base/error.h"

typedef struct ferry_listing {
    const char *path; /* borrowed */
    char *prefix;     /* the path, ending in a slash */
    struct dirent **files;
    int count;
} ferry_listing;

typedef bool ferry_name_filter(const char *name);

typedef struct ferry_path {
    char text[PATH_MAX];
} ferry_path;

/* The caller closes the listing, also after a failure. */
ferry_status ferry_listing_open(ferry_listing *folder, const char *path, ferry_error *err);

/* The next name from position `*at` on that passes `filter`, or NULL. */
const char *ferry_listing_next(const ferry_listing *folder, int *at, ferry_name_filter *filter);

const char *ferry_listing_first(const ferry_listing *folder, ferry_name_filter *filter);

bool ferry_listing_has(const ferry_listing *folder, const char *name);

/* If the path would be too long, the result is empty, which names no file. */
ferry_path ferry_path_join(const char *folder, const char *name);

void ferry_listing_close(ferry_listing *folder);

#endif
