#include "io/direct_writer.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/pages.h"
#include "base/sort.h"
#include "io/local_file.h"

enum {
    PAGE = FERRY_DIRECT_ALIGNMENT,
    BUFFER_BYTES = 4 << 20,
};

/* A page of the file that has some of its bytes, and waits for other writers to add the rest. */
typedef struct partial_page {
    uint64_t offset; /* the first field, since ferry_lower_bound() searches by it */
    size_t filled;
    char *data;
} partial_page;

struct ferry_direct_writes {
    int fd;
    pthread_mutex_t lock; /* guards the fields below */
    partial_page *pages;  /* sorted by offset */
    size_t page_count;
    size_t page_capacity;
    char *free_buffers; /* a list of buffers, each of which starts with the next one's address */
};

ferry_status ferry_direct_writes_begin(ferry_file *file, ferry_error *err)
{
    const int fd = ferry_file_reopen(file, O_WRONLY | O_DIRECT);
    if (fd < 0)
        return FERRY_OK;
    file->direct_writes = ferry_calloc(1, sizeof(*file->direct_writes), err);
    if (file->direct_writes == NULL) {
        close(fd);
        return FERRY_E_NOMEM;
    }
    file->direct_writes->fd = fd;
    pthread_mutex_init(&file->direct_writes->lock, NULL);
    return FERRY_OK;
}

static char *take_free_buffer(struct ferry_direct_writes *direct)
{
    pthread_mutex_lock(&direct->lock);
    char *buffer = direct->free_buffers;
    if (buffer != NULL)
        memcpy(&direct->free_buffers, buffer, sizeof(direct->free_buffers));
    pthread_mutex_unlock(&direct->lock);
    return buffer;
}

ferry_status ferry_direct_writes_end(ferry_file *file, ferry_status status, ferry_error *err)
{
    struct ferry_direct_writes *direct = file->direct_writes;
    if (direct == NULL)
        return status;
    for (size_t i = 0; i < direct->page_count; i++) {
        const partial_page *last = &direct->pages[i];
        if (status == FERRY_OK)
            status = ferry_file_write(file, last->offset, last->data, last->filled, err);
        ferry_free(last->data);
    }
    for (char *buffer; (buffer = take_free_buffer(direct)) != NULL;)
        ferry_pages_unmap(buffer, BUFFER_BYTES);
    pthread_mutex_destroy(&direct->lock);
    close(direct->fd);
    ferry_free(direct->pages);
    ferry_free(direct);
    file->direct_writes = NULL;
    return status;
}

static ferry_status find_partial_page(struct ferry_direct_writes *direct, uint64_t offset,
                                      partial_page **found, ferry_error *err)
{
    const size_t at =
        ferry_lower_bound(direct->pages, direct->page_count, sizeof(partial_page), offset);
    if (at == direct->page_count || direct->pages[at].offset != offset) {
        FERRY_TRY(FERRY_RESERVE(direct->pages, direct->page_capacity, direct->page_count + 1, err));
        char *page = ferry_malloc(1, PAGE, err);
        if (page == NULL)
            return FERRY_E_NOMEM;
        memmove(direct->pages + at + 1, direct->pages + at,
                (direct->page_count++ - at) * sizeof(partial_page));
        direct->pages[at] = (partial_page){.offset = offset, .data = page};
    }
    *found = &direct->pages[at];
    return FERRY_OK;
}

/*
 * Sets `*is_ours` if this writer is to write the page at `offset`, which its buffer then holds
 * whole. That is so if the writer has all of the page, or if adding its bytes completes the partial
 * page.
 */
static ferry_status share_page(const ferry_writer *w, uint64_t offset, bool *is_ours,
                               ferry_error *err)
{
    const size_t from = ferry_max(w->begin, offset) - offset;
    const size_t bytes = ferry_min(w->end, offset + PAGE) - offset - from;
    *is_ours = bytes == PAGE;
    if (*is_ours)
        return FERRY_OK;

    struct ferry_direct_writes *direct = w->file->direct_writes;
    char *ours = w->buffer + (offset - ferry_align_down(w->begin, PAGE));
    partial_page *shared = NULL;
    pthread_mutex_lock(&direct->lock);
    const ferry_status status = find_partial_page(direct, offset, &shared, err);
    if (status == FERRY_OK) {
        memcpy(shared->data + from, ours + from, bytes);
        shared->filled += bytes;
        *is_ours = shared->filled == PAGE;
    }
    if (*is_ours) {
        memcpy(ours, shared->data, PAGE);
        ferry_free(shared->data);
        memmove(shared, shared + 1,
                (size_t)(direct->pages + --direct->page_count - shared) * sizeof(partial_page));
    }
    pthread_mutex_unlock(&direct->lock);
    return status;
}

static ferry_status flush(ferry_writer *w, ferry_error *err)
{
    if (w->begin == w->end)
        return FERRY_OK;
    const uint64_t first = ferry_align_down(w->begin, PAGE);
    const uint64_t last = ferry_align_down(w->end - 1, PAGE);
    bool has_first = false;
    FERRY_TRY(share_page(w, first, &has_first, err));
    bool has_last = has_first;
    if (last != first)
        FERRY_TRY(share_page(w, last, &has_last, err));
    w->begin = w->end;

    const uint64_t begin = has_first ? first : first + PAGE;
    const uint64_t end = has_last ? last + PAGE : last;
    if (begin >= end)
        return FERRY_OK;
    const char *memory = w->buffer + (begin - first);
    const ssize_t put = pwrite(w->file->direct_writes->fd, memory, end - begin, (off_t)begin);
    /* Whatever went wrong, an ordinary write either does the rest or names the cause. */
    const size_t done = put > 0 ? (size_t)put : 0;
    return ferry_file_write(w->file, begin + done, memory + done, end - begin - done, err);
}

ferry_status ferry_writer_put(ferry_writer *writer, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err)
{
    if (writer->file->direct_writes == NULL)
        return ferry_file_write(writer->file, offset, memory, bytes, err);
    if (writer->buffer == NULL)
        writer->buffer = take_free_buffer(writer->file->direct_writes);
    if (writer->buffer == NULL)
        FERRY_TRY(ferry_pages_map(BUFFER_BYTES, -1, (void **)&writer->buffer, err));

    for (size_t done = 0; done < bytes;) {
        if (writer->end != offset + done ||
            writer->end - ferry_align_down(writer->begin, PAGE) == BUFFER_BYTES) {
            FERRY_TRY(flush(writer, err));
            writer->begin = writer->end = offset + done;
        }
        const size_t used = writer->end - ferry_align_down(writer->begin, PAGE);
        const size_t taken = ferry_min(bytes - done, BUFFER_BYTES - used);
        memcpy(writer->buffer + used, (const char *)memory + done, taken);
        writer->end += taken;
        done += taken;
    }
    return FERRY_OK;
}

ferry_status ferry_writer_finish(ferry_writer *writer, ferry_status status, ferry_error *err)
{
    if (writer->buffer == NULL)
        return status;
    if (status == FERRY_OK)
        status = flush(writer, err);
    struct ferry_direct_writes *direct = writer->file->direct_writes;
    pthread_mutex_lock(&direct->lock);
    memcpy(writer->buffer, &direct->free_buffers, sizeof(direct->free_buffers));
    direct->free_buffers = writer->buffer;
    pthread_mutex_unlock(&direct->lock);
    writer->buffer = NULL;
    return status;
}
