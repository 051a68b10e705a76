/*
 * Along one axis, an offset is a sum over digits of the index. The axis is cut into ranges in which
 * every digit of both views steps evenly, and each choice of a range for each axis is a box.
 */
#include "tensor/mapper.h"

#include "base/numbers.h"
#include "tensor/form.h"

enum {
    MOST_BOXES = 1 << 20
};

/* ---- Strides ---- */

static ferry_end end_of(const ferry_mapping *mapping, ferry_role role, int bits)
{
    const ferry_dtype dtype = mapping->views[role]->dtype;
    const bool from_floats =
        mapping->affines != NULL || ferry_dtype_is_float(mapping->views[FERRY_SRC]->dtype);
    return (ferry_end){mapping->bases[role], ferry_dtype_bits(dtype) < 8 ? FERRY_U8 : dtype,
                       bits < 8 ? bits : 0, from_floats};
}

/* Those of a view with no layout, in the units of its end. Axes of size 1 may have any. */
static void find_strides(const ferry_view *view, const ferry_end *end, int64_t *strides)
{
    int64_t dense = ferry_end_step(end);
    for (int axis = view->rank; axis-- > 0; dense *= view->shape[axis]) {
        const bool is_packed_row = end->packed_bits != 0 && axis == view->rank - 1;
        strides[axis] = view->strides == NULL || is_packed_row || view->shape[axis] == 1
                            ? dense
                            : view->strides[axis] * (end->packed_bits != 0 ? 8 : 1);
    }
}

/* Where rows are whole bytes that are packed alike at both ends, makes those the elements. */
static void ignore_packing(ferry_box *box)
{
    const int bits = box->ends[FERRY_DST].packed_bits;
    const bool normalises = box->ends[FERRY_DST].dtype == FERRY_BOOL && bits > 1;
    if (bits == 0 || bits != box->ends[FERRY_SRC].packed_bits || normalises ||
        ferry_box_casts(box) || !ferry_box_has_rows(box))
        return;
    int64_t misalignment =
        box->offsets[FERRY_DST] | box->offsets[FERRY_SRC] | box->axes->size * bits;
    for (int i = 1; i < box->rank; i++)
        misalignment |= box->axes[i].strides[FERRY_DST] | box->axes[i].strides[FERRY_SRC];
    if (misalignment % 8 != 0)
        return;
    box->axes->size = box->axes->size * bits / 8;
    for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
        box->ends[role].packed_bits = 0;
        box->offsets[role] /= 8;
        for (int i = 0; i < box->rank; i++)
            box->axes[i].strides[role] = i == 0 ? 1 : box->axes[i].strides[role] / 8;
    }
    ferry_box_merge(box);
}

static ferry_status hand_over(const ferry_mapping *mapping, ferry_box *box, ferry_error *err)
{
    ferry_box_merge(box);
    ignore_packing(box);
    ferry_box_order(box, FERRY_DST);
    ignore_packing(box);
    return mapping->take(mapping->context, box, err);
}

static void begin_box(ferry_box *box, const ferry_mapping *mapping)
{
    memset(box, 0, offsetof(ferry_box, axes));
    box->affines = mapping->affines;
    for (ferry_role role = FERRY_DST; role <= FERRY_SRC; role++)
        box->ends[role] = end_of(mapping, role, ferry_dtype_bits(mapping->views[role]->dtype));
}

ferry_status ferry_map_strides(const ferry_mapping *mapping, ferry_error *err)
{
    ferry_box box;
    begin_box(&box, mapping);
    int64_t strides[2][FERRY_MAX_RANK];
    for (int role = FERRY_DST; role <= FERRY_SRC; role++)
        find_strides(mapping->views[role], &box.ends[role], strides[role]);
    const ferry_view *view = mapping->views[FERRY_DST];
    for (int axis = view->rank; axis-- > 0;)
        box.axes[box.rank++] = (ferry_axis){
            view->shape[axis],
            {strides[FERRY_DST][axis], strides[FERRY_SRC][axis], axis == mapping->channel_axis},
        };
    return hand_over(mapping, &box, err);
}

