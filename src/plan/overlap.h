/* Finding a byte that a plan would write twice, or both read and write. */
#ifndef FERRY_PLAN_OVERLAP_H
#define FERRY_PLAN_OVERLAP_H

#include "plan/plan.h"

typedef struct ferry_culprit {
    const char *name;
    uint32_t pair;
} ferry_culprit;

typedef struct ferry_overlap {
    ferry_verdict verdict;
    ferry_culprit writer;
    ferry_culprit other;
    bool other_reads;
} ferry_overlap;

/* Exact unless there are shifts, so interleaved views pass. Fails only for lack of memory. */
ferry_status ferry_find_overlap(const ferry_plan *plan, ferry_shift most_shift,
                                ferry_overlap *found, ferry_error *err);

#endif
