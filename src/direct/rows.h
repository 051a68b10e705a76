/* Gather and scatter by one kernel, between a GPU and pinned memory or within a GPU. */
#ifndef FERRY_DIRECT_ROWS_H
#define FERRY_DIRECT_ROWS_H

#include "plan/rows.h"

/* The GPU whose kernel can copy these rows, or NULL. The values of the indexes do not matter. */
ferry_device *ferry_direct_rows_gpu(const ferry_rows *rows);

/*
 * Copies the rows at `count` positions from `first`, and waits for them. The indexes must be
 * pinned. The kernel runs on a stream of the engine's, and follows none of the caller's.
 */
ferry_status ferry_direct_rows(ferry_device *gpu, const ferry_rows *rows, size_t first,
                               size_t count, ferry_error *err);

#endif
