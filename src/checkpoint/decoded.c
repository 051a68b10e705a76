#include "checkpoint/decoded.h"

#include "base/alloc.h"
#include "checkpoint/schemes.h"
#include "plan/decoded_file.h"
#include "tensor/view.h"

enum {
    VALUE_BYTES = sizeof(float)
};

static bool is_same_view(const ferry_view *a, const ferry_view *b)
{
    if (a->data != b->data || a->file != b->file || a->offset != b->offset ||
        a->dtype != b->dtype || a->layout != b->layout || !ferry_views_have_same_shape(a, b))
        return false;
    if (a->strides == NULL || b->strides == NULL)
        return ferry_view_is_dense(a) && ferry_view_is_dense(b);
    return memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(*a->strides)) == 0;
}

/* The origin's entry that this one is a copy of, or NULL. */
static const ferry_entry *find_stored(const ferry_checkpoint *origin, const ferry_entry *entry)
{
    const ferry_entry *stored =
        origin != NULL && entry->name != NULL ? ferry_checkpoint_find(origin, entry->name) : NULL;
    return stored != NULL && is_same_view(&stored->view, &entry->view) ? stored : NULL;
}

static bool is_stored(const ferry_checkpoint *origin, const ferry_quant_tensor *weight)
{
    return find_stored(origin, weight->entry) != NULL &&
           (weight->scale == NULL || find_stored(origin, weight->scale->entry) != NULL) &&
           (weight->extra == NULL || find_stored(origin, weight->extra->entry) != NULL);
}

/*
 * ComfyUI's 4-bit weights have the usual names and shapes, but their scales are tiled and the
 * halves of each byte are swapped. Its files describe their layers in one of these two places.
 */
static bool is_for_comfy(const ferry_checkpoint *origin)
{
    for (size_t i = 0; i < origin->entry_count; i++) {
        if (strstr(origin->entries[i].name, "comfy_quant") != NULL)
            return true;
    }
    return json_object_get(origin->metadata, "_quantization_metadata") != NULL;
}

/* ---- Making the entries ---- */

typedef struct builder {
    ferry_scales *scales;
    const ferry_checkpoint *origin;
    bool is_for_comfy;
    json_t *new_names; /* a set */
} builder;

static ferry_stored locate(const ferry_quant_tensor *tensor)
{
    if (tensor == NULL)
        return (ferry_stored){0};
    const ferry_view *view = &tensor->entry->view;
    return (ferry_stored){.file = view->file, .at = (uintptr_t)view->data + view->offset};
}

