/* The boxes that fill the places of a layout which no element takes. */
#include "base/numbers.h"
#include "tensor/mapper.h"

// NOLINTBEGIN(misc-no-recursion): as deep as a box has digits

static ferry_status push_places(mapper *m, int64_t count, int64_t stride)
{
    return ferry_mapper_push(m, (ferry_axis){count, {[FERRY_DST] = stride}});
}

/* Fills every place of the destination's digits from `first` on, those of later axes included. */
static ferry_status fill_from(mapper *m, const digit *first, int64_t offset)
{
    const track *t = &m->tracks[FERRY_DST];
    const int rank = m->box.rank;
    for (const digit *d = first; d < t->digits + t->count; d++)
        FERRY_TRY(push_places(m, d->size, d->stride));
    FERRY_TRY(ferry_mapper_emit(m, (int64_t[FERRY_ROLES]){[FERRY_DST] = offset}));
    m->box.rank = rank;
    return FERRY_OK;
}

static ferry_status fill_later_axes(mapper *m, int axis, const position *at)
{
    const track *t = &m->tracks[FERRY_DST];
    return fill_from(m, t->digits + t->firsts[axis], at->offsets[FERRY_DST]);
}

/* Fills the places of a digit, and of those after it, that the indexes below `count` leave. */
static ferry_status fill_beyond(mapper *m, const digit *d, int64_t count, int64_t offset)
{
    const int rank = m->box.rank;
    const int64_t whole = count / d->step;
    const int64_t used = ferry_divide_up(count, d->step);
    if (whole > 0 && !d->is_last) {
        FERRY_TRY(push_places(m, whole, d->stride));
        FERRY_TRY(fill_beyond(m, d + 1, d->step, offset));
        m->box.rank = rank;
    }
    if (used > whole)
        FERRY_TRY(fill_beyond(m, d + 1, count % d->step, offset + whole * d->stride));
    if (d->size > used) {
        FERRY_TRY(push_places(m, d->size - used, d->stride));
        FERRY_TRY(fill_from(m, d + 1, offset + used * d->stride));
        m->box.rank = rank;
    }
    return FERRY_OK;
}

/* Each place of padding is filled for the first axis along which it holds no element. */
static ferry_status map_padding(mapper *m, int axis, const position *at)
{
    if (axis == m->axis_count)
        return FERRY_OK;
    const position start = ferry_mapper_enter(m, axis, at);
    const int64_t size = ferry_mapper_size(m, axis);
    const ferry_diagonal *d = ferry_mapper_diagonal(m, FERRY_DST);
    const int64_t length = d != NULL && d->across == axis ? size * d->groups : size;
    const int64_t shift = start.indexes[FERRY_DST];

    position beside = start;
    beside.indexes[FERRY_DST] = 0;
    FERRY_TRY(ferry_mapper_split(m, axis, beside, shift, fill_later_axes));
    beside.indexes[FERRY_DST] = shift + size;
    FERRY_TRY(ferry_mapper_split(m, axis, beside, length - shift - size, fill_later_axes));
    FERRY_TRY(fill_beyond(m, start.digits[FERRY_DST], length, start.offsets[FERRY_DST]));
    return ferry_mapper_split(m, axis, start, size, map_padding);
}

// NOLINTEND(misc-no-recursion)

/* What rounds up the physical axes, and then the last byte. */
static ferry_status map_margins(mapper *m)
{
    const ferry_geometry *g = m->geometries[FERRY_DST];
    const int64_t step = ferry_end_step(&m->box.ends[FERRY_DST]);
    const int64_t spare = (int64_t)g->bytes * 8 / g->bits - g->elements;
    if (spare > 0) {
        FERRY_TRY(push_places(m, spare, step));
        FERRY_TRY(ferry_mapper_emit(m, (int64_t[FERRY_ROLES]){[FERRY_DST] = g->elements * step}));
        m->box.rank = 0;
    }
    for (int i = 0; i < g->rank; i++) {
        const int64_t used = g->axes[i].used;
        const int64_t stride = g->axes[i].stride;
        const int rank = m->box.rank;
        if (g->axes[i].size > used) {
            FERRY_TRY(push_places(m, (g->axes[i].size - used) * stride, step));
            FERRY_TRY(
                ferry_mapper_emit(m, (int64_t[FERRY_ROLES]){[FERRY_DST] = used * stride * step}));
            m->box.rank = rank;
        }
        FERRY_TRY(push_places(m, used, stride * step));
    }
    return FERRY_OK;
}

ferry_status ferry_mapper_fill_padding(mapper *m)
{
    const ferry_layout *layout = &m->geometries[FERRY_DST]->layout;
    m->geometries[FERRY_SRC] = NULL;
    m->merged_axes = layout->merged_axes;
    m->box.ends[FERRY_SRC] = (ferry_end){.dtype = m->box.ends[FERRY_DST].dtype};
    m->box.affines = NULL;
    m->box.is_fill = true;
    m->box.fill = (uint64_t)layout->fill;
    ferry_mapper_lay_tracks(m);
    FERRY_TRY(map_padding(m, 0, &(position){0}));
    return map_margins(m);
}
