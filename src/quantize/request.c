#include "quantize/request.h"

#include <math.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"
#include "base/sort.h"
#include "plan/locator.h"

enum {
    KNOWN_FLAGS = FERRY_QUANTIZE_ADD | FERRY_QUANTIZE_DEDICATED_STREAM |
                  FERRY_QUANTIZE_SYNCHRONOUS | FERRY_QUANTIZE_SATURATE
};

typedef enum role {
    VALUES,
    PACKED,
    RESIDUAL,
    NEW_RESIDUAL,
    ROLES
} role;

static const char *const role_names[ROLES] = {"the values", "the packed matrix", "the residual",
                                              "the new residual"};

/* The bytes of one of a matrix's views. */
typedef struct view_use {
    ferry_extent extent; /* empty if the call does not touch the view */
    bool is_written;
} view_use;

/* ---- Shapes ---- */

static ferry_status measure(ferry_columns *c, const ferry_view *values, int bits,
                            int64_t block_size, ferry_error *err)
{
    *c = (ferry_columns){.dtype = values->dtype, .bits = bits != 0 ? bits : 1};
    FERRY_TRY(ferry_view_count(values, &c->count, err));
    if (c->dtype < FERRY_F16 || c->dtype > FERRY_F64)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the quantizer takes float16, bfloat16, float32 or float64, not %s",
                          ferry_dtype_name(c->dtype));
    const int word_bits = 8 * (int)ferry_word_bytes(c->dtype);
    if (c->bits < 1 || c->bits > word_bits || (c->bits & (c->bits - 1)) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "bits is %d; for %s it must be a power of two up to %d", bits,
                          ferry_dtype_name(c->dtype), word_bits);
    if (block_size < 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the block size is %" PRId64
                          ", but it must be positive, or 0 for columns along the last axis",
                          block_size);

    c->rows = block_size > 0 ? block_size : values->rank > 0 ? values->shape[values->rank - 1] : 1;
    c->words = ferry_divide_up(c->rows, word_bits / c->bits);
    /* Packed, a value takes at most three words. */
    if (c->count > INT64_MAX / 64 || c->rows > INT64_MAX / 64)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the packed matrix is too large: its size overflows");
    return FERRY_OK;
}

ferry_status ferry_packed_shape(const ferry_view *values, int bits, int64_t block_size,
                                int64_t shape[2], ferry_error *err)
{
    FERRY_REQUIRE(values, err);
    FERRY_REQUIRE(shape, err);
    ferry_columns c;
    FERRY_TRY(measure(&c, values, bits, block_size, err));
    shape[0] = ferry_column_count(&c);
    shape[1] = ferry_column_bytes(&c);
    return FERRY_OK;
}

static ferry_status check_packed(const ferry_columns *c, const ferry_view *packed, ferry_error *err)
{
    int64_t bytes = 0;
    FERRY_TRY(ferry_view_count(packed, &bytes, err));
    if (packed->dtype != FERRY_U8)
        return ferry_fail(err, FERRY_E_INVALID, "it is %s, and must be uint8",
                          ferry_dtype_name(packed->dtype));
    if ((uint64_t)bytes == ferry_packed_bytes(c))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "it has %" PRId64 " bytes, but needs %" PRIu64 ", of shape [%" PRId64
                      ", %" PRId64 "], for %d-bit codes of %s values in columns of %" PRId64
                      ": check that bits and block_size are those that it was made for",
                      bytes, ferry_packed_bytes(c), ferry_column_count(c), ferry_column_bytes(c),
                      c->bits, ferry_dtype_name(c->dtype), c->rows);
}

static ferry_status check_residual(const ferry_view *values, const ferry_view *residual,
                                   ferry_error *err)
{
    const ferry_dtype wanted = values->dtype == FERRY_F64 ? FERRY_F64 : FERRY_F32;
    int64_t count = 0;
    FERRY_TRY(ferry_view_count(residual, &count, err));
    if (!ferry_views_have_same_shape(residual, values)) {
        ferry_view_text got;
        ferry_view_text expected;
        return ferry_fail(
            err, FERRY_E_INVALID, "%s does not have the shape of the values, which are %s",
            ferry_view_describe(residual, &got), ferry_view_describe(values, &expected));
    }
    if (residual->dtype == wanted)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID, "it is %s, and for %s values must be %s",
                      ferry_dtype_name(residual->dtype), ferry_dtype_name(values->dtype),
                      ferry_dtype_name(wanted));
}

