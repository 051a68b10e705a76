/* Loading: a batch, or a list of pairs, whose sources are a checkpoint's entries. */
#include "checkpoint/checkpoint.h"

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"
#include "checkpoint/decoded.h"
#include "checkpoint/dequantize.h"
#include "tensor/dtype.h"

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

/* Finds `names[index]`, or if `names` is NULL, the entry at that index. */
static ferry_status find_at(const ferry_checkpoint *checkpoint, const char *const *names,
                            size_t index, const ferry_entry **entry, ferry_error *err)
{
    if (names != NULL)
        return ferry_checkpoint_require(checkpoint, names[index], entry, err);
    *entry = &checkpoint->entries[index];
    return FERRY_OK;
}

/* `names` is a set from ferry_json_put(), and is NULL while it is empty. */
static bool has_name(const json_t *names, const ferry_quant_tensor *tensor)
{
    return json_object_get(names, tensor->entry->name) != NULL;
}

/* ---- Into new memory ---- */

const ferry_entry *ferry_checkpoint_weight_of(const ferry_checkpoint *checkpoint, const char *name)
{
    const ferry_quant_tensor *tensor =
        checkpoint != NULL ? ferry_scales_get(&checkpoint->scales, name) : NULL;
    return tensor != NULL && tensor->weight != NULL ? tensor->weight->entry : NULL;
}

const ferry_entry *ferry_checkpoint_decoded(const ferry_checkpoint *checkpoint, const char *name)
{
    const ferry_quant_tensor *tensor =
        checkpoint != NULL ? ferry_scales_get(&checkpoint->scales, name) : NULL;
    return tensor != NULL ? tensor->decoded : NULL;
}

/* The caller releases `*weights`, the quantized ones among the names, also after a failure. */
static ferry_status plan_cast(const ferry_checkpoint *checkpoint, const char *const *names,
                              size_t count, ferry_dtype float_dtype, ferry_cast_outcome *outcomes,
                              json_t **weights, ferry_error *err)
{
    const ferry_scales *scales = &checkpoint->scales;
    const ferry_entry *entry = NULL;
    for (size_t i = 0; i < count; i++) {
        FERRY_TRY(find_at(checkpoint, names, i, &entry, err));
        outcomes[i] = (ferry_cast_outcome){0};
        FERRY_TRY(
            ferry_dequantize_choose_dtype(scales, entry, float_dtype, &outcomes[i].dtype, err));
        if (outcomes[i].dtype != entry->view.dtype && ferry_scales_get(scales, entry->name) != NULL)
            FERRY_TRY(ferry_json_put(weights, entry->name, json_true(), err));
    }
    for (size_t i = 0; *weights != NULL && i < count; i++) {
        FERRY_TRY(find_at(checkpoint, names, i, &entry, err));
        const ferry_quant_tensor *tensor = ferry_scales_get(scales, entry->name);
        outcomes[i].is_applied =
            ferry_dequantize_uses_up(tensor, float_dtype) && has_name(*weights, tensor->weight);
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_plan_cast(const ferry_checkpoint *checkpoint,
                                        const char *const *names, size_t count,
                                        ferry_dtype float_dtype, ferry_cast_outcome *outcomes,
                                        ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    if (count > 0)
        FERRY_REQUIRE(outcomes, err);
    FERRY_TRY(ferry_float_dtype_check(float_dtype, err));
    if (names == NULL)
        FERRY_TRY(ferry_checkpoint_check_readable(checkpoint, NULL, err));
    if (names == NULL && count != checkpoint->entry_count)
        return ferry_fail(err, FERRY_E_INVALID, "%s has %zu tensors, but the count given is %zu",
                          checkpoint->name, checkpoint->entry_count, count);
    json_t *weights = NULL;
    const ferry_status status =
        plan_cast(checkpoint, names, count, float_dtype, outcomes, &weights, err);
    json_decref(weights);
    return status;
}

static ferry_status add_to_batch(const ferry_checkpoint *checkpoint, ferry_device *device,
                                 const char *const *names, size_t count,
                                 const ferry_slice *const *slices,
                                 const ferry_cast_outcome *outcomes, ferry_batch *batch,
                                 ferry_tensor **tensors, ferry_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (outcomes[i].is_applied)
            continue;
        const ferry_entry *entry = NULL;
        int64_t axes[2 * FERRY_MAX_RANK];
        ferry_view part;
        FERRY_TRY(find_at(checkpoint, names, i, &entry, err));
        const ferry_entry *decoded = ferry_checkpoint_decoded(checkpoint, entry->name);
        if (decoded != NULL && outcomes[i].dtype != entry->view.dtype)
            entry = decoded;
        FERRY_TRY(select_part(entry, slices != NULL ? slices[i] : NULL, axes, &part, err));
        FERRY_TRY(ferry_batch_add(batch, device, &part, entry->name, &tensors[i], err));
        const ferry_form form = {.struct_size = sizeof(form), .dtype = &outcomes[i].dtype};
        if (outcomes[i].dtype != part.dtype)
            FERRY_TRY(ferry_batch_set_form(batch, tensors[i], &form, err));
    }
    return FERRY_OK;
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
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_load_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_load_options, 0, 0, chosen.reserved, err));

    ferry_tensor **loaded = ferry_calloc(count, sizeof(ferry_tensor *), err);
    if (loaded == NULL)
        return FERRY_E_NOMEM;
    ferry_batch *batch = NULL;
    ferry_cast_outcome *outcomes = ferry_malloc(count, sizeof(*outcomes), err);
    ferry_status status = outcomes != NULL
                              ? ferry_checkpoint_plan_cast(checkpoint, names, count,
                                                           chosen.float_dtype, outcomes, err)
                              : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_batch_create(chosen.batch, &batch, err);
    if (status == FERRY_OK)
        status = add_to_batch(checkpoint, device, names, count, chosen.slices, outcomes, batch,
                              loaded, err);
    if (status == FERRY_OK)
        status = ferry_batch_apply(batch, chosen.copy, err);
    ferry_batch_destroy(batch);
    ferry_free(outcomes);

    for (size_t i = 0; i < count; i++) {
        if (status == FERRY_OK)
            tensors[i] = loaded[i];
        else
            ferry_tensor_release(loaded[i]);
    }
    ferry_free(loaded);
    return status;
}

