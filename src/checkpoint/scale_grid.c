#include "checkpoint/scale_grid.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/json.h"
#include "tensor/view.h"

enum {
    USUAL_BLOCK = 128,
    E8M0_BIAS = 127,
    E8M0_NAN = 255,
};

/* ---- The grid ---- */

/* How a scale covers its weight, along each axis of the weight. */
typedef struct grid {
    int64_t block_sizes[FERRY_MAX_RANK];
    int64_t counts[FERRY_MAX_RANK];
} grid;

/*
 * The size of each of `count` blocks along an axis, or 0 if the shapes leave it in doubt. A power
 * of two that divides the axis exactly is trusted. If the last block is short, several sizes could
 * fit, so only the usual one is accepted.
 */
static int64_t find_block_size(int64_t size, int64_t count)
{
    if (count == size)
        return 1;
    if (count == 1)
        return size > 0 ? size : 1;
    if (count > 0 && count == ferry_divide_up(size, USUAL_BLOCK))
        return USUAL_BLOCK;
    const int64_t block = count > 0 && size % count == 0 ? size / count : 0;
    return (block & (block - 1)) == 0 ? block : 0;
}

/* A scale of lower rank must have the weight's leading axes. */
static bool find_grid(const ferry_view *weight, const ferry_view *scale, grid *g)
{
    int64_t elements = 0;
    int64_t scale_count = 0;
    if (ferry_view_count(weight, &elements, NULL) != FERRY_OK ||
        ferry_view_count(scale, &scale_count, NULL) != FERRY_OK)
        return false;
    const int rank = scale_count == 1 ? 0 : scale->rank;
    if (rank > weight->rank ||
        (rank == 2 && weight->rank == 3 && weight->shape[1] == weight->shape[2]))
        return false; /* an expert's square matrix may or may not be stored transposed */
    for (int axis = 0; axis < weight->rank; axis++) {
        g->counts[axis] = axis < rank ? scale->shape[axis] : 1;
        g->block_sizes[axis] = find_block_size(weight->shape[axis], g->counts[axis]);
        if (g->block_sizes[axis] == 0 ||
            (axis < rank && rank < weight->rank && g->block_sizes[axis] != 1))
            return false;
    }
    return true;
}

bool ferry_scale_grid_fits(const ferry_view *weight, const ferry_view *scale)
{
    return find_grid(weight, scale, &(grid){0});
}

/* ---- Where a slice lies in its weight ---- */

typedef struct slice_axis {
    int axis; /* of the weight */
    int64_t step;
} slice_axis;

typedef struct slice {
    int64_t starts[FERRY_MAX_RANK]; /* by axis of the weight */
    slice_axis axes[FERRY_MAX_RANK];
} slice;

static bool is_whole(const ferry_view *weight, const ferry_view *part)
{
    return part->offset == weight->offset && part->strides == weight->strides &&
           part->layout == weight->layout && ferry_views_have_same_shape(part, weight);
}

/* The weight is dense, with one byte for each element. False if `part` is no slice of it. */
static bool locate_axes(const ferry_view *weight, const ferry_view *part, slice *s)
{
    int64_t strides[FERRY_MAX_RANK];
    int64_t elements = 1;
    for (int axis = weight->rank; axis-- > 0; elements *= weight->shape[axis])
        strides[axis] = elements;
    const uint64_t first =
        (uintptr_t)part->data + part->offset - (uintptr_t)weight->data - weight->offset;
    if (first >= (uint64_t)elements)
        return false;
    for (int axis = 0; axis < weight->rank; axis++)
        s->starts[axis] = (int64_t)first / strides[axis] % weight->shape[axis];

    uint32_t used_axes = 0;
    int64_t dense = 1;
    for (int i = part->rank; i-- > 0; dense *= part->shape[i]) {
        const int64_t stride = part->strides != NULL ? part->strides[i] : dense;
        if (part->shape[i] == 1 || stride == 0)
            continue;
        if (stride <= -elements || stride >= elements || part->shape[i] > elements)
            return false;
        int axis = 0;
        while (axis < weight->rank - 1 && strides[axis] > llabs(stride))
            axis++;
        const int64_t step = stride / strides[axis];
        const int64_t room = step > 0 ? weight->shape[axis] - 1 - s->starts[axis] : s->starts[axis];
        if (stride % strides[axis] != 0 || part->shape[i] - 1 > room / llabs(step) ||
            (used_axes >> axis & 1) != 0)
            return false;
        used_axes |= 1U << axis;
        s->axes[i] = (slice_axis){.axis = axis, .step = step};
    }
    return true;
}

static ferry_status locate(const ferry_entry *weight, const ferry_view *part, slice *s,
                           ferry_error *err)
{
    *s = (slice){0};
    if (is_whole(&weight->view, part)) {
        for (int axis = 0; axis < part->rank; axis++)
            s->axes[axis] = (slice_axis){.axis = axis, .step = 1};
        return FERRY_OK;
    }
    if (part->file == weight->view.file && part->layout == NULL &&
        locate_axes(&weight->view, part, s))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "the source is not a slice of tensor \"%s\", so its scale cannot be applied",
                      ferry_shorten(weight->name).text);
}

/* ---- The scaling ---- */

