#include "offload/operands.h"

#include "base/alloc.h"

ferry_status ferry_operands_init(ferry_operands *operands, ferry_stash *stash, size_t first,
                                 size_t count, bool are_written, ferry_planner *planner,
                                 ferry_error *err)
{
    *operands = (ferry_operands){.stash = ferry_stash_retain(stash),
                                 .first = first,
                                 .are_written = are_written,
                                 .items = ferry_calloc(count + 1, sizeof(ferry_operand), err)};
    /* Messages then number the tensors as the stash does. One more view may be a workspace. */
    ferry_planner_begin(planner, first + count + 1, &ferry_this_machine);
    planner->pairs_added = first;
    planner->is_exact = true;
    return operands->items != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* Copies the view, with explicit strides. Elements smaller than a byte are described as bytes. */
static ferry_status keep_view(ferry_view *kept, const ferry_view *view, ferry_error *err)
{
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(view, &elements, err));
    const bool is_dense = ferry_view_is_dense(view);
    const int rank = is_dense ? 1 : view->rank;
    int64_t *shape = ferry_malloc(2 * (size_t)rank, sizeof(*shape), err);
    if (shape == NULL)
        return FERRY_E_NOMEM;
    int64_t *strides = shape + rank;
    const int bits = ferry_dtype_bits(view->dtype);
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = is_dense ? elements : view->shape[axis];
        strides[axis] = is_dense ? bits / 8 : view->strides[axis];
    }
    if (bits < 8) {
        shape[rank - 1] = shape[rank - 1] * bits / 8;
        strides[rank - 1] = 1;
    }
    *kept = (ferry_view){.data = view->data,
                         .file = ferry_file_retain(view->file),
                         .offset = view->offset,
                         .shape = shape,
                         .strides = strides,
                         .rank = rank,
                         .dtype = bits < 8 ? FERRY_U8 : view->dtype};
    return FERRY_OK;
}

static ferry_status check_view(const ferry_view *view, const ferry_view *stored, bool may_cast,
                               ferry_error *err)
{
    if (!ferry_views_have_same_shape(view, stored) || (view->dtype != stored->dtype && !may_cast)) {
        ferry_view_text texts[2];
        return ferry_fail(err, FERRY_E_INVALID, "it was offloaded as %s, but its destination is %s",
                          ferry_view_describe(stored, &texts[0]),
                          ferry_view_describe(view, &texts[1]));
    }
    ferry_pair_bytes bytes;
    if (view->dtype != stored->dtype)
        FERRY_TRY(ferry_views_match(view, stored, &bytes, err));
    if (view->layout != NULL)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it has a layout, and only strides are supported: convert it with a copy");
    return FERRY_OK;
}

ferry_status ferry_operands_add(ferry_operands *operands, ferry_planner *planner,
                                const ferry_view *view, ferry_error *err)
{
    const ferry_entry *entry = &operands->stash->entries[operands->first + operands->count];
    ferry_operand *item = &operands->items[operands->count++];
    const ferry_status status = check_view(view, &entry->view, operands->may_cast, err);
    if (status != FERRY_OK) {
        ferry_error_blame_tensor(err, entry->name, operands->first + operands->count - 1);
        return status;
    }
    FERRY_TRY(ferry_planner_add_view(planner, view, operands->are_written, entry->name, err));
    if (entry->bytes == 0)
        return FERRY_OK;

    const ferry_side *side = operands->are_written ? &planner->dst : &planner->src;
    item->gpu = side->space.gpu;
    operands->gpus |= ferry_gpu_bit(item->gpu);
    operands->pinning_gpus |= ferry_gpu_bit(side->location.pinned_by);
    operands->are_any_on_host |= item->gpu == NULL;
    const bool is_aligned = !ferry_dtype_is_packable(view->dtype) ||
                            side->extent.begin % ferry_packed_width(view->dtype) == 0;
    if (view->file != NULL || view->dtype != entry->view.dtype || !is_aligned ||
        !ferry_view_is_dense(view))
        return keep_view(&item->view, view, err);
    item->address = side->extent.begin;
    return FERRY_OK;
}

void ferry_operands_free(ferry_operands *operands)
{
    for (size_t i = 0; i < operands->count; i++) {
        ferry_file_close(operands->items[i].view.file);
        ferry_free((void *)operands->items[i].view.shape);
    }
    ferry_free(operands->items);
    ferry_stash_release(operands->stash);
}
