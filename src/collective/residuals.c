/* Resetting, saving and restoring a rank's residuals. */
#include <stdio.h>
#include <string.h>

#include <tensorferry/save.h>

#include "base/alloc.h"
#include "collective/reducer.h"

#define OWNER_KEY "tensorferry_residuals"

/* Between steps nothing of the library's is at work on them. */
static const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                           .stream = FERRY_STREAM_NONE};

const ferry_entry *ferry_reducer_residuals(const ferry_reducer *reducer, size_t *count)
{
    const bool has_any = reducer != NULL && !(reducer->options.flags & FERRY_REDUCE_NO_FEEDBACK);
    if (count != NULL)
        *count = has_any ? 2 * reducer->count : 0;
    return has_any ? reducer->residuals : NULL;
}

ferry_status ferry_reducer_reset(ferry_reducer *reducer, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    static const char zeros[256]; /* which each residual's room is a multiple of */
    const int64_t shape[] = {reducer->residual_bytes / (int64_t)sizeof(zeros), sizeof(zeros)};
    const ferry_view all = {ferry_tensor_view(reducer->memory)->data, .shape = shape, .rank = 2};
    const ferry_view repeated = {(void *)zeros, .shape = shape, .strides = (int64_t[]){0, 1},
                                 .rank = 2};
    return ferry_copy(&all, &repeated, &at_once, err);
}

typedef struct owner {
    char text[96];
} owner;

/* All that decides which values a stripe has, besides the tensors' shapes. */
static owner owner_of(const ferry_reducer *r)
{
    owner o;
    snprintf(o.text, sizeof(o.text), "rank %d of %d, block size %" PRId64, r->transport.rank,
             r->transport.ranks, r->options.block_size);
    return o;
}

ferry_status ferry_reducer_save(const ferry_reducer *reducer, const char *path, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    size_t count = 0;
    const ferry_entry *residuals = ferry_reducer_residuals(reducer, &count);
    const owner self = owner_of(reducer);
    const ferry_metadata_item item = {OWNER_KEY, self.text};
    const ferry_save_options options = {sizeof(options), &at_once, &item, 1,
                                        .flags = FERRY_SAVE_ONE_FILE};
    return ferry_checkpoint_save(path, residuals, count, &options, err);
}

static ferry_status check_owner(const ferry_reducer *r, const ferry_checkpoint *file,
                                ferry_error *err)
{
    const owner self = owner_of(r);
    const char *key = NULL;
    const char *value = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(file, i, &key, &value); i++) {
        if (strcmp(key, OWNER_KEY) != 0)
            continue;
        return strcmp(value, self.text) == 0
                   ? FERRY_OK
                   : ferry_fail(err, FERRY_E_INVALID, "its residuals are for %s, not for %s", value,
                                self.text);
    }
    return ferry_fail(err, FERRY_E_INVALID, "it does not hold a reducer's residuals");
}

static ferry_status load(const ferry_reducer *r, const ferry_checkpoint *file, ferry_error *err)
{
    size_t count = 0;
    const ferry_entry *residuals = ferry_reducer_residuals(r, &count);
    FERRY_TRY(check_owner(r, file, err));
    if (ferry_checkpoint_count(file) != count)
        return ferry_fail(err, FERRY_E_INVALID, "it has %zu residuals, and the reducer %zu",
                          ferry_checkpoint_count(file), count);
    ferry_target *targets = ferry_calloc(count + 1, sizeof(*targets), err);
    if (targets == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < count; i++)
        targets[i] = (ferry_target){residuals[i].name, residuals[i].view, NULL};
    const ferry_status status = ferry_checkpoint_load_into(file, targets, count, &at_once, err);
    ferry_free(targets);
    return status;
}

ferry_status ferry_reducer_load(ferry_reducer *reducer, const char *path, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    ferry_checkpoint *file = NULL;
    FERRY_TRY(ferry_checkpoint_open(path, NULL, &file, err));
    const ferry_status status = load(reducer, file, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "%s", path);
    ferry_checkpoint_close(file);
    return status;
}