/* The caller frees `*values`, also after a failure. */
static ferry_status read_scale(const ferry_entry *scale, ferry_stream stream, double **values,
                               ferry_error *err)
{
    int64_t count = 0;
    FERRY_TRY(ferry_view_count(&scale->view, &count, err));
    *values = ferry_malloc((size_t)count, sizeof(**values), err);
    if (*values == NULL)
        return FERRY_E_NOMEM;
    const bool is_exponent = scale->view.dtype == FERRY_F8_E8M0;
    ferry_pair pair = {.dst = ferry_view_of_shape(FERRY_F64, scale->view.rank, scale->view.shape),
                       .src = scale->view,
                       .name = scale->name};
    pair.dst.data = *values;
    if (is_exponent)
        pair.src.dtype = FERRY_U8;
    const ferry_copy_options options = {.struct_size = sizeof(options), .stream = stream};
    FERRY_TRY(ferry_copy_many(&pair, 1, &options, err));
    for (double *value = *values; is_exponent && value < *values + count; value++)
        *value = *value == E8M0_NAN ? NAN : ldexp(1, (int)*value - E8M0_BIAS);
    return FERRY_OK;
}

typedef struct owned_scaling {
    ferry_scaling scaling;
    int64_t block_shape[FERRY_MAX_RANK];
    int64_t block_offsets[FERRY_MAX_RANK];
    double values[];
} owned_scaling;

/*
 * Cuts one axis of the slice into blocks that each have one scale, and counts them. A step that
 * does not divide the weight's blocks would cut them unevenly, so then each index is a block.
 */
static int64_t cut_axis(const grid *g, const slice *s, int i, int64_t size, owned_scaling *made)
{
    const slice_axis along = s->axes[i];
    made->block_shape[i] = 1;
    made->block_offsets[i] = 0;
    if (along.step == 0 || g->counts[along.axis] <= 1) {
        made->block_shape[i] = size;
    } else if (g->block_sizes[along.axis] % along.step == 0) {
        const int64_t block = g->block_sizes[along.axis];
        const int64_t inside = s->starts[along.axis] % block;
        made->block_shape[i] = block / llabs(along.step);
        made->block_offsets[i] = (along.step > 0 ? inside : block - 1 - inside) / llabs(along.step);
    }
    return ferry_divide_up(made->block_offsets[i] + size, made->block_shape[i]);
}

/* The index in the stored scale of the value for block `number` of the slice. */
static int64_t find_value(const grid *g, const slice *s, const owned_scaling *made,
                          const int64_t *counts, int part_rank, int weight_rank, int64_t number)
{
    int64_t indexes[FERRY_MAX_RANK];
    memcpy(indexes, s->starts, sizeof(indexes));
    for (int i = part_rank; i-- > 0; number /= counts[i]) {
        const int64_t first = number % counts[i] * made->block_shape[i] - made->block_offsets[i];
        if (first > 0)
            indexes[s->axes[i].axis] += first * s->axes[i].step;
    }
    int64_t index = 0;
    for (int axis = 0; axis < weight_rank; axis++)
        index = index * g->counts[axis] + indexes[axis] / g->block_sizes[axis];
    return index;
}

static ferry_status make_scaling(const ferry_quant_tensor *weight, const ferry_view *part,
                                 const double *stored, ferry_scaling **scaling, ferry_error *err)
{
    const ferry_view *whole = &weight->entry->view;
    grid g = {0};
    slice s;
    if (!find_grid(whole, &weight->scale->entry->view, &g))
        return ferry_fail(err, FERRY_E_INVALID, "the scale of tensor \"%s\" does not fit it",
                          ferry_shorten(weight->entry->name).text);
    FERRY_TRY(locate(weight->entry, part, &s, err));

    owned_scaling head = {0};
    int64_t counts[FERRY_MAX_RANK];
    int64_t count = 1;
    for (int i = 0; i < part->rank; i++)
        count *= counts[i] = cut_axis(&g, &s, i, part->shape[i], &head);
    owned_scaling *made = ferry_malloc(1, sizeof(*made) + (size_t)count * sizeof(double), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    *made = head;
    for (int64_t number = 0; number < count; number++)
        made->values[number] =
            stored[find_value(&g, &s, made, counts, part->rank, whole->rank, number)];
    made->scaling = (ferry_scaling){
        .struct_size = sizeof(ferry_scaling),
        .scale = made->values,
        .scale_count = (size_t)count,
        .block_shape = made->block_shape,
        .block_offsets = made->block_offsets,
    };
    *scaling = &made->scaling;
    return FERRY_OK;
}

ferry_status ferry_scale_grid_read(const ferry_quant_tensor *weight, const ferry_view *part,
                                   ferry_stream stream, ferry_scaling **scaling, ferry_error *err)
{
    int64_t elements = 0;
    *scaling = NULL;
    FERRY_TRY(ferry_view_count(part, &elements, err));
    if (elements == 0)
        return FERRY_OK;
    double *stored = NULL;
    ferry_status status = read_scale(weight->scale->entry, stream, &stored, err);
    if (status == FERRY_OK)
        status = make_scaling(weight, part, stored, scaling, err);
    ferry_free(stored);
    return status;
}
