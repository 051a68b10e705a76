#include "tensor/layout.h"

#include <string.h>

#include "base/numbers.h"
#include "base/options.h"
#include "tensor/describe.h"
#include "tensor/dtype.h"

int64_t ferry_merged_size(const ferry_view *view, uint32_t merged_axes, int axis)
{
    int64_t size = axis < view->rank ? view->shape[axis] : 1;
    while (ferry_axis_is_merged(merged_axes, ++axis))
        size *= view->shape[axis];
    return size;
}

/* ---- Checking ---- */

static bool is_axis(const ferry_layout *layout, int axis)
{
    return axis >= 0 && axis < layout->rank + FERRY_SPARE_AXES &&
           !ferry_axis_is_merged(layout->merged_axes, axis);
}

static ferry_status check_levels(ferry_layout *layout, ferry_error *err)
{
    if (layout->level_count < 0 || layout->level_count > FERRY_MAX_LEVELS)
        return ferry_fail(err, FERRY_E_INVALID, "the layout has %d levels; the most is %d",
                          layout->level_count, FERRY_MAX_LEVELS);
    if (layout->level_count == 0 && layout->rank > 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the layout's level_count is 0: set it to the number of levels");
    if ((layout->merged_axes & 1) != 0 || (uint64_t)layout->merged_axes >> layout->rank != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the layout merges axis 0, or one past its rank: merged_axes may have "
                          "only the bits from 1 to below the rank");

    int64_t last_steps[FERRY_LAYOUT_AXES] = {0};
    for (int i = 0; i < layout->level_count; i++) {
        ferry_level *level = &layout->levels[i];
        if (!is_axis(layout, level->axis))
            return ferry_fail(err, FERRY_E_INVALID,
                              "level %d of the layout is for axis %d, which is merged or absent: "
                              "use an axis of the shape that is not merged into another",
                              i, level->axis);
        if (level->step < 0 || level->multiple < 0)
            return ferry_fail(
                err, FERRY_E_INVALID,
                "level %d of the layout has a negative step or multiple: both must be 0 or more",
                i);
        if (level->joins && (i == 0 || level->multiple != 0))
            return ferry_fail(err, FERRY_E_INVALID,
                              "level %d of the layout joins, but is the first or has a multiple: "
                              "clear joins, or move the multiple to the level that it joins",
                              i);
        level->step += level->step == 0;
        last_steps[level->axis] = level->step;
    }
    for (int axis = 0; axis < layout->rank + FERRY_SPARE_AXES; axis++) {
        const bool is_needed = (axis < layout->rank && is_axis(layout, axis)) ||
                               (layout->diagonal.groups != 0 && axis == layout->diagonal.across);
        if (last_steps[axis] > 1 || (last_steps[axis] == 0 && is_needed))
            return ferry_fail(err, FERRY_E_INVALID,
                              "the layout's levels for axis %d do not end in a step of 1: add a "
                              "level for that axis with a step of 1",
                              axis);
    }
    return FERRY_OK;
}

static ferry_status check_diagonal(const ferry_layout *layout, ferry_error *err)
{
    const ferry_diagonal *d = &layout->diagonal;
    int64_t period = 0;
    const bool is_absent = d->groups == 0 && d->group_size == 0;
    if (is_absent || (d->groups > 0 && d->group_size > 0 && is_axis(layout, d->axis) &&
                      is_axis(layout, d->across) && d->axis < d->across &&
                      !__builtin_mul_overflow(d->groups, d->group_size, &period)))
        return FERRY_OK;
    return ferry_fail(
        err, FERRY_E_INVALID,
        "the layout's diagonal needs two axes in order, and groups of a positive size");
}

static ferry_status check_gap(const ferry_view *view, const ferry_layout *layout, ferry_error *err)
{
    const ferry_gap *gap = &layout->gap;
    const ferry_diagonal *d = &layout->diagonal;
    if (gap->size == 0 && gap->at == 0)
        return FERRY_OK;
    if (gap->size <= 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the layout's gap has size %" PRId64
                          ": give it a positive size, or for no gap leave it all zeros",
                          gap->size);
    if (gap->axis >= layout->rank || !is_axis(layout, gap->axis) ||
        ferry_axis_is_merged(layout->merged_axes, gap->axis + 1) ||
        (d->groups != 0 && (gap->axis == d->axis || gap->axis == d->across)))
        return ferry_fail(err, FERRY_E_INVALID,
                          "the layout's gap is in axis %d, but it needs one of the shape's %d "
                          "axes that is neither merged nor on the diagonal",
                          gap->axis, layout->rank);
    const int64_t size = view->shape[gap->axis];
    if (gap->at < 0 || gap->at > size)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the layout's gap is at index %" PRId64
                          ", but it must be from 0 to %" PRId64 ", the size of axis %d",
                          gap->at, size, gap->axis);
    return FERRY_OK;
}

