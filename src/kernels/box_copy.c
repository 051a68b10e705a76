#include "kernels/box_copy.h"

#include "base/numbers.h"
#include "kernels/element.h"
#include "kernels/loops.h"

enum {
    LANE_BYTES = 16,
    LONGEST_SHORT_UNIT = 64,
    UNROLLED = 8,
    SHORTEST_SWEEP = 256,
};

/* Two axes of units. A unit is an element, or a whole row if rows are contiguous at both ends. */
typedef struct plane {
    char *dst;
    const char *src;
    size_t unit;
    ferry_axis inner;
    ferry_axis outer;
} plane;

/* Copies a unit as two overlapping parts of a constant `width`, or as one if it is that wide. */
FERRY_INLINE void copy_unit(const plane *p, char *dst, const char *src, int64_t index, size_t width,
                            bool is_exact)
{
    dst += index * p->inner.strides[FERRY_DST];
    src += index * p->inner.strides[FERRY_SRC];
    memcpy(dst, src, width);
    if (!is_exact)
        memcpy(dst + p->unit - width, src + p->unit - width, width);
}

FERRY_INLINE void copy_units(plane p, size_t width, bool is_exact)
{
    const int64_t stride = p.inner.strides[FERRY_SRC];
    const bool is_sweep = stride > 0 && stride <= LANE_BYTES && p.inner.size >= SHORTEST_SWEEP;
    for (int64_t j = 0; j < p.outer.size; j++) {
        char *dst = p.dst + j * p.outer.strides[FERRY_DST];
        const char *src = p.src + j * p.outer.strides[FERRY_SRC];
        int64_t i = 0;
        for (; i + UNROLLED <= p.inner.size; i += UNROLLED) {
            if (is_sweep)
                ferry_prefetch_to_l2((uintptr_t)(src + i * stride) + FERRY_CONVERT_AHEAD);
#pragma GCC unroll 8
            for (int64_t k = 0; k < UNROLLED; k++)
                copy_unit(&p, dst, src, i + k, width, is_exact);
        }
        for (; i < p.inner.size; i++)
            copy_unit(&p, dst, src, i, width, is_exact);
    }
}

FERRY_INLINE void copy_units_from(plane p, size_t width)
{
    if (p.unit == width)
        copy_units(p, width, true);
    else
        copy_units(p, width, false);
}

static void copy_short_units(plane p)
{
    if (p.inner.size < UNROLLED && p.outer.size > p.inner.size)
        p = (plane){.dst = p.dst, .src = p.src, .unit = p.unit, .inner = p.outer, .outer = p.inner};
    if (p.unit >= 32)
        copy_units_from(p, 32);
    else if (p.unit >= 16)
        copy_units_from(p, 16);
    else if (p.unit >= 8)
        copy_units_from(p, 8);
    else if (p.unit >= 4)
        copy_units_from(p, 4);
    else if (p.unit >= 2)
        copy_units_from(p, 2);
    else
        copy_units(p, 1, true);
}

static void copy_long_units(ferry_isa isa, ferry_store store, plane p)
{
    for (int64_t j = 0; j < p.outer.size; j++) {
        for (int64_t i = 0; i < p.inner.size; i++)
            ferry_host_copy(
                isa, store, p.dst + j * p.outer.strides[FERRY_DST] + i * p.inner.strides[FERRY_DST],
                p.src + j * p.outer.strides[FERRY_SRC] + i * p.inner.strides[FERRY_SRC], p.unit);
    }
}

static void skip(plane *p, ferry_axis *axis, int64_t count)
{
    p->dst += count * axis->strides[FERRY_DST];
    p->src += count * axis->strides[FERRY_SRC];
    axis->size -= count;
}

/*
 * The widest vectors go first, then narrower ones. The edges that remain are copied unit by unit.
 */
static void transpose(ferry_isa isa, plane p)
{
    const int64_t unit = (int64_t)p.unit;
    const int64_t rows = p.outer.size / (LANE_BYTES / unit) * (LANE_BYTES / unit);
    plane edge = p;
    skip(&edge, &edge.outer, rows);
    p.outer.size = rows;
    for (; isa != FERRY_ISA_PORTABLE && p.inner.size > 0; isa--) {
        const ferry_loops *loops = ferry_loops_for(isa);
        const int64_t columns = p.inner.size - p.inner.size % (loops->vector_bytes / unit);
        loops->transpose(&(ferry_transposition){p.dst, p.src, p.outer.strides[FERRY_DST],
                                                p.inner.strides[FERRY_SRC], rows, columns},
                         unit);
        skip(&p, &p.inner, columns);
    }
    if (p.inner.size > 0)
        copy_short_units(p);
    if (edge.outer.size > 0)
        copy_short_units(edge);
}

static ferry_axis take_axis(ferry_box *box, int axis)
{
    if (axis >= box->rank)
        return (ferry_axis){.size = 1};
    const ferry_axis taken = box->axes[axis];
    box->rank--;
    memmove(&box->axes[axis], &box->axes[axis + 1], (size_t)(box->rank - axis) * sizeof(taken));
    return taken;
}

/* The axis along which units are contiguous in the source, or 0 if there is none. */
static int find_source_rows(const ferry_box *box, size_t unit)
{
    for (int i = 0; i < box->rank; i++) {
        if (box->axes[i].strides[FERRY_SRC] == (int64_t)unit)
            return i;
    }
    return 0;
}

void ferry_host_copy_box(ferry_isa isa, ferry_store store, const ferry_box *box)
{
    ferry_box rest;
    ferry_box_copy(&rest, box);
    plane p = {.unit = (size_t)ferry_end_bytes(&box->ends[FERRY_DST])};
    if (ferry_box_has_rows(&rest))
        p.unit *= (size_t)take_axis(&rest, 0).size;
    p.inner = take_axis(&rest, 0);
    p.outer = take_axis(&rest, find_source_rows(&rest, p.unit));
    const bool is_transposition = p.unit < LANE_BYTES && (p.unit & (p.unit - 1)) == 0 &&
                                  p.inner.strides[FERRY_DST] == (int64_t)p.unit &&
                                  p.outer.strides[FERRY_SRC] == (int64_t)p.unit;
    ferry_cursor at;
    ferry_cursor_begin(&at, &rest);
    do {
        p.dst = ferry_pointer(ferry_cursor_address(&at, &rest, FERRY_DST));
        p.src = ferry_pointer(ferry_cursor_address(&at, &rest, FERRY_SRC));
        if (is_transposition)
            transpose(isa, p);
        else if (p.unit <= LONGEST_SHORT_UNIT)
            copy_short_units(p);
        else
            copy_long_units(isa, store, p);
    } while (ferry_cursor_next(&at, &rest, 0));
}
