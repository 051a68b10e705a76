#include "plan/rows.h"

#include <string.h>

#include "plan/planner.h"
#include "plan/runs.h"
#include "plan/strided.h"

/* ---- Checking ---- */

ferry_status ferry_side_find(ferry_side *side, const ferry_view *view, bool is_written,
                             const ferry_topology *topology, ferry_error *err)
{
    ferry_planner planner;
    ferry_planner_begin(&planner, 1, topology);
    const ferry_status status = ferry_planner_add_view(&planner, view, is_written, NULL, err);
    *side = is_written ? planner.dst : planner.src;
    ferry_plan_free(&planner.plan);
    return status;
}

ferry_status ferry_row_range_take(ferry_row_range *range, const ferry_view *view, int64_t first,
                                  int64_t count, ferry_error *err)
{
    const ferry_slice slice = {.axis = 0, .start = first, .stop = first + count};
    return ferry_view_slice(view, &slice, range->shape, range->strides, &range->view, err);
}

static ferry_status measure_rows(ferry_row_table *table, ferry_error *err)
{
    const ferry_view *view = table->view;
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(view, &elements, err));
    if (view->layout != NULL)
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "a view that has a layout cannot be indexed: copy it to a dense tensor first");
    if (view->rank == 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a scalar has no rows: an index needs a rank of 1 or more");
    if (view->rank == 1 && ferry_dtype_bits(view->dtype) < 8)
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "one element of %s is less than a byte: index a tensor whose rows are whole bytes",
            ferry_dtype_name(view->dtype));
    if (elements == 0)
        return FERRY_OK;
    ferry_row_range first;
    FERRY_TRY(ferry_row_range_take(&first, view, 0, 1, err));
    table->stride = view->shape[0] > 1 ? first.strides[0] : 0;
    table->has_dense_rows = ferry_view_is_dense(&first.view);
    return ferry_view_bytes(&first.view, &table->row_bytes, err);
}

static ferry_status check_index(const ferry_view *index, ferry_error *err)
{
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(index, &elements, err));
    ferry_view_text text;
    if (index->rank != 1 || (index->dtype != FERRY_I32 && index->dtype != FERRY_I64))
        return ferry_fail(err, FERRY_E_INVALID, "it must be a vector of int32 or int64, not %s",
                          ferry_view_describe(index, &text));
    if (index->layout != NULL)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "it cannot have a layout: give the index as a plain vector");
    return FERRY_OK;
}

/* `chosen` gets the dtype and shape of the rows that the index chooses. */
static ferry_status describe_table(ferry_row_table *table, const ferry_view *index, bool is_dst,
                                   const ferry_topology *topology, ferry_row_range *chosen,
                                   ferry_error *err)
{
    const ferry_view *view = table->view;
    ferry_status status = measure_rows(table, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "%s", is_dst ? "destination" : "source");
        return status;
    }
    status = index != NULL ? check_index(index, err) : FERRY_OK;
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "%s", is_dst ? "dst_index" : "src_index");
        return status;
    }
    memcpy(chosen->shape, view->shape, (size_t)view->rank * sizeof(*view->shape));
    chosen->shape[0] = (index != NULL ? index : view)->shape[0];
    chosen->view = ferry_view_of_shape(view->dtype, view->rank, chosen->shape);
    return ferry_side_find(&table->side, view, is_dst, topology, err);
}

ferry_status ferry_rows_describe(ferry_rows *rows, const ferry_view *dst,
                                 const ferry_view *dst_index, const ferry_view *src,
                                 const ferry_view *src_index, const ferry_topology *topology,
                                 ferry_error *err)
{
    *rows = (ferry_rows){.dst = {.view = dst}, .src = {.view = src}, .topology = topology};
    ferry_row_range written;
    ferry_row_range read;
    FERRY_TRY(describe_table(&rows->src, src_index, false, topology, &read, err));
    FERRY_TRY(describe_table(&rows->dst, dst_index, true, topology, &written, err));
    ferry_pair_bytes bytes;
    const ferry_status status = ferry_views_match(&written.view, &read.view, &bytes, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "after indexing");
        return status;
    }
    if (read.shape[0] > INT32_MAX)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%" PRId64 " rows are too many for one transfer: split the index",
                          read.shape[0]);
    rows->count = (size_t)read.shape[0];
    return FERRY_OK;
}

