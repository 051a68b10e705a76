/* A plan while it is being built. planner.h has the calls that build one. */
#ifndef FERRY_PLAN_PLANNER_STATE_H
#define FERRY_PLAN_PLANNER_STATE_H

#include "plan/locator.h"
#include "plan/plan.h"

/* One end of the pair that was added last. Neighbours in a list tend to live in the same place. */
typedef struct ferry_side {
    ferry_space space;
    ferry_extent extent;
    ferry_location location;
    uint64_t last_run_allocation; /* the allocation that this end of the last run was in */
} ferry_side;

typedef struct ferry_planner {
    ferry_plan plan;
    size_t pair_count;
    size_t pairs_added;
    ferry_shift most_shift; /* the views must be valid when moved on by up to this much */
    bool is_exact;          /* ask the driver about every pointer, however long the list */
    bool prefers_kernels;   /* a strided pair within one GPU is never cut into DMAs */
    bool prefers_dmas;      /* a run that a DMA can move is never packed, however small */
    uint64_t last_write_end;
    bool writes_ascend;    /* each write so far starts after the last, so no two overlap */
    bool last_used_cached; /* the last pair was small, and the next may join its run's group */
    /* These describe the pair that is being added: */
    const char *name;
    bool has_access;
    uint32_t affines_record;
    ferry_side dst;
    ferry_side src;
    ferry_locator locator; /* last, and large: it is not cleared with the rest */
} ferry_planner;

/* Whether equal addresses in the pair being added always mean the same byte. */
static inline bool ferry_planner_stays_in_place(const ferry_planner *p)
{
    return ferry_space_is_same(&p->dst.space, &p->src.space) &&
           (p->most_shift.dst | p->most_shift.src) == 0;
}

/* A pair has at most 2^60 bytes, so the total cannot wrap between two of these checks. */
static inline ferry_status ferry_planner_check_total(const ferry_planner *p, ferry_error *err)
{
    if (p->plan.bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "the transfer's total size overflows");
    return FERRY_OK;
}

#endif
