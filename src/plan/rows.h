/* Checking and planning a copy of rows that are chosen by index. */
#ifndef FERRY_PLAN_ROWS_H
#define FERRY_PLAN_ROWS_H

#include "plan/planner_state.h"

/* One of the two tensors. It is located once, however many of its rows are copied. */
typedef struct ferry_row_table {
    const ferry_view *view;
    ferry_side side;
    int64_t stride;     /* from one row to the next, in bytes */
    uint64_t row_bytes; /* when stored densely */
    bool has_dense_rows;
    const int64_t *index; /* checked, and in host memory; NULL for all rows in order */
} ferry_row_table;

typedef struct ferry_rows {
    ferry_row_table dst;
    ferry_row_table src;
    size_t count;
    const ferry_topology *topology;
} ferry_rows;

/* Some consecutive rows of a table. The view points to the arrays beside it. */
typedef struct ferry_row_range {
    ferry_view view;
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
} ferry_row_range;

ferry_status ferry_row_range_take(ferry_row_range *range, const ferry_view *view, int64_t first,
                                  int64_t count, ferry_error *err);

/* Checks a view and finds where it lives. An empty view gives a side of zeros. */
ferry_status ferry_side_find(ferry_side *side, const ferry_view *view, bool is_written,
                             const ferry_topology *topology, ferry_error *err);

/* Checks all but the values of the indexes, which may be NULL. Leaves both `index` fields NULL. */
ferry_status ferry_rows_describe(ferry_rows *rows, const ferry_view *dst,
                                 const ferry_view *dst_index, const ferry_view *src,
                                 const ferry_view *src_index, const ferry_topology *topology,
                                 ferry_error *err);

/*
 * Makes the runs for the positions from `first` to before `end`, once the indexes are filled in. On
 * success the caller frees the plan.
 */
ferry_status ferry_plan_rows(ferry_plan *plan, const ferry_rows *rows, size_t first, size_t end,
                             ferry_error *err);

/* Whether each row is contiguous at both ends, and moves unchanged. */
static inline bool ferry_rows_are_raw(const ferry_rows *rows)
{
    return rows->dst.has_dense_rows && rows->src.has_dense_rows &&
           rows->dst.view->dtype == rows->src.view->dtype;
}

static inline bool ferry_rows_may_overlap(const ferry_rows *rows)
{
    const ferry_side *dst = &rows->dst.side;
    const ferry_side *src = &rows->src.side;
    return ferry_space_is_same(&dst->space, &src->space) && dst->extent.begin < src->extent.end &&
           src->extent.begin < dst->extent.end;
}

#endif
