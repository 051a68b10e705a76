/* Finding a byte that a plan would write twice, or both read and write. */
#ifndef FERRY_PLAN_OVERLAP_H
#define FERRY_PLAN_OVERLAP_H

#include "plan/plan.h"

typedef struct ferry_offender {
    const char *name;
    uint32_t pair;
} ferry_offender;

typedef struct ferry_conflict {
    ferry_overlap overlap;
    ferry_offender writer;
    ferry_offender other;
    bool other_reads;
} ferry_conflict;

/* Exact unless there are shifts, so interleaved views pass. Fails only for lack of memory. */
ferry_status ferry_find_conflict(const ferry_plan *plan, ferry_shift most_shift,
                                 ferry_conflict *found, ferry_error *err);

#endif
