#include "tensor/form.h"

#include <string.h>

#include "base/sized.h"
#include "tensor/dtype.h"
#include "tensor/view.h"

static ferry_status check_values(const char *what, const double *values, size_t count,
                                 const ferry_view *view, int64_t axis, ferry_error *err)
{
    if (count > 0 && values == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%s_count is %zu but %s is NULL", what, count,
                          what);
    if (count == 0 && values != NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%s is given but %s_count is 0", what, what);
    if (count <= 1)
        return FERRY_OK;
    if (axis < 0 || axis >= view->rank)
        return ferry_fail(err, FERRY_E_INVALID, "channel_axis is %" PRId64 " but the rank is %d",
                          axis, view->rank);
    if (count != (uint64_t)view->shape[axis])
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s has %zu values, but axis %" PRId64 " has %" PRId64 " channels", what,
                          count, axis, view->shape[axis]);
    return FERRY_OK;
}

ferry_status ferry_scaling_read(ferry_scaling *scaling, const ferry_scaling *given,
                                const ferry_view *dst, const ferry_view *src, ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_scaling, scaling, given, err));
    const int64_t axis = scaling->channel_axis;
    FERRY_TRY(check_values("scale", scaling->scale, scaling->scale_count, src, axis, err));
    FERRY_TRY(check_values("bias", scaling->bias, scaling->bias_count, src, axis, err));
    if (ferry_scaling_count(scaling) > 0 && !ferry_dtype_can_cast(dst->dtype))
        return ferry_fail(err, FERRY_E_UNSUPPORTED, "cannot scale %s, which only moves unchanged",
                          ferry_dtype_name(dst->dtype));
    return FERRY_OK;
}

ferry_affine ferry_scaling_affine(const ferry_scaling *scaling, size_t channel)
{
    /* Adding -0, unlike 0, changes nothing. */
    return (ferry_affine){
        scaling->scale_count > 0 ? scaling->scale[channel % scaling->scale_count] : 1.0,
        scaling->bias_count > 0 ? scaling->bias[channel % scaling->bias_count] : -0.0,
    };
}

ferry_status ferry_recipe_read(ferry_recipe *recipe, const ferry_view *src, const ferry_form *form,
                               ferry_error *err)
{
    *recipe = (ferry_recipe){.src_layout = src->layout, .dtype = src->dtype};
    if (form == NULL && src->layout == NULL)
        return ferry_view_bytes(src, &recipe->bytes, err);

    ferry_form chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_form, &chosen, form, err));
    const ferry_view dst = {.shape = src->shape,
                            .rank = src->rank,
                            .dtype = chosen.dtype != NULL ? *chosen.dtype : src->dtype,
                            .layout = chosen.layout};
    ferry_pair_bytes bytes;
    ferry_scaling scaling;
    FERRY_TRY(ferry_views_match(&dst, src, &bytes, err));
    FERRY_TRY(ferry_scaling_read(&scaling, chosen.scaling, &dst, src, err));
    *recipe = (ferry_recipe){src->layout, chosen.layout,
                             ferry_scaling_count(&scaling) > 0 ? chosen.scaling : NULL, dst.dtype,
                             bytes.dst};
    return FERRY_OK;
}

static ferry_scaling scaling_of(const ferry_recipe *recipe)
{
    ferry_scaling scaling;
    (void)FERRY_READ_OPTIONS(ferry_scaling, &scaling, recipe->scaling, NULL);
    return scaling;
}

size_t ferry_recipe_size(const ferry_recipe *recipe)
{
    const size_t layouts = (size_t)(recipe->src_layout != NULL) + (recipe->layout != NULL);
    if (recipe->scaling == NULL)
        return layouts * sizeof(ferry_layout);
    const ferry_scaling scaling = scaling_of(recipe);
    return layouts * sizeof(ferry_layout) + sizeof(scaling) +
           (scaling.scale_count + scaling.bias_count) * sizeof(double);
}

static void *put(char **next, const void *data, size_t bytes)
{
    char *copy = *next;
    *next += bytes;
    return bytes > 0 ? memcpy(copy, data, bytes) : NULL;
}

static const ferry_layout *keep_layout(char **next, const ferry_layout *given)
{
    if (given == NULL)
        return NULL;
    ferry_layout layout;
    (void)FERRY_READ_OPTIONS(ferry_layout, &layout, given, NULL);
    layout.struct_size = sizeof(layout);
    return put(next, &layout, sizeof(layout));
}

void ferry_recipe_keep(ferry_recipe *recipe, void *memory)
{
    char *next = memory;
    recipe->src_layout = keep_layout(&next, recipe->src_layout);
    recipe->layout = keep_layout(&next, recipe->layout);
    if (recipe->scaling == NULL)
        return;
    ferry_scaling scaling = scaling_of(recipe);
    scaling.struct_size = sizeof(scaling);
    scaling.scale = put(&next, scaling.scale, scaling.scale_count * sizeof(double));
    scaling.bias = put(&next, scaling.bias, scaling.bias_count * sizeof(double));
    recipe->scaling = put(&next, &scaling, sizeof(scaling));
}
