/*
 * Long rows go straight from source to destination. Anything else goes tile by tile through the
 * core's own cache: gathered into the destination's order, cast there, and scattered.
 */
#include "kernels/convert.h"

#include <fenv.h>

#include "base/numbers.h"
#include "kernels/box_copy.h"
#include "kernels/cast.h"

enum {
    TILE_BYTES = 16 << 10,
    LONG_ROW_BYTES = 512,
    /* Only long stretches of the destination can be written without being read first. */
    DST_WEIGHT = 4,
    /* A channel with fewer elements side by side is not worth a call of its own. */
    SHORTEST_CHANNEL = 32,
    AFFINES_AT_ONCE = 256,
};

typedef struct converter {
    ferry_isa isa;
    ferry_store store;
    bool casts;
    ferry_cast cast;
} converter;

static char *pointer_at(const ferry_cursor *at, const ferry_box *box, ferry_role role)
{
    return ferry_pointer(ferry_cursor_address(at, box, role));
}

/* For a box whose first axis is contiguous at both ends, and stays in one channel. */
static void cast_rows(const converter *c, ferry_store store, const ferry_box *box)
{
    ferry_cursor at;
    ferry_cursor_begin(&at, box);
    do
        ferry_cast_run(&c->cast, store, pointer_at(&at, box, FERRY_DST),
                       pointer_at(&at, box, FERRY_SRC), box->rank > 0 ? (size_t)box->axes->size : 1,
                       box->affines != NULL ? box->affines + at.offsets[FERRY_CHANNEL] : NULL,
                       false);
    while (ferry_cursor_next(&at, box, 1));
}

/* Both ends are dense, and the channel changes too often for rows. */
static void cast_mixed_channels(const converter *c, ferry_store store, const ferry_box *box)
{
    ferry_affine affines[AFFINES_AT_ONCE];
    ferry_box lookup;
    ferry_box_copy(&lookup, box);
    for (ferry_axis *axis = lookup.axes; axis < lookup.axes + lookup.rank; axis++)
        axis->strides[FERRY_DST] = axis->strides[FERRY_SRC] = 0;
    ferry_cursor at;
    ferry_cursor_begin(&at, &lookup);

    const ferry_axis row = box->axes[0];
    const size_t elements = (size_t)ferry_box_elements(box);
    int64_t column = 0;
    for (size_t done = 0, count = 0; done < elements; done += count) {
        count = ferry_min(elements - done, AFFINES_AT_ONCE);
        for (size_t i = 0; i < count; i++) {
            affines[i] =
                box->affines[at.offsets[FERRY_CHANNEL] + column * row.strides[FERRY_CHANNEL]];
            if (++column == row.size) {
                column = 0;
                ferry_cursor_next(&at, &lookup, 1);
            }
        }
        ferry_cast_run(&c->cast, store, pointer_at(&at, box, FERRY_DST) + done * c->cast.dst_bytes,
                       pointer_at(&at, box, FERRY_SRC) + done * c->cast.src_bytes, count, affines,
                       true);
    }
}

static void cast_dense(const converter *c, ferry_store store, ferry_box *box)
{
    ferry_box_merge(box);
    const ferry_axis *row = box->axes;
    if (box->rank == 0 ||
        (row->strides[FERRY_CHANNEL] == 0 && (box->rank == 1 || row->size >= SHORTEST_CHANNEL)))
        cast_rows(c, store, box);
    else
        cast_mixed_channels(c, store, box);
}

/* Copies between one end of the tile and a dense buffer, which replaces the other end. */
static void copy_with_buffer(const converter *c, const ferry_box *tile, ferry_role replaced,
                             const void *buffer)
{
    ferry_box copy;
    ferry_box_copy(&copy, tile);
    ferry_box_redirect(&copy, replaced, (uintptr_t)buffer, false);
    ferry_box_merge(&copy);
    if (copy.ends[FERRY_SRC].packed_bits != 0)
        ferry_host_unpack(&copy);
    else if (copy.ends[FERRY_DST].packed_bits != 0)
        ferry_host_pack(&copy);
    else
        ferry_host_copy_box(c->isa, replaced == FERRY_SRC ? c->store : FERRY_STORE_CACHED, &copy);
}

