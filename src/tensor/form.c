#include "tensor/form.h"

#include <string.h>

#include "base/options.h"
#include "tensor/dtype.h"
#include "tensor/view.h"

int64_t ferry_scaling_blocks(const ferry_scaling *scaling, const ferry_view *view, int axis)
{
    const int64_t offset = scaling->block_offsets != NULL ? scaling->block_offsets[axis] : 0;
    const uint64_t last = (uint64_t)offset + (uint64_t)view->shape[axis] - 1;
    return view->shape[axis] > 0 ? (int64_t)(last / (uint64_t)scaling->block_shape[axis]) + 1 : 0;
}

static ferry_status check_blocks(const ferry_scaling *scaling, const ferry_view *view,
                                 ferry_error *err)
{
    if (scaling->block_shape == NULL)
        return scaling->block_offsets == NULL
                   ? FERRY_OK
                   : ferry_fail(
                         err, FERRY_E_INVALID,
                         "block_offsets needs a block_shape: set that too, or leave both NULL");
    if (scaling->channel_axis != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it has both a channel_axis and a block_shape: set only one");
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t offset = scaling->block_offsets != NULL ? scaling->block_offsets[axis] : 0;
        if (offset < 0 || offset >= scaling->block_shape[axis] ||
            offset > INT64_MAX - view->shape[axis])
            return ferry_fail(err, FERRY_E_INVALID,
                              "along axis %d, the blocks have size %" PRId64
                              ", and the offset %" PRId64
                              " is not inside one: it must be 0 or more, and less than the size",
                              axis, scaling->block_shape[axis], offset);
    }
    return FERRY_OK;
}

static ferry_status check_block_count(const char *what, size_t count, const ferry_scaling *scaling,
                                      const ferry_view *view, ferry_error *err)
{
    int64_t blocks = 1;
    for (int axis = 0; axis < view->rank; axis++)
        blocks *= ferry_scaling_blocks(scaling, view, axis);
    if (count == (uint64_t)blocks)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s has %zu values, but there are %" PRId64
                      " blocks: give one value for each, or one for all",
                      what, count, blocks);
}

static ferry_status check_values(const char *what, const double *values, size_t count,
                                 const ferry_scaling *scaling, const ferry_view *view,
                                 ferry_error *err)
{
    const int64_t axis = scaling->channel_axis;
    if (count > 0 && values == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s_count is %zu but %s is NULL: give the values, or a count of 0", what,
                          count, what);
    if (count == 0 && values != NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s is given but %s_count is 0: set the count, or leave the pointer NULL",
                          what, what);
    if (count <= 1)
        return FERRY_OK;
    if (scaling->block_shape != NULL)
        return check_block_count(what, count, scaling, view, err);
    if (axis < 0 || axis >= view->rank)
        return ferry_fail(err, FERRY_E_INVALID,
                          "channel_axis is %" PRId64
                          " but the rank is %d: it must be 0 or more, and less than the rank",
                          axis, view->rank);
    if (count != (uint64_t)view->shape[axis])
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s has %zu values, but axis %" PRId64 " has %" PRId64
                          " channels: give one value for each, or one for all",
                          what, count, axis, view->shape[axis]);
    return FERRY_OK;
}

ferry_status ferry_scaling_read(ferry_scaling *scaling, const ferry_scaling *given,
                                const ferry_view *dst, const ferry_view *src, ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_scaling, scaling, given, err));
    FERRY_TRY(check_blocks(scaling, src, err));
    FERRY_TRY(check_values("scale", scaling->scale, scaling->scale_count, scaling, src, err));
    FERRY_TRY(check_values("bias", scaling->bias, scaling->bias_count, scaling, src, err));
    if (ferry_scaling_count(scaling) > 0 && !ferry_dtype_can_cast(dst->dtype))
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "cannot scale %s, which only moves unchanged: leave out the scaling",
                          ferry_dtype_name(dst->dtype));
    return FERRY_OK;
}

ferry_affine ferry_scaling_affine(const ferry_scaling *scaling, size_t channel)
{
    /* Adding -0, unlike 0, changes nothing. */
    return (ferry_affine){
        .scale = scaling->scale_count > 0 ? scaling->scale[channel % scaling->scale_count] : 1.0,
        .bias = scaling->bias_count > 0 ? scaling->bias[channel % scaling->bias_count] : -0.0,
    };
}

ferry_status ferry_conversion_spec_read(ferry_conversion_spec *spec, const ferry_view *src,
                                        const ferry_form *form, ferry_error *err)
{
    *spec = (ferry_conversion_spec){.src_layout = src->layout, .dtype = src->dtype};
    if (form == NULL && src->layout == NULL)
        return ferry_view_bytes(src, &spec->bytes, err);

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
    spec->layout = chosen.layout;
    spec->scaling = ferry_scaling_count(&scaling) > 0 ? chosen.scaling : NULL;
    spec->dtype = dst.dtype;
    spec->rank = dst.rank;
    spec->bytes = bytes.dst;
    return FERRY_OK;
}

static ferry_scaling scaling_of(const ferry_conversion_spec *spec)
{
    ferry_scaling scaling;
    (void)FERRY_READ_OPTIONS(ferry_scaling, &scaling, spec->scaling, NULL);
    return scaling;
}

static size_t axes_bytes(const ferry_conversion_spec *spec, const int64_t *axes)
{
    return axes != NULL ? (size_t)spec->rank * sizeof(*axes) : 0;
}

size_t ferry_conversion_spec_size(const ferry_conversion_spec *spec)
{
    const size_t layouts = (size_t)(spec->src_layout != NULL) + (spec->layout != NULL);
    if (spec->scaling == NULL)
        return layouts * sizeof(ferry_layout);
    const ferry_scaling scaling = scaling_of(spec);
    return layouts * sizeof(ferry_layout) + sizeof(scaling) +
           (scaling.scale_count + scaling.bias_count) * sizeof(double) +
           axes_bytes(spec, scaling.block_shape) + axes_bytes(spec, scaling.block_offsets);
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

void ferry_conversion_spec_keep(ferry_conversion_spec *spec, void *memory)
{
    char *next = memory;
    spec->src_layout = keep_layout(&next, spec->src_layout);
    spec->layout = keep_layout(&next, spec->layout);
    if (spec->scaling == NULL)
        return;
    ferry_scaling scaling = scaling_of(spec);
    scaling.struct_size = sizeof(scaling);
    scaling.scale = put(&next, scaling.scale, scaling.scale_count * sizeof(double));
    scaling.bias = put(&next, scaling.bias, scaling.bias_count * sizeof(double));
    scaling.block_shape = put(&next, scaling.block_shape, axes_bytes(spec, scaling.block_shape));
    scaling.block_offsets =
        put(&next, scaling.block_offsets, axes_bytes(spec, scaling.block_offsets));
    spec->scaling = put(&next, &scaling, sizeof(scaling));
}
