#include "io/file.h"

#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"

extern const ferry_source ferry_local_source;

/* A path is opened by the last source whose prefix it has. The first one's prefix is empty. */
static const ferry_source *const sources[] = {&ferry_local_source};

const ferry_source *ferry_source_of(const char *path)
{
    size_t i = FERRY_COUNT_OF(sources) - 1;
    while (i > 0 && strncmp(path, sources[i]->prefix, strlen(sources[i]->prefix)) != 0)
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
        return ferry_fail(err, FERRY_E_INVALID, "%s: %d is not a read mode", path,
                          (int)chosen.read_mode);
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_file_options, chosen.flags, FERRY_FILE_WRITABLE, 0, err));
    return ferry_source_of(path)->open(path, &chosen, file, err);
}

size_t ferry_open_depth(const char *path)
{
    (void)path;
    return 1;
}

ferry_status ferry_file_open_many(char *const *paths, size_t count,
                                  const ferry_file_options *options, ferry_file **files,
                                  ferry_error *err)
{
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(ferry_file_open(paths[i], options, &files[i], err));
    return FERRY_OK;
}

ferry_status ferry_file_read_many(const ferry_file *file, const ferry_file_range *ranges,
                                  size_t count, ferry_error *err)
{
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(ferry_file_read(file, ranges[i].offset, ranges[i].memory, ranges[i].bytes, err));
    return FERRY_OK;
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
