/* Batches: lay tensors out in blocks, and fill them with one transfer. */
#include <tensorferry/batch.h>

#include <string.h>

#include "base/alloc.h"
#include "base/options.h"
#include "base/pages.h"
#include "copy/copy.h"
#include "memory/tensor.h"
#include "tensor/form.h"

#define NO_BLOCK UINT32_MAX

/* A placeholder, its place in a block, and its source. The source has the placeholder's shape. */
typedef struct batch_item {
    struct batch_item *next;
    ferry_tensor *tensor; /* in the batch's handle slabs, so still readable once it is released */
    uint64_t block_offset;
    uint32_t block;
    ferry_dtype src_dtype;
    void *data;
    ferry_file *file;
    uint64_t offset;
    int64_t *strides;
    const ferry_conversion_spec *spec;
} batch_item;

/* The spec of every item that is a dense copy of a source with no layout. */
static const ferry_conversion_spec no_conversion;

/* A block that the apply will allocate. */
typedef struct planned_block {
    ferry_device *device;
    uint64_t bytes;
    ferry_block *block;
    size_t bound_tensors;
} planned_block;

/* What has been added since the last apply. */
typedef struct queue {
    ferry_handle_slabs slabs;
    batch_item *first;
    batch_item *last;
    size_t count;
    bool has_files;
    bool has_stale_places; /* a size has changed since its tensor was placed */
    batch_item *last_changed;
    uint32_t block_count;
    uint32_t open_blocks[FERRY_MAX_DEVICES]; /* for each device, 1 + the block being filled, or 0 */
} queue;

struct ferry_batch {
    ferry_batch_options options;
    queue queued;
    planned_block *blocks;
    size_t block_capacity;
};

ferry_status ferry_batch_create(const ferry_batch_options *options, ferry_batch **batch,
                                ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    ferry_batch_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_batch_options, &chosen, options, err));
    if (chosen.alignment == 0)
        chosen.alignment = FERRY_DEVICE_ALIGNMENT;
    if (chosen.alignment > FERRY_HUGE_PAGE || (chosen.alignment & (chosen.alignment - 1)) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the alignment is %zu; it must be a power of two, up to 2 MiB",
                          chosen.alignment);
    if (chosen.slab_bytes == 0 || chosen.slab_bytes > INT64_MAX)
        chosen.slab_bytes = INT64_MAX;

    ferry_batch *created = ferry_calloc(1, sizeof(*created), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    created->options = chosen;
    *batch = created;
    return FERRY_OK;
}

/* In a handle slab, each item is followed by its tensor: three cache lines in all. */
static void prefetch_items_after(const batch_item *item)
{
    ferry_prefetch_ahead(item);
    ferry_prefetch_ahead(item->tensor);
    ferry_prefetch_ahead(item->tensor + 1);
}

/* Gives the item a block and an offset in it. `batch->blocks` must have room for one more. */
static void place(ferry_batch *batch, batch_item *item, ferry_device *device, uint64_t bytes)
{
    const uint64_t limit = batch->options.slab_bytes;
    uint32_t *open = &batch->queued.open_blocks[ferry_device_number(device)];
    if (*open != 0) {
        item->block = *open - 1;
        item->block_offset =
            ferry_align_up(batch->blocks[item->block].bytes, batch->options.alignment);
    }
    if (*open == 0 || item->block_offset + bytes > limit) {
        item->block = batch->queued.block_count++;
        item->block_offset = 0;
        batch->blocks[item->block] = (planned_block){.device = device};
        if (bytes < limit)
            *open = item->block + 1;
    }
    batch->blocks[item->block].bytes = item->block_offset + bytes;
}

static ferry_view source_of(const batch_item *item)
{
    return (ferry_view){.data = item->data,
                        .file = item->file,
                        .offset = item->offset,
                        .shape = item->tensor->view.shape,
                        .strides = item->strides,
                        .rank = item->tensor->view.rank,
                        .dtype = item->src_dtype,
                        .layout = item->spec->src_layout};
}

