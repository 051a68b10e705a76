/*
 * Two strided views make one box. Layouts and blocks of scales need more.
 *
 * A layout splits the index along an axis into digits, as a number is split: with channels in
 * blocks of 16, channel 35 has the digits 2 and 3. Each digit has its own stride. The axis is cut
 * into ranges in which every digit of both views steps evenly, and each choice of a range for each
 * axis is a box. Further boxes then fill the places in the destination that no element takes.
 */
#include "tensor/mapping.h"

#include "base/numbers.h"
#include "tensor/form.h"
#include "tensor/layout.h"

enum {
    /* There is a track for each role, and then one for each view's shift along its diagonal. */
    SHIFT = FERRY_ROLES,
    TRACKS = SHIFT + 2,
    MOST_DIGITS = FERRY_MAX_LEVELS + FERRY_LAYOUT_AXES,
    MOST_BOXES = 1 << 20,
};

/* ---- Strides ---- */

static ferry_end end_of(const ferry_mapping *mapping, ferry_role role, int bits)
{
    const ferry_dtype dtype = mapping->views[role]->dtype;
    const bool from_floats =
        mapping->affines != NULL || ferry_dtype_is_float(mapping->views[FERRY_SRC]->dtype);
    return (ferry_end){.base = mapping->bases[role],
                       .dtype = ferry_dtype_bits(dtype) < 8 ? FERRY_U8 : dtype,
                       .packed_bits = bits < 8 ? bits : 0,
                       .saturates = from_floats};
}

/*
 * The strides of a view with no layout, in the units of `end`. An axis of size 1 gets the dense
 * stride, since the view may give it any.
 */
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

/* If rows are whole bytes and are packed alike at both ends, makes the bytes the elements. */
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

static ferry_status deliver_box(const ferry_mapping *mapping, ferry_box *box, ferry_error *err)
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

static ferry_status map_strides(const ferry_mapping *mapping, ferry_error *err)
{
    ferry_box box;
    begin_box(&box, mapping);
    int64_t strides[2][FERRY_MAX_RANK];
    for (int role = FERRY_DST; role <= FERRY_SRC; role++)
        find_strides(mapping->views[role], &box.ends[role], strides[role]);
    const ferry_view *view = mapping->views[FERRY_DST];
    for (int axis = view->rank; axis-- > 0;)
        box.axes[box.rank++] =
            (ferry_axis){.size = view->shape[axis],
                         .strides = {strides[FERRY_DST][axis], strides[FERRY_SRC][axis],
                                     axis == mapping->channel_axis}};
    return deliver_box(mapping, &box, err);
}

/* ---- Digits ---- */

/* An offset is the sum of its digits' values times their strides. */
typedef struct digit {
    int64_t step; /* how many indexes share one value of the digit */
    int64_t stride;
    int64_t size;  /* how many values it has in a layout, padding included */
    bool is_last;  /* of its axis */
    bool is_rigid; /* a box must keep to one value of this digit */
} digit;

/* The digits of one offset, axis after axis. */
typedef struct track {
    digit digits[MOST_DIGITS];
    int count;
    int firsts[FERRY_LAYOUT_AXES + 1]; /* the first digit of each axis */
} track;

/* A place in the walk over the axes. Each array is by track. */
typedef struct position {
    const digit *digits[TRACKS]; /* the first digit whose value may still vary */
    int64_t indexes[TRACKS];     /* what is left of the index for that digit and those after it */
    int64_t offsets[TRACKS];     /* the sum over the digits before it */
} position;

typedef struct mapper {
    const ferry_mapping *mapping;
    const ferry_geometry *geometries[2]; /* NULL for a view with no layout */
    uint32_t merged_axes;
    int axis_count;
    track tracks[TRACKS];
    ferry_box box; /* whose axes are a stack, outermost first */
    size_t box_count;
    ferry_error *err;
} mapper;

/* Goes on with `axis`, once a range of each axis before it has been chosen. */
typedef ferry_status axis_visitor(mapper *m, int axis, const position *at);

static int64_t axis_size(const mapper *m, int axis)
{
    return ferry_merged_size(m->mapping->views[FERRY_DST], m->merged_axes, axis);
}

/* NULL if that view has no diagonal. */
static const ferry_diagonal *diagonal_of(const mapper *m, int role)
{
    const ferry_geometry *g = m->geometries[role];
    return g != NULL && g->layout.diagonal.groups != 0 ? &g->layout.diagonal : NULL;
}

