/* Planning a pair whose views are not alike: it has strides, a layout, a cast or scaling. */
#ifndef FERRY_PLAN_STRIDED_H
#define FERRY_PLAN_STRIDED_H

#include "plan/plan.h"

/* The views match and are not empty, both sides have been found, and `scaling` has been read. */
ferry_status ferry_plan_strided_pair(ferry_planner *p, const ferry_view *dst, const ferry_view *src,
                                     const ferry_scaling *scaling, ferry_error *err);

#endif
