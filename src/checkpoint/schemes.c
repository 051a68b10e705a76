#include "checkpoint/schemes.h"

#include "base/numbers.h"
#include "checkpoint/scale_grid.h"
#include "tensor/view.h"

enum {
    /* Each block of float8 codes crosses the link with a scale, and a slice reads whole blocks. */
    MOST_FLOAT8_ELEMENTS = 128,
    MXFP4_ELEMENTS = 32,
    NVFP4_ELEMENTS = 16,
};

static const char depends_on_more[] = "it is not all that the weight depends on";
static const char shape_in_doubt[] = "its shape does not tell which values each scale is for";

static void set_shape(ferry_weight_form *form, int rank, const int64_t *shape, int64_t columns)
{
    form->rank = rank;
    int64_t stride = 1;
    for (int axis = rank; axis-- > 0;) {
        form->shape[axis] = axis == rank - 1 ? columns : shape[axis];
        form->strides[axis] = stride;
        stride *= form->shape[axis];
    }
}

/* Whether the size of the values would not overflow if each element gave `growth` of them. */
static bool can_grow(const ferry_view *view, int64_t growth)
{
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] > 0 && __builtin_mul_overflow(growth, view->shape[axis], &growth))
            return false;
    }
    return growth <= INT64_MAX / 64;
}

static ferry_scheme scheme_with_scales(ferry_dtype codes, ferry_dtype scales, int64_t elements)
{
    return (ferry_scheme){.code_dtype = codes,
                          .scale_dtype = scales,
                          .elements = (int)elements,
                          .code_bytes = (int)elements * ferry_dtype_bits(codes) / 8,
                          .scale_bytes = ferry_dtype_bits(scales) / 8};
}

/* ---- ggml's blocks ---- */

static const char *find_ggml_form(const ferry_quant_tensor *weight, ferry_weight_form *form)
{
    const ferry_block_type *type = weight->block_type;
    const ferry_view *bytes = &weight->entry->view;
    if (!type->can_decode)
        return "blocks of that type are not decoded";
    form->scheme = (ferry_scheme){.code_dtype = FERRY_U8,
                                  .ggml_type = (ferry_ggml_type)type->ggml_type,
                                  .elements = type->elements,
                                  .code_bytes = type->bytes};
    form->is_dense = ferry_view_is_dense(bytes);
    set_shape(form, bytes->rank, bytes->shape,
              bytes->shape[bytes->rank - 1] / type->bytes * type->elements);
    return NULL;
}

/* ---- float8 ---- */

/* Joins the next axis outwards to the last one wherever that keeps the order of the scales. */
static void add_scale_axis(ferry_weight_form *form, ferry_scale_axis outer)
{
    ferry_scale_axis *inner = &form->scale_axes[form->scale_rank - 1];
    if (inner->span >= inner->size)
        *inner = (ferry_scale_axis){inner->size * outer.size, inner->size * outer.span};
    else if (outer.span == 1 && inner->size % inner->span == 0)
        inner->size *= outer.size;
    else
        form->scale_axes[form->scale_rank++] = outer;
}

/* In elements. -1 if the view's stride is not whole elements. */
static int64_t stride_of(const ferry_view *view, int axis)
{
    const int64_t unit = ferry_dtype_bits(view->dtype) / 8;
    if (view->strides != NULL)
        return view->strides[axis] % unit == 0 ? view->strides[axis] / unit : -1;
    int64_t stride = 1;
    while (++axis < view->rank)
        stride *= view->shape[axis];
    return stride;
}

/* The axis, longer than 1, that has this stride; or -1. */
static int find_axis(const ferry_view *view, int64_t stride)
{
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] > 1 && stride_of(view, axis) == stride)
            return axis;
    }
    return -1;
}

/*
 * Lists the axes in the order that they are stored, since PyTorch's files keep a transposition.
 * Gives the length of the rows, or 0 if the codes or the scale are not dense in that order.
 */
