/*
 * The `read` of a remote source. A header is parsed in many short reads, and often twice, so these
 * are served from longer ones, which the process keeps up to a limit. Tensors do not come this way.
 */
#ifndef FERRY_IO_READ_AHEAD_H
#define FERRY_IO_READ_AHEAD_H

#include "io/file.h"

enum {
    FERRY_LEAST_READ_AHEAD = 64 << 10
};

ferry_read_fn ferry_read_ahead;

/* The `is_cached` of a remote source. */
bool ferry_is_never_cached(const ferry_file *file, uint64_t offset, uint64_t bytes);

/* Keeps a copy of the file's first bytes, which came with opening it, if there is memory. */
void ferry_read_ahead_keep_head(const ferry_file *file, const void *head, size_t bytes);

/* Frees what is kept of the file. Its source calls this before it frees the file. */
void ferry_read_ahead_forget(const ferry_file *file);

#endif
