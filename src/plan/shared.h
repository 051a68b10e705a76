/* What a transfer is to move: a plan made for it alone, or one run of a reusable plan. */
#ifndef FERRY_PLAN_SHARED_H
#define FERRY_PLAN_SHARED_H

#include <tensorferry/plan.h>

#include "plan/plan.h"

struct ferry_copy_plan {
    atomic_size_t references; /* the caller's, and one for each job */
    ferry_shift most_shift;
    /* Is cut when it is made. That sorts the runs, so a later cut does not reorder them. */
    ferry_plan plan;
};

typedef struct ferry_work {
    ferry_plan *plan;
    ferry_copy_plan *shared; /* the reusable plan that `plan` is part of, or NULL */
    ferry_shift shift;
} ferry_work;

/* Checks the arguments of one run of a reusable plan. */
ferry_status ferry_work_from_plan(ferry_work *work, ferry_copy_plan *plan, uint64_t dst_offset,
                                  uint64_t src_offset, ferry_error *err);

#endif
