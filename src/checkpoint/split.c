/* A split GGUF has no index. Each file says how many there are, and their names are numbered. */
#include "checkpoint/checkpoint.h"

#include <string.h>

#include "base/alloc.h"

/* Adds the files from `first` up to, but not including, `end`, counting from 0. */
static ferry_status open_range(ferry_checkpoint *checkpoint, const ferry_file *given,
                               const char *name, uint64_t first, uint64_t end, ferry_error *err)
{
    const size_t count = end - first;
    const char **names = ferry_malloc(count, sizeof(*names) + sizeof(ferry_file_name), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    ferry_file_name *texts = (ferry_file_name *)(names + count);
    for (size_t i = 0; i < count; i++) {
        texts[i] = ferry_name_renumber(name, first + i + 1);
        names[i] = texts[i].text;
    }
    const ferry_status status =
        ferry_checkpoint_open_shards(checkpoint, ferry_file_location(given), names, count, err);
    ferry_free(names);
    return status;
}

static ferry_status open_others(ferry_checkpoint *checkpoint, const ferry_file *given,
                                const ferry_split *split, ferry_error *err)
{
    const char *name = given->path + ferry_folder_length(given->path);
    ferry_shard_name parsed;
    if (split->files > FERRY_MAX_SHARDS)
        return ferry_refuse_past_limit(given->path, FERRY_MAX_SHARDS, "shards", err);
    if (split->index >= split->files || !ferry_numbered_name_parse(name, &parsed) ||
        parsed.number != split->index + 1 || parsed.total != split->files)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is file %" PRIu64 " of a split model, whose other files are found "
                          "only if its name ends in -%05" PRIu64 "-of-%05" PRIu64 ".gguf",
                          given->path, split->index + 1, split->index + 1, split->files);

    FERRY_TRY(open_range(checkpoint, given, name, 0, split->index, err));
    ferry_shard *shards = checkpoint->shards;
    const ferry_shard listed = shards[0];
    memmove(shards, shards + 1, split->index * sizeof(*shards));
    shards[split->index] = listed;
    return open_range(checkpoint, given, name, split->index + 1, split->files, err);
}

static ferry_status check_belonging(ferry_checkpoint *checkpoint, const ferry_file *given,
                                    const ferry_split *split, ferry_error *err)
{
    uint64_t tensors = 0;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        ferry_shard *shard = &checkpoint->shards[i];
        FERRY_TRY(ferry_checkpoint_list_shard(checkpoint, shard, err));
        const ferry_split *own = &shard->list.split;
        if (own->files != split->files || own->index != i || own->tensors != split->tensors)
            return ferry_fail(err, FERRY_E_FORMAT, "%s is not file %zu of the same model as %s",
                              shard->file->path, i + 1, given->path);
        tensors += shard->list.count;
    }
    if (tensors != split->tensors)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s belongs to a model of %" PRIu64
                          " tensors, but its files hold %" PRIu64,
                          given->path, split->tensors, tensors);
    return FERRY_OK;
}

ferry_status ferry_checkpoint_complete_split(ferry_checkpoint *checkpoint, ferry_error *err)
{
    FERRY_TRY(ferry_checkpoint_list_shard(checkpoint, checkpoint->shards, err));
    const ferry_file *given = checkpoint->shards->file;
    const ferry_split split = checkpoint->shards->list.split;
    if (split.files <= 1 || ferry_file_location(given) == NULL)
        return FERRY_OK;
    if (checkpoint->shard_count == 1)
        FERRY_TRY(open_others(checkpoint, given, &split, err));
    return check_belonging(checkpoint, given, &split, err);
}