static ferry_status add_to_file(ferry_file *file, const ferry_quant_tensor *weight,
                                const ferry_weight_form *form, int64_t elements, ferry_error *err)
{
    const size_t axes_bytes = (size_t)form->scale_rank * sizeof(ferry_scale_axis);
    ferry_encoded *made = ferry_calloc(1, sizeof(*made) + axes_bytes, err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->scheme = form->scheme;
    made->block_count = elements / form->scheme.elements;
    made->codes = locate(weight);
    made->scales = locate(weight->scale);
    made->global = locate(weight->extra);
    made->global_dtype = weight->extra != NULL ? weight->extra->entry->view.dtype : FERRY_F32;
    made->global_use = form->global_use;
    made->rank = form->scale_rank;
    memcpy(made->axes, form->scale_axes, axes_bytes);
    return ferry_decoded_file_add(file, made, err);
}

/* The values keep the name of their codes if another tensor has the shorter one. */
static ferry_status choose_name(builder *b, const char *stored, int length, char *room,
                                const char **name, ferry_error *err)
{
    memcpy(room, stored, (size_t)length);
    room[length] = '\0';
    const bool is_taken = json_object_get(b->scales->indexes, room) != NULL ||
                          json_object_get(b->new_names, room) != NULL;
    *name = is_taken ? stored : room;
    return is_taken ? FERRY_OK : ferry_json_put(&b->new_names, room, json_true(), err);
}

static ferry_status add_entry(builder *b, ferry_quant_tensor *weight, const ferry_weight_form *form,
                              ferry_error *err)
{
    ferry_scales *scales = b->scales;
    if (scales->decoded_file == NULL)
        FERRY_TRY(ferry_decoded_file_create(b->origin->name, &scales->decoded_file, err));
    const size_t axes_bytes = 2 * (size_t)form->rank * sizeof(int64_t);
    ferry_entry *entry = weight->decoded =
        ferry_calloc(1, sizeof(*entry) + axes_bytes + (size_t)form->name_length + 1, err);
    if (entry == NULL)
        return FERRY_E_NOMEM;

    int64_t *shape = (int64_t *)(entry + 1);
    int64_t *strides = shape + form->rank;
    int64_t elements = 1;
    for (int axis = 0; axis < form->rank; axis++) {
        elements *= shape[axis] = form->shape[axis];
        strides[axis] = form->strides[axis] * VALUE_BYTES;
    }
    entry->bytes = (uint64_t)elements * VALUE_BYTES;
    entry->view = ferry_view_of_shape(FERRY_F32, form->rank, shape);
    entry->view.file = scales->decoded_file;
    entry->view.offset = scales->decoded_file->size;
    entry->view.strides = strides;
    if (ferry_view_is_dense(&entry->view))
        entry->view.strides = NULL;
    FERRY_TRY(choose_name(b, weight->entry->name, form->name_length, (char *)shape + axes_bytes,
                          &entry->name, err));
    return elements > 0 ? add_to_file(scales->decoded_file, weight, form, elements, err) : FERRY_OK;
}

static ferry_status add_weight(builder *b, ferry_quant_tensor *weight, ferry_error *err)
{
    ferry_weight_form form;
    if ((weight->obstacle = ferry_weight_form_find(weight, &form)) != NULL)
        return FERRY_OK;
    const bool is_float4 = form.scheme.code_dtype == FERRY_F4_E2M1;
    if (!is_stored(b->origin, weight))
        weight->obstacle =
            is_float4 ? "4-bit codes are decoded only by a load or a conversion" : NULL;
    else if (is_float4 && b->is_for_comfy)
        weight->obstacle = "the file is ComfyUI's, which stores 4-bit codes in an order of its own";
    else if (!form.is_dense)
        weight->obstacle = "it and the weight are not stored densely, in the same order";
    else
        return add_entry(b, weight, &form, err);
    return FERRY_OK;
}

static ferry_status find_roles(ferry_scales *scales, const ferry_entry *entries, size_t count,
                               const ferry_checkpoint *origin, ferry_error *err)
{
    if (origin == NULL || entries == origin->entries)
        return ferry_scales_find(scales, entries, origin != NULL ? origin->block_types : NULL,
                                 count, err);
    *scales = (ferry_scales){0};
    const ferry_block_type **types = ferry_calloc(count, sizeof(const ferry_block_type *), err);
    if (types == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < count; i++) {
        const ferry_entry *stored = find_stored(origin, &entries[i]);
        types[i] = stored != NULL ? ferry_checkpoint_block_type(origin, stored) : NULL;
    }
    const ferry_status status = ferry_scales_find(scales, entries, types, count, err);
    ferry_free(types);
    return status;
}

ferry_status ferry_decoded_find(ferry_scales *scales, const ferry_entry *entries, size_t count,
                                const ferry_checkpoint *origin, ferry_error *err)
{
    FERRY_TRY(find_roles(scales, entries, count, origin, err));
    if (!scales->has_weights)
        return FERRY_OK;
    builder b = {
        .scales = scales, .origin = origin, .is_for_comfy = origin != NULL && is_for_comfy(origin)};
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        if (scales->tensors[i].role == FERRY_QUANT_WEIGHT)
            status = add_weight(&b, &scales->tensors[i], err);
    }
    json_decref(b.new_names);
    return status;
}

/* ---- Parts ---- */

bool ferry_is_packed(const ferry_quant_tensor *tensor)
{
    return tensor->decoded != NULL && !ferry_dtype_is_float(tensor->entry->view.dtype);
}

/* Whether `part` is codes of `whole`, which is dense. `*first` is the index of its first one. */
static bool is_slice(const ferry_view *part, const ferry_entry *whole, uint64_t *first)
{
    const uint64_t start = (uintptr_t)whole->view.data + whole->view.offset;
    uint64_t bytes = 0;
    ferry_extent extent = {.first = start, .begin = start, .end = start};
    if (part->file != whole->view.file || part->dtype != whole->view.dtype ||
        part->layout != NULL || ferry_view_bytes(part, &bytes, NULL) != FERRY_OK ||
        (bytes > 0 && ferry_view_extent(part, bytes, &extent, NULL) != FERRY_OK))
        return false;
    *first = extent.first - start;
    return extent.begin >= start && extent.end - start <= whole->bytes;
}

ferry_status ferry_decoded_part(const ferry_quant_tensor *weight, const ferry_view *part,
                                int64_t *strides, ferry_view *values, ferry_error *err)
{
    *values = weight->decoded->view;
    if (is_same_view(part, &weight->entry->view))
        return FERRY_OK;
    if (ferry_is_packed(weight))
        return ferry_fail(err, FERRY_E_INVALID,
                          "a slice of the codes of tensor \"%s\" cannot be decoded: slice the view "
                          "that ferry_checkpoint_decoded() gives",
                          ferry_shorten(weight->entry->name).text);
    uint64_t first = 0;
    if (!is_slice(part, weight->entry, &first))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the source is not a slice of tensor \"%s\", so its scale cannot be applied",
            ferry_shorten(weight->entry->name).text);

    /* Each float8 code has its value at four times its own offset. */
    for (int axis = 0; part->strides != NULL && axis < part->rank; axis++)
        strides[axis] = (int64_t)((uint64_t)part->strides[axis] * VALUE_BYTES);
    values->offset += first * VALUE_BYTES;
    values->shape = part->shape;
    values->strides = part->strides != NULL ? strides : NULL;
    values->rank = part->rank;
    return FERRY_OK;
}
