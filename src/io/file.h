/*
 * A ferry_file is bytes that any number of threads can read at any offset. Where the bytes come
 * from is known only to its source, which is a table of functions.
 */
#ifndef FERRY_IO_FILE_H
#define FERRY_IO_FILE_H

#include <stdatomic.h>

#include <tensorferry/file.h>

#include "base/error.h"

/* The alignment of the offset, size and memory of a read or write that bypasses the page cache. */
enum {
    FERRY_DIRECT_ALIGNMENT = 4096
};

enum {
    FERRY_MAX_DEPTH = 64,
    /* At 50 ms a request and 80 MB/s a connection, two thirds of a request's time moves bytes. */
    FERRY_REMOTE_READ_BYTES = 8 << 20,
};

typedef struct ferry_file_range {
    uint64_t offset;
    void *memory;
    size_t bytes;
} ferry_file_range;

static inline uint64_t ferry_range_end(const ferry_file_range *range)
{
    return range->offset + range->bytes;
}

/* Gives all the bytes or fails. It may block. */
typedef ferry_status ferry_read_fn(const ferry_file *file, uint64_t offset, void *memory,
                                   size_t bytes, ferry_error *err);

struct ferry_folder;

/* Only `read` is required, and with `is_cached`, the two limits. */
typedef struct ferry_source {
    /* ferry_file_open() passes the paths that start with `prefix` to `open`, with valid options. */
    const char *prefix;
    ferry_status (*open)(const char *path, const ferry_file_options *options, ferry_file **file,
                         ferry_error *err);
    /* Frees the file when its last reference is gone. */
    void (*destroy)(ferry_file *file);

    /* These serve the calls in path.h. `resolve` leaves `*resolved` NULL to keep the path. */
    ferry_status (*resolve)(const char *path, char **resolved, bool *is_folder, ferry_error *err);
    ferry_status (*list)(const char *path, struct ferry_folder *folder, ferry_error *err);
    char *(*beside)(const char *path, const char *name, ferry_error *err);
    char *(*redact)(const char *path, ferry_error *err);

    ferry_read_fn *read;
    bool is_derived; /* see ferry_file_is_derived() */
    /* Needed if a file can be `writable`. */
    ferry_status (*write)(const ferry_file *file, uint64_t offset, const void *memory, size_t bytes,
                          ferry_error *err);
    /* The size at this moment, for a source whose files can grow. */
    uint64_t (*size)(const ferry_file *file);
    /* Fails if the bytes have changed since `open`, for a source whose reads would not notice. */
    ferry_status (*check_unchanged)(const ferry_file *file, ferry_error *err);

    /*
     * Whether the range can be read at about the speed of memory. If not, it is "cold", and the
     * disk threads read it. Without this function, no range is cold.
     */
    bool (*is_cached)(const ferry_file *file, uint64_t offset, uint64_t bytes);
    /* The most to ask for in one cold read: a multiple of FERRY_DIRECT_ALIGNMENT. */
    uint64_t cold_read_bytes;
    /* A cold read goes on through any unwanted gap that is shorter than this. */
    uint64_t cold_gap_bytes;
    /* Called before a `read` of a cold range, to cache it in a better way. It may block. */
    void (*fill_cache)(const ferry_file *file, uint64_t offset, uint64_t bytes);

    /*
     * If it is not 0, the source is "remote", and one transfer keeps this many reads in flight, up
     * to FERRY_MAX_DEPTH. They have threads and slots of their own. No range may be cached, and a
     * read that waits should call ferry_interrupt_check().
     */
    unsigned depth;
    /*
     * Reads ranges with one request. They are in order, and none is empty or overlaps the next.
     * Without this function, a remote source gets a `read` for each range.
     */
    ferry_status (*fetch)(const ferry_file *file, const ferry_file_range *ranges, size_t count,
                          ferry_error *err);

    /*
     * A faster read for cold ranges, which is used only if `can_read_direct` agrees. `memory` and
     * `offset` are equally far from alignment, and the read may overwrite the memory out to the
     * aligned bounds on both sides.
     */
    ferry_read_fn *read_direct;
    bool (*can_read_direct)(ferry_file *file);

    /* Another handle, on which one thread can `read` without contending with others; or NULL. */
    ferry_file *(*duplicate)(const ferry_file *file);
} ferry_source;

/* A source that has more state puts this first in a struct of its own. */
struct ferry_file {
    const ferry_source *source;
    atomic_size_t references;
    const char *path;       /* for messages */
    char *location;         /* owned; NULL if it is `path`. See ferry_file_location(). */
    _Atomic uint64_t size;  /* as last seen */
    uint64_t identity[2];   /* the same for any two handles that one source has on the same bytes */
    const char *memory;     /* the bytes, if they are in host memory; or NULL */
    uint64_t sibling_bytes; /* of the other shards of its checkpoint, which share the page cache */
    ferry_read_mode read_mode;
    bool writable;
    struct ferry_direct_writes *direct_writes; /* see direct_writer.h; usually NULL */
};

/* A file whose bytes are in host memory. It borrows `data` and `name`, and need not be closed. */
ferry_file ferry_memory_file(const void *data, size_t bytes, const char *name);

const ferry_source *ferry_source_of(const char *path);

/*
 * The path to find the file's neighbours by, or NULL if it was not opened by a path. It may hold a
 * secret, so no message shows it.
 */
static inline const char *ferry_file_location(const ferry_file *file)
{
    if (file->source->prefix == NULL)
        return NULL;
    return file->location != NULL ? file->location : file->path;
}

/* How many files to give ferry_file_open_many() at a time, if their paths are like this one. */
size_t ferry_open_depth(const char *path);

/*
 * Opens the files at the same time. `files` starts as NULLs, and the caller closes them, also after
 * a failure.
 */
ferry_status ferry_file_open_many(char *const *paths, size_t count,
                                  const ferry_file_options *options, ferry_file **files,
                                  ferry_error *err);

ferry_file *ferry_file_retain(ferry_file *file);

static inline bool ferry_file_is_same(const ferry_file *a, const ferry_file *b)
{
    return a->source == b->source && a->identity[0] == b->identity[0] &&
           a->identity[1] == b->identity[1];
}

/* Fails unless the file has at least `end` bytes. */
ferry_status ferry_file_check_size(ferry_file *file, uint64_t end, ferry_error *err);

static inline ferry_status ferry_file_read(const ferry_file *file, uint64_t offset, void *memory,
                                           size_t bytes, ferry_error *err)
{
    return file->source->read(file, offset, memory, bytes, err);
}

static inline bool ferry_file_is_remote(const ferry_file *file)
{
    return file->source->depth > 0;
}

/*
 * Reads the ranges one request after another, and nothing ahead. Neighbours in the list that are
 * close together in a remote file share a request.
 */
ferry_status ferry_file_fetch(const ferry_file *file, const ferry_file_range *ranges, size_t count,
                              ferry_error *err);

/* The same with the requests in flight together, for ranges that lie far apart. */
ferry_status ferry_file_read_many(const ferry_file *file, const ferry_file_range *ranges,
                                  size_t count, ferry_error *err);

static inline void ferry_file_fill_cache(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    if (file->source->fill_cache != NULL)
        file->source->fill_cache(file, offset, bytes);
}

static inline ferry_status ferry_file_write(const ferry_file *file, uint64_t offset,
                                            const void *memory, size_t bytes, ferry_error *err)
{
    return file->source->write(file, offset, memory, bytes, err);
}

#endif
