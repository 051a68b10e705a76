/* Finding a byte that a plan would write twice, or both read and write. */
#ifndef FERRY_PLAN_OVERLAP_H
#define FERRY_PLAN_OVERLAP_H

#include "plan/plan.h"

enum {
    /* Searching a plan of this many runs takes no heap memory. */
    FERRY_SHORT_LIST = 32
};

/* A pair that takes part in a conflict. */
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

/*
 * The search is exact unless the plan has shifts, so views that only interleave pass. A conflict is
 * reported in `*found`: the call fails only for lack of memory.
 */
ferry_status ferry_find_conflict(const ferry_plan *plan, ferry_shift most_shift,
                                 ferry_conflict *found, ferry_error *err);

#endif