/* ---- Planning. Each position in the indexes counts as one of the planner's pairs. ---- */

static int64_t row_at(const ferry_row_table *table, size_t position)
{
    return table->index != NULL ? table->index[position] : (int64_t)position;
}

static uint64_t address_at(const ferry_row_table *table, size_t position)
{
    return table->side.extent.first + (uint64_t)(row_at(table, position) * table->stride);
}

/* How many rows from `first` on are consecutive in both tables. */
static size_t count_consecutive(const ferry_rows *rows, size_t first, size_t limit)
{
    size_t end = first + 1;
    while (end < limit && row_at(&rows->dst, end) == row_at(&rows->dst, end - 1) + 1 &&
           row_at(&rows->src, end) == row_at(&rows->src, end - 1) + 1)
        end++;
    return end - first;
}

/* All raw rows are of one size, and so take the route that the planner chooses for the first. */
static ferry_status add_raw_rows(ferry_planner *p, const ferry_rows *rows, ferry_error *err)
{
    const bool may_stay = ferry_planner_stays_in_place(p);
    for (; p->pairs_added < p->pair_count; p->pairs_added++) {
        const uint64_t dst = address_at(&rows->dst, p->pairs_added);
        const uint64_t src = address_at(&rows->src, p->pairs_added);
        if (p->plan.run_count == 0) {
            p->dst.extent.first = dst;
            p->src.extent.first = src;
            FERRY_TRY(ferry_route_bytes(p, rows->src.row_bytes, err));
        } else if (dst != src || !may_stay) {
            ferry_add_run(p, dst, src, rows->src.row_bytes, p->plan.runs->group);
        }
    }
    return FERRY_OK;
}

static ferry_status narrow_side(ferry_side *side, ferry_row_range *range,
                                const ferry_row_table *table, size_t position, size_t count,
                                ferry_error *err)
{
    FERRY_TRY(
        ferry_row_range_take(range, table->view, row_at(table, position), (int64_t)count, err));
    return ferry_view_extent(&range->view, count * table->row_bytes, &side->extent, err);
}

static ferry_status add_converted_rows(ferry_planner *p, const ferry_rows *rows, ferry_error *err)
{
    while (p->pairs_added < p->pair_count) {
        const size_t count = count_consecutive(rows, p->pairs_added, p->pair_count);
        ferry_row_range dst;
        ferry_row_range src;
        FERRY_TRY(narrow_side(&p->dst, &dst, &rows->dst, p->pairs_added, count, err));
        FERRY_TRY(narrow_side(&p->src, &src, &rows->src, p->pairs_added, count, err));
        FERRY_TRY(ferry_plan_strided_pair(p, &dst.view, &src.view, &(ferry_scaling){0}, err));
        p->pairs_added += count;
    }
    return FERRY_OK;
}

static uint64_t gpu_bit_of(const ferry_side *side)
{
    return side->space.gpu != NULL ? UINT64_C(1) << side->space.gpu->index : 0;
}

static ferry_status add_rows(ferry_planner *p, const ferry_rows *rows, ferry_error *err)
{
    p->dst = rows->dst.side;
    p->src = rows->src.side;
    p->plan.gpus = gpu_bit_of(&p->dst) | gpu_bit_of(&p->src);
    p->plan.may_straddle = true; /* some rows of a pageable table may be pinned */
    if (rows->src.row_bytes == 0)
        return FERRY_OK;
    FERRY_TRY(ferry_rows_are_raw(rows) ? add_raw_rows(p, rows, err)
                                       : add_converted_rows(p, rows, err));
    const ferry_status status = ferry_rows_may_overlap(rows) ? ferry_planner_end(p, err) : FERRY_OK;
    if (status == FERRY_E_INVALID)
        return ferry_fail(err, status,
                          "a row that is written overlaps a row that is read: gather the rows into "
                          "another tensor first");
    return status;
}

ferry_status ferry_plan_rows(ferry_plan *plan, const ferry_rows *rows, size_t first, size_t end,
                             ferry_error *err)
{
    ferry_planner planner;
    ferry_planner_begin(&planner, end, rows->topology);
    planner.pairs_added = first;
    const ferry_status status = add_rows(&planner, rows, err);
    *plan = planner.plan;
    if (status != FERRY_OK)
        ferry_plan_free(plan);
    return status;
}
