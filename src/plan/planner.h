/*
 * The planner checks a list of pairs, finds where their ends live, and turns them into runs that
 * each have a route. It moves nothing, and learns about the machine only through a ferry_topology,
 * so it is tested without a device.
 */
#ifndef FERRY_PLAN_PLANNER_H
#define FERRY_PLAN_PLANNER_H

#include "plan/planner_state.h"

/* Plans a whole list. On success the caller frees the plan. */
ferry_status ferry_plan_pairs(ferry_plan *plan, const ferry_pair *pairs, size_t count,
                              const ferry_topology *topology, ferry_error *err);

/* Makes the pair that copies `bytes`. Its views point to `*size` for their shape. */
ferry_status ferry_pair_of_bytes(ferry_pair *pair, int64_t *size, void *dst, const void *src,
                                 size_t bytes, ferry_error *err);

/* ---- A pair at a time ---- */

/* At most `pair_count` pairs may follow. The caller frees `planner->plan`, whatever happens. */
void ferry_planner_begin(ferry_planner *planner, size_t pair_count, const ferry_topology *topology);

/* Call it straight after beginning. It takes over the arrays of `spent`, which is left zeroed. */
void ferry_planner_recycle(ferry_planner *planner, ferry_plan *spent);

/* `scaling` and `name` may be NULL. The name must last until ferry_planner_end(). */
ferry_status ferry_planner_add(ferry_planner *planner, const ferry_view *dst, const ferry_view *src,
                               const ferry_scaling *scaling, const char *name, ferry_error *err);

/*
 * Checks a view that a codec will read or write, in place of a pair. It makes no run, but a written
 * view counts in the search for overlaps. Unless the view is empty, `planner->src` or
 * `planner->dst` then says where it lives.
 */
ferry_status ferry_planner_add_view(ferry_planner *planner, const ferry_view *view, bool is_written,
                                    const char *name, ferry_error *err);

/* Refuses a list in which a byte is written twice, or both read and written. */
ferry_status ferry_planner_end(const ferry_planner *planner, ferry_error *err);

/* Adds as many pairs as the planner was begun for, and ends. */
ferry_status ferry_planner_add_all(ferry_planner *planner, const ferry_pair *pairs,
                                   ferry_error *err);

#endif