static ferry_status keep(queue *q, const ferry_conversion_spec *spec,
                         const ferry_conversion_spec **kept, ferry_error *err)
{
    ferry_conversion_spec *made =
        ferry_handle_slabs_take(&q->slabs, sizeof(*made) + ferry_conversion_spec_size(spec), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    *made = *spec;
    ferry_conversion_spec_keep(made, made + 1);
    *kept = made;
    return FERRY_OK;
}

static ferry_status add(ferry_batch *batch, ferry_device *device, const ferry_view *src,
                        const char *name, ferry_tensor **tensor, ferry_error *err)
{
    queue *q = &batch->queued;
    ferry_conversion_spec spec;
    const ferry_conversion_spec *kept = &no_conversion;
    FERRY_TRY(ferry_conversion_spec_read(&spec, src, NULL, err));
    if (src->layout != NULL)
        FERRY_TRY(keep(q, &spec, &kept, err));
    FERRY_TRY(FERRY_RESERVE(batch->blocks, batch->block_capacity, q->block_count + 1, err));
    const size_t stride_bytes = src->strides != NULL ? (size_t)src->rank * sizeof(int64_t) : 0;
    batch_item *item = ferry_handle_slabs_take(&q->slabs, sizeof(*item) + stride_bytes, err);
    if (item == NULL)
        return FERRY_E_NOMEM;
    FERRY_TRY(ferry_placeholder_create(&q->slabs, device, src, name, tensor, err));

    *item = (batch_item){
        .tensor = *tensor,
        .block = NO_BLOCK,
        .src_dtype = src->dtype,
        .data = src->data,
        .file = ferry_file_retain(src->file),
        .offset = src->offset,
        .strides = src->strides != NULL ? memcpy(item + 1, src->strides, stride_bytes) : NULL,
        .spec = kept};
    prefetch_items_after(item);
    if (spec.bytes > 0)
        place(batch, item, device, spec.bytes);

    *(q->first != NULL ? &q->last->next : &q->first) = item;
    q->last = item;
    q->count++;
    q->has_files |= src->file != NULL;
    return FERRY_OK;
}

__attribute__((flatten)) ferry_status ferry_batch_add(ferry_batch *batch, ferry_device *device,
                                                      const ferry_view *src, const char *name,
                                                      ferry_tensor **tensor, ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(src, err);
    FERRY_REQUIRE(tensor, err);
    const ferry_status status = add(batch, device, src, name, tensor, err);
    if (status != FERRY_OK)
        ferry_error_blame_tensor(err, name, batch->queued.count);
    return status;
}

/* Starts at the item that was found last, so that changing all in order takes linear time. */
static batch_item *find_item(queue *q, const ferry_tensor *tensor)
{
    batch_item *item = q->last_changed != NULL ? q->last_changed : q->first;
    for (size_t i = 0; i < q->count; i++, item = item->next != NULL ? item->next : q->first) {
        if (item->tensor == tensor)
            return q->last_changed = item;
    }
    return NULL;
}

static ferry_status set_form(queue *q, batch_item *item, const ferry_form *form, ferry_error *err)
{
    const ferry_view src = source_of(item);
    ferry_conversion_spec spec;
    const ferry_conversion_spec *kept = NULL;
    FERRY_TRY(ferry_conversion_spec_read(&spec, &src, form, err));
    FERRY_TRY(keep(q, &spec, &kept, err));
    FERRY_TRY(ferry_placeholder_reform(item->tensor, spec.dtype, kept->layout, err));
    item->spec = kept;
    q->has_stale_places = true;
    return FERRY_OK;
}

ferry_status ferry_batch_set_form(ferry_batch *batch, ferry_tensor *placeholder,
                                  const ferry_form *form, ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    FERRY_REQUIRE(placeholder, err);
    batch_item *item = find_item(&batch->queued, placeholder);
    if (item == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the tensor is not a placeholder of this batch, or has been applied: set "
                          "its form after ferry_batch_add() and before the apply");
    const ferry_status status = set_form(&batch->queued, item, form, err);
    if (status != FERRY_OK && placeholder->name != NULL)
        ferry_error_blame_tensor(err, placeholder->name, 0);
    return status;
}

static ferry_status place_anew(ferry_batch *batch, ferry_error *err)
{
    queue *q = &batch->queued;
    FERRY_TRY(FERRY_RESERVE(batch->blocks, batch->block_capacity, q->count, err));
    q->block_count = 0;
    memset(q->open_blocks, 0, sizeof(q->open_blocks));
    for (batch_item *item = q->first; item != NULL; item = item->next) {
        uint64_t bytes = item->spec->bytes;
        if (item->spec == &no_conversion)
            FERRY_TRY(ferry_view_bytes(&item->tensor->view, &bytes, err));
        if (bytes > 0)
            place(batch, item, item->tensor->device, bytes);
    }
    q->has_stale_places = false;
    return FERRY_OK;
}

/* Binding happens in the same pass as planning. The caller undoes it if this fails. */
static ferry_status fill(ferry_batch *batch, ferry_planner *planner,
                         const ferry_copy_options *options, ferry_error *err)
{
    if (batch->queued.has_stale_places)
        FERRY_TRY(place_anew(batch, err));
    for (size_t i = 0; i < batch->queued.block_count; i++) {
        planned_block *planned = &batch->blocks[i];
        FERRY_TRY(ferry_block_create(planned->device, batch->options.pin_for, planned->bytes,
                                     batch->options.alignment, &planned->block, err));
    }
    for (const batch_item *item = batch->queued.first; item != NULL; item = item->next) {
        prefetch_items_after(item);
        ferry_tensor *tensor = item->tensor;
        ferry_block *block = NULL;
        if (item->block != NO_BLOCK) {
            block = batch->blocks[item->block].block;
            batch->blocks[item->block].bound_tensors += tensor->references > 0;
        }
        ferry_placeholder_bind(tensor, block, item->block_offset);
        const ferry_view src = source_of(item);
        ferry_view dst = tensor->view;
        dst.layout = item->spec->layout; /* a tensor that has been released has freed its own */
        FERRY_TRY(ferry_planner_add(planner, &dst, &src, item->spec->scaling, tensor->name, err));
    }
    FERRY_TRY(ferry_planner_end(planner, err));
    return ferry_work_run(&(ferry_work){.plan = &planner->plan}, options, NULL, err);
}

static void empty(queue *q)
{
    for (const batch_item *item = q->first; q->has_files && item != NULL; item = item->next)
        ferry_file_close(item->file);
    ferry_handle_slabs_close(&q->slabs);
    *q = (queue){0};
}

ferry_status ferry_batch_apply(ferry_batch *batch, const ferry_copy_options *options,
                               ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    ferry_planner planner;
    ferry_planner_begin(&planner, batch->queued.count, &ferry_this_machine);
    const ferry_status status = fill(batch, &planner, options, err);
    ferry_plan_free(&planner.plan);

    for (size_t i = 0; i < batch->queued.block_count; i++) {
        planned_block *planned = &batch->blocks[i];
        if (status == FERRY_OK)
            ferry_block_retain(planned->block, planned->bound_tensors);
        ferry_block_release(planned->block);
        planned->block = NULL;
        planned->bound_tensors = 0;
    }
    if (status == FERRY_OK)
        empty(&batch->queued);
    for (const batch_item *item = batch->queued.first; item != NULL; item = item->next)
        ferry_placeholder_unbind(item->tensor);
    return status;
}

void ferry_batch_destroy(ferry_batch *batch)
{
    if (batch == NULL)
        return;
    empty(&batch->queued);
    ferry_free(batch->blocks);
    ferry_free(batch);
}