/* ---- Places ---- */

static const char *place_name(const ferry_device *gpu)
{
    return gpu != NULL ? gpu->info.name : "the host";
}

static ferry_status locate(ferry_quantize_request *request, const ferry_view *view, role r,
                           ferry_extent *extent, ferry_error *err)
{
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(view, &bytes, err));
    if (view->file != NULL || view->layout != NULL || !ferry_view_is_dense(view))
        return ferry_fail(err, FERRY_E_INVALID,
                          "it must be dense, row-major and in memory, but it %s: copy it first",
                          view->file != NULL     ? "is in a file"
                          : view->layout != NULL ? "has a layout"
                                                 : "has other strides");
    ferry_region region;
    FERRY_TRY(ferry_view_locate(view, bytes, extent, &region, err));
    if (extent->begin % (uint64_t)ferry_view_unit_bytes(view) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "its address is not aligned for %s: it must be a multiple of %" PRId64,
                          ferry_dtype_name(view->dtype), ferry_view_unit_bytes(view));

    ferry_device *gpu = region.place == FERRY_PLACE_DEVICE ? ferry_gpu(region.gpu) : NULL;
    if (request->count == 0 && r == VALUES)
        request->gpu = gpu;
    if (gpu != request->gpu && (r != PACKED || gpu != NULL))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it is on %s, but the call's first values are on %s: make one call for each device",
            place_name(gpu), place_name(request->gpu));
    if (region.place == FERRY_PLACE_PINNED)
        request->pinning_gpus |= UINT64_C(1) << region.gpu;

    ferry_quantize_item *item = &request->items[request->count];
    if (r != PACKED || request->gpu == NULL)
        return FERRY_OK;
    if (region.place == FERRY_PLACE_PAGEABLE || extent->end > region.end)
        item->reach = FERRY_REACH_BY_STAGING;
    else if (gpu == NULL || extent->begin % (uint64_t)ferry_word_bytes(item->columns.dtype) != 0)
        item->reach = FERRY_REACH_BY_DMA;
    return FERRY_OK;
}

static role residual_to_write(const ferry_matrix *m)
{
    return m->new_residual != NULL ? NEW_RESIDUAL : RESIDUAL;
}

static ferry_status read_role(ferry_quantize_request *request, const ferry_matrix *m,
                              const ferry_view *view, role r, view_use *used, ferry_error *err)
{
    const ferry_columns *c = &request->items[request->count].columns;
    if (r != VALUES)
        FERRY_TRY(r == PACKED ? check_packed(c, view, err) : check_residual(&m->values, view, err));
    used->is_written =
        request->is_decoding ? r == VALUES : r == PACKED || r == residual_to_write(m);
    return c->count > 0 ? locate(request, view, r, &used->extent, err) : FERRY_OK;
}

static ferry_statistic statistic_for(ferry_range_rule rule, int bits)
{
    if (rule == FERRY_RANGE_AUTO)
        rule = bits == 1 ? FERRY_RANGE_RMS : FERRY_RANGE_MINMAX;
    if (rule == FERRY_RANGE_MINMAX)
        return FERRY_EXTREMES;
    return bits > 1 ? FERRY_SQUARES : rule == FERRY_RANGE_RMS ? FERRY_SIDES : FERRY_DEVIATIONS;
}

static ferry_status read_matrix(ferry_quantize_request *request, const ferry_matrix *m,
                                view_use *uses, ferry_error *err)
{
    ferry_columns *c = &request->items[request->count].columns;
    FERRY_TRY(measure(c, &m->values, request->options.bits, m->block_size, err));
    const ferry_view *views[ROLES] = {&m->values, &m->packed, m->residual, m->new_residual};
    for (role r = VALUES; r < (request->is_decoding ? RESIDUAL : ROLES); r++) {
        const ferry_status status =
            views[r] != NULL ? read_role(request, m, views[r], r, &uses[r], err) : FERRY_OK;
        if (status != FERRY_OK) {
            ferry_error_prefix(err, "%s", role_names[r]);
            return status;
        }
    }
    c->values = uses[VALUES].extent.begin;
    c->packed = uses[PACKED].extent.begin;
    c->residual = uses[RESIDUAL].extent.begin;
    c->new_residual = uses[residual_to_write(m)].extent.begin;
    if (m->new_residual != NULL && c->residual == c->new_residual)
        uses[RESIDUAL] = (view_use){0};
    c->statistic = statistic_for(request->options.range, c->bits);
    c->scale = request->options.scale != 0 ? request->options.scale : 1;
    c->is_decoding = request->is_decoding;
    c->adds = (request->options.flags & FERRY_QUANTIZE_ADD) != 0;
    c->saturates = (request->options.flags & FERRY_QUANTIZE_SATURATE) != 0 && c->dtype == FERRY_F16;
    request->count += c->count > 0;
    return FERRY_OK;
}

