/* Paths and folders, of any source. A path is a local one, or a URL. */
#ifndef FERRY_IO_PATH_H
#define FERRY_IO_PATH_H

#include "io/file.h"

typedef enum ferry_path_kind {
    FERRY_PATH_UNKNOWN, /* the listing does not say, as for a link */
    FERRY_PATH_FILE,
    FERRY_PATH_FOLDER,
} ferry_path_kind;

typedef struct ferry_folder_entry {
    char *name;
    ferry_path_kind kind;
    uint64_t inode; /* 0 if the source has none */
} ferry_folder_entry;

/* What a folder holds, in no order. Zero is empty. */
typedef struct ferry_folder {
    ferry_folder_entry *entries;
    size_t count;
    size_t capacity;
} ferry_folder;

bool ferry_path_is_local(const char *path);

/* The length of "gs" in "gs://bucket", whether or not a source has that scheme; 0 for no URL. */
int ferry_path_scheme_length(const char *path);

/*
 * Says whether `path` is a folder, and gives a path that will go on meaning the same files: for
 * example, with a commit in place of a branch. The caller frees `*resolved`. A path where nothing
 * is may pass for a file.
 */
ferry_status ferry_path_resolve(const char *path, char **resolved, bool *is_folder,
                                ferry_error *err);

/* These two give a string that the caller frees, or NULL for lack of memory. */

/* The path of `name` in the folder of the file at `path`. A folder's own path ends in a slash. */
char *ferry_path_beside(const char *path, const char *name, ferry_error *err);

/* The path as messages may show it, without a password or a query. */
char *ferry_path_redact(const char *path, ferry_error *err);

/* The caller frees the folder, also after a failure. */
ferry_status ferry_folder_list(const char *path, ferry_folder *folder, ferry_error *err);

/* For a source's `list`. The name is the first `length` bytes of `name`. */
ferry_status ferry_folder_add(ferry_folder *folder, const char *name, size_t length,
                              ferry_path_kind kind, uint64_t inode, ferry_error *err);

void ferry_folder_free(ferry_folder *folder);

#endif
