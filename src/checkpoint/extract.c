/* A checkpoint in a device's memory, which has copies of some of another's stored tensors. */
#include "checkpoint/checkpoint.h"

#include "backend/device.h"
#include "base/alloc.h"
#include "checkpoint/decoded.h"
#include "formats/json.h"

/* The caller releases the set `*chosen`, also after a failure. */
static ferry_status choose(const ferry_checkpoint *checkpoint, const char *const *names,
                           size_t count, json_t **chosen, ferry_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const ferry_entry *entry = NULL;
        FERRY_TRY(ferry_checkpoint_require(checkpoint, names[i], &entry, err));
        FERRY_TRY(ferry_json_put(chosen, entry->name, json_true(), err));
    }
    for (size_t i = 0; i < checkpoint->scales.count; i++) {
        const ferry_quant_tensor *tensor = &checkpoint->scales.tensors[i];
        if (tensor->weight != NULL && json_object_get(*chosen, tensor->weight->entry->name) != NULL)
            FERRY_TRY(ferry_json_put(chosen, tensor->entry->name, json_true(), err));
    }
    return FERRY_OK;
}

static ferry_status load_chosen(const ferry_checkpoint *checkpoint, ferry_device *device,
                                json_t *chosen, const ferry_copy_options *options,
                                ferry_checkpoint *extract, ferry_error *err)
{
    const size_t count = json_object_size(chosen);
    extract->tensors = ferry_calloc(count, sizeof(ferry_tensor *), err);
    extract->entries = ferry_calloc(count, sizeof(*extract->entries), err);
    extract->block_types = ferry_calloc(count, sizeof(const ferry_block_type *), err);
    if (extract->tensors == NULL || extract->entries == NULL || extract->block_types == NULL)
        return FERRY_E_NOMEM;
    const char **names = ferry_malloc(count, sizeof(*names), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    void *item = json_object_iter(chosen);
    for (size_t i = 0; i < count; i++, item = json_object_iter_next(chosen, item))
        names[i] = json_object_iter_key(item);

    const ferry_load_options load = {.struct_size = sizeof(load), .copy = options};
    const ferry_status status =
        ferry_checkpoint_load(checkpoint, device, names, count, &load, extract->tensors, err);
    ferry_free(names);
    if (status == FERRY_OK)
        extract->entry_count = count;
    return status;
}

static ferry_status list_entries(const ferry_checkpoint *checkpoint, ferry_checkpoint *extract,
                                 ferry_error *err)
{
    for (size_t i = 0; i < extract->entry_count; i++) {
        const char *name = ferry_tensor_name(extract->tensors[i]);
        const ferry_entry *stored = ferry_checkpoint_find(checkpoint, name);
        extract->entries[i] = (ferry_entry){
            .name = name, .view = *ferry_tensor_view(extract->tensors[i]), .bytes = stored->bytes};
        extract->block_types[i] = ferry_checkpoint_block_type(checkpoint, stored);
        FERRY_TRY(ferry_json_put(&extract->indexes, name, json_integer((json_int_t)i), err));
    }
    return FERRY_OK;
}

/* A weight's obstacle may be in what the extract lacks, such as the checkpoint's metadata. */
static void inherit_obstacles(const ferry_checkpoint *checkpoint, const ferry_device *device,
                              ferry_scales *scales)
{
    for (size_t i = 0; i < scales->count; i++) {
        ferry_quant_tensor *weight = &scales->tensors[i];
        const ferry_quant_tensor *stored =
            ferry_scales_get(&checkpoint->scales, weight->entry->name);
        if (weight->role != FERRY_QUANT_WEIGHT)
            continue;
        if (stored != NULL && stored->obstacle != NULL)
            weight->obstacle = stored->obstacle;
        else if (device->info.is_gpu)
            weight->obstacle = "only codes in a file or in host memory are decoded";
        if (weight->obstacle != NULL) {
            ferry_free(weight->decoded);
            weight->decoded = NULL;
        }
    }
}

static ferry_status fill(const ferry_checkpoint *checkpoint, ferry_device *device, json_t *chosen,
                         const ferry_copy_options *options, ferry_checkpoint *extract,
                         ferry_error *err)
{
    FERRY_TRY(load_chosen(checkpoint, device, chosen, options, extract, err));
    FERRY_TRY(ferry_checkpoint_check_unchanged(checkpoint, err));
    FERRY_TRY(list_entries(checkpoint, extract, err));
    FERRY_TRY(
        ferry_decoded_find(&extract->scales, extract->entries, extract->entry_count, extract, err));
    inherit_obstacles(checkpoint, device, &extract->scales);
    return FERRY_OK;
}

ferry_status ferry_checkpoint_extract(const ferry_checkpoint *checkpoint, ferry_device *device,
                                      const char *const *names, size_t count,
                                      const ferry_copy_options *options, ferry_checkpoint **extract,
                                      ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(extract, err);
    if (count > 0)
        FERRY_REQUIRE(names, err);
    ferry_checkpoint *made = ferry_checkpoint_create(checkpoint->name, err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    json_t *chosen = NULL;
    ferry_status status = choose(checkpoint, names, count, &chosen, err);
    if (status == FERRY_OK)
        status = fill(checkpoint, device, chosen, options, made, err);
    json_decref(chosen);
    if (status == FERRY_OK)
        *extract = made;
    else
        ferry_checkpoint_close(made);
    return status;
}
