/*
 * Reading the index of a gather or scatter. The copy works from a checked snapshot, so a caller who
 * changes the index meanwhile cannot cause a stray access.
 */
#ifndef FERRY_COPY_ROW_INDEX_H
#define FERRY_COPY_ROW_INDEX_H

#include "plan/rows.h"

typedef struct ferry_row_index {
    const ferry_view *view; /* NULL for all rows in order */
    ferry_side side;
    const char *name;
    bool is_dst; /* no row may be named twice */
} ferry_row_index;

/* Finds where the index lives, if there is one. */
ferry_status ferry_row_index_locate(ferry_row_index *index, ferry_error *err);

/*
 * Fills `values` from an index that is not empty, and checks them against a table of `row_count`
 * rows. It waits for no stream of the caller's.
 */
ferry_status ferry_row_index_read(const ferry_row_index *index, int64_t row_count, int64_t *values,
                                  ferry_error *err);

#endif