/* NULL unless that view has a gap in that axis. */
static const ferry_gap *gap_of(const mapper *m, int role, int axis)
{
    const ferry_geometry *g = m->geometries[role];
    const bool has_gap = g != NULL && g->layout.gap.size != 0 && g->layout.gap.axis == axis;
    return has_gap ? &g->layout.gap : NULL;
}

static void add_digit(track *t, int64_t step, int64_t stride, int64_t size)
{
    t->digits[t->count++] = (digit){.step = step, .stride = stride, .size = size};
}

/* How many indexes of a merged axis one step of its part `axis` stands for. */
static int64_t weight_of(const mapper *m, int axis, uint32_t own_merged_axes)
{
    while (ferry_axis_is_merged(own_merged_axes, axis + 1))
        axis++;
    return ferry_axis_is_merged(m->merged_axes, axis + 1) ? axis_size(m, axis + 1) : 1;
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
    const ferry_diagonal *d = diagonal_of(m, role);
    track *t = &m->tracks[SHIFT + role];
    if (d == NULL || d->axis != axis)
        return;
    add_digit(t, d->groups * d->group_size, 0, 0);
    add_digit(t, d->group_size, axis_size(m, d->across), 0);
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

static void build_tracks(mapper *m)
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

static ferry_status refuse_too_many_parts(const mapper *m)
{
    return ferry_fail(
        m->err, FERRY_E_UNSUPPORTED,
        "the layouts cut it into too many parts: convert it by way of a dense tensor");
}

/* Adds an axis to the box. The caller restores the box's rank afterwards. */
static ferry_status push_axis(mapper *m, ferry_axis axis)
{
    if (axis.size == 1)
        return FERRY_OK;
    if (m->box.rank == FERRY_MAX_RANK)
        return refuse_too_many_parts(m);
    m->box.axes[m->box.rank++] = axis;
    return FERRY_OK;
}

/* Delivers the box as it stands, at an offset for each role. */
static ferry_status emit_box(mapper *m, const int64_t *offsets)
{
    if (++m->box_count > MOST_BOXES)
        return refuse_too_many_parts(m);
    ferry_box box;
    ferry_box_copy(&box, &m->box);
    memcpy(box.offsets, offsets, sizeof(box.offsets));
    for (int i = 0; i < box.rank; i++)
        box.axes[i] = m->box.axes[box.rank - 1 - i];
    return deliver_box(m->mapping, &box, m->err);
}

static int next_axis(const mapper *m, int axis)
{
    while (ferry_axis_is_merged(m->merged_axes, ++axis)) {
    }
    return axis;
}

/* The position at the first index of an axis. */
static position enter_axis(const mapper *m, int axis, const position *at)
{
    position start = *at;
    for (int t = 0; t < TRACKS; t++) {
        const ferry_diagonal *d = t <= FERRY_SRC ? diagonal_of(m, t) : NULL;
        start.digits[t] = &m->tracks[t].digits[m->tracks[t].firsts[axis]];
        start.indexes[t] = d != NULL && d->across == axis ? at->offsets[SHIFT + t] : 0;
    }
    start.indexes[FERRY_CHANNEL] = block_offset(m, axis);
    return start;
}

/* Adds to the offsets the leading digits that are the same for the next `count` indexes. */
static void add_fixed_digits(position *at, int64_t count)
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

/* Cuts `count` indexes into even ranges, and for each range calls `then` on the next axis. */
static ferry_status split_axis(mapper *m, int axis, position at, int64_t count, axis_visitor *then)
{
    const int rank = m->box.rank;
    for (int64_t done = 0; count > 0; count -= done, m->box.rank = rank) {
        add_fixed_digits(&at, count);
        const int64_t boundary = find_boundary(&at);
        const int64_t period = find_period(&at, count / 2);
        if (boundary == 0) {
            done = count;
            for (int t = 0; t < TRACKS; t++)
                at.offsets[t] += at.indexes[t] * at.digits[t]->stride;
            FERRY_TRY(push_axis(m, repeat(&at, count, 1)));
            FERRY_TRY(then(m, next_axis(m, axis), &at));
        } else if (period > 0) {
            done = count / period * period;
            FERRY_TRY(push_axis(m, repeat(&at, count / period, period)));
            FERRY_TRY(split_axis(m, axis, at, period, then));
        } else {
            done = boundary;
            FERRY_TRY(split_axis(m, axis, at, boundary, then));
        }
        for (int t = 0; t < TRACKS; t++)
            at.indexes[t] += done;
    }
    return FERRY_OK;
}

/* split_axis() for all the elements of an axis, in stretches that no gap interrupts. */
static ferry_status split_elements(mapper *m, int axis, const position *start, axis_visitor *then)
{
    const int64_t size = axis_size(m, axis);
    for (int64_t first = 0, end = size; first < size; first = end, end = size) {
        position at = *start;
        for (int t = 0; t < TRACKS; t++)
            at.indexes[t] += first;
        for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
            const ferry_gap *gap = gap_of(m, role, axis);
            if (gap != NULL && gap->at <= first)
                at.indexes[role] += gap->size;
            else if (gap != NULL)
                end = ferry_least(end, gap->at);
        }
        FERRY_TRY(split_axis(m, axis, at, end - first, then));
    }
    return FERRY_OK;
}

