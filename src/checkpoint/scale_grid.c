#include "checkpoint/scale_grid.h"

#include <math.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "tensor/view.h"

enum {
    USUAL_BLOCK = 128,
    E8M0_BIAS = 127,
};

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
bool ferry_scale_grid_find(const ferry_view *weight, const ferry_view *scale, ferry_scale_grid *g)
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

static ferry_status read_scale(const ferry_entry *scale, ferry_stream stream, double *values,
                               size_t count, ferry_error *err)
{
    const bool is_exponent = scale->view.dtype == FERRY_F8_E8M0;
    ferry_pair pair = {.dst = ferry_view_of_shape(FERRY_F64, scale->view.rank, scale->view.shape),
                       .src = scale->view,
                       .name = scale->name};
    pair.dst.data = values;
    if (is_exponent)
        pair.src.dtype = FERRY_U8;
    const ferry_copy_options options = {.struct_size = sizeof(options), .stream = stream};
    FERRY_TRY(ferry_copy_many(&pair, 1, &options, err));
    for (size_t i = 0; is_exponent && i < count; i++)
        values[i] = values[i] == UINT8_MAX ? NAN : ldexp(1, (int)values[i] - E8M0_BIAS);
    return FERRY_OK;
}

typedef struct owned_scaling {
    ferry_scaling scaling;
    ferry_scale_grid grid;
    double values[];
} owned_scaling;

ferry_status ferry_scale_grid_read(const ferry_quant_tensor *weight, ferry_stream stream,
                                   ferry_scaling **scaling, ferry_error *err)
{
    const ferry_entry *scale = weight->scale->entry;
    int64_t elements = 0;
    int64_t count = 0;
    *scaling = NULL;
    FERRY_TRY(ferry_view_count(&weight->entry->view, &elements, err));
    FERRY_TRY(ferry_view_count(&scale->view, &count, err));
    if (elements == 0)
        return FERRY_OK;
    owned_scaling *made = ferry_malloc(1, sizeof(*made) + (size_t)count * sizeof(double), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    (void)ferry_scale_grid_find(&weight->entry->view, &scale->view, &made->grid);
    made->scaling = (ferry_scaling){.struct_size = sizeof(ferry_scaling),
                                    .scale = made->values,
                                    .scale_count = (size_t)count,
                                    .block_shape = made->grid.block_sizes};
    const ferry_status status = read_scale(scale, stream, made->values, (size_t)count, err);
    if (status == FERRY_OK)
        *scaling = &made->scaling;
    else
        ferry_free(made);
    return status;
}
