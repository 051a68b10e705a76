/* Moving rows whose indexes have been checked: by a kernel, through windows, or as a plan. */
#ifndef FERRY_COPY_ROW_MOVE_H
#define FERRY_COPY_ROW_MOVE_H

#include "engine/user_streams.h"
#include "plan/rows.h"

typedef struct ferry_row_move {
    ferry_rows rows;
    bool are_indexes_pinned;
    const ferry_streams *streams; /* the caller's, whose earlier work is over */
    ferry_copy_options options;   /* only its progress callback is used */
} ferry_row_move;

/* A GPU for which it is worth pinning the indexes, since its kernel may read them, or NULL. */
ferry_device *ferry_row_move_gpu(const ferry_rows *rows);

/* Returns when the rows have arrived. There must be at least one. */
ferry_status ferry_row_move_run(const ferry_row_move *move, ferry_error *err);

#endif
