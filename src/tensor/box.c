#include "tensor/box.h"

#include <stdlib.h>

#include "base/numbers.h"

int64_t ferry_box_elements(const ferry_box *box)
{
    int64_t elements = 1;
    for (int i = 0; i < box->rank; i++)
        elements *= box->axes[i].size;
    return elements;
}

/* ---- Ordering ---- */

static bool continues(const ferry_axis *inner, const ferry_axis *outer)
{
    for (int role = 0; role < FERRY_ROLES; role++) {
        int64_t next = 0;
        if (__builtin_mul_overflow(inner->strides[role], inner->size, &next) ||
            next != outer->strides[role])
            return false;
    }
    return true;
}

void ferry_box_merge(ferry_box *box)
{
    int kept = 0;
    for (int i = 0; i < box->rank; i++) {
        const ferry_axis *axis = &box->axes[i];
        if (kept > 0 && continues(&box->axes[kept - 1], axis))
            box->axes[kept - 1].size *= axis->size;
        else if (axis->size > 1)
            box->axes[kept++] = *axis;
    }
    box->rank = kept;
}

static uint64_t distance(const ferry_axis *axis, ferry_role role)
{
    return axis->strides[role] != 0 ? (uint64_t)llabs(axis->strides[role]) : INT64_MAX;
}