static ferry_status check_element(const ferry_layout *layout, ferry_dtype dtype, int *bits,
                                  ferry_error *err)
{
    const int own_bits = ferry_dtype_bits(dtype);
    const bool can_pack = dtype == FERRY_U8 || dtype == FERRY_I8 || dtype == FERRY_BOOL;
    *bits = layout->bits != 0 ? layout->bits : own_bits;
    if (*bits != own_bits && !(can_pack && (*bits == 1 || *bits == 2 || *bits == 4)))
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot store %s in %d bits: uint8, int8 and bool take 1, 2 or 4",
                          ferry_dtype_name(dtype), *bits);
    if ((*bits & (*bits - 1)) != 0)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s cannot have a layout: its bits must be a power of two",
                          ferry_dtype_name(dtype));
    if (*bits == 64)
        return FERRY_OK;
    const int64_t values = INT64_C(1) << (dtype == FERRY_BOOL ? 1 : *bits);
    const int64_t least = ferry_dtype_is_signed_integer(dtype) ? -values / 2 : 0;
    if (layout->fill < least || layout->fill >= least + values)
        return ferry_fail(err, FERRY_E_INVALID, "the fill %" PRId64 " does not fit %d bits of %s",
                          layout->fill, *bits, ferry_dtype_name(dtype));
    return FERRY_OK;
}

/* ---- Measuring. These return false on overflow. ---- */

static bool size_levels(const ferry_view *view, ferry_geometry *g)
{
    const ferry_layout *layout = &g->layout;
    int64_t left[FERRY_LAYOUT_AXES];
    for (int axis = 0; axis < layout->rank + FERRY_SPARE_AXES; axis++)
        left[axis] = ferry_merged_size(view, layout->merged_axes, axis);
    const ferry_diagonal *d = &layout->diagonal;
    if (d->groups != 0 && __builtin_mul_overflow(left[d->across], d->groups, &left[d->across]))
        return false;
    const ferry_gap *gap = &layout->gap;
    if (gap->size != 0 && __builtin_add_overflow(left[gap->axis], gap->size, &left[gap->axis]))
        return false;

    g->rank = 0;
    for (int i = 0; i < layout->level_count; i++) {
        const ferry_level *level = &layout->levels[i];
        g->level_sizes[i] = ferry_divide_up(left[level->axis], level->step);
        left[level->axis] = level->step;
        g->rank += !level->joins;
    }
    return true;
}

static bool find_strides(ferry_geometry *g)
{
    g->elements = 1;
    int64_t used = 1;
    for (int i = g->layout.level_count, axis = g->rank; i-- > 0;) {
        const ferry_level *level = &g->layout.levels[i];
        if (__builtin_mul_overflow(used, g->elements, &g->level_strides[i]) ||
            __builtin_mul_overflow(used, g->level_sizes[i], &used))
            return false;
        if (level->joins)
            continue;
        const int64_t multiple = level->multiple != 0 ? level->multiple : 1;
        g->axes[--axis].used = used;
        g->axes[axis].stride = g->elements;
        if (__builtin_mul_overflow(ferry_divide_up(used, multiple), multiple,
                                   &g->axes[axis].size) ||
            __builtin_mul_overflow(g->elements, g->axes[axis].size, &g->elements))
            return false;
        used = 1;
    }
    return g->elements <= INT64_MAX / 64;
}

ferry_status ferry_geometry_of(const ferry_view *view, ferry_geometry *geometry, ferry_error *err)
{
    ferry_layout *layout = &geometry->layout;
    if (view->strides != NULL)
        return ferry_fail(err, FERRY_E_INVALID, "it has both strides and a layout: set only one");
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_layout, layout, view->layout, err));
    if (layout->rank != view->rank)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the layout is for rank %d, but the rank is %d: get a layout for this view's shape",
            layout->rank, view->rank);
    FERRY_TRY(check_diagonal(layout, err));
    FERRY_TRY(check_levels(layout, err));
    FERRY_TRY(check_gap(view, layout, err));
    FERRY_TRY(check_element(layout, view->dtype, &geometry->bits, err));
    if (!size_levels(view, geometry) || !find_strides(geometry))
        return ferry_view_blame(view, "is too large in its layout: its size overflows", err);
    geometry->bytes = (uint64_t)ferry_divide_up(geometry->elements * geometry->bits, 8);
    return FERRY_OK;
}

__attribute__((noinline)) ferry_status ferry_layout_bytes(const ferry_view *view, uint64_t *bytes,
                                                          ferry_error *err)
{
    ferry_geometry geometry;
    FERRY_TRY(ferry_geometry_of(view, &geometry, err));
    *bytes = geometry.bytes;
    return FERRY_OK;
}

bool ferry_layouts_are_equal(const ferry_layout *a, const ferry_layout *b)
{
    bool are_equal = a->level_count == b->level_count && a->merged_axes == b->merged_axes &&
                     a->bits == b->bits && a->fill == b->fill && a->gap.axis == b->gap.axis &&
                     a->gap.at == b->gap.at && a->gap.size == b->gap.size &&
                     memcmp(&a->diagonal, &b->diagonal, sizeof(a->diagonal)) == 0;
    for (int i = 0; are_equal && i < a->level_count; i++) {
        const ferry_level *x = &a->levels[i];
        const ferry_level *y = &b->levels[i];
        are_equal = x->axis == y->axis && x->joins == y->joins && x->step == y->step &&
                    x->multiple == y->multiple;
    }
    return are_equal;
}
