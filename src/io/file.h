/* Reading and writing files at an offset, from any number of threads. */
#ifndef FERRY_IO_FILE_H
#define FERRY_IO_FILE_H

#include <stdatomic.h>
#include <sys/types.h>

#include <tensorferry/file.h>

#include "base/error.h"

/* Of the offset, size and memory of a direct read or write. */
enum {
    FERRY_DIRECT_ALIGNMENT = 4096
};

struct ferry_file {
    atomic_size_t references;
    int fd;            /* -1 once it is parked */
    char *parked_path; /* absolute */
    struct timespec parked_mtime;
    atomic_int direct_fd; /* opened on first need; see file.c for its other values */
    bool writable;
    ferry_read_mode read_mode;
    dev_t filesystem;
    ino_t inode;
    _Atomic uint64_t size; /* as last seen */
    void *window;          /* never touched: it is mapped only to ask what is cached */
    size_t window_bytes;
    struct ferry_direct *direct; /* while it is written around the page cache; see writer.h */
    char path[];
};

/* Makes a handle that owns `fd`, a regular file's; or fails and closes it. */
ferry_status ferry_file_adopt(int fd, const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err);

ferry_file *ferry_file_retain(ferry_file *file);

/*
 * If the process has used half of its descriptors, closes that of a read-only file which nothing is
 * using yet. Each read then opens the file again, and fails if that is no longer the same file.
 */
ferry_status ferry_file_park_if_scarce(ferry_file *file, ferry_error *err);

static inline bool ferry_file_is_same(const ferry_file *a, const ferry_file *b)
{
    return a->filesystem == b->filesystem && a->inode == b->inode;
}

/* Fails unless the file has `end` bytes. */
ferry_status ferry_file_check_size(ferry_file *file, uint64_t end, ferry_error *err);

/* Whether most of the range is in the page cache, going by a few samples. True if unknown. */
bool ferry_file_is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes);

/* Whether the file system has accepted direct reads so far. */
bool ferry_file_can_read_direct(ferry_file *file);

typedef struct ferry_fd_path {
    char text[32];
} ferry_fd_path;

/* A path to the descriptor's file, whatever has become of its name. */
ferry_fd_path ferry_path_of_fd(int fd);

/* Another descriptor for it, with these open() flags, which the caller closes; or -1. */
int ferry_file_reopen(const ferry_file *file, int flags);

/* `fd` is the file's own, or one from ferry_file_reopen(). */
ferry_status ferry_file_read_by(const ferry_file *file, int fd, uint64_t offset, void *memory,
                                size_t bytes, ferry_error *err);

static inline ferry_status ferry_file_read(const ferry_file *file, uint64_t offset, void *memory,
                                           size_t bytes, ferry_error *err)
{
    return ferry_file_read_by(file, file->fd, offset, memory, bytes, err);
}

/*
 * Reads around the page cache if it can. `memory` and `offset` must be equally far from alignment,
 * and the memory is written out to the aligned bounds on both sides.
 */
ferry_status ferry_file_read_direct(ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                                    ferry_error *err);

ferry_status ferry_file_write(const ferry_file *file, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err);

#endif
