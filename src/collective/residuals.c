/* Resetting, saving and restoring a rank's residuals. */
#include <stdio.h>
#include <string.h>

#include <tensorferry/save.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "collective/reducer.h"
#include "tensor/view.h"

#define OWNER_KEY "tensorferry_residuals"

/* Between steps no work touches the residuals, so copies need wait for no stream. */
static const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                           .stream = FERRY_STREAM_NONE};

const ferry_entry *ferry_reducer_residuals(const ferry_reducer *reducer, size_t *count)
{
    const bool has_any = reducer != NULL && !(reducer->options.flags & FERRY_REDUCE_NO_FEEDBACK);
    if (count != NULL)
        *count = has_any ? 2 * reducer->count : 0;
    return has_any ? reducer->residuals : NULL;
}

/* Zeroes one or more residuals and their padding, from `offset` in the reducer's memory. */
static ferry_status clear(const ferry_reducer *r, uint64_t offset, int64_t bytes, ferry_error *err)
{
    static const char zeros[256]; /* each residual is padded to a multiple of this */
    const int64_t shape[] = {ferry_divide_up(bytes, sizeof(zeros)), sizeof(zeros)};
    ferry_view room = ferry_view_of_shape(FERRY_U8, 2, shape);
    ferry_view repeated = room;
    room.data = ferry_tensor_view(r->memory)->data;
    room.offset = offset;
    repeated.data = (void *)zeros;
    repeated.strides = (int64_t[]){0, 1};
    return ferry_copy(&room, &repeated, &at_once, err);
}

ferry_status ferry_reducer_reset(ferry_reducer *reducer, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    return clear(reducer, 0, reducer->residual_bytes, err);
}

/*
 * The rank and settings that residuals were saved with. Together with the tensors, and whether they
 * are plain, these decide which values a stripe has.
 */
typedef struct owner {
    bool follows_last_axis;
    char text[96];
} owner;

/* The owner that a reducer with `flags`, and otherwise like `r`, would save as. */
static owner owner_of(const ferry_reducer *r, unsigned flags)
{
    owner o = {.follows_last_axis = (flags & FERRY_REDUCE_LAST_AXIS) != 0};
    if (r->options.block_size == 0 && !o.follows_last_axis)
        snprintf(o.text, sizeof(o.text), "rank %d of %d, default blocks", r->transport.rank,
                 r->transport.ranks);
    else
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
    const owner self = owner_of(reducer, reducer->options.flags);
    const ferry_metadata_item item = {.key = OWNER_KEY, .value = self.text};
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .copy = &at_once,
                                        .metadata = &item,
                                        .metadata_count = 1,
                                        .flags = FERRY_SAVE_ONE_FILE};
    return ferry_checkpoint_save(path, residuals, count, &options, err);
}

/* With no block size, the file may differ in FERRY_REDUCE_LAST_AXIS, as files of version 1.0 do. */
static ferry_status read_owner(const ferry_reducer *r, const ferry_checkpoint *file, owner *found,
                               ferry_error *err)
{
    const owner self = owner_of(r, r->options.flags);
    const char *key = NULL;
    const char *value = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(file, i, &key, &value); i++) {
        if (strcmp(key, OWNER_KEY) != 0)
            continue;
        *found = strcmp(value, self.text) == 0
                     ? self
                     : owner_of(r, r->options.flags ^ FERRY_REDUCE_LAST_AXIS);
        return strcmp(value, found->text) == 0
                   ? FERRY_OK
                   : ferry_fail(err, FERRY_E_INVALID,
                                "its residuals are for %s, not for %s: load the file that this "
                                "rank saved, or start from zero",
                                value, self.text);
    }
    return ferry_fail(
        err, FERRY_E_INVALID,
        "it does not hold a reducer's residuals: give a file from ferry_reducer_save()");
}

/* Finds which values of tensor `index` the file's stripe residual belongs to. */
static ferry_status find_saved_stripe(const ferry_reducer *r, const ferry_checkpoint *file,
                                      const owner *saver, size_t index, ferry_stripe *saved,
                                      ferry_error *err)
{
    const ferry_member *m = &r->members[index];
    const bool has_block_size = r->options.block_size != 0;
    const int64_t rows = has_block_size ? m->rows : ferry_default_rows(m, saver->follows_last_axis);
    *saved = ferry_stripe_of(m, rows, r->transport.rank, r->transport.ranks);
    const ferry_entry *entry = ferry_checkpoint_find(file, m->names[1]);
    const bool is_flat = entry != NULL && entry->view.rank == 1;
    if (is_flat && entry->bytes == 0 && !has_block_size && !saver->follows_last_axis)
        saved->count = 0; /* the tensor was plain */
    if (is_flat && entry->view.shape[0] == saved->count)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID, "it has no \"%s\" of %" PRId64 " values", m->names[1],
                      saved->count);
}

