#include "plan/planner.h"

#include <stdio.h>
#include <string.h>

#include "plan/decoded_file.h"
#include "plan/joined_file.h"
#include "plan/overlap.h"
#include "plan/runs.h"
#include "plan/strided.h"
#include "tensor/form.h"

void ferry_planner_begin(ferry_planner *planner, size_t pair_count, const ferry_topology *topology)
{
    memset(planner, 0, offsetof(ferry_planner, locator));
    planner->pair_count = pair_count;
    planner->writes_ascend = true;
    planner->plan.may_straddle = pair_count > FERRY_FEW_RUNS; /* cached lookups cannot tell */
    ferry_locator_init(&planner->locator, topology);
}

void ferry_planner_recycle(ferry_planner *planner, ferry_plan *spent)
{
    ferry_plan_clear(spent);
    spent->may_straddle = planner->plan.may_straddle;
    planner->plan = *spent;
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
        return ferry_fail(
            err, FERRY_E_INVALID,
            "%s was not opened for writing, so it cannot be a destination: see ferry_file_options",
            file->path);
    return FERRY_OK;
}

static bool may_use_cached(const ferry_planner *p, uint64_t bytes)
{
    return p->pair_count > FERRY_FEW_RUNS && bytes < FERRY_SMALL_BYTES && !p->is_exact;
}

static ferry_status find_in_memory(ferry_planner *p, ferry_side *side, bool use_cached,
                                   ferry_error *err)
{
    FERRY_TRY(ferry_locator_find(&p->locator, &side->extent, use_cached, &side->location, err));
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
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "a plan cannot add an offset to a file: leave that side's largest offset 0");
    if (__builtin_add_overflow(extent->end, most_shift, &extent->end))
        return ferry_fail(err, FERRY_E_INVALID,
                          "the largest offset runs past the end of memory: check max_dst_offset "
                          "and max_src_offset");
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
                                    : find_in_memory(p, side, may_use_cached(p, bytes), err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "%s", is_dst ? "destination" : "source");
    return status;
}

static ferry_pair_visitor add_piece;

__attribute__((noinline)) static ferry_status add_anywhere(ferry_planner *p, const ferry_view *dst,
                                                           const ferry_view *src,
                                                           const ferry_scaling *given,
                                                           ferry_error *err)
{
    ferry_pair_bytes bytes;
    FERRY_TRY(ferry_views_match(dst, src, &bytes, err));
    ferry_scaling scaling = {0};
    if (given != NULL)
        FERRY_TRY(ferry_scaling_read(&scaling, given, dst, src, err));
    if (bytes.src == 0)
        return FERRY_OK;
    FERRY_TRY(find_side(p, &p->src, src, bytes.src, err));
    FERRY_TRY(find_side(p, &p->dst, dst, bytes.dst, err));
    ferry_joined_part part;
    if (given == NULL && ferry_file_is_joined(src->file) && ferry_joined_find_part(dst, src, &part))
        return ferry_joined_split(&part, dst, add_piece, p, err);
    p->last_used_cached = false;
    if (given != NULL || !ferry_views_are_alike(dst, src) || ferry_file_is_decoded(src->file))
        return ferry_plan_strided_pair(p, dst, src, &scaling, err);

    const size_t runs_before = p->plan.run_count;
    FERRY_TRY(ferry_route_bytes(p, bytes.src, err));
    p->last_used_cached = may_use_cached(p, bytes.src) && p->plan.run_count > runs_before;
    return ferry_planner_check_total(p, err);
}

static ferry_status add_piece(void *planner, const ferry_view *dst, const ferry_view *src,
                              ferry_error *err)
{
    return add_anywhere(planner, dst, src, NULL, err);
}

/* The address of a dense view if the side's last location covers it too, or else 0. */
static uint64_t address_beside(const ferry_side *side, const ferry_view *view, uint64_t bytes)
{
    const uint64_t address = (uintptr_t)view->data + view->offset;
    const bool is_plain = view->file == NULL && view->data != NULL && address >= view->offset;
    return is_plain && address >= side->location.begin && address < side->location.end &&
                   bytes <= side->location.end - address
               ? address
               : 0;
}

