#include "io/direct_writer.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/pages.h"
#include "base/sort.h"

enum {
    PAGE = FERRY_DIRECT_ALIGNMENT,
    BUFFER_BYTES = 4 << 20,
};

typedef struct partial_page {
    uint64_t offset; /* first, as the key to search by */
    size_t filled;
    char *page;
} partial_page;

struct ferry_direct {
    int fd;
    pthread_mutex_t lock;        /* for all below */
    partial_page *partial_pages; /* by offset */
    size_t partial_page_count;
    size_t partial_page_capacity;
    char *spare; /* a list of buffers, each of which starts with the next one's address */
};

ferry_status ferry_direct_begin(ferry_file *file, ferry_error *err)
{
    const int fd = ferry_file_reopen(file, O_WRONLY | O_DIRECT);
    if (fd < 0)
        return FERRY_OK;
    file->direct = ferry_calloc(1, sizeof(*file->direct), err);
    if (file->direct == NULL) {
        close(fd);
        return FERRY_E_NOMEM;
    }
    file->direct->fd = fd;
    pthread_mutex_init(&file->direct->lock, NULL);
    return FERRY_OK;
}

static char *take_spare(struct ferry_direct *direct)
{
    pthread_mutex_lock(&direct->lock);
    char *buffer = direct->spare;
    if (buffer != NULL)
        memcpy(&direct->spare, buffer, sizeof(direct->spare));
    pthread_mutex_unlock(&direct->lock);
    return buffer;
}

ferry_status ferry_direct_end(ferry_file *file, ferry_status status, ferry_error *err)
{
    struct ferry_direct *direct = file->direct;
    if (direct == NULL)
        return status;
    for (size_t i = 0; i < direct->partial_page_count; i++) {
        const partial_page *last = &direct->partial_pages[i];
        if (status == FERRY_OK)
            status = ferry_file_write(file, last->offset, last->page, last->filled, err);
        ferry_free(last->page);
    }
    for (char *buffer; (buffer = take_spare(direct)) != NULL;)
        ferry_pages_unmap(buffer, BUFFER_BYTES);
    pthread_mutex_destroy(&direct->lock);
    close(direct->fd);
    ferry_free(direct->partial_pages);
    ferry_free(direct);
    file->direct = NULL;
    return status;
}

static ferry_status find_partial_page(struct ferry_direct *direct, uint64_t offset,
                                      partial_page **found, ferry_error *err)
{
    const size_t at = ferry_lower_bound(direct->partial_pages, direct->partial_page_count,
                                        sizeof(partial_page), offset);
    if (at == direct->partial_page_count || direct->partial_pages[at].offset != offset) {
        FERRY_TRY(FERRY_RESERVE(direct->partial_pages, direct->partial_page_capacity,
                                direct->partial_page_count + 1, err));
        char *page = ferry_malloc(1, PAGE, err);
        if (page == NULL)
            return FERRY_E_NOMEM;
        memmove(direct->partial_pages + at + 1, direct->partial_pages + at,
                (direct->partial_page_count++ - at) * sizeof(partial_page));
        direct->partial_pages[at] = (partial_page){offset, 0, page};
    }
    *found = &direct->partial_pages[at];
    return FERRY_OK;
}

/* Adds our share of one page to its partial_page. If that completes it, our buffer gets the whole
 * page. */
static ferry_status share_page(const ferry_writer *w, uint64_t offset, bool *is_ours,
                               ferry_error *err)
{
    const size_t from = ferry_max(w->begin, offset) - offset;
    const size_t bytes = ferry_min(w->end, offset + PAGE) - offset - from;
    *is_ours = bytes == PAGE;
    if (*is_ours)
        return FERRY_OK;

    struct ferry_direct *direct = w->file->direct;
    char *ours = w->buffer + (offset - ferry_align_down(w->begin, PAGE));
    partial_page *s = NULL;
    pthread_mutex_lock(&direct->lock);
    const ferry_status status = find_partial_page(direct, offset, &s, err);
    if (status == FERRY_OK) {
        memcpy(s->page + from, ours + from, bytes);
        s->filled += bytes;
        *is_ours = s->filled == PAGE;
    }
    if (*is_ours) {
        memcpy(ours, s->page, PAGE);
        ferry_free(s->page);
        memmove(s, s + 1,
                (size_t)(direct->partial_pages + --direct->partial_page_count - s) *
                    sizeof(partial_page));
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
    const ssize_t put = pwrite(w->file->direct->fd, memory, end - begin, (off_t)begin);
    /* Whatever went wrong, an ordinary write either does the rest or names the cause. */
    const size_t done = put > 0 ? (size_t)put : 0;
    return ferry_file_write(w->file, begin + done, memory + done, end - begin - done, err);
}

ferry_status ferry_writer_put(ferry_writer *writer, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err)
{
    if (writer->file->direct == NULL)
        return ferry_file_write(writer->file, offset, memory, bytes, err);
    if (writer->buffer == NULL)
        writer->buffer = take_spare(writer->file->direct);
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
    struct ferry_direct *direct = writer->file->direct;
    pthread_mutex_lock(&direct->lock);
    memcpy(writer->buffer, &direct->spare, sizeof(direct->spare));
    direct->spare = writer->buffer;
    pthread_mutex_unlock(&direct->lock);
    writer->buffer = NULL;
    return status;
}
