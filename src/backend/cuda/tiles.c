/* Choosing a tile for the kernels of tiles.cu. */
#include "backend/cuda/tiles.h"

#include <stdlib.h>

#include "backend/cuda/kernels.h"
#include "base/numbers.h"

enum {
    VECTOR = FERRY_TILE_VECTOR_BYTES,
    /* A block reuses its offsets for several tiles, if this many blocks remain. */
    ENOUGH_BLOCKS = 1024,
    MOST_TILES_PER_BLOCK = 8,
    WARP = 32,
    BANKS = 32,
};

typedef struct tiling {
    ferry_box box; /* whose elements are `unit` bytes each */
    int64_t unit;
    int orders[2][FERRY_MAX_RANK]; /* by role */
    int64_t extents[FERRY_MAX_RANK];
} tiling;

/* Widens the elements to as much of a row as alignment allows. False if they are not aligned. */
static bool find_unit(tiling *t)
{
    ferry_box *box = &t->box;
    const int64_t element = ferry_end_bytes(&box->ends[FERRY_DST]);
    const bool has_rows = ferry_box_has_rows(box);
    const int64_t row = has_rows ? box->axes->size * element : element;
    uint64_t bits = VECTOR | (uint64_t)row | ferry_box_address(box, FERRY_DST) |
                    ferry_box_address(box, FERRY_SRC);
    for (int i = has_rows; i < box->rank; i++)
        bits |= (uint64_t)(box->axes[i].strides[FERRY_DST] | box->axes[i].strides[FERRY_SRC]);
    t->unit = (int64_t)(bits & -bits);
    if (has_rows)
        box->axes[0] = (ferry_axis){.size = row / t->unit, .strides = {t->unit, t->unit}};
    ferry_box_merge(box);
    return box->rank > 0 && (has_rows || t->unit == element);
}

/* Whether every tile consists of whole, aligned vectors at the end that `role` names. */
static bool has_vectors(const tiling *t, ferry_role role)
{
    uint64_t misalignment = ferry_box_address(&t->box, role);
    int64_t stretch = t->unit;
    bool continues = true;
    for (int i = 0; i < t->box.rank; i++) {
        const int number = t->orders[role][i];
        const ferry_axis *axis = &t->box.axes[number];
        continues &= axis->strides[role] == stretch;
        if (!continues) {
            misalignment |= (uint64_t)axis->strides[role];
            continue;
        }
        continues = t->extents[number] == axis->size;
        if (!continues)
            misalignment |= (uint64_t)(axis->size * stretch);
        stretch *= t->extents[number];
    }
    return (misalignment | (uint64_t)stretch) % VECTOR == 0;
}

/*
 * Chooses the tile's extents, or returns false if none suit. Bit `role` of `whole_rows` makes the
 * tile span the innermost axis of that end.
 */
static bool fit(tiling *t, bool is_vectorised, unsigned whole_rows)
{
    const int64_t most = FERRY_TILE_THREADS * FERRY_TILE_ACCESSES(t->unit, is_vectorised) *
                         (is_vectorised ? VECTOR / t->unit : 1);
    int64_t elements = 1;
    for (int i = 0; i < t->box.rank; i++) {
        const bool is_whole =
            ((whole_rows >> FERRY_DST & 1) != 0 && i == t->orders[FERRY_DST][0]) ||
            ((whole_rows >> FERRY_SRC & 1) != 0 && i == t->orders[FERRY_SRC][0]);
        t->extents[i] = is_whole ? t->box.axes[i].size : 1;
        elements *= t->extents[i];
    }
    if (elements > most)
        return false;
    ferry_box_tile(&t->box, most, 1, t->extents);

    int64_t reach = 0;
    for (int i = 0; i < t->box.rank; i++) {
        /* The last tile overlaps the one before. As many tiles, but shorter, overlap less. */
        const ferry_axis *axis = &t->box.axes[i];
        const int64_t even =
            ferry_divide_up(axis->size, ferry_divide_up(axis->size, t->extents[i]));
        t->extents[i] = ferry_least(t->extents[i], ferry_divide_up(even, VECTOR) * VECTOR);
        reach += (llabs(axis->strides[FERRY_DST]) + llabs(axis->strides[FERRY_SRC])) *
                 (t->extents[i] - 1);
    }
    return reach <= INT32_MAX &&
           (!is_vectorised || (has_vectors(t, FERRY_DST) && has_vectors(t, FERRY_SRC)));
}

