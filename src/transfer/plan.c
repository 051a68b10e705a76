/* From pairs to runs and routes. */
#include "transfer/plan.h"

#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "tensor/walk.h"
#include "transfer/overlap.h"

enum {
    /* Up to this many runs each get a DMA of their own, however small. */
    FEW = 8,
    /* Past that, smaller runs are packed: starting a DMA takes as long as moving 128 KiB. */
    SMALL_BYTES = 256 << 10,
    /* Bounds the plan's own memory. */
    MAX_STRIDED_RUNS = 1 << 22,
};

void ferry_planner_begin(ferry_planner *planner, size_t pair_count, const ferry_topology *topology)
{
    memset(planner, 0, offsetof(ferry_planner, locator));
    planner->pair_count = pair_count;
    planner->writes_ascend = true;
    planner->plan.may_straddle = pair_count > FEW; /* rough answers do not say */
    ferry_locator_init(&planner->locator, topology);
}

static void close_files(const ferry_plan *plan)
{
    for (size_t i = 0; i < plan->leg_count; i++) {
        ferry_file_close(plan->legs[i].dst.file);
        ferry_file_close(plan->legs[i].src.file);
    }
}

void ferry_planner_recycle(ferry_planner *planner, ferry_plan *spent)
{
    close_files(spent);
    planner->plan = (ferry_plan){
        .legs = spent->legs,
        .runs = spent->runs,
        .chunks = spent->chunks,
        .may_straddle = planner->plan.may_straddle,
        .leg_capacity = spent->leg_capacity,
        .run_capacity = spent->run_capacity,
        .chunk_capacity = spent->chunk_capacity,
        .is_recycled = true,
        .workspace = spent->workspace,
        .workspace_capacity = spent->workspace_capacity,
    };
    *spent = (ferry_plan){0};
}

static ferry_status find_in_file(ferry_side *side, ferry_file *file, bool is_written,
                                 ferry_error *err)
{
    side->space = (ferry_space){.file = file};
    side->location = (ferry_location){0};
    if (!is_written)
        return ferry_file_check_size(file, side->extent.end, err);
    if (!file->writable)
        return ferry_fail(err, FERRY_E_INVALID, "%s was not opened for writing", file->path);
    return FERRY_OK;
}

static bool is_rough(const ferry_planner *p, uint64_t bytes)
{
    return p->pair_count > FEW && bytes < SMALL_BYTES && !p->is_exact;
}

static ferry_status find_in_memory(ferry_planner *p, ferry_side *side, bool rough, ferry_error *err)
{
    FERRY_TRY(ferry_locator_find(&p->locator, &side->extent, rough, &side->location, err));
    side->space = (ferry_space){.gpu = side->location.gpu};
    if (side->location.pinned_by != NULL)
        p->plan.pinning_gpus |= UINT64_C(1) << side->location.pinned_by->index;
    if (side->space.gpu != NULL)
        p->plan.gpus |= UINT64_C(1) << side->space.gpu->index;
    else
        p->plan.may_straddle |= !side->location.is_pinned && !side->location.is_pageable;
    return FERRY_OK;
}

static ferry_status extend(ferry_extent *extent, const ferry_view *view, uint64_t most_shift,
                           ferry_error *err)
{
    if (most_shift > 0 && view->file != NULL)
        return ferry_fail(err, FERRY_E_UNSUPPORTED, "a plan cannot add an offset to a file");
    if (__builtin_add_overflow(extent->end, most_shift, &extent->end))
        return ferry_fail(err, FERRY_E_INVALID, "the largest offset runs past the end of memory");
    return FERRY_OK;
}

static ferry_status find_side(ferry_planner *p, ferry_side *side, const ferry_view *view,
                              uint64_t bytes, ferry_error *err)
{
    const bool is_dst = side == &p->dst;
    ferry_status status = ferry_view_extent(view, bytes, &side->extent, err);
    if (status == FERRY_OK)
        status = extend(&side->extent, view, is_dst ? p->most_shift.dst : p->most_shift.src, err);
    if (status == FERRY_OK)
        status = view->file != NULL ? find_in_file(side, view->file, is_dst, err)
                                    : find_in_memory(p, side, is_rough(p, bytes), err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "%s", is_dst ? "destination" : "source");
    return status;
}

