/* Batches: lay tensors out in blocks, and fill them with one transfer. */
#include <tensorferry/batch.h>

#include <string.h>

#include "base/alloc.h"
#include "base/options.h"
#include "base/pages.h"
#include "copy/copy.h"
#include "memory/tensor.h"
#include "tensor/form.h"

#define NO_SLAB SIZE_MAX

/* A placeholder, where it is to go, and the part of its source view that it does not share. */
typedef struct member {
    struct member *next;
    ferry_tensor *tensor; /* on the batch's slabs, so still readable once it is released */
    size_t slab;
    uint64_t slab_offset;
    void *data;
    ferry_file *file;
    uint64_t offset;
    int64_t *strides;
    struct item_spec *item_spec; /* NULL if it is a dense copy of a source with no layout */
} member;

typedef struct item_spec {
    ferry_dtype src_dtype;
    ferry_conversion_spec spec;
} item_spec;

/* A block that is to be. */
typedef struct slab {
    ferry_device *device;
    uint64_t bytes;
    ferry_block *block;
    size_t bound_tensors;
} slab;

/* What has been added since the last apply. */
typedef struct queue {
    ferry_handle_slabs slabs;
    member *first;
    member *last;
    size_t count;
    bool has_files;
    bool has_stale_places; /* a size has changed since its tensor was placed */
    member *last_changed;
    size_t slab_count;
    size_t open_slabs[FERRY_MAX_DEVICES]; /* for each device, 1 + the slab being filled, or 0 */
} queue;

