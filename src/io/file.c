#include "io/file.h"

#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/network_threads.h"
#include "base/numbers.h"
#include "base/options.h"

extern const ferry_source ferry_local_source, ferry_http_source, ferry_https_source,
    ferry_s3_source, ferry_hub_source;

/* A path is opened by the last source whose prefix it has. The first one's prefix is empty. */
static const ferry_source *const sources[] = {&ferry_local_source, &ferry_http_source,
                                              &ferry_https_source, &ferry_s3_source,
                                              &ferry_hub_source};

const ferry_source *ferry_source_of(const char *path)
{
    size_t i = FERRY_COUNT_OF(sources) - 1;
    while (i > 0 && strncasecmp(path, sources[i]->prefix, strlen(sources[i]->prefix)) != 0)
        i--;
    return sources[i];
}

ferry_status ferry_file_open(const char *path, const ferry_file_options *options, ferry_file **file,
                             ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    FERRY_REQUIRE(file, err);
    ferry_file_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_file_options, &chosen, options, err));
    if ((unsigned)chosen.read_mode > FERRY_READ_DIRECT)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s: %d is not a read mode: use one of FERRY_READ_*", path,
                          (int)chosen.read_mode);
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_file_options, chosen.flags, FERRY_FILE_WRITABLE, 0, err));
    const ferry_source *source = ferry_source_of(path);
    if ((chosen.flags & FERRY_FILE_WRITABLE) != 0 && source->write == NULL)
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "a file cannot be written over %s: write to a local path, and upload that",
            source->prefix);
    return source->open(path, &chosen, file, err);
}

size_t ferry_open_depth(const char *path)
{
    return ferry_max(ferry_source_of(path)->depth, 1);
}

typedef struct opening {
    char *const *paths;
    const ferry_file_options *options;
    ferry_file **files;
} opening;

static ferry_status open_one(void *context, size_t index, ferry_error *err)
{
    const opening *o = context;
    return ferry_file_open(o->paths[index], o->options, &o->files[index], err);
}

ferry_status ferry_file_open_many(char *const *paths, size_t count,
                                  const ferry_file_options *options, ferry_file **files,
                                  ferry_error *err)
{
    opening o = {.paths = paths, .options = options, .files = files};
    return ferry_network_for_each(count, count, open_one, &o, err);
}

/* How many of the ranges, from the first, go into one request. */
static size_t count_together(const ferry_file *file, const ferry_file_range *ranges, size_t count)
{
    const ferry_source *source = file->source;
    size_t together = 1;
    for (; source->fetch != NULL && ranges->bytes > 0 && together < count; together++) {
        const ferry_file_range *next = &ranges[together];
        const uint64_t reached = ferry_range_end(next - 1);
        if (next->bytes == 0 || next->offset < reached ||
            next->offset - reached > source->cold_gap_bytes ||
            ferry_range_end(next) - ranges->offset > source->cold_read_bytes)
            break;
    }
    return together;
}

ferry_status ferry_file_fetch(const ferry_file *file, const ferry_file_range *ranges, size_t count,
                              ferry_error *err)
{
    for (size_t together = 0; count > 0; ranges += together, count -= together) {
        together = count_together(file, ranges, count);
        FERRY_TRY(file->source->fetch != NULL && ranges->bytes > 0
                      ? file->source->fetch(file, ranges, together, err)
                      : ferry_file_read(file, ranges->offset, ranges->memory, ranges->bytes, err));
    }
    return FERRY_OK;
}

typedef struct reading {
    const ferry_file *file;
    const ferry_file_range *ranges;
    size_t *starts; /* the first range of each request, and then the count */
} reading;

static ferry_status read_one(void *context, size_t index, ferry_error *err)
{
    const reading *r = context;
    return ferry_file_fetch(r->file, r->ranges + r->starts[index],
                            r->starts[index + 1] - r->starts[index], err);
}

ferry_status ferry_file_read_many(const ferry_file *file, const ferry_file_range *ranges,
                                  size_t count, ferry_error *err)
{
    if (!ferry_file_is_remote(file))
        return ferry_file_fetch(file, ranges, count, err);
    reading r = {
        .file = file, .ranges = ranges, .starts = ferry_calloc(count + 1, sizeof(size_t), err)};
    if (r.starts == NULL)
        return FERRY_E_NOMEM;
    size_t requests = 0;
    for (size_t done = 0; done < count; r.starts[++requests] = done)
        done += count_together(file, ranges + done, count - done);
    const ferry_status status =
        ferry_network_for_each(requests, file->source->depth, read_one, &r, err);
    ferry_free(r.starts);
    return status;
}

ferry_file *ferry_file_retain(ferry_file *file)
{
    if (file != NULL)
        atomic_fetch_add_explicit(&file->references, 1, memory_order_relaxed);
    return file;
}

void ferry_file_close(ferry_file *file)
{
    if (file == NULL || atomic_fetch_sub(&file->references, 1) != 1)
        return;
    ferry_free(file->location);
    if (file->source->destroy != NULL)
        file->source->destroy(file);
}

const char *ferry_file_path(const ferry_file *file)
{
    return file != NULL ? file->path : NULL;
}

bool ferry_file_is_derived(const ferry_file *file)
{
    return file != NULL && file->source->is_derived;
}

ferry_status ferry_file_check_size(ferry_file *file, uint64_t end, ferry_error *err)
{
    if (end > file->size && file->source->size != NULL)
        file->size = file->source->size(file);
    const uint64_t size = file->size;
    if (end > size)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it ends at byte %" PRIu64 " of %s, which has only %" PRIu64, end,
                          file->path, size);
    return FERRY_OK;
}
