/* Which block of a weight each of its scales is for, and the ferry_scaling that applies them. */
#ifndef FERRY_CHECKPOINT_SCALE_GRID_H
#define FERRY_CHECKPOINT_SCALE_GRID_H

#include <tensorferry/copy.h>

#include "checkpoint/scales.h"

/* Whether the two shapes leave no doubt about the size of the blocks. */
bool ferry_scale_grid_fits(const ferry_view *weight, const ferry_view *scale);

/*
 * Reads the scale of a weight whose cast was checked, after the work on `stream`. The scaling is
 * for `part`, which is the weight's view, or if that is dense, any slice of it. It is one
 * allocation for the caller to free, or NULL if `part` is empty.
 */
ferry_status ferry_scale_grid_read(const ferry_quant_tensor *weight, const ferry_view *part,
                                   ferry_stream stream, ferry_scaling **scaling, ferry_error *err);

#endif
