/*
 * A plan is a checked list of pairs, in the form that the executors move.  Its units are:
 *
 *   run    bytes that are contiguous at both ends, or one box to convert or decode
 *   chunk  part of one large run, or several small runs, that move together through one slot
 *   group  all the runs between the same two places by the same route
 *
 * planner.h makes the runs and groups. The chunks are made later, for the slots then in use.
 */
#ifndef FERRY_PLAN_PLAN_H
#define FERRY_PLAN_PLAN_H

#include <tensorferry/copy.h>

#include "base/numbers.h"
#include "io/file.h"
#include "plan/routes.h"
#include "tensor/box.h"
#include "tensor/strided_range.h"

enum {
    FERRY_CHUNK_MAX_RUNS = 2048
};

/* An address space: a GPU's memory, a file, or the host's memory if both are NULL. */
typedef struct ferry_space {
    ferry_device *gpu;
    ferry_file *file;
} ferry_space;

typedef struct ferry_route_group {
    ferry_space dst; /* the plan retains the files of both */
    ferry_space src;
    const ferry_route_row *route;
    unsigned facts; /* the facts that chose the route; see routes.h */
    /* Whether that end holds the runs' bytes in another order or dtype; see conversion.h. */
    bool converts_src;
    bool converts_dst;
    bool is_fill; /* the runs write padding, and read nothing */
    /* Retained, if the runs decode tensors of this file; `src` then has their codes. See
     * decode_runs.h. */
    ferry_file *decoded;
} ferry_route_group;

typedef struct ferry_run {
    uint64_t dst; /* an address, or a file offset */
    uint64_t src;
    uint64_t bytes;
    union {
        /* Until the plan is cut: the name of the run's pair, for messages. */
        const char *name;
        /* Afterwards: its offset when its group's runs are laid end to end, as slots hold them. */
        uint64_t position;
    };
    union {
        uint32_t pair;       /* in a group that does not convert: the index of the run's pair */
        uint32_t conversion; /* in one that does: the aux record of its box */
    };
    uint16_t group;
    bool joins;      /* one DMA can move both the previous run and this one */
    bool has_access; /* a ferry_access describes the bytes that it touches */
} ferry_run;

/* The bytes that a pair reads and writes, where strides or a layout hide them from its runs. */
typedef struct ferry_access {
    struct {
        ferry_space space;
        ferry_strided_range range;
        uint32_t steps_record; /* the aux record of the range's steps */
    } ends[2];                 /* by ferry_role */
    const char *name;
    uint32_t pair;
} ferry_access;

/* The parts of `runs` between the positions `begin` and `end`. */
typedef struct ferry_chunk {
    const ferry_run *runs;
    size_t run_count;
    uint64_t origin; /* the position of the slot's first byte: `begin`, aligned for direct reads */
    uint64_t begin;
    uint64_t end;
    uint64_t bytes; /* without the gaps between runs */
} ferry_chunk;

typedef struct ferry_plan {
    ferry_route_group *groups;
    size_t group_count;
    ferry_run *runs;
    size_t run_count;
    ferry_chunk *chunks; /* those of one GPU are together */
    size_t chunk_count;
    ferry_access *accesses;
    size_t access_count;
    uint64_t *aux; /* records of any length, each known by the index of its first word */
    size_t aux_words;
    uint64_t bytes;
    uint64_t routes;       /* a bit for each ferry_route that the groups count as */
    uint64_t gpus;         /* a bit for each GPU that holds an end of a pair */
    uint64_t pinning_gpus; /* a bit for each GPU that pinned some of the host memory */
    /* A host range may start in pinned memory and run out of it. The driver refuses such a copy. */
    bool may_straddle;
    uint64_t slot_bytes; /* the slot size that the chunks were cut for, or 0 */

    size_t group_capacity;
    size_t run_capacity;
    size_t chunk_capacity;
    size_t access_capacity;
    size_t aux_capacity;
    bool is_recycled; /* the plan's arrays will be used again, so the workspace is kept too */
    char *workspace;  /* for sorting the runs */
    size_t workspace_capacity;
} ferry_plan;

/* What one run of a reusable plan adds to the plan's addresses. */
typedef struct ferry_shift {
    uint64_t dst;
    uint64_t src;
} ferry_shift;

/* Makes the chunks, for staging slots of `slot_bytes`. Defined in cut.c. */
ferry_status ferry_plan_cut(ferry_plan *plan, uint64_t slot_bytes, ferry_error *err);

/* Makes the plan empty, and keeps its arrays for the next one. */
void ferry_plan_clear(ferry_plan *plan);

void ferry_plan_free(ferry_plan *plan);

/* Adds an aux record of whole words. With `data` NULL the record is left uninitialised. */
ferry_status ferry_plan_add_aux(ferry_plan *plan, const void *data, size_t bytes, uint32_t *record,
                                ferry_error *err);

static inline bool ferry_group_converts(const ferry_route_group *group)
{
    return group->converts_src || group->converts_dst;
}

static inline bool ferry_group_converts_on_gpu(const ferry_route_group *group)
{
    return (group->converts_src && group->src.gpu != NULL) ||
           (group->converts_dst && group->dst.gpu != NULL);
}

/* The GPU whose link the group's chunks count against, or NULL if they stay on the host. */
static inline ferry_device *ferry_group_gpu(const ferry_route_group *group)
{
    return group->dst.gpu != NULL ? group->dst.gpu : group->src.gpu;
}

/* A small transfer goes ahead of large ones wherever it can, which hardly delays them. */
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

/* The part of `run` between two positions. The run must have some bytes between them. */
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
