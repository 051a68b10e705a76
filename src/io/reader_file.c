/* The source for bytes that the caller's own function reads. */
#include "io/file.h"

#include <string.h>

#include "base/alloc.h"
#include "base/eventcount.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "base/numbers.h"
#include "base/options.h"
#include "io/lock.h"
#include "io/read_ahead.h"

enum {
    /* Short ranges that lie within this many bytes share a call, and are copied out of a buffer. */
    SHARED_READ_BYTES = 1 << 20,
    GAP_BYTES = 8 << 10,
};

typedef struct reader_file {
    ferry_file base;
    ferry_source source; /* its own, for the depth */
    ferry_file_reader reader;
    ferry_eventcount call_ended;
    /* Guarded by ferry_sources_lock: */
    unsigned calls;      /* in progress */
    unsigned fork_count; /* of the process that `calls` counts for */
    char name[];
} reader_file;

static bool try_to_enter(reader_file *file)
{
    pthread_mutex_lock(&ferry_sources_lock);
    if (file->fork_count != ferry_fork_count())
        file->calls = 0;
    file->fork_count = ferry_fork_count();
    if (file->calls == file->source.depth)
        ferry_eventcount_wait(&file->call_ended, &ferry_sources_lock,
                              ferry_deadline(FERRY_INTERRUPT_POLL_NS));
    const bool has_room = file->calls < file->source.depth;
    file->calls += has_room;
    pthread_mutex_unlock(&ferry_sources_lock);
    return has_room;
}

static void leave(reader_file *file)
{
    pthread_mutex_lock(&ferry_sources_lock);
    file->calls--;
    pthread_mutex_unlock(&ferry_sources_lock);
    ferry_eventcount_notify(&file->call_ended, 1);
}

/* Other statuses mean something else to whoever waits: FERRY_E_TIMEOUT, that the copy goes on. */
static ferry_status as_read_failure(ferry_status status)
{
    return status == FERRY_E_NOMEM || status == FERRY_E_NOT_FOUND ? status : FERRY_E_IO;
}

static ferry_status call(reader_file *file, uint64_t offset, void *memory, size_t bytes,
                         ferry_error *err)
{
    do
        FERRY_TRY(ferry_interrupt_check(err));
    while (!try_to_enter(file));
    ferry_error failure = {0};
    const ferry_status status =
        file->reader.read(file->reader.context, offset, memory, bytes, &failure);
    leave(file);
    if (status == FERRY_OK)
        return FERRY_OK;
    FERRY_TRY(ferry_interrupt_check(err));
    return ferry_fail(err, as_read_failure(status), "cannot read %s at byte %" PRIu64 ": %.*s",
                      file->name, offset, (int)sizeof(failure.message),
                      failure.message[0] != '\0' ? failure.message : ferry_status_name(status));
}

static ferry_status call_for_several(reader_file *file, const ferry_file_range *ranges,
                                     size_t count, ferry_error *err)
{
    const size_t bytes = ferry_range_end(&ranges[count - 1]) - ranges->offset;
    char *buffer = ferry_malloc(1, bytes, err);
    if (buffer == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = call(file, ranges->offset, buffer, bytes, err);
    for (size_t i = 0; i < count && status == FERRY_OK; i++)
        memcpy(ranges[i].memory, buffer + (ranges[i].offset - ranges->offset), ranges[i].bytes);
    ferry_free(buffer);
    return status;
}

static ferry_status fetch(const ferry_file *base, const ferry_file_range *ranges, size_t count,
                          ferry_error *err)
{
    reader_file *file = (reader_file *)base;
    for (size_t shared = 0; count > 0; ranges += shared, count -= shared) {
        shared = 1;
        while (shared < count &&
               ferry_range_end(&ranges[shared]) - ranges->offset <= SHARED_READ_BYTES)
            shared++;
        FERRY_TRY(shared > 1 ? call_for_several(file, ranges, shared, err)
                             : call(file, ranges->offset, ranges->memory, ranges->bytes, err));
    }
    return FERRY_OK;
}

static void destroy(ferry_file *base)
{
    const ferry_file_reader *reader = &((reader_file *)base)->reader;
    ferry_read_ahead_forget(base);
    if (reader->close != NULL)
        reader->close(reader->context);
    ferry_free(base);
}

ferry_status ferry_file_open_reader(const ferry_file_reader *reader, ferry_file **file,
                                    ferry_error *err)
{
    FERRY_REQUIRE(reader, err);
    FERRY_REQUIRE(file, err);
    ferry_file_reader chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_file_reader, &chosen, reader, err));
    if (chosen.read == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "the reader has no read function: set read");
    if (chosen.size > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "the reader's size, %" PRIu64 ", is too large",
                          chosen.size);
    const char *name = chosen.name != NULL ? chosen.name : "the reader";
    reader_file *opened = ferry_calloc(1, sizeof(*opened) + strlen(name) + 1, err);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    opened->source = (ferry_source){
        .destroy = destroy,
        .read = ferry_read_ahead,
        .is_cached = ferry_is_never_cached,
        .fetch = fetch,
        .depth = (unsigned)ferry_clamp(chosen.concurrency, 1, FERRY_MAX_DEPTH),
        .cold_read_bytes = FERRY_REMOTE_READ_BYTES,
        .cold_gap_bytes = GAP_BYTES,
    };
    opened->base = (ferry_file){.source = &opened->source,
                                .references = 1,
                                .path = memcpy(opened->name, name, strlen(name) + 1),
                                .size = chosen.size};
    opened->reader = chosen;
    *file = &opened->base;
    return FERRY_OK;
}

bool ferry_read_is_cancelled(void)
{
    return ferry_interrupt_check(NULL) != FERRY_OK;
}