/* ---- Digits ---- */

int64_t ferry_mapper_size(const mapper *m, int axis)
{
    return ferry_merged_size(m->mapping->views[FERRY_DST], m->merged_axes, axis);
}

const ferry_diagonal *ferry_mapper_diagonal(const mapper *m, int role)
{
    const ferry_geometry *g = m->geometries[role];
    return g != NULL && g->layout.diagonal.groups != 0 ? &g->layout.diagonal : NULL;
}

static void add_digit(track *t, int64_t step, int64_t stride, int64_t size)
{
    t->digits[t->count++] = (digit){.step = step, .stride = stride, .size = size};
}

/* What one step of an axis is worth in the merged axis that it is part of. */
static int64_t weight_of(const mapper *m, int axis, uint32_t own_merged_axes)
{
    while (ferry_axis_is_merged(own_merged_axes, axis + 1))
        axis++;
    return ferry_axis_is_merged(m->merged_axes, axis + 1) ? ferry_mapper_size(m, axis + 1) : 1;
}

static void add_levels(mapper *m, int role, int axis)
{
    const ferry_geometry *g = m->geometries[role];
    for (int i = 0; i < g->layout.level_count; i++) {
        if (g->layout.levels[i].axis == axis)
            add_digit(&m->tracks[role],
                      g->layout.levels[i].step * weight_of(m, axis, g->layout.merged_axes),
                      g->level_strides[i] * ferry_end_step(&m->box.ends[role]), g->level_sizes[i]);
    }
}

static void add_shift(mapper *m, int role, int axis)
{
    const ferry_diagonal *d = ferry_mapper_diagonal(m, role);
    track *t = &m->tracks[SHIFT + role];
    if (d == NULL || d->axis != axis)
        return;
    add_digit(t, d->groups * d->group_size, 0, 0);
    add_digit(t, d->group_size, ferry_mapper_size(m, d->across), 0);
    t->digits[t->count - 1].is_rigid = true;
    add_digit(t, 1, 0, 0);
}

/* Two digits: the block's number, which chooses the affine, and the place inside the block. */
static void add_blocks(mapper *m, int axis)
{
    const ferry_scaling *scaling = m->mapping->blocks;
    const ferry_view *view = m->mapping->views[FERRY_DST];
    int64_t stride = 1;
    for (int inner = axis + 1; inner < view->rank; inner++)
        stride *= ferry_scaling_blocks(scaling, view, inner);
    track *t = &m->tracks[FERRY_CHANNEL];
    const int64_t weight = weight_of(m, axis, 0);
    if (ferry_scaling_blocks(scaling, view, axis) > 1)
        add_digit(t, scaling->block_shape[axis] * weight, stride, 0);
    if (scaling->block_shape[axis] > 1 || view->shape[axis] == 1)
        add_digit(t, weight, 0, 0);
}

static int64_t block_offset(const mapper *m, int axis)
{
    const ferry_scaling *scaling = m->mapping->blocks;
    const bool has_offset = m->box.affines != NULL && scaling != NULL &&
                            scaling->block_offsets != NULL &&
                            axis < m->mapping->views[FERRY_DST]->rank;
    return has_offset ? scaling->block_offsets[axis] : 0;
}

static void add_digits(mapper *m, int axis, int64_t strides[2][FERRY_MAX_RANK])
{
    const bool is_real = axis < m->mapping->views[FERRY_DST]->rank;
    for (int role = FERRY_DST; role <= (m->box.is_fill ? FERRY_DST : FERRY_SRC); role++) {
        if (m->geometries[role] != NULL)
            add_levels(m, role, axis);
        else if (is_real)
            add_digit(&m->tracks[role], weight_of(m, axis, 0), strides[role][axis], 0);
        add_shift(m, role, axis);
    }
    if (is_real && m->box.affines != NULL && m->mapping->channel_axis >= 0)
        add_digit(&m->tracks[FERRY_CHANNEL], weight_of(m, axis, 0),
                  axis == m->mapping->channel_axis, 0);
    if (is_real && m->box.affines != NULL && m->mapping->blocks != NULL)
        add_blocks(m, axis);
}