struct ferry_batch {
    ferry_batch_options options;
    queue queued;
    slab *slabs;
    size_t slab_capacity;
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

/* On a slab, each member is followed by its tensor: three cache lines in all. */
static void prefetch_members_after(const member *m)
{
    ferry_prefetch_ahead(m);
    ferry_prefetch_ahead(m->tensor);
    ferry_prefetch_ahead(m->tensor + 1);
}

/* Finds the tensor a slab and an offset in it. There must be room for one slab more. */
static void place(ferry_batch *batch, member *m, ferry_device *device, uint64_t bytes)
{
    const uint64_t limit = batch->options.slab_bytes;
    size_t *open = &batch->queued.open_slabs[ferry_device_number(device)];
    if (*open != 0) {
        m->slab = *open - 1;
        m->slab_offset = ferry_align_up(batch->slabs[m->slab].bytes, batch->options.alignment);
    }
    if (*open == 0 || m->slab_offset + bytes > limit) {
        m->slab = batch->queued.slab_count++;
        m->slab_offset = 0;
        batch->slabs[m->slab] = (slab){.device = device};
        if (bytes < limit)
            *open = m->slab + 1;
    }
    batch->slabs[m->slab].bytes = m->slab_offset + bytes;
}

static ferry_view source_of(const member *m)
{
    const ferry_view *view = &m->tensor->view;
    return (ferry_view){m->data,
                        m->file,
                        m->offset,
                        view->shape,
                        m->strides,
                        view->rank,
                        m->item_spec != NULL ? m->item_spec->src_dtype : view->dtype,
                        m->item_spec != NULL ? m->item_spec->spec.src_layout : NULL};
}

static ferry_status keep(queue *q, ferry_dtype src_dtype, const ferry_conversion_spec *spec,
                         item_spec **kept, ferry_error *err)
{
    item_spec *made =
        ferry_handle_slabs_take(&q->slabs, sizeof(*made) + ferry_conversion_spec_size(spec), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    *made = (item_spec){src_dtype, *spec};
    ferry_conversion_spec_keep(&made->spec, made + 1);
    *kept = made;
    return FERRY_OK;
}

static ferry_status add(ferry_batch *batch, ferry_device *device, const ferry_view *src,
                        const char *name, ferry_tensor **tensor, ferry_error *err)
{
    queue *q = &batch->queued;
    ferry_conversion_spec spec;
    item_spec *kept = NULL;
    FERRY_TRY(ferry_conversion_spec_read(&spec, src, NULL, err));
    if (src->layout != NULL)
        FERRY_TRY(keep(q, src->dtype, &spec, &kept, err));
    FERRY_TRY(FERRY_RESERVE(batch->slabs, batch->slab_capacity, q->slab_count + 1, err));
    const size_t stride_bytes = src->strides != NULL ? (size_t)src->rank * sizeof(int64_t) : 0;
    member *m = ferry_handle_slabs_take(&q->slabs, sizeof(*m) + stride_bytes, err);
    if (m == NULL)
        return FERRY_E_NOMEM;
    FERRY_TRY(ferry_placeholder_create(&q->slabs, device, src, name, &m->tensor, err));

    prefetch_members_after(m);
    m->next = NULL;
    m->slab = NO_SLAB;
    m->slab_offset = 0;
    m->data = src->data;
    m->file = ferry_file_retain(src->file);
    m->offset = src->offset;
    m->strides = src->strides != NULL ? memcpy(m + 1, src->strides, stride_bytes) : NULL;
    m->item_spec = kept;
    if (spec.bytes > 0)
        place(batch, m, device, spec.bytes);

    *(q->first != NULL ? &q->last->next : &q->first) = m;
    q->last = m;
    q->count++;
    q->has_files |= src->file != NULL;
    *tensor = m->tensor;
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

/* It looks from the last one found onwards, so that changing them all in order is linear. */
static member *find_member(queue *q, const ferry_tensor *tensor)
{
    member *m = q->last_changed != NULL ? q->last_changed : q->first;
    for (size_t i = 0; i < q->count; i++, m = m->next != NULL ? m->next : q->first) {
        if (m->tensor == tensor)
            return q->last_changed = m;
    }
    return NULL;
}

static ferry_status set_form(queue *q, member *m, const ferry_form *form, ferry_error *err)
{
    const ferry_view src = source_of(m);
    ferry_conversion_spec spec;
    item_spec *kept = NULL;
    FERRY_TRY(ferry_conversion_spec_read(&spec, &src, form, err));
    FERRY_TRY(keep(q, src.dtype, &spec, &kept, err));
    FERRY_TRY(ferry_placeholder_reform(m->tensor, spec.dtype, kept->spec.layout, err));
    m->item_spec = kept;
    q->has_stale_places = true;
    return FERRY_OK;
}

ferry_status ferry_batch_set_form(ferry_batch *batch, ferry_tensor *placeholder,
                                  const ferry_form *form, ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    FERRY_REQUIRE(placeholder, err);
    member *m = find_member(&batch->queued, placeholder);
    if (m == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the tensor is not a placeholder of this batch, or has been applied");
    const ferry_status status = set_form(&batch->queued, m, form, err);
    if (status != FERRY_OK && placeholder->name != NULL)
        ferry_error_blame_tensor(err, placeholder->name, 0);
    return status;
}

static ferry_status place_anew(ferry_batch *batch, ferry_error *err)
{
    queue *q = &batch->queued;
    FERRY_TRY(FERRY_RESERVE(batch->slabs, batch->slab_capacity, q->count, err));
    q->slab_count = 0;
    memset(q->open_slabs, 0, sizeof(q->open_slabs));
    for (member *m = q->first; m != NULL; m = m->next) {
        uint64_t bytes = m->item_spec != NULL ? m->item_spec->spec.bytes : 0;
        if (m->item_spec == NULL)
            FERRY_TRY(ferry_view_bytes(&m->tensor->view, &bytes, err));
        if (bytes > 0)
            place(batch, m, m->tensor->device, bytes);
    }
    q->has_stale_places = false;
    return FERRY_OK;
}

static ferry_status allocate_blocks(ferry_batch *batch, ferry_error *err)
{
    if (batch->queued.has_stale_places)
        FERRY_TRY(place_anew(batch, err));
    for (size_t i = 0; i < batch->queued.slab_count; i++) {
        slab *s = &batch->slabs[i];
        FERRY_TRY(ferry_block_create(s->device, batch->options.pin_for, s->bytes,
                                     batch->options.alignment, &s->block, err));
    }
    return FERRY_OK;
}

/* Binding happens in the same pass as planning, and is undone if the apply fails. */
static ferry_status bind_and_plan(ferry_batch *batch, ferry_planner *planner, ferry_error *err)
{
    for (const member *m = batch->queued.first; m != NULL; m = m->next) {
        prefetch_members_after(m);
        ferry_tensor *tensor = m->tensor;
        ferry_block *block = NULL;
        if (m->slab != NO_SLAB) {
            block = batch->slabs[m->slab].block;
            batch->slabs[m->slab].bound_tensors += tensor->references > 0;
        }
        ferry_placeholder_bind(tensor, block, m->slab_offset);
        const ferry_view src = source_of(m);
        ferry_view dst = tensor->view; /* whose own layout is gone if it has been released */
        dst.layout = m->item_spec != NULL ? m->item_spec->spec.layout : NULL;
        FERRY_TRY(ferry_planner_add(planner, &dst, &src,
                                    m->item_spec != NULL ? m->item_spec->spec.scaling : NULL,
                                    tensor->name, err));
    }
    return FERRY_OK;
}

static void empty(queue *q)
{
    for (const member *m = q->first; q->has_files && m != NULL; m = m->next)
        ferry_file_close(m->file);
    ferry_handle_slabs_close(&q->slabs);
    *q = (queue){0};
}

ferry_status ferry_batch_apply(ferry_batch *batch, const ferry_copy_options *options,
                               ferry_error *err)
{
    FERRY_REQUIRE(batch, err);
    ferry_planner planner;
    ferry_planner_begin(&planner, batch->queued.count, &ferry_this_machine);
    ferry_status status = allocate_blocks(batch, err);
    if (status == FERRY_OK)
        status = bind_and_plan(batch, &planner, err);
    if (status == FERRY_OK)
        status = ferry_planner_end(&planner, err);
    if (status == FERRY_OK)
        status = ferry_work_run(&(ferry_work){.plan = &planner.plan}, options, NULL, err);
    ferry_plan_free(&planner.plan);

    for (size_t i = 0; i < batch->queued.slab_count; i++) {
        slab *s = &batch->slabs[i];
        if (status == FERRY_OK)
            ferry_block_retain(s->block, s->bound_tensors);
        ferry_block_release(s->block);
        s->block = NULL;
        s->bound_tensors = 0;
    }
    if (status == FERRY_OK)
        empty(&batch->queued);
    for (const member *m = batch->queued.first; m != NULL; m = m->next)
        ferry_placeholder_unbind(m->tensor);
    return status;
}

void ferry_batch_destroy(ferry_batch *batch)
{
    if (batch == NULL)
        return;
    empty(&batch->queued);
    ferry_free(batch->slabs);
    ferry_free(batch);
}