static ferry_route choose_route(const ferry_planner *p, const ferry_walk *walk)
{
    const bool is_worth_a_dma =
        walk->run_bytes >= SMALL_BYTES || (p->pair_count <= FEW && walk->run_count <= FEW);
    ferry_device *to = p->dst.space.gpu;
    ferry_device *from = p->src.space.gpu;
    if (to == NULL && from == NULL)
        return FERRY_ROUTE_HOST;
    if (from == NULL)
        return p->src.location.is_pinned && is_worth_a_dma ? FERRY_ROUTE_DMA : FERRY_ROUTE_UPLOAD;
    if (to == NULL)
        return p->dst.location.is_pinned && is_worth_a_dma ? FERRY_ROUTE_DMA : FERRY_ROUTE_DOWNLOAD;
    if (to == from)
        return is_worth_a_dma ? FERRY_ROUTE_DMA : FERRY_ROUTE_SHUFFLE;
    return p->locator.topology->are_peers(to, from) ? FERRY_ROUTE_DMA : FERRY_ROUTE_RELAY;
}

static ferry_status find_leg(ferry_planner *p, ferry_route route, uint16_t *index, ferry_error *err)
{
    ferry_plan *plan = &p->plan;
    for (size_t i = plan->leg_count; i-- > 0;) {
        const ferry_leg *leg = &plan->legs[i];
        if (leg->route == route && leg->dst.gpu == p->dst.space.gpu &&
            leg->src.gpu == p->src.space.gpu && leg->dst.file == p->dst.space.file &&
            leg->src.file == p->src.space.file) {
            *index = (uint16_t)i;
            return FERRY_OK;
        }
    }
    if (plan->leg_count > UINT16_MAX)
        return ferry_fail(err, FERRY_E_UNSUPPORTED, "the transfer involves too many files");
    FERRY_TRY(FERRY_RESERVE(plan->legs, plan->leg_capacity, plan->leg_count + 1, err));
    ferry_file_retain(p->dst.space.file);
    ferry_file_retain(p->src.space.file);
    plan->legs[plan->leg_count] = (ferry_leg){p->dst.space, p->src.space, route};
    *index = (uint16_t)plan->leg_count++;
    return FERRY_OK;
}

/* Neighbouring allocations do not join: the driver refuses a copy that spans two. */
static bool continues(const ferry_side *side, uint64_t last_end, uint64_t address)
{
    return last_end == address && side->location.allocation != 0 &&
           side->location.allocation == side->last_run_allocation;
}

/* There must be room for it. */
static inline void add_run(ferry_planner *p, uint64_t dst, uint64_t src, uint64_t bytes,
                           uint16_t leg, const char *name)
{
    ferry_plan *plan = &p->plan;
    bool joins = false;
    if (plan->run_count > 0) {
        const ferry_run *last = &plan->runs[plan->run_count - 1];
        const ferry_route route = plan->legs[leg].route;
        p->writes_ascend &= last->dst + last->bytes <= dst;
        joins =
            last->leg == leg &&
            (route == FERRY_ROUTE_DOWNLOAD || continues(&p->dst, last->dst + last->bytes, dst)) &&
            (route == FERRY_ROUTE_UPLOAD || continues(&p->src, last->src + last->bytes, src));
    }
    p->dst.last_run_allocation = p->dst.location.allocation;
    p->src.last_run_allocation = p->src.location.allocation;
    plan->bytes += bytes;
    ferry_run *run = &plan->runs[plan->run_count++];
    ferry_prefetch_ahead(run);
    *run = (ferry_run){dst, src, bytes, {name}, (uint32_t)p->pairs_added, leg, joins};
}

static ferry_status add_runs(ferry_planner *p, ferry_walk *walk, const char *name, ferry_error *err)
{
    ferry_plan *plan = &p->plan;
    p->strided_runs += walk->run_count - 1;
    if (p->strided_runs > MAX_STRIDED_RUNS)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "its strides cut it into %" PRIu64 " runs of %" PRIu64
                          " bytes, and a transfer may have %d such runs",
                          walk->run_count, walk->run_bytes, MAX_STRIDED_RUNS);
    FERRY_TRY(FERRY_RESERVE(plan->runs, plan->run_capacity, p->pair_count + p->strided_runs, err));

    uint16_t leg = 0;
    FERRY_TRY(find_leg(p, choose_route(p, walk), &leg, err));
    for (uint64_t i = 0; i < walk->run_count; i++, ferry_walk_next(walk)) {
        const uint64_t dst = p->dst.extent.first + (uint64_t)walk->dst_offset;
        const uint64_t src = p->src.extent.first + (uint64_t)walk->src_offset;
        if (dst != src || !ferry_space_is_same(&p->dst.space, &p->src.space) ||
            (p->most_shift.dst | p->most_shift.src) != 0)
            add_run(p, dst, src, walk->run_bytes, leg, name);
    }
    /* A pair has at most 2^60 bytes, so the sum cannot wrap before this sees it. */
    if (plan->bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "the transfer's total size overflows");
    return FERRY_OK;
}

