/* What the source for regular files offers besides its table, to code that needs descriptors. */
#ifndef FERRY_IO_LOCAL_FILE_H
#define FERRY_IO_LOCAL_FILE_H

#include "io/file.h"

/* Makes a handle that owns `fd`, which must be a regular file's. A failure closes `fd`. */
ferry_status ferry_file_adopt(int fd, const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err);

/* The descriptor of a local file that is not parked. */
int ferry_file_descriptor(const ferry_file *file);

/* Another descriptor for a local file, with these open() flags, which the caller closes; or -1. */
int ferry_file_reopen(const ferry_file *file, int flags);

/*
 * If the process has used half of its descriptors, "parks" a local file by closing its descriptor.
 * Each read then opens the path again, and fails if another file is there. The file must be
 * read-only, and not yet in use by another thread. A file of another source is left alone.
 */
ferry_status ferry_file_park_if_scarce(ferry_file *file, ferry_error *err);

typedef struct ferry_fd_path {
    char text[32];
} ferry_fd_path;

/* A path to the descriptor's file, which works even if the file was renamed or has no name. */
ferry_fd_path ferry_path_of_fd(int fd);

#endif