void ferry_mapper_lay_tracks(mapper *m)
{
    int64_t strides[2][FERRY_MAX_RANK];
    for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
        if (m->mapping->views[role]->layout == NULL)
            find_strides(m->mapping->views[role], &m->box.ends[role], strides[role]);
    }
    for (track *t = m->tracks; t < m->tracks + TRACKS; t++)
        t->count = t->firsts[0] = 0;

    for (int axis = 0, head = 0; axis < m->axis_count; axis++) {
        add_digits(m, axis, strides);
        const bool is_complete = !ferry_axis_is_merged(m->merged_axes, axis + 1);
        for (track *t = m->tracks; t < m->tracks + TRACKS; t++) {
            if (is_complete && t->count == t->firsts[head])
                add_digit(t, 1, 0, 1);
            if (is_complete)
                t->digits[t->count - 1].is_last = true;
            t->firsts[axis + 1] = t->count;
        }
        head = is_complete ? axis + 1 : head;
    }
}

/* ---- Boxes. The recursion is as deep as a box has digits. ---- */

// NOLINTBEGIN(misc-no-recursion)

static ferry_status refuse_intricacy(const mapper *m)
{
    return ferry_fail(
        m->err, FERRY_E_UNSUPPORTED,
        "the layouts cut it into too many parts: convert it by way of a dense tensor");
}

ferry_status ferry_mapper_push(mapper *m, ferry_axis axis)
{
    if (axis.size == 1)
        return FERRY_OK;
    if (m->box.rank == FERRY_BOX_AXES)
        return refuse_intricacy(m);
    m->box.axes[m->box.rank++] = axis;
    return FERRY_OK;
}

ferry_status ferry_mapper_emit(mapper *m, const int64_t *offsets)
{
    if (++m->box_count > MOST_BOXES)
        return refuse_intricacy(m);
    ferry_box box;
    ferry_box_copy(&box, &m->box);
    memcpy(box.offsets, offsets, sizeof(box.offsets));
    for (int i = 0; i < box.rank; i++)
        box.axes[i] = m->box.axes[box.rank - 1 - i];
    return hand_over(m->mapping, &box, m->err);
}

static int next_axis(const mapper *m, int axis)
{
    while (ferry_axis_is_merged(m->merged_axes, ++axis)) {
    }
    return axis;
}

position ferry_mapper_enter(const mapper *m, int axis, const position *at)
{
    position start = *at;
    for (int t = 0; t < TRACKS; t++) {
        const ferry_diagonal *d = t <= FERRY_SRC ? ferry_mapper_diagonal(m, t) : NULL;
        start.digits[t] = &m->tracks[t].digits[m->tracks[t].firsts[axis]];
        start.indexes[t] = d != NULL && d->across == axis ? at->offsets[SHIFT + t] : 0;
    }
    start.indexes[FERRY_CHANNEL] = block_offset(m, axis);
    return start;
}

/* Adds up the leading digits that are the same for the next `count` indexes. */
static void settle(position *at, int64_t count)
{
    for (int t = 0; t < TRACKS; t++) {
        for (const digit *d = at->digits[t];
             !d->is_last && count <= d->step - at->indexes[t] % d->step; d = ++at->digits[t]) {
            at->offsets[t] += at->indexes[t] / d->step * d->stride;
            at->indexes[t] %= d->step;
        }
    }
}

/* After how many indexes all the tracks repeat, if that is at most `most`; otherwise 0. */
static int64_t find_period(const position *at, int64_t most)
{
    int64_t period = 1;
    for (int t = 0; t < TRACKS; t++) {
        const digit *d = at->digits[t];
        if (d->is_rigid ||
            __builtin_mul_overflow(period, d->step / ferry_gcd(d->step, period), &period))
            return 0;
    }
    return period <= most ? period : 0;
}

/* How far it is to the next change in the coarsest digit, or 0 if only last digits are left. */
static int64_t find_boundary(const position *at)
{
    int64_t step = 0;
    int64_t distance = 0;
    for (int t = 0; t < TRACKS; t++) {
        const digit *d = at->digits[t];
        if (!d->is_last && d->step > step) {
            step = d->step;
            distance = step - at->indexes[t] % step;
        }
    }
    return distance;
}