/* ---- Into the caller's memory ---- */

/* Checks the casts of weights and scales, and lists the scales that are loaded themselves. */
static ferry_status check_casts(const ferry_scales *scales, const ferry_pair *pairs, size_t count,
                                json_t **loaded_scales, ferry_error *err)
{
    for (const ferry_pair *pair = pairs; pair < pairs + count; pair++) {
        const ferry_quant_tensor *tensor = ferry_scales_get(scales, pair->name);
        if (tensor == NULL)
            continue;
        if (pair->dst.dtype != tensor->entry->view.dtype ||
            (tensor->decoded != NULL && pair->src.file == scales->decoded_file))
            FERRY_TRY(ferry_dequantize_check(tensor, pair->dst.dtype, err));
        if (tensor->role == FERRY_QUANT_MULTIPLIER)
            FERRY_TRY(ferry_json_put(loaded_scales, pair->name, json_true(), err));
    }
    return FERRY_OK;
}

/* The weight that a pair casts from its stored view, if it is to get true values; or NULL. */
static const ferry_quant_tensor *find_to_decode(const ferry_scales *scales, const ferry_pair *pair,
                                                const json_t *loaded_scales)
{
    const ferry_quant_tensor *weight = ferry_scales_get(scales, pair->name);
    if (weight == NULL || weight->decoded == NULL || pair->src.file == scales->decoded_file ||
        pair->dst.dtype == weight->entry->view.dtype)
        return NULL;
    return ferry_is_packed(weight) || !has_name(loaded_scales, weight->scale) ? weight : NULL;
}

static ferry_status copy_decoded(const ferry_scales *scales, const ferry_pair *pairs, size_t count,
                                 const json_t *loaded_scales, const ferry_copy_options *options,
                                 ferry_error *err)
{
    size_t axes = 0;
    for (size_t i = 0; i < count; i++)
        axes += ferry_min((unsigned)pairs[i].src.rank, FERRY_MAX_RANK);
    ferry_pair *decoded = ferry_malloc(count, sizeof(*decoded), err);
    int64_t *strides = ferry_malloc(axes, sizeof(*strides), err);
    ferry_status status = decoded != NULL && strides != NULL ? FERRY_OK : FERRY_E_NOMEM;
    for (size_t i = 0, used = 0; i < count && status == FERRY_OK; i++) {
        const ferry_quant_tensor *weight = find_to_decode(scales, &pairs[i], loaded_scales);
        decoded[i] = pairs[i];
        if (weight != NULL)
            status =
                ferry_decoded_part(weight, &pairs[i].src, strides + used, &decoded[i].src, err);
        used += ferry_min((unsigned)pairs[i].src.rank, FERRY_MAX_RANK);
    }
    if (status == FERRY_OK)
        status = ferry_copy_many(decoded, count, options, err);
    ferry_free(strides);
    ferry_free(decoded);
    return status;
}

ferry_status ferry_checkpoint_copy_many(const ferry_checkpoint *checkpoint, const ferry_pair *pairs,
                                        size_t count, const ferry_copy_options *options,
                                        ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    if (count > 0)
        FERRY_REQUIRE(pairs, err);
    const ferry_scales *scales = &checkpoint->scales;
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(
            ferry_checkpoint_require(checkpoint, pairs[i].name, &(const ferry_entry *){NULL}, err));
    /* With no quantized weight, only a name suggests a scale, and the caller's dtype stands. */
    if (!scales->has_weights)
        return ferry_copy_many(pairs, count, options, err);

    json_t *loaded_scales = NULL;
    ferry_status status = check_casts(scales, pairs, count, &loaded_scales, err);
    if (status == FERRY_OK)
        status = copy_decoded(scales, pairs, count, loaded_scales, options, err);
    json_decref(loaded_scales);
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
        FERRY_TRY(ferry_checkpoint_require(checkpoint, targets[i].name, &entry, err));
        FERRY_TRY(check_target_dtype(entry, targets[i].view.dtype, err));
        pairs[i] = (ferry_pair){.dst = targets[i].view, .name = entry->name};
        const ferry_quant_tensor *weight = ferry_scales_get(&checkpoint->scales, entry->name);
        if (weight != NULL && ferry_is_packed(weight) && targets[i].view.dtype != entry->view.dtype)
            entry = weight->decoded; /* a slice then counts values */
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
        status = ferry_checkpoint_copy_many(checkpoint, pairs, count, options, err);
    ferry_free(axes);
    ferry_free(pairs);
    return status;
}
