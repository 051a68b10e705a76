/* Planning a pair whose views are not alike: it has strides, a layout, a cast or scaling. */
#ifndef FERRY_PLAN_STRIDED_H
#define FERRY_PLAN_STRIDED_H

#include "plan/planner_state.h"

/* The views match and are not empty, both sides have been found, and `scaling` has been read. */
ferry_status ferry_plan_strided_pair(ferry_planner *p, const ferry_view *dst, const ferry_view *src,
                                     const ferry_scaling *scaling, ferry_error *err);

/* Records that a codec writes the view, whose side has been found. */
ferry_status ferry_plan_written_view(ferry_planner *p, const ferry_view *dst, ferry_error *err);

#endif