static int64_t order_axes(const ferry_view *codes, const ferry_view *scale,
                          const ferry_scale_grid *grid, int64_t elements, ferry_weight_form *form)
{
    int64_t columns = 1;
    for (int64_t stride = 1, scale_stride = 1; stride < elements;) {
        const int axis = find_axis(codes, stride);
        if (axis < 0 || (grid->counts[axis] > 1 && stride_of(scale, axis) != scale_stride))
            return 0;
        add_scale_axis(form, (ferry_scale_axis){codes->shape[axis], grid->block_sizes[axis]});
        columns = stride == 1 ? codes->shape[axis] : columns;
        form->strides[axis] = stride;
        stride *= codes->shape[axis];
        scale_stride *= grid->counts[axis];
    }
    return columns;
}

static const char *find_float8_form(const ferry_quant_tensor *weight, int64_t elements,
                                    ferry_weight_form *form)
{
    const ferry_view *codes = &weight->entry->view;
    const ferry_view *scale = &weight->scale->entry->view;
    ferry_scale_grid grid;
    if (weight->extra != NULL)
        return depends_on_more;
    if (weight->scale->role != FERRY_QUANT_MULTIPLIER)
        return "it is not known to be a plain multiplier";
    if (!ferry_is_wide_float(scale->dtype) && scale->dtype != FERRY_F8_E8M0)
        return "it is neither float8_e8m0fnu nor a float of 16 bits or more";
    if (!ferry_scale_grid_find(codes, scale, &grid))
        return shape_in_doubt;

    set_shape(form, codes->rank, codes->shape, codes->rank > 0 ? codes->shape[codes->rank - 1] : 1);
    ferry_scale_axis *row = form->scale_axes;
    form->scale_axes[form->scale_rank++] = (ferry_scale_axis){.size = 1, .span = 1};
    const int64_t columns = order_axes(codes, scale, &grid, elements, form);
    const int64_t block = ferry_gcd(ferry_gcd(columns, row->span), MOST_FLOAT8_ELEMENTS);
    row->size /= block;
    row->span /= block;
    form->is_dense = columns > 0;
    form->scheme = scheme_with_scales(codes->dtype, scale->dtype, block);
    return NULL;
}

/* ---- MXFP4 and NVFP4: two codes in a byte, the first in its low half ---- */

static bool cut_ending(const char *name, const char *ending, int *length)
{
    const int kept = *length - (int)strlen(ending);
    const bool has_it = kept > 0 && strcmp(name + kept, ending) == 0;
    *length = has_it ? kept : *length;
    return has_it;
}

static const char *find_global_use(const ferry_quant_tensor *weight, ferry_weight_form *form)
{
    const ferry_quant_tensor *global = weight->extra;
    if (global == NULL)
        return "NVFP4 also needs a scale for the whole tensor";
    if (weight->has_more_extras || (global->role != FERRY_QUANT_GLOBAL_MULTIPLIER &&
                                    global->role != FERRY_QUANT_GLOBAL_DIVISOR))
        return depends_on_more;
    const ferry_view *view = &global->entry->view;
    int64_t count = 0;
    if (ferry_view_count(view, &count, NULL) != FERRY_OK || count != 1 ||
        !ferry_is_wide_float(view->dtype) || view->dtype == FERRY_F64)
        return "the second scale is not one float of 16 or 32 bits";
    form->global_use = global->role == FERRY_QUANT_GLOBAL_MULTIPLIER ? FERRY_GLOBAL_MULTIPLIES
                                                                     : FERRY_GLOBAL_DIVIDES;
    return NULL;
}

/* Whether the codes are the scale's shape with a block for each scale, in its last axis or a new
 * one. */
static bool has_block_for_each(const ferry_view *codes, const ferry_view *scale, int64_t block,
                               bool is_new_axis)
{
    const int last = codes->rank - 1;
    if (scale->rank < 1 || codes->rank != scale->rank + is_new_axis)
        return false;
    for (int axis = 0; axis < last; axis++) {
        if (codes->shape[axis] != scale->shape[axis])
            return false;
    }
    return codes->shape[last] % block == 0 &&
           codes->shape[last] / block == (is_new_axis ? 1 : scale->shape[last]);
}