static bool is_own_stripe(const ferry_reducer *r, size_t index, const ferry_stripe *saved)
{
    return saved->first == ferry_stripe_at(r, r->transport.rank, index)->first &&
           saved->count == r->residuals[2 * index + 1].view.shape[0];
}

/*
 * Another rank now sums the saved stripe's values. So their residual is added to this rank's
 * residual for the whole tensor, and is sent with that. Unquantizing a column of whole words does
 * the addition on any device.
 */
static ferry_status add_saved_stripe(const ferry_reducer *r, const ferry_checkpoint *file,
                                     const ferry_member *m, const ferry_stripe *saved,
                                     ferry_error *err)
{
    const ferry_dtype real = ferry_real_dtype(m);
    const int64_t word = ferry_value_bytes(real);
    const int64_t bytes = (FERRY_HEADER_WORDS + saved->count) * word;
    char *column = ferry_calloc((size_t)bytes, 1, err);
    if (column == NULL)
        return FERRY_E_NOMEM;
    const ferry_target target = {
        .name = m->names[1],
        .view = ferry_flat_view(column, FERRY_HEADER_WORDS * word, real, &saved->count)};
    const ferry_matrix matrix = {
        .values = ferry_flat_view(ferry_tensor_view(r->memory)->data,
                                  (int64_t)m->flat_residual.offset + saved->first * word, real,
                                  &saved->count),
        .packed = ferry_flat_view(column, 0, FERRY_U8, &bytes)};
    const ferry_quantize_options adding =
        ferry_coding(ferry_dtype_bits(real), 0, FERRY_QUANTIZE_ADD);
    ferry_status status = ferry_checkpoint_load_into(file, &target, 1, &at_once, err);
    if (status == FERRY_OK)
        status = ferry_unquantize(&matrix, 1, &adding, err);
    ferry_free(column);
    return status;
}

/* `targets` has room for all the residuals, and `saved` for a stripe of each tensor. */
static ferry_status load_residuals(const ferry_reducer *r, const ferry_checkpoint *file,
                                   const owner *saver, ferry_target *targets, ferry_stripe *saved,
                                   ferry_error *err)
{
    size_t count = 0;
    for (size_t i = 0; i < r->count; i++) {
        const ferry_entry *pair = &r->residuals[2 * i];
        FERRY_TRY(find_saved_stripe(r, file, saver, i, &saved[i], err));
        targets[count++] = (ferry_target){.name = pair[0].name, .view = pair[0].view};
        if (is_own_stripe(r, i, &saved[i]))
            targets[count++] = (ferry_target){.name = pair[1].name, .view = pair[1].view};
    }
    FERRY_TRY(ferry_checkpoint_load_into(file, targets, count, &at_once, err));
    for (size_t i = 0; i < r->count; i++) {
        const ferry_entry *own = &r->residuals[2 * i + 1];
        if (is_own_stripe(r, i, &saved[i]))
            continue;
        FERRY_TRY(clear(r, own->view.offset, (int64_t)own->bytes, err));
        if (saved[i].count > 0)
            FERRY_TRY(add_saved_stripe(r, file, &r->members[i], &saved[i], err));
    }
    return FERRY_OK;
}

static ferry_status load(const ferry_reducer *r, const ferry_checkpoint *file, ferry_error *err)
{
    owner saver;
    size_t count = 0;
    FERRY_TRY(read_owner(r, file, &saver, err));
    ferry_reducer_residuals(r, &count);
    if (ferry_checkpoint_count(file) != count)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it has %zu residuals, and the reducer %zu: it was saved for another list of tensors",
            ferry_checkpoint_count(file), count);
    if (count == 0)
        return FERRY_OK;
    ferry_target *targets = ferry_calloc(count, sizeof(*targets), err);
    ferry_stripe *saved = ferry_calloc(r->count, sizeof(*saved), err);
    const ferry_status status = targets != NULL && saved != NULL
                                    ? load_residuals(r, file, &saver, targets, saved, err)
                                    : FERRY_E_NOMEM;
    ferry_free(saved);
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
