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
 * Opens a regular file. Writes go to the page cache: they are neither atomic nor durable.
 * Blocking: as open().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_file_open(const char *path,
                                                       const ferry_file_options *options,
                                                       ferry_file **file, ferry_error *err);

/** Tickets and batches that use the file keep it open while they last. */
FERRY_API void ferry_file_close(ferry_file *file);

/** The path as it was given, valid until the file is closed. */
FERRY_API const char *ferry_file_path(const ferry_file *file);

FERRY_END_DECLS

#endif
