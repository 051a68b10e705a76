/* The steps of a copy call, for the engine's other clients. */
#ifndef FERRY_COPY_COPY_H
#define FERRY_COPY_COPY_H

#include "base/clock.h"
#include "plan/shared.h"

#define FERRY_PROGRESS_INTERVAL_NS (50 * FERRY_MILLISECOND)

/* Begins a plan for this machine. On success the caller frees `planner->plan` when it is done. */
ferry_status ferry_copy_begin(ferry_planner *planner, size_t pair_count, ferry_error *err);

/* Adds as many pairs as the planner was begun for, and ends the planning. */
ferry_status ferry_copy_add_all(ferry_planner *planner, const ferry_pair *pairs, ferry_error *err);

/* Ends the planning, and returns when the data has arrived. */
ferry_status ferry_copy_finish(ferry_planner *planner, const ferry_copy_options *options,
                               ferry_error *err);

/* The blocking and the asynchronous copy of what has been planned. */
ferry_status ferry_work_run(const ferry_work *work, const ferry_copy_options *options,
                            ferry_error *err);
ferry_status ferry_work_start(const ferry_work *work, const ferry_copy_options *options,
                              ferry_ticket **ticket, ferry_error *err);

/* The pair that copies `bytes`, which it keeps in `*size`. */
ferry_status ferry_pair_of_bytes(ferry_pair *pair, int64_t *size, void *dst, const void *src,
                                 size_t bytes, ferry_error *err);

#endif