static void convert_tile(const converter *c, ferry_box *tile)
{
    _Alignas(FERRY_CACHE_LINE) char gathered[TILE_BYTES];
    _Alignas(FERRY_CACHE_LINE) char cast[TILE_BYTES];
    ferry_box_merge(tile);
    const int64_t dst_stretch_bytes =
        ferry_box_stretch(tile, FERRY_DST) * ferry_end_bytes(&tile->ends[FERRY_DST]);
    if (ferry_box_is_raw(tile) &&
        (c->store == FERRY_STORE_CACHED || dst_stretch_bytes < LONG_ROW_BYTES)) {
        ferry_host_copy_box(c->isa, FERRY_STORE_CACHED, tile);
        return;
    }

    const void *values = gathered;
    if (ferry_box_is_dense(tile, FERRY_SRC))
        values = ferry_pointer(ferry_box_address(tile, FERRY_SRC));
    else
        copy_with_buffer(c, tile, FERRY_DST, gathered);
    if (c->casts) {
        const bool is_last_step = ferry_box_is_dense(tile, FERRY_DST);
        ferry_box middle;
        ferry_box_copy(&middle, tile);
        ferry_box_redirect(&middle, FERRY_SRC, (uintptr_t)values, true);
        if (!is_last_step)
            ferry_box_redirect(&middle, FERRY_DST, (uintptr_t)cast, true);
        cast_dense(c, is_last_step ? c->store : FERRY_STORE_CACHED, &middle);
        if (is_last_step)
            return;
        values = cast;
    }
    copy_with_buffer(c, tile, FERRY_SRC, values);
}

/* Prefetches cache lines that the hardware cannot predict, and the loops would miss one by one. */
static void prefetch_if_scattered(const ferry_box *tile, ferry_role role)
{
    if (tile->rank < 2 || tile->ends[role].packed_bits != 0)
        return;
    ferry_box lines;
    ferry_box_copy(&lines, tile);
    ferry_box_order(&lines, role);
    int64_t span = 1;
    int outer = 0;
    for (; outer < lines.rank && lines.axes[outer].strides[role] <= span + FERRY_CACHE_LINE;
         outer++)
        span += lines.axes[outer].strides[role] * (lines.axes[outer].size - 1);
    if (span + ferry_end_bytes(&tile->ends[role]) > LONG_ROW_BYTES)
        return;
    ferry_cursor at;
    ferry_cursor_begin(&at, &lines);
    do {
        const uint64_t first = ferry_cursor_address(&at, &lines, role);
        for (uint64_t line = ferry_align_down(first, FERRY_CACHE_LINE);
             line < first + (uint64_t)span; line += FERRY_CACHE_LINE)
            ferry_prefetch_to_l2(line);
    } while (ferry_cursor_next(&at, &lines, outer));
}

static void convert_tiles(const converter *c, const ferry_box *box)
{
    const int64_t widest = (int64_t)ferry_max((uint64_t)ferry_end_bytes(&box->ends[FERRY_DST]),
                                              (uint64_t)ferry_end_bytes(&box->ends[FERRY_SRC]));
    int64_t extents[FERRY_MAX_RANK];
    int64_t starts[FERRY_MAX_RANK];
    for (int i = 0; i < box->rank; i++) {
        extents[i] = 1;
        starts[i] = 0;
    }
    ferry_box_tile(box, TILE_BYTES / widest, DST_WEIGHT, extents);

    int carried = 0;
    do {
        ferry_box tile;
        ferry_box_copy(&tile, box);
        for (int i = 0; i < box->rank; i++)
            ferry_box_narrow(&tile, i, starts[i],
                             ferry_least(extents[i], box->axes[i].size - starts[i]));
        prefetch_if_scattered(&tile, FERRY_SRC);
        prefetch_if_scattered(&tile, FERRY_DST);
        convert_tile(c, &tile);
        for (carried = 0; carried < box->rank; carried++) {
            starts[carried] += extents[carried];
            if (starts[carried] < box->axes[carried].size)
                break;
            starts[carried] = 0;
        }
    } while (carried < box->rank);
}

static void convert(const converter *c, const ferry_box *box)
{
    const bool is_packed =
        (box->ends[FERRY_DST].packed_bits | box->ends[FERRY_SRC].packed_bits) != 0;
    const bool has_long_rows =
        !is_packed && ferry_box_has_rows(box) && box->axes->strides[FERRY_CHANNEL] == 0 &&
        (box->rank == 1 || box->axes->size * box->axes->strides[FERRY_DST] >= LONG_ROW_BYTES);
    if (!has_long_rows)
        convert_tiles(c, box);
    else if (c->casts)
        cast_rows(c, c->store, box);
    else
        ferry_host_copy_box(c->isa, c->store, box);
}

void ferry_host_convert(ferry_isa isa, ferry_store store, const ferry_box *box)
{
    ferry_box ordered;
    ferry_box_copy(&ordered, box);
    if (ordered.is_fill) { /* the source's strides are zero, and hosts are little-endian */
        ordered.ends[FERRY_SRC].base = (uintptr_t)&box->fill;
        ordered.offsets[FERRY_SRC] = 0;
        ordered.is_fill = false;
    }
    ferry_box_order(&ordered, FERRY_DST);
    converter c = {.isa = isa, .store = store, .casts = ferry_box_casts(box)};
    if (!c.casts) {
        convert(&c, &ordered);
        return;
    }

    /* The thread may be the caller's, and set to flush subnormals, round otherwise, or trap. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    c.cast = ferry_cast_between(isa, box->ends[FERRY_DST].dtype, box->ends[FERRY_SRC].dtype,
                                box->affines != NULL);
    convert(&c, &ordered);
    fesetenv(&callers);
}