static ferry_status map_elements(mapper *m, int axis, const position *at)
{
    if (axis == m->axis_count)
        return emit_box(m, at->offsets);
    const position start = enter_axis(m, axis, at);
    return split_elements(m, axis, &start, map_elements);
}

/* ---- Padding ---- */

static ferry_status push_places(mapper *m, int64_t count, int64_t stride)
{
    return push_axis(m, (ferry_axis){.size = count, .strides[FERRY_DST] = stride});
}

/*
 * Fills `count` places that are `stride` apart from `offset`. At each, it fills every place of the
 * destination's digits from number `first` on, those of later axes included.
 */
static ferry_status fill(mapper *m, int64_t offset, int64_t count, int64_t stride, ptrdiff_t first)
{
    const track *t = &m->tracks[FERRY_DST];
    const int rank = m->box.rank;
    FERRY_TRY(push_places(m, count, stride));
    for (const digit *d = t->digits + first; d < t->digits + t->count; d++)
        FERRY_TRY(push_places(m, d->size, d->stride));
    FERRY_TRY(emit_box(m, (int64_t[FERRY_ROLES]){[FERRY_DST] = offset}));
    m->box.rank = rank;
    return FERRY_OK;
}

static ferry_status fill_later_axes(mapper *m, int axis, const position *at)
{
    return fill(m, at->offsets[FERRY_DST], 1, 0, m->tracks[FERRY_DST].firsts[axis]);
}

/* Fills the places of digit `d`, and of later ones, that indexes below `count` do not use. */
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
    if (d->size > used)
        FERRY_TRY(fill(m, offset + used * d->stride, d->size - used, d->stride,
                       d + 1 - m->tracks[FERRY_DST].digits));
    return FERRY_OK;
}

/* Each place of padding is filled for the first axis along which it holds no element. */
static ferry_status map_padding(mapper *m, int axis, const position *at)
{
    if (axis == m->axis_count)
        return FERRY_OK;
    const position start = enter_axis(m, axis, at);
    const ferry_gap *gap = gap_of(m, FERRY_DST, axis);
    const int64_t size = axis_size(m, axis) + (gap != NULL ? gap->size : 0);
    const ferry_diagonal *d = diagonal_of(m, FERRY_DST);
    const int64_t length = d != NULL && d->across == axis ? size * d->groups : size;
    const int64_t shift = start.indexes[FERRY_DST];

    position beside = start;
    beside.indexes[FERRY_DST] = 0;
    FERRY_TRY(split_axis(m, axis, beside, shift, fill_later_axes));
    beside.indexes[FERRY_DST] = shift + size;
    FERRY_TRY(split_axis(m, axis, beside, length - shift - size, fill_later_axes));
    if (gap != NULL) {
        beside.indexes[FERRY_DST] = gap->at;
        FERRY_TRY(split_axis(m, axis, beside, gap->size, fill_later_axes));
    }
    FERRY_TRY(fill_beyond(m, start.digits[FERRY_DST], length, start.offsets[FERRY_DST]));
    return split_elements(m, axis, &start, map_padding);
}

// NOLINTEND(misc-no-recursion)

