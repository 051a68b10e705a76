/* The blocking copy in two steps, for callers whose pairs are not in an array. */
#ifndef FERRY_TRANSFER_COPY_H
#define FERRY_TRANSFER_COPY_H

#include "transfer/plan.h"

/* Begins a plan for this machine. On success the caller frees `planner->plan` when it is done. */
ferry_status ferry_copy_begin(ferry_planner *planner, size_t pair_count, ferry_error *err);

/* Ends the planning, and returns when the data has arrived. */
ferry_status ferry_copy_finish(ferry_planner *planner, const ferry_copy_options *options,
                               ferry_error *err);

#endif
