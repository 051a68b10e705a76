/* Loading: a batch, or a list of pairs, whose sources are a checkpoint's entries. */
#include "checkpoint/checkpoint.h"

#include <string.h>

#include "base/alloc.h"
#include "base/sized.h"
#include "tensor/dtype.h"

static ferry_status find(const ferry_checkpoint *checkpoint, const char *name,
                         const ferry_entry **entry, ferry_error *err)
{
    if (name == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "a name to load from %s is NULL", checkpoint->name);
    *entry = ferry_checkpoint_find(checkpoint, name);
    if (*entry == NULL)
        return ferry_fail(err, FERRY_E_NOT_FOUND, "%s has no tensor \"%s\"", checkpoint->name,
                          name);
    return FERRY_OK;
}

/* `axes` has room for twice the entry's rank. */
static ferry_status select_part(const ferry_entry *entry, const ferry_slice *slice, int64_t *axes,
                                ferry_view *part, ferry_error *err)
{
    *part = entry->view;
    if (slice == NULL)
        return FERRY_OK;
    const ferry_status status = ferry_view_slice(part, slice, axes, axes + part->rank, part, err);
    if (status != FERRY_OK)
        ferry_error_blame_tensor(err, entry->name, 0);
    return status;
}

static ferry_status add_to_batch(const ferry_checkpoint *checkpoint, ferry_device *device,
                                 const char *const *names, size_t count,
                                 const ferry_load_options *options, ferry_batch *batch,
                                 ferry_tensor **tensors, ferry_error *err)
{
    const ferry_form cast = {.struct_size = sizeof(cast), .dtype = &options->float_dtype};
    for (size_t i = 0; i < count; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
        if (names != NULL)
            FERRY_TRY(find(checkpoint, names[i], &entry, err));
        int64_t axes[2 * FERRY_MAX_RANK];
        ferry_view part;
        FERRY_TRY(select_part(entry, options->slices != NULL ? options->slices[i] : NULL, axes,
                              &part, err));
        FERRY_TRY(ferry_batch_add(batch, device, &part, entry->name, &tensors[i], err));
        if (ferry_float_dtype_apply(options->float_dtype, part.dtype) != part.dtype)
            FERRY_TRY(ferry_batch_set_form(batch, tensors[i], &cast, err));
    }
    return FERRY_OK;
}

static ferry_status read_options(ferry_load_options *chosen, const ferry_load_options *options,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_load_options, chosen, options, err));
    FERRY_TRY(ferry_float_dtype_check(chosen->float_dtype, err));
    return FERRY_CHECK_FLAGS(ferry_load_options, 0, 0, chosen->reserved, err);
}

ferry_status ferry_checkpoint_load(const ferry_checkpoint *checkpoint, ferry_device *device,
                                   const char *const *names, size_t count,
                                   const ferry_load_options *options, ferry_tensor **tensors,
                                   ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    FERRY_REQUIRE(device, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    ferry_load_options chosen;
    FERRY_TRY(read_options(&chosen, options, err));
    if (names == NULL && count != checkpoint->entry_count)
        return ferry_fail(err, FERRY_E_INVALID, "%s has %zu tensors, but the count given is %zu",
                          checkpoint->name, checkpoint->entry_count, count);

    ferry_tensor **loaded = ferry_calloc(count, sizeof(ferry_tensor *), err);
    if (loaded == NULL)
        return FERRY_E_NOMEM;
    ferry_batch *batch = NULL;
    ferry_status status = ferry_batch_create(chosen.batch, &batch, err);
    if (status == FERRY_OK)
        status = add_to_batch(checkpoint, device, names, count, &chosen, batch, loaded, err);
    if (status == FERRY_OK)
        status = ferry_batch_apply(batch, chosen.copy, err);
    ferry_batch_destroy(batch);

    for (size_t i = 0; i < count; i++) {
        if (status == FERRY_OK)
            tensors[i] = loaded[i];
        else
            ferry_tensor_release(loaded[i]);
    }
    ferry_free(loaded);
    return status;
}

/* FERRY_U8 is 0, so it is also what a view has if its dtype was forgotten. */
static ferry_status check_target_dtype(const ferry_entry *entry, ferry_dtype dtype,
                                       ferry_error *err)
{
    const ferry_dtype stored = entry->view.dtype;
    if (dtype != FERRY_U8 || stored == FERRY_U8 || stored == FERRY_BOOL)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "tensor \"%s\" is %s, but its target's dtype is uint8 or was not set: set "
                      "it, or cast to uint8 with ferry_copy() from the entry's view",
                      ferry_shorten(entry->name).text, ferry_dtype_name(stored));
}

static ferry_status pair_up(const ferry_checkpoint *checkpoint, const ferry_target *targets,
                            size_t count, ferry_pair *pairs, int64_t *axes, ferry_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const ferry_entry *entry = NULL;
        FERRY_TRY(find(checkpoint, targets[i].name, &entry, err));
        FERRY_TRY(check_target_dtype(entry, targets[i].view.dtype, err));
        pairs[i] = (ferry_pair){.dst = targets[i].view, .name = entry->name};
        FERRY_TRY(select_part(entry, targets[i].slice, axes, &pairs[i].src, err));
        axes += targets[i].slice != NULL ? 2 * FERRY_MAX_RANK : 0;
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_load_into(const ferry_checkpoint *checkpoint,
                                        const ferry_target *targets, size_t count,
                                        const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    if (count > 0)
        FERRY_REQUIRE(targets, err);
    size_t slice_count = 0;
    for (size_t i = 0; i < count; i++)
        slice_count += targets[i].slice != NULL;
    ferry_pair *pairs = ferry_malloc(count, sizeof(*pairs), err);
    int64_t *axes = ferry_malloc(slice_count, 2 * FERRY_MAX_RANK * sizeof(*axes), err);
    ferry_status status = pairs != NULL && axes != NULL
                              ? pair_up(checkpoint, targets, count, pairs, axes, err)
                              : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_copy_many(pairs, count, options, err);
    ferry_free(axes);
    ferry_free(pairs);
    return status;
}
