/*
 * The planner turns a list of pairs into runs, which are contiguous bytes or else conversions. It
 * checks them, gives each a route and cuts them into chunks. It moves nothing, and learns about the
 * machine only through a ferry_topology, so it is tested without a device.
 */
#ifndef FERRY_PLAN_PLAN_H
#define FERRY_PLAN_PLAN_H

#include <tensorferry/copy.h>
#include <tensorferry/stats.h>

#include "base/numbers.h"
#include "io/file.h"
#include "plan/locator.h"
#include "tensor/box.h"
#include "tensor/strided_range.h"

enum {
    FERRY_ROUTE_COUNT = FERRY_ROUTE_SHUFFLE + 1
};

/* An address space: the host's memory if both are NULL. */
typedef struct ferry_space {
    ferry_device *gpu;
    ferry_file *file;
} ferry_space;

/* All the runs that go between the same two spaces by the same route. It retains its files. */
typedef struct ferry_route_group {
    ferry_space dst;
    ferry_space src;
    ferry_route route;
    /* Whether that end is other than a plain copy of the runs' bytes; see conversion.h. */
    bool converts_src;
    bool converts_dst;
    bool is_fill; /* it writes padding, so its source is nominal */
} ferry_route_group;

typedef struct ferry_run {
    uint64_t dst; /* an address, or a file offset */
    uint64_t src;
    uint64_t bytes;
    union {
        const char *name; /* of its pair, while the plan is being built */
        uint64_t
            position; /* once cut: in its group's stream of bytes, which a slot is a window on */
    };
    union {
        uint32_t pair;       /* in a plain group */
        uint32_t conversion; /* in one that converts: a note */
    };
    uint16_t group;
    /* On every side that the GPU sees, it continues the run before, in the same allocation. */
    bool joins;
    bool has_access;
} ferry_run;

/* What a pair touches, where that cannot be told from its runs. */
typedef struct ferry_access {
    struct {
        ferry_space space;
        ferry_strided_range range;
        uint32_t steps_record;
    } ends[2]; /* by role */
    const char *name;
    uint32_t pair;
} ferry_access;

/* What the engine moves as a unit: the parts of some runs between two positions. */
typedef struct ferry_chunk {
    const ferry_run *runs;
    size_t run_count;
    uint64_t origin; /* the position at the start of the slot: `begin`, aligned for direct reads */
    uint64_t begin;
    uint64_t end;
    uint64_t bytes; /* without the gaps between runs */
} ferry_chunk;

typedef struct ferry_plan {
    ferry_route_group *groups;
    size_t group_count;
    ferry_run *runs;
    size_t run_count;
    ferry_chunk *chunks;
    size_t chunk_count;
    ferry_access *accesses;
    size_t access_count;
    uint64_t *aux; /* records of any length, each known by the index of its first word */
    size_t aux_words;
    uint64_t bytes;
    uint64_t gpus;         /* a bit for each that it touches */
    uint64_t pinning_gpus; /* and for each that pinned some of its host memory */
    /* Some host range may start in pinned memory and run out of it, which the driver refuses. */
    bool may_straddle;
    uint64_t slot_bytes; /* that it is cut for, or 0 */

    size_t group_capacity;
    size_t run_capacity;
    size_t chunk_capacity;
    size_t access_capacity;
    size_t aux_capacity;
    bool is_recycled; /* so its workspace is worth keeping too */
    char *workspace;
    size_t workspace_capacity;
} ferry_plan;

enum {
    FERRY_CHUNK_MAX_RUNS = 2048
};

/* What one run of a reusable plan adds to its addresses. */
typedef struct ferry_shift {
    uint64_t dst;
    uint64_t src;
} ferry_shift;

/* One end of the pair added last. Neighbours in a list tend to live in the same place. */
typedef struct ferry_side {
    ferry_space space;
    ferry_extent extent;
    ferry_location location;
    uint64_t last_run_allocation;
} ferry_side;

