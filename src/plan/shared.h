/* What a transfer is to move: a plan made for it alone, or one run of a reusable plan. */
#ifndef FERRY_PLAN_SHARED_H
#define FERRY_PLAN_SHARED_H

#include <tensorferry/plan.h>

#include "plan/plan.h"

struct ferry_copy_plan {
    atomic_size_t references; /* the caller's, and one for each job */
    ferry_shift most_shift;
    ferry_plan plan; /* always cut, so that cutting it again moves no run */
};

typedef struct ferry_work {
    ferry_plan *plan;
    ferry_copy_plan *shared; /* that `plan` is part of, or NULL */
    ferry_shift shift;
} ferry_work;

/* Checks the arguments of one run of a reusable plan. */
ferry_status ferry_work_from_plan(ferry_work *work, ferry_copy_plan *plan, ferry_shift shift,
                                  ferry_error *err);

#endif