static ferry_axis repeat(const position *at, int64_t times, int64_t period)
{
    ferry_axis axis = {.size = times};
    for (int role = 0; role < FERRY_ROLES; role++)
        axis.strides[role] = period / at->digits[role]->step * at->digits[role]->stride;
    return axis;
}

ferry_status ferry_mapper_split(mapper *m, int axis, position at, int64_t count, sequel *then)
{
    const int rank = m->box.rank;
    for (int64_t done = 0; count > 0; count -= done, m->box.rank = rank) {
        settle(&at, count);
        const int64_t boundary = find_boundary(&at);
        const int64_t period = find_period(&at, count / 2);
        if (boundary == 0) {
            done = count;
            for (int t = 0; t < TRACKS; t++)
                at.offsets[t] += at.indexes[t] * at.digits[t]->stride;
            FERRY_TRY(ferry_mapper_push(m, repeat(&at, count, 1)));
            FERRY_TRY(then(m, next_axis(m, axis), &at));
        } else if (period > 0) {
            done = count / period * period;
            FERRY_TRY(ferry_mapper_push(m, repeat(&at, count / period, period)));
            FERRY_TRY(ferry_mapper_split(m, axis, at, period, then));
        } else {
            done = boundary;
            FERRY_TRY(ferry_mapper_split(m, axis, at, boundary, then));
        }
        for (int t = 0; t < TRACKS; t++)
            at.indexes[t] += done;
    }
    return FERRY_OK;
}

static ferry_status map_elements(mapper *m, int axis, const position *at)
{
    if (axis == m->axis_count)
        return ferry_mapper_emit(m, at->offsets);
    return ferry_mapper_split(m, axis, ferry_mapper_enter(m, axis, at), ferry_mapper_size(m, axis),
                              map_elements);
}

// NOLINTEND(misc-no-recursion)

static ferry_status check_diagonals(const mapper *m)
{
    const uint64_t involved = m->merged_axes | m->merged_axes >> 1;
    for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
        const ferry_diagonal *d = ferry_mapper_diagonal(m, role);
        if (d != NULL && ((involved >> d->axis | involved >> d->across) & 1) != 0)
            return ferry_fail(m->err, FERRY_E_UNSUPPORTED,
                              "a layout's diagonal cannot run along an axis that is merged");
    }
    return FERRY_OK;
}

static ferry_status check_block_offsets(const mapper *m)
{
    const uint64_t involved = m->merged_axes | m->merged_axes >> 1;
    for (int axis = 0; axis < m->axis_count; axis++) {
        if ((involved >> axis & 1) != 0 && block_offset(m, axis) != 0)
            return ferry_fail(m->err, FERRY_E_UNSUPPORTED,
                              "an axis that a layout merges cannot start inside a block of scales");
    }
    return FERRY_OK;
}

ferry_status ferry_mapper_map_elements(mapper *m, const ferry_mapping *mapping,
                                       ferry_geometry geometries[2], ferry_error *err)
{
    memset(m, 0, offsetof(mapper, tracks));
    m->mapping = mapping;
    m->axis_count = mapping->views[FERRY_DST]->rank + FERRY_SPARE_AXES;
    m->box_count = 0;
    m->err = err;
    begin_box(&m->box, mapping);
    for (ferry_role role = FERRY_DST; role <= FERRY_SRC; role++) {
        if (mapping->views[role]->layout == NULL)
            continue;
        FERRY_TRY(ferry_geometry_of(mapping->views[role], &geometries[role], err));
        m->geometries[role] = &geometries[role];
        m->merged_axes |= geometries[role].layout.merged_axes;
        m->box.ends[role] = end_of(mapping, role, geometries[role].bits);
    }
    FERRY_TRY(check_diagonals(m));
    FERRY_TRY(check_block_offsets(m));
    ferry_mapper_lay_tracks(m);
    return map_elements(m, 0, &(position){0});
}