typedef struct ferry_planner {
    ferry_plan plan;
    size_t pair_count;
    size_t pairs_added;
    ferry_shift most_shift; /* the views are checked for lying up to this much further on */
    bool is_exact;          /* every pair is looked up, however long the list */
    uint64_t last_write_end;
    bool writes_ascend;
    bool last_used_cached; /* and made a run, whose group the next pair may share */
    /* Of the pair being added: */
    const char *name;
    bool has_access;
    uint32_t affines_record;
    ferry_side dst;
    ferry_side src;
    ferry_locator locator; /* last, and large: it is not cleared with the rest */
} ferry_planner;

/* Exactly `pair_count` pairs must follow, unless one fails. The caller frees `planner->plan`. */
void ferry_planner_begin(ferry_planner *planner, size_t pair_count, const ferry_topology *topology);

/* Straight after beginning: takes over the memory of a plan that has served, and empties that. */
void ferry_planner_recycle(ferry_planner *planner, ferry_plan *spent);

/* Checks a pair and makes its runs. `scaling` and `name` may be NULL; the name must outlast it. */
ferry_status ferry_planner_add(ferry_planner *planner, const ferry_view *dst, const ferry_view *src,
                               const ferry_scaling *scaling, const char *name, ferry_error *err);

/* Checks the pairs against each other. */
ferry_status ferry_planner_end(const ferry_planner *planner, ferry_error *err);

/* Makes the chunks, for staging slots of `slot_bytes`. */
ferry_status ferry_plan_cut(ferry_plan *plan, uint64_t slot_bytes, ferry_error *err);

void ferry_plan_free(ferry_plan *plan);

/* Adds a note of whole words, which is left uninitialised if `data` is NULL. */
ferry_status ferry_plan_add_aux(ferry_plan *plan, const void *data, size_t bytes, uint32_t *record,
                                ferry_error *err);

/* A pair has at most 2^60 bytes, so the total cannot wrap between two of these checks. */
ferry_status ferry_planner_check_total(const ferry_planner *planner, ferry_error *err);

static inline bool ferry_group_converts(const ferry_route_group *group)
{
    return group->converts_src || group->converts_dst;
}

static inline bool ferry_group_converts_on_gpu(const ferry_route_group *group)
{
    return (group->converts_src && group->src.gpu != NULL) ||
           (group->converts_dst && group->dst.gpu != NULL);
}

/* Whether a slot is a window on the group's file, so that one read fills it. */
static inline bool ferry_group_mirrors_file(const ferry_route_group *group)
{
    return group->src.file != NULL && !ferry_group_converts(group);
}

/* A small transfer goes ahead of large ones wherever it can, and hardly delays them by that. */
static inline bool ferry_plan_is_small(const ferry_plan *plan)
{
    return plan->bytes <= 256 * FERRY_KIB;
}

static inline bool ferry_space_is_same(const ferry_space *a, const ferry_space *b)
{
    if (a->file != NULL && b->file != NULL)
        return ferry_file_is_same(a->file, b->file);
    return a->file == b->file && a->gpu == b->gpu;
}

/* Whether equal addresses in the pair being added always mean the same byte. */
static inline bool ferry_planner_stays_in_place(const ferry_planner *p)
{
    return ferry_space_is_same(&p->dst.space, &p->src.space) &&
           (p->most_shift.dst | p->most_shift.src) == 0;
}

/* The part of `run` between two positions, which it must reach into. */
static inline ferry_run ferry_run_slice(const ferry_run *run, uint64_t begin, uint64_t end)
{
    ferry_run slice = *run;
    slice.position = ferry_max(run->position, begin);
    slice.bytes = ferry_min(run->position + run->bytes, end) - slice.position;
    slice.dst += slice.position - run->position;
    slice.src += slice.position - run->position;
    return slice;
}

#endif
