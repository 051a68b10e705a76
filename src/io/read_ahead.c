#include "io/read_ahead.h"

#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "io/lock.h"

enum {
    MOST_READ_AHEAD = 4 << 20,
    MOST_KEPT_BYTES = 64 << 20,
};

typedef struct extent {
    struct extent *next;
    const ferry_file *file;
    uint64_t offset;
    size_t bytes;
    char data[];
} extent;

static extent *kept; /* the latest to be used comes first; guarded by ferry_sources_lock */

static extent *create(const ferry_file *file, uint64_t offset, size_t bytes, ferry_error *err)
{
    extent *e = ferry_malloc(1, sizeof(*e) + bytes, err);
    if (e != NULL)
        *e = (extent){.file = file, .offset = offset, .bytes = bytes};
    return e;
}

/* Frees the extents of `file`, which may be NULL, and those past the limit. Needs the lock. */
static void trim(const ferry_file *file)
{
    size_t total = 0;
    for (extent **at = &kept, *e; (e = *at) != NULL;) {
        /* Counting a short one as more keeps the list short. */
        if (e->file == file || (total += ferry_max(e->bytes, 16 * FERRY_KIB)) > MOST_KEPT_BYTES) {
            *at = e->next;
            ferry_free(e);
        } else {
            at = &e->next;
        }
    }
}

static void keep(extent *e)
{
    pthread_mutex_lock(&ferry_sources_lock);
    e->next = kept;
    kept = e;
    trim(NULL);
    pthread_mutex_unlock(&ferry_sources_lock);
}

/*
 * Copies what is kept of the range's start, and returns how much that is. If it is nothing,
 * `*window` is how far to read ahead, which doubles for as long as the file is read in order.
 */
static size_t copy_kept(const ferry_file *file, uint64_t offset, char *memory, size_t bytes,
                        size_t *window)
{
    size_t copied = 0;
    *window = FERRY_LEAST_READ_AHEAD;
    pthread_mutex_lock(&ferry_sources_lock);
    for (extent **at = &kept, *e; copied == 0 && (e = *at) != NULL; at = &e->next) {
        if (e->file != file || offset < e->offset || offset > e->offset + e->bytes)
            continue;
        *window = ferry_clamp(2 * e->bytes, *window, MOST_READ_AHEAD);
        copied = ferry_min(bytes, e->offset + e->bytes - offset);
        if (copied > 0) {
            memcpy(memory, e->data + (offset - e->offset), copied);
            *at = e->next;
            e->next = kept;
            kept = e;
        }
    }
    pthread_mutex_unlock(&ferry_sources_lock);
    return copied;
}

static ferry_status fetch_ahead(const ferry_file *file, ferry_file_range wanted, size_t window,
                                ferry_error *err)
{
    if (wanted.bytes > MOST_KEPT_BYTES / 2)
        return file->source->fetch(file, &wanted, 1, err);
    const size_t bytes = ferry_min(ferry_max(wanted.bytes, window), file->size - wanted.offset);
    extent *e = create(file, wanted.offset, bytes, err);
    if (e == NULL)
        return FERRY_E_NOMEM;
    const ferry_file_range ahead = {.offset = e->offset, .memory = e->data, .bytes = bytes};
    const ferry_status status = file->source->fetch(file, &ahead, 1, err);
    if (status == FERRY_OK) {
        memcpy(wanted.memory, e->data, wanted.bytes);
        keep(e);
    } else {
        ferry_free(e);
    }
    return status;
}

ferry_status ferry_read_ahead(const ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                              ferry_error *err)
{
    const uint64_t size = file->size;
    if (offset > size || bytes > size - offset)
        return ferry_fail(err, FERRY_E_IO, "%s has no byte %" PRIu64, file->path,
                          ferry_max(offset, size));
    for (size_t done = 0, copied = 0, window = 0; done < bytes; done += copied) {
        const ferry_file_range rest = {
            .offset = offset + done, .memory = (char *)memory + done, .bytes = bytes - done};
        if ((copied = copy_kept(file, rest.offset, rest.memory, rest.bytes, &window)) == 0)
            return fetch_ahead(file, rest, window, err);
    }
    return FERRY_OK;
}

bool ferry_is_never_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    (void)file, (void)offset, (void)bytes;
    return false;
}

void ferry_read_ahead_keep_head(const ferry_file *file, const void *head, size_t bytes)
{
    extent *e = bytes > 0 ? create(file, 0, bytes, NULL) : NULL;
    if (e != NULL) {
        memcpy(e->data, head, bytes);
        keep(e);
    }
}

void ferry_read_ahead_forget(const ferry_file *file)
{
    pthread_mutex_lock(&ferry_sources_lock);
    trim(file);
    pthread_mutex_unlock(&ferry_sources_lock);
}