/* Most of a long list is small dense tensors next to each other, which all take one group. */
static bool add_beside_last(ferry_planner *p, const ferry_view *dst, const ferry_view *src)
{
    ferry_pair_bytes bytes;
    if (!p->last_used_cached || !ferry_views_are_alike(dst, src) ||
        ferry_views_match(dst, src, &bytes, NULL) != FERRY_OK || bytes.src == 0 ||
        bytes.src >= FERRY_SMALL_BYTES)
        return false;
    const uint64_t to = address_beside(&p->dst, dst, bytes.src);
    const uint64_t from = address_beside(&p->src, src, bytes.src);
    if (to == 0 || from == 0 || to == from)
        return false;
    ferry_add_run(p, to, from, bytes.src, p->plan.runs[p->plan.run_count - 1].group);
    return true;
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

static ferry_status end_pair(ferry_planner *p, ferry_status status, ferry_error *err)
{
    if (status != FERRY_OK && (p->pair_count > 1 || p->name != NULL))
        ferry_error_prefix(err, "%s", label_of(p->name, p->pairs_added).text);
    p->pairs_added++;
    return status;
}

__attribute__((flatten)) ferry_status
ferry_planner_add(ferry_planner *planner, const ferry_view *dst, const ferry_view *src,
                  const ferry_scaling *scaling, const char *name, ferry_error *err)
{
    planner->name = name;
    const ferry_status status = scaling == NULL && add_beside_last(planner, dst, src)
                                    ? FERRY_OK
                                    : add_anywhere(planner, dst, src, scaling, err);
    return end_pair(planner, status, err);
}

static ferry_status add_view(ferry_planner *p, const ferry_view *view, bool is_written,
                             ferry_error *err)
{
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(view, &bytes, err));
    if (bytes == 0)
        return FERRY_OK;
    FERRY_TRY(find_side(p, is_written ? &p->dst : &p->src, view, bytes, err));
    return is_written ? ferry_plan_written_view(p, view, err) : FERRY_OK;
}

ferry_status ferry_planner_add_view(ferry_planner *planner, const ferry_view *view, bool is_written,
                                    const char *name, ferry_error *err)
{
    planner->name = name;
    return end_pair(planner, add_view(planner, view, is_written, err), err);
}

ferry_status ferry_planner_end(const ferry_planner *planner, ferry_error *err)
{
    const ferry_plan *plan = &planner->plan;
    if (plan->group_count == 0 || (plan->group_count == 1 && planner->writes_ascend &&
                                   !ferry_space_is_same(&plan->groups->dst, &plan->groups->src)))
        return FERRY_OK;

    ferry_conflict found;
    FERRY_TRY(ferry_find_conflict(plan, planner->most_shift, &found, err));
    if (found.overlap == FERRY_DISJOINT)
        return FERRY_OK;
    const bool is_sure = found.overlap == FERRY_OVERLAPS;
    const ferry_status status = is_sure ? FERRY_E_INVALID : FERRY_E_UNSUPPORTED;
    const char *verb = is_sure ? "overlaps" : "has strides too intricate to tell it apart from";
    const label writer = label_of(found.writer.name, found.writer.pair);
    if (found.writer.pair == found.other.pair)
        return ferry_fail(err, status, "%s: the destination %s %s", writer.text, verb,
                          found.other_reads ? "the source" : "itself");
    return ferry_fail(err, status, "%s: the destination %s the %s of %s", writer.text, verb,
                      found.other_reads ? "source" : "destination",
                      label_of(found.other.name, found.other.pair).text);
}

ferry_status ferry_planner_add_all(ferry_planner *planner, const ferry_pair *pairs,
                                   ferry_error *err)
{
    if (planner->pair_count > INT32_MAX)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%zu tensors are too many for one transfer: split the list",
                          planner->pair_count);
    if (planner->pair_count > 0)
        FERRY_REQUIRE(pairs, err);
    for (size_t i = 0; i < planner->pair_count; i++) {
        ferry_prefetch_ahead(&pairs[i].dst);
        ferry_prefetch_ahead(&pairs[i].src);
        FERRY_TRY(ferry_planner_add(planner, &pairs[i].dst, &pairs[i].src, pairs[i].scaling,
                                    pairs[i].name, err));
    }
    return ferry_planner_end(planner, err);
}

ferry_status ferry_plan_pairs(ferry_plan *plan, const ferry_pair *pairs, size_t count,
                              const ferry_topology *topology, ferry_error *err)
{
    ferry_planner planner;
    ferry_planner_begin(&planner, count, topology);
    const ferry_status status = ferry_planner_add_all(&planner, pairs, err);
    *plan = planner.plan;
    if (status != FERRY_OK)
        ferry_plan_free(plan);
    return status;
}

ferry_status ferry_pair_of_bytes(ferry_pair *pair, int64_t *size, void *dst, const void *src,
                                 size_t bytes, ferry_error *err)
{
    if (bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "%zu bytes is too large a copy", bytes);
    *size = (int64_t)bytes;
    *pair = (ferry_pair){.dst = {.data = dst, .shape = size, .rank = 1},
                         .src = {.data = (void *)src, .shape = size, .rank = 1}};
    return FERRY_OK;
}