static void sort_by(const uint64_t *keys, int count, int *order)
{
    for (int i = 0; i < count; i++) {
        int at = i;
        for (; at > 0 && keys[order[at - 1]] > keys[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
}

void ferry_box_axes_by_stride(const ferry_box *box, ferry_role role, int order[FERRY_MAX_RANK])
{
    uint64_t keys[FERRY_MAX_RANK];
    for (int i = 0; i < box->rank; i++)
        keys[i] = distance(&box->axes[i], role);
    sort_by(keys, box->rank, order);
}

static void permute(ferry_box *box, const int *order)
{
    ferry_axis before[FERRY_MAX_RANK];
    memcpy(before, box->axes, (size_t)box->rank * sizeof(*before));
    for (int i = 0; i < box->rank; i++)
        box->axes[i] = before[order[i]];
}

void ferry_box_order(ferry_box *box, ferry_role role)
{
    ferry_box_merge(box);
    for (ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        const bool is_backward = axis->strides[role] < 0;
        for (int each = 0; is_backward && each < FERRY_ROLES; each++) {
            box->offsets[each] += axis->strides[each] * (axis->size - 1);
            axis->strides[each] = -axis->strides[each];
        }
    }
    if (box->rank < 2)
        return;
    int order[FERRY_MAX_RANK];
    ferry_box_axes_by_stride(box, role, order);
    permute(box, order);
    ferry_box_merge(box);
}

void ferry_box_order_for_both(ferry_box *box)
{
    ferry_box_order(box, FERRY_DST);
    uint64_t spans[FERRY_MAX_RANK];
    for (int i = 0; i < box->rank; i++) {
        const ferry_axis *axis = &box->axes[i];
        spans[i] =
            ferry_min(distance(axis, FERRY_DST), distance(axis, FERRY_SRC)) * (uint64_t)axis->size;
    }
    int order[FERRY_MAX_RANK];
    sort_by(spans, box->rank, order);
    permute(box, order);
}

/* ---- Measuring ---- */

int64_t ferry_box_stretch(const ferry_box *box, ferry_role role)
{
    const int64_t step = ferry_end_step(&box->ends[role]);
    int64_t elements = 1;
    for (const ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        if (axis->size > 1 && axis->strides[role] != elements * step)
            break;
        elements *= axis->size;
    }
    return elements;
}

bool ferry_box_is_dense(const ferry_box *box, ferry_role role)
{
    return box->ends[role].packed_bits == 0 &&
           ferry_box_stretch(box, role) == ferry_box_elements(box);
}

bool ferry_box_has_rows(const ferry_box *box)
{
    return box->rank > 0 &&
           box->axes->strides[FERRY_DST] == ferry_end_step(&box->ends[FERRY_DST]) &&
           box->axes->strides[FERRY_SRC] == ferry_end_step(&box->ends[FERRY_SRC]);
}

void ferry_box_extent(const ferry_box *box, ferry_role role, uint64_t *begin, uint64_t *end)
{
    int64_t low = box->offsets[role];
    int64_t high = low + ferry_end_step(&box->ends[role]);
    for (const ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++)
        *(axis->strides[role] < 0 ? &low : &high) += axis->strides[role] * (axis->size - 1);
    const int shift = box->ends[role].packed_bits != 0 ? 3 : 0;
    *begin = box->ends[role].base + (uint64_t)(low >> shift);
    *end = box->ends[role].base + (uint64_t)(((high - 1) >> shift) + 1);
}

/* ---- Cutting ---- */

void ferry_box_narrow(ferry_box *box, int axis, int64_t start, int64_t count)
{
    for (int role = 0; role < FERRY_ROLES; role++)
        box->offsets[role] += start * box->axes[axis].strides[role];
    box->axes[axis].size = count;
}

int64_t ferry_box_take(const ferry_box *box, int64_t first, int64_t most, ferry_box *part)
{
    ferry_box_copy(part, box);
    int64_t elements = 1;
    bool is_whole_so_far = true;
    for (int i = 0; i < box->rank; i++) {
        const int64_t size = box->axes[i].size;
        const int64_t start = first % size;
        const int64_t count = is_whole_so_far ? ferry_least(size - start, most / elements) : 1;
        ferry_box_narrow(part, i, start, count);
        elements *= count;
        is_whole_so_far &= count == size;
        first /= size;
    }
    return elements;
}

int64_t ferry_box_granule(const ferry_box *box, int64_t most)
{
    enum {
        MOST_INDEXES = 64, /* which keeps any element's rows aligned to cache lines */
        FEWEST_GRANULES = 4
    };
    int64_t inner = 1;
    for (int i = 0; i < box->rank && box->axes[i].size <= most / inner; i++)
        inner *= box->axes[i].size;
    int64_t indexes = 1;
    while (indexes < MOST_INDEXES && 2 * indexes * FEWEST_GRANULES <= most / inner)
        indexes *= 2;
    return inner * indexes;
}

void ferry_box_redirect(ferry_box *box, ferry_role role, uint64_t address, bool casts)
{
    const ferry_role other = role == FERRY_DST ? FERRY_SRC : FERRY_DST;
    box->ends[role] = (ferry_end){.base = address, .dtype = box->ends[casts ? role : other].dtype};
    box->offsets[role] = 0;
    box->is_fill &= role != FERRY_SRC;
    if (!casts)
        box->affines = NULL;
    int64_t stride = ferry_end_bytes(&box->ends[role]);
    for (ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        axis->strides[role] = stride;
        axis->strides[FERRY_CHANNEL] *= casts;
        stride *= axis->size;
    }
}

/*
 * The first axis in `order` that the tile does not span, or -1. `*length` is the number of the
 * tile's elements in the axes up to and including that one.
 */
static int find_open_axis(const ferry_box *box, const int *order, const int64_t *extents,
                          int64_t *length)
{
    *length = 1;
    for (int i = 0; i < box->rank; i++) {
        const int axis = order != NULL ? order[i] : i;
        *length *= extents[axis];
        if (extents[axis] < box->axes[axis].size)
            return axis;
    }
    return -1;
}

void ferry_box_tile(const ferry_box *box, int64_t most, int64_t dst_weight,
                    int64_t extents[FERRY_MAX_RANK])
{
    enum {
        EVEN = 8 /* a smaller growth than doubling goes to a multiple of this, for vectors */
    };
    int src_order[FERRY_MAX_RANK];
    ferry_box_axes_by_stride(box, FERRY_SRC, src_order);
    int64_t elements = 1;
    for (int i = 0; i < box->rank; i++)
        elements *= extents[i];

    for (bool has_grown = true; has_grown;) {
        int64_t dst_length = 0;
        int64_t src_length = 0;
        const int dst_axis = find_open_axis(box, NULL, extents, &dst_length);
        const int src_axis = find_open_axis(box, src_order, extents, &src_length);
        if (dst_axis < 0 || src_axis < 0)
            return;
        const bool favours_dst = dst_length <= src_length * dst_weight;
        const int choices[] = {favours_dst ? dst_axis : src_axis,
                               favours_dst ? src_axis : dst_axis};
        has_grown = false;
        for (size_t i = 0; i < FERRY_COUNT_OF(choices) && !has_grown; i++) {
            int64_t *extent = &extents[choices[i]];
            const int64_t others = elements / *extent;
            int64_t wanted = ferry_least(2 * *extent, box->axes[choices[i]].size);
            if (wanted > most / others)
                wanted = most / others / EVEN * EVEN;
            has_grown = wanted > *extent;
            *extent = has_grown ? wanted : *extent;
            elements = others * *extent;
        }
    }
}