static void swap(int64_t *a, int64_t *b)
{
    const int64_t first = *a;
    *a = *b;
    *b = first;
}

static const char *find_float4_form(const ferry_quant_tensor *weight, ferry_weight_form *form)
{
    const ferry_view *codes = &weight->entry->view;
    const ferry_view *scale = &weight->scale->entry->view;
    const bool is_nvfp4 = scale->dtype == FERRY_F8_E4M3FN;
    const char *obstacle = is_nvfp4                ? find_global_use(weight, form)
                           : weight->extra != NULL ? depends_on_more
                                                   : NULL;
    if (obstacle != NULL)
        return obstacle;
    form->scheme = scheme_with_scales(FERRY_F4_E2M1, is_nvfp4 ? FERRY_F8_E4M3FN : FERRY_F8_E8M0,
                                      is_nvfp4 ? NVFP4_ELEMENTS : MXFP4_ELEMENTS);

    const char *name = weight->entry->name;
    const bool is_for_transformers = cut_ending(name, "_blocks", &form->name_length);
    const bool has_block_axis =
        is_for_transformers || cut_ending(name, ".blocks", &form->name_length);
    if (!has_block_axis)
        cut_ending(name, "_packed", &form->name_length);
    const int block =
        codes->dtype == FERRY_F4_E2M1 ? form->scheme.elements : form->scheme.code_bytes;
    int64_t count = 0;
    if (ferry_view_count(scale, &count, NULL) != FERRY_OK ||
        !has_block_for_each(codes, scale, block, has_block_axis))
        return shape_in_doubt;

    form->scale_axes[form->scale_rank++] = (ferry_scale_axis){.size = count, .span = 1};
    form->is_dense = ferry_view_is_dense(codes) && ferry_view_is_dense(scale);
    set_shape(form, scale->rank, scale->shape,
              scale->shape[scale->rank - 1] * form->scheme.elements);
    /* transformers stores each expert's matrix transposed, so that blocks run along its inputs. */
    if (is_for_transformers && form->rank == 3) {
        swap(&form->shape[1], &form->shape[2]);
        swap(&form->strides[1], &form->strides[2]);
    }
    return NULL;
}

/* Integer schemes have scales of 16 bits or more. */
static bool holds_float4(const ferry_quant_tensor *weight)
{
    const ferry_dtype codes = weight->entry->view.dtype;
    const ferry_dtype scale = weight->scale->entry->view.dtype;
    if (weight->scale->role > FERRY_QUANT_GROUP_SCALE)
        return false;
    if (codes == FERRY_I8) /* DeepSeek's experts */
        return scale == FERRY_F8_E8M0;
    return (codes == FERRY_U8 || codes == FERRY_F4_E2M1) &&
           (scale == FERRY_U8 || scale == FERRY_F8_E8M0 || scale == FERRY_F8_E4M3FN);
}

const char *ferry_weight_form_find(const ferry_quant_tensor *weight, ferry_weight_form *form)
{
    const ferry_view *codes = &weight->entry->view;
    int64_t elements = 0;
    /* No scheme has over four values in a byte. */
    if (ferry_view_count(codes, &elements, NULL) != FERRY_OK || !can_grow(codes, 4))
        return "the weight's shape is invalid or too large";
    *form = (ferry_weight_form){.name_length = (int)strlen(weight->entry->name)};
    if (weight->block_type != NULL)
        return find_ggml_form(weight, form);
    if (codes->dtype == FERRY_F8_E4M3FN || codes->dtype == FERRY_F8_E5M2)
        return find_float8_form(weight, elements, form);
    if (holds_float4(weight))
        return find_float4_form(weight, form);
    return "only float8_e4m3fn, float8_e5m2, MXFP4 and NVFP4 weights are dequantized";
}