/* Fills the rest of the last byte, and the places that round up each physical axis. */
static ferry_status map_margins(mapper *m)
{
    const ferry_geometry *g = m->geometries[FERRY_DST];
    const int64_t step = ferry_end_step(&m->box.ends[FERRY_DST]);
    const int64_t spare = (int64_t)g->bytes * 8 / g->bits - g->elements;
    const int no_digits = m->tracks[FERRY_DST].count;
    if (spare > 0)
        FERRY_TRY(fill(m, g->elements * step, spare, step, no_digits));
    for (int i = 0; i < g->rank; i++) {
        const int64_t used = g->axes[i].used;
        const int64_t stride = g->axes[i].stride;
        if (g->axes[i].size > used)
            FERRY_TRY(
                fill(m, used * stride * step, (g->axes[i].size - used) * stride, step, no_digits));
        FERRY_TRY(push_places(m, used, stride * step));
    }
    return FERRY_OK;
}

static ferry_status fill_padding(mapper *m)
{
    const ferry_layout *layout = &m->geometries[FERRY_DST]->layout;
    m->geometries[FERRY_SRC] = NULL;
    m->merged_axes = layout->merged_axes;
    m->box.ends[FERRY_SRC] = (ferry_end){.dtype = m->box.ends[FERRY_DST].dtype};
    m->box.affines = NULL;
    m->box.is_fill = true;
    m->box.fill = (uint64_t)layout->fill;
    build_tracks(m);
    FERRY_TRY(map_padding(m, 0, &(position){0}));
    return map_margins(m);
}

/* ---- Whole pairs ---- */

static ferry_status check_merged_axes(const mapper *m)
{
    const uint64_t involved = m->merged_axes | m->merged_axes >> 1;
    for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
        const ferry_diagonal *d = diagonal_of(m, role);
        if (d != NULL && ((involved >> d->axis | involved >> d->across) & 1) != 0)
            return ferry_fail(m->err, FERRY_E_UNSUPPORTED,
                              "a layout's diagonal cannot run along an axis that is merged: "
                              "convert it by way of a dense tensor");
    }

    for (int axis = 0; axis < m->axis_count; axis++) {
        if ((involved >> axis & 1) == 0)
            continue;
        if (gap_of(m, FERRY_DST, axis) != NULL || gap_of(m, FERRY_SRC, axis) != NULL)
            return ferry_fail(m->err, FERRY_E_UNSUPPORTED,
                              "one layout has a gap in axis %d, which the other merges: convert it "
                              "by way of a dense tensor",
                              axis);
        if (block_offset(m, axis) != 0)
            return ferry_fail(m->err, FERRY_E_UNSUPPORTED,
                              "axis %d, which a layout merges, cannot start inside a block of "
                              "scales: scale it into a dense tensor first",
                              axis);
    }
    return FERRY_OK;
}

/* Not inlined, so that plain strides do not pay for this large stack frame. */
__attribute__((noinline)) static ferry_status map_digits(const ferry_mapping *mapping,
                                                         ferry_error *err)
{
    ferry_geometry geometries[2];
    mapper m;
    memset(&m, 0, offsetof(mapper, tracks));
    m.mapping = mapping;
    m.axis_count = mapping->views[FERRY_DST]->rank + FERRY_SPARE_AXES;
    m.box_count = 0;
    m.err = err;
    begin_box(&m.box, mapping);
    for (ferry_role role = FERRY_DST; role <= FERRY_SRC; role++) {
        if (mapping->views[role]->layout == NULL)
            continue;
        FERRY_TRY(ferry_geometry_of(mapping->views[role], &geometries[role], err));
        m.geometries[role] = &geometries[role];
        m.merged_axes |= geometries[role].layout.merged_axes;
        m.box.ends[role] = end_of(mapping, role, geometries[role].bits);
    }
    FERRY_TRY(check_merged_axes(&m));
    build_tracks(&m);
    FERRY_TRY(map_elements(&m, 0, &(position){0}));
    return m.geometries[FERRY_DST] != NULL ? fill_padding(&m) : FERRY_OK;
}

ferry_status ferry_map(const ferry_mapping *mapping, ferry_error *err)
{
    const bool is_one_box = mapping->views[FERRY_DST]->layout == NULL &&
                            mapping->views[FERRY_SRC]->layout == NULL && mapping->blocks == NULL;
    return is_one_box ? map_strides(mapping, err) : map_digits(mapping, err);
}
