/** Files as the source or destination of a transfer. */
#ifndef TENSORFERRY_FILE_H
#define TENSORFERRY_FILE_H

#include <tensorferry/status.h>

FERRY_BEGIN_DECLS

typedef struct ferry_file ferry_file;

typedef enum ferry_read_mode {
    /**
     * Through the page cache if the file, with any other shards of its checkpoint, fits in the
     * memory that is free. If not, from the cache what is in it, and the rest directly.
     */
    FERRY_READ_AUTO = 0,
    FERRY_READ_BUFFERED = 1, /**< Through the page cache, which leaves the file cached. */
    FERRY_READ_DIRECT = 2    /**< Around the page cache, where the file system allows it. */
} ferry_read_mode;

enum ferry_file_flags {
    FERRY_FILE_WRITABLE = 1 /**< Allow writes, and create the file if needed. Never truncates. */
};

typedef struct ferry_file_options {
    size_t struct_size;
    ferry_read_mode read_mode;
    unsigned flags;
} ferry_file_options;

/**
 * Opens a regular file. Writes go to the page cache: they are neither atomic nor durable. A path
 * that starts with http://, https://, s3:// or hf:// is opened for reading, as docs/sources.md
 * describes. Blocking: as open(), or for a request.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_file_open(const char *path,
                                                       const ferry_file_options *options,
                                                       ferry_file **file, ferry_error *err);

/** Bytes that a function of the caller's reads. They must not change while the file is open. */
typedef struct ferry_file_reader {
    size_t struct_size;
    uint64_t size;
    /**
     * Gives all the bytes, or fails and may write a message into `err`. It runs on any thread, and
     * may block. It must not wait for a transfer from the same file.
     */
    ferry_status (*read)(void *context, uint64_t offset, void *memory, size_t bytes,
                         ferry_error *err);
    /** Optional. Runs once, on any thread, when the file is closed and no transfer uses it. */
    void (*close)(void *context);
    void *context;
    const char *name; /**< Optional, for messages. It is copied. */
    /** How many calls of `read` may run at once. 0 means one; more than 64 are not made. */
    size_t concurrency;
} ferry_file_reader;

/**
 * Opens a file for reading through `reader`. It reads nothing, and if it fails, `close` is not
 * called. A read that fails gives FERRY_E_IO, unless its status is FERRY_E_NOMEM or
 * FERRY_E_NOT_FOUND.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_file_open_reader(const ferry_file_reader *reader,
                                                              ferry_file **file, ferry_error *err);

/**
 * Within a reader's `read`: whether its bytes are no longer wanted. A cancelled transfer ends only
 * when its reads have returned, so a `read` that may wait long should ask now and then, and fail.
 */
FERRY_API bool ferry_read_is_cancelled(void);

/** Tickets and batches that use the file keep it open while they last. */
FERRY_API void ferry_file_close(ferry_file *file);

/**
 * The path as it was given, valid until the file is closed. A URL has lost its password and query,
 * and a file of the hub is named by its commit, or by its place in the hub's cache.
 */
FERRY_API const char *ferry_file_path(const ferry_file *file);

/**
 * Whether the file's bytes are computed from those at its path, so that an offset in it says
 * nothing about those. A checkpoint's deflated and big-endian tensors are in such files, as are
 * those that it stores in pieces.
 */
FERRY_API bool ferry_file_is_derived(const ferry_file *file);

FERRY_END_DECLS

#endif