/* ---- The whole list ---- */

/* On failure, `*offender` is the index of the matrix that the message is about. */
static ferry_status check_overlaps(const view_use *uses, size_t count, ferry_keyed *order,
                                   size_t *offender, ferry_error *err)
{
    size_t used = 0;
    for (size_t i = 0; i < count; i++) {
        if (uses[i].extent.end != 0)
            order[used++] = (ferry_keyed){.key = uses[i].extent.begin, .index = i};
    }
    ferry_sort(order, order + used, used);

    /* Of the views so far, the one that ends last, and the written one that does. */
    ferry_keyed furthest = {0};
    ferry_keyed furthest_written = {0};
    for (const ferry_keyed *next = order; next < order + used; next++) {
        const view_use *use = &uses[next->index];
        const ferry_keyed other = use->is_written ? furthest : furthest_written;
        if (other.key > use->extent.begin) {
            *offender = next->index / ROLES;
            return ferry_fail(
                err, FERRY_E_INVALID,
                "%s and %s of matrix %zu overlap: what the call writes needs memory of its own",
                role_names[next->index % ROLES], role_names[other.index % ROLES],
                (size_t)other.index / ROLES);
        }
        if (furthest.key < use->extent.end)
            furthest = (ferry_keyed){.key = use->extent.end, .index = next->index};
        if (use->is_written) /* it starts after all the others end, so it ends last */
            furthest_written = furthest;
    }
    return FERRY_OK;
}

static ferry_status read_matrices(ferry_quantize_request *request, const ferry_matrix *matrices,
                                  size_t count, size_t *offender, ferry_error *err)
{
    view_use *uses = ferry_calloc(count, ROLES * (sizeof(*uses) + 2 * sizeof(ferry_keyed)), err);
    ferry_status status = uses != NULL ? FERRY_OK : FERRY_E_NOMEM;
    for (size_t i = 0; status == FERRY_OK && i < count; i++) {
        *offender = i;
        status = read_matrix(request, &matrices[i], &uses[i * ROLES], err);
    }
    if (status == FERRY_OK)
        status = check_overlaps(uses, ROLES * count, (ferry_keyed *)(uses + ROLES * count),
                                offender, err);
    ferry_free(uses);
    return status;
}

static ferry_status read_options(ferry_quantize_request *request,
                                 const ferry_quantize_options *options, ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_quantize_options, &request->options, options, err));
    const ferry_quantize_options *o = &request->options;
    if ((unsigned)o->range > FERRY_RANGE_RMS)
        return ferry_fail(err, FERRY_E_INVALID, "%d is not a range rule: use one of FERRY_RANGE_*",
                          (int)o->range);
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_quantize_options, o->flags, KNOWN_FLAGS, o->reserved, err));
    if (!isfinite(o->scale))
        return ferry_fail(err, FERRY_E_INVALID, "the scale is %g, but it must be finite", o->scale);
    if (!request->is_decoding &&
        (o->scale != 0 || (o->flags & (FERRY_QUANTIZE_ADD | FERRY_QUANTIZE_SATURATE)) != 0))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "scaling, adding and saturating are for unquantizing: leave them unset to quantize");
    return FERRY_OK;
}

ferry_status ferry_quantize_request_read(ferry_quantize_request *request,
                                         const ferry_matrix *matrices, size_t count,
                                         const ferry_quantize_options *options, bool is_decoding,
                                         ferry_error *err)
{
    *request = (ferry_quantize_request){.is_decoding = is_decoding};
    FERRY_TRY(read_options(request, options, err));
    if (count == 0)
        return FERRY_OK;
    FERRY_REQUIRE(matrices, err);
    request->items = ferry_calloc(count, sizeof(*request->items), err);
    if (request->items == NULL)
        return FERRY_E_NOMEM;
    size_t offender = count;
    const ferry_status status = read_matrices(request, matrices, count, &offender, err);
    if (status != FERRY_OK && offender < count && (count > 1 || matrices->name != NULL))
        ferry_error_blame_tensor(err, matrices[offender].name, offender);
    return status;
}
