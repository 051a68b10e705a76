/* The planner's choice of groups and runs for a pair whose two ends it has found. */
#ifndef FERRY_PLAN_RUNS_H
#define FERRY_PLAN_RUNS_H

#include "plan/decode_runs.h"
#include "plan/planner_state.h"
#include "tensor/box.h"

enum {
    /* Up to this many runs each get a DMA of their own, however small. */
    FERRY_FEW_RUNS = 8,
    /* Past that, smaller runs are packed: starting a DMA takes as long as moving 128 KiB. */
    FERRY_SMALL_BYTES = 256 << 10,
};

/*
 * Chooses the route for `group`, whose facts need only say whether it suits DMAs, and gives its
 * index among the plan's groups. It also makes room for `run_count` runs, and one for each later
 * pair.
 */
ferry_status ferry_open_group(ferry_planner *p, ferry_route_group *group, uint64_t run_count,
                              uint16_t *index, ferry_error *err);

/* Makes the one run of a pair whose views are alike. */
ferry_status ferry_route_bytes(ferry_planner *p, uint64_t bytes, ferry_error *err);

/* Whether the box would become plain runs, which need no accesses. */
bool ferry_box_makes_runs(const ferry_planner *p, const ferry_box *box);

/* Adds the box as plain runs, or as one run that converts. */
ferry_status ferry_route_box(ferry_planner *p, const ferry_box *box, ferry_error *err);

/*
 * Whether the box reads a decoded file, and the destination's device can decode its blocks. If so,
 * `*run` is for ferry_route_decoding(). If not, the box is routed as that of any other file.
 */
bool ferry_box_decodes(const ferry_planner *p, const ferry_box *box, ferry_decode_run *run);

ferry_status ferry_route_decoding(ferry_planner *p, ferry_decode_run *run, ferry_error *err);

/* Neighbouring allocations do not join: the driver refuses a copy that spans two. */
static inline bool ferry_side_continues(const ferry_side *side, uint64_t last_end, uint64_t address)
{
    return last_end == address && side->location.allocation != 0 &&
           side->location.allocation == side->last_run_allocation;
}

static inline void ferry_record_write(ferry_planner *p, uint64_t begin, uint64_t end)
{
    p->writes_ascend &= p->last_write_end <= begin;
    p->last_write_end = end;
}

/* ferry_open_group() must have made room for the run. */
static inline ferry_run *ferry_add_run(ferry_planner *p, uint64_t dst, uint64_t src, uint64_t bytes,
                                       uint16_t group)
{
    ferry_plan *plan = &p->plan;
    bool joins = false;
    if (plan->run_count > 0) {
        const ferry_run *last = &plan->runs[plan->run_count - 1];
        /* An end that threads copy to or from a slot need not be contiguous. */
        const ferry_worker *stages = plan->groups[group].route->stages;
        joins = last->group == group &&
                (stages[1] == FERRY_THREADS ||
                 ferry_side_continues(&p->dst, last->dst + last->bytes, dst)) &&
                ((stages[0] == FERRY_THREADS && stages[1] == FERRY_GPU) ||
                 ferry_side_continues(&p->src, last->src + last->bytes, src));
    }
    if (!p->has_access)
        ferry_record_write(p, dst, dst + bytes);
    p->dst.last_run_allocation = p->dst.location.allocation;
    p->src.last_run_allocation = p->src.location.allocation;
    plan->bytes += bytes;
    ferry_run *run = &plan->runs[plan->run_count++];
    ferry_prefetch_ahead(run);
    *run = (ferry_run){.dst = dst,
                       .src = src,
                       .bytes = bytes,
                       .name = p->name,
                       .pair = (uint32_t)p->pairs_added,
                       .group = group,
                       .joins = joins,
                       .has_access = p->has_access};
    return run;
}

#endif