static void describe(const tiling *t, ferry_tiles *tiles)
{
    const ferry_box *box = &t->box;
    uint32_t places[FERRY_MAX_RANK];
    tiles->tile_elements = tiles->tile_count = 1;
    for (int i = 0; i < box->rank; i++) {
        const int axis = t->orders[FERRY_SRC][i];
        places[axis] = tiles->tile_elements * (uint32_t)t->unit;
        tiles->tile_elements *= (uint32_t)t->extents[axis];
    }
    for (int role = FERRY_DST; role <= FERRY_SRC; role++) {
        tiles->tile_rank = 0;
        for (int i = 0; i < box->rank; i++) {
            const int axis = t->orders[role][i];
            if (t->extents[axis] > 1)
                (role == FERRY_DST ? tiles->writes : tiles->reads)[tiles->tile_rank++] =
                    (ferry_tile_axis){.extent = ferry_divisor_of(t->extents[axis]),
                                      .stride = (int32_t)box->axes[axis].strides[role],
                                      .place = places[axis]};
        }
    }
    for (int i = 0; i < box->rank; i++) {
        const ferry_axis *axis = &box->axes[i];
        const int64_t count = ferry_divide_up(axis->size, t->extents[i]);
        if (count > 1)
            tiles->grid[tiles->grid_rank++] =
                (ferry_grid_axis){.dst_stride = axis->strides[FERRY_DST],
                                  .src_stride = axis->strides[FERRY_SRC],
                                  .count = ferry_divisor_of(count),
                                  .extent = (uint32_t)t->extents[i],
                                  .last_start = (uint32_t)(axis->size - t->extents[i])};
        tiles->tile_count *= (uint32_t)count;
    }
}

/* How many cycles shared memory takes to serve a warp. Threads that read one word share a cycle. */
static unsigned count_cycles(const uint32_t places[WARP], ferry_swizzle swizzle)
{
    uint32_t last_words[BANKS];
    unsigned cycles[BANKS] = {0};
    unsigned most = 0;
    for (int lane = 0; lane < WARP; lane++) {
        const uint32_t word = FERRY_SWIZZLE(places[lane], swizzle) / sizeof(uint32_t);
        const uint32_t bank = word % BANKS;
        cycles[bank] += cycles[bank] == 0 || last_words[bank] != word;
        last_words[bank] = word;
        most = cycles[bank] > most ? cycles[bank] : most;
    }
    return most;
}

/* No one swizzle suits all strides, so a few are tried on the first warp's first reads. */
static void choose_swizzle(ferry_tiles *tiles, uint32_t width)
{
    enum {
        OFF = 31
    };
    static const ferry_swizzle choices[] = {
        {{3, 6, 9}}, {{3, OFF, OFF}}, {{4, OFF, OFF}}, {{5, OFF, OFF}}, {{OFF, OFF, OFF}}};
    uint32_t places[WARP] = {0};
    for (uint32_t lane = 0; lane < WARP; lane++) {
        uint32_t left = lane * width;
        for (int i = 0; i < tiles->tile_rank && left > 0; left /= tiles->writes[i++].extent.value)
            places[lane] += left % tiles->writes[i].extent.value * tiles->writes[i].place;
    }
    unsigned fewest = WARP + 1;
    for (size_t i = 0; i < FERRY_COUNT_OF(choices) && fewest > 2; i++) {
        const unsigned cycles = count_cycles(places, choices[i]);
        if (cycles < fewest) {
            fewest = cycles;
            tiles->swizzle = choices[i];
        }
    }
}

/* Scattered elements that are in the same order at both ends gain nothing from shared memory. */
static bool is_long_gather(const tiling *t)
{
    return !ferry_box_has_rows(&t->box) && t->unit == ferry_end_bytes(&t->box.ends[FERRY_DST]) &&
           t->orders[FERRY_SRC][0] == 0 && t->box.axes->size >= FERRY_TILE_THREADS;
}

ferry_status ferry_cuda_permute_tiles(ferry_device *device, ferry_stream stream,
                                      const ferry_box *box, bool *has_run, ferry_error *err)
{
    tiling t;
    ferry_box_copy(&t.box, box);
    if (!find_unit(&t) || ferry_box_elements(&t.box) > FERRY_LAUNCH_MAX_ELEMENTS)
        return FERRY_OK;
    for (int role = FERRY_DST; role <= FERRY_SRC; role++)
        ferry_box_axes_by_stride(&t.box, (ferry_role)role, t.orders[role]);

    bool is_vectorised = false;
    for (unsigned whole_rows = 0; whole_rows < 4 && !is_vectorised; whole_rows++)
        is_vectorised = fit(&t, true, whole_rows);
    if (!is_vectorised && (t.unit == VECTOR || is_long_gather(&t) || !fit(&t, false, 0)))
        return FERRY_OK;

    ferry_tiles tiles = {.dst = ferry_box_address(&t.box, FERRY_DST),
                         .src = ferry_box_address(&t.box, FERRY_SRC)};
    describe(&t, &tiles);
    choose_swizzle(&tiles, is_vectorised ? (uint32_t)(VECTOR / t.unit) : 1);
    const int64_t tiles_per_block =
        (int64_t)ferry_clamp(tiles.tile_count / ENOUGH_BLOCKS, 1, MOST_TILES_PER_BLOCK);
    const unsigned kernel = (is_vectorised ? FERRY_KERNEL_VECTOR_TILES : FERRY_KERNEL_TILES) +
                            ferry_log2((uint64_t)t.unit);
    *has_run = true;
    const unsigned blocks = (unsigned)ferry_divide_up(tiles.tile_count, tiles_per_block);
    return ferry_cuda_launch(device, stream, (ferry_kernel)kernel, blocks, FERRY_TILE_THREADS, 0,
                             &tiles, err);
}