__attribute__((noinline)) static ferry_status add_anywhere(ferry_planner *p, const ferry_view *dst,
                                                           const ferry_view *src, uint64_t bytes,
                                                           const char *name, ferry_error *err)
{
    FERRY_TRY(find_side(p, &p->src, src, bytes, err));
    FERRY_TRY(find_side(p, &p->dst, dst, bytes, err));
    const size_t runs_before = p->plan.run_count;
    ferry_walk walk;
    ferry_walk_begin(&walk, dst, src, bytes);
    FERRY_TRY(add_runs(p, &walk, name, err));
    p->last_was_rough = is_rough(p, bytes) && p->plan.run_count > runs_before;
    return FERRY_OK;
}

/* The address of a dense view that lies where the side's last one did, or else 0. */
static uint64_t address_beside(const ferry_side *side, const ferry_view *view, uint64_t bytes)
{
    const uint64_t address = (uintptr_t)view->data + view->offset;
    const bool is_plain = view->strides == NULL && view->file == NULL && view->data != NULL &&
                          address >= view->offset;
    return is_plain && address >= side->location.begin && address < side->location.end &&
                   bytes <= side->location.end - address
               ? address
               : 0;
}

static ferry_status add_pair(ferry_planner *p, const ferry_view *dst, const ferry_view *src,
                             const char *name, ferry_error *err)
{
    uint64_t bytes = 0;
    FERRY_TRY(ferry_views_match(dst, src, &bytes, err));
    if (bytes == 0)
        return FERRY_OK;

    /* Most of a long list is small dense tensors next to each other, which all take one leg. */
    const uint64_t to = address_beside(&p->dst, dst, bytes);
    const uint64_t from = address_beside(&p->src, src, bytes);
    if (!p->last_was_rough || bytes >= SMALL_BYTES || to == 0 || from == 0 || to == from)
        return add_anywhere(p, dst, src, bytes, name, err);
    add_run(p, to, from, bytes, p->plan.runs[p->plan.run_count - 1].leg, name);
    return FERRY_OK;
}

typedef struct label {
    char text[320];
} label;

__attribute__((cold)) static label label_of(const char *name, size_t index)
{
    label made;
    if (name != NULL)
        snprintf(made.text, sizeof(made.text), "tensor \"%.300s\"", name);
    else
        snprintf(made.text, sizeof(made.text), "tensor %zu", index);
    return made;
}

__attribute__((flatten)) ferry_status ferry_planner_add(ferry_planner *planner,
                                                        const ferry_view *dst,
                                                        const ferry_view *src, const char *name,
                                                        ferry_error *err)
{
    const ferry_status status = add_pair(planner, dst, src, name, err);
    if (status != FERRY_OK && (planner->pair_count > 1 || name != NULL))
        ferry_error_prefix(err, "%s", label_of(name, planner->pairs_added).text);
    planner->pairs_added++;
    return status;
}

ferry_status ferry_planner_end(const ferry_planner *planner, ferry_error *err)
{
    const ferry_plan *plan = &planner->plan;
    if (plan->run_count == 0 || (plan->leg_count == 1 && planner->writes_ascend &&
                                 !ferry_space_is_same(&plan->legs->dst, &plan->legs->src)))
        return FERRY_OK;

    ferry_overlap found;
    FERRY_TRY(ferry_find_overlap(plan, planner->most_shift, &found, err));
    if (found.writer == NULL)
        return FERRY_OK;
    const label writer = label_of(found.writer->name, found.writer->pair);
    if (found.writer->pair == found.other->pair)
        return ferry_fail(err, FERRY_E_INVALID, "%s: the destination overlaps %s", writer.text,
                          found.other_reads ? "the source" : "itself");
    return ferry_fail(err, FERRY_E_INVALID, "%s: the destination overlaps the %s of %s",
                      writer.text, found.other_reads ? "source" : "destination",
                      label_of(found.other->name, found.other->pair).text);
}

void ferry_plan_free(ferry_plan *plan)
{
    close_files(plan);
    ferry_free(plan->legs);
    ferry_free(plan->runs);
    ferry_free(plan->chunks);
    ferry_free(plan->workspace);
    *plan = (ferry_plan){0};
}
