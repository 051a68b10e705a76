/* From runs to chunks. */
#include "plan/plan.h"

#include <string.h>

#include "backend/backend.h"
#include "base/alloc.h"
#include "base/sort.h"
#include "plan/conversion.h"
#include "plan/decode_runs.h"

enum {
    /* The link moves this much in the time that one more chunk costs. */
    CHUNK_OVERHEAD_BYTES = 256 << 10,
    SMALLEST_CHUNK_BYTES = 128 << 10,
    PACKING_ALIGNMENT = 128,
    /* Leaving a gap this small in a slot is cheaper than a chunk more. */
    LARGEST_GAP = 64 << 10,
    /* The scheduler does nothing else while it launches a chunk's kernels. */
    MOST_KERNELS = 64,
    /* A chunk that decodes is then short of full by at most this part. */
    FEWEST_GRANULES = 16,
};

/*
 * The link idles while the first chunk is packed, and a little between any two. Those losses add up
 * to the least when a chunk is the geometric mean of the total and one chunk's overhead.
 */
static uint64_t chunk_bytes(const ferry_route_row *route, uint64_t total, uint64_t slot_bytes)
{
    const uint64_t most =
        ferry_min(route->most_chunk_bytes, route->fits_slot ? slot_bytes : UINT64_MAX);
    const unsigned log2 = (ferry_log2(total) + ferry_log2(CHUNK_OVERHEAD_BYTES)) / 2;
    return route->scales_chunks ? ferry_clamp(UINT64_C(1) << log2, SMALLEST_CHUNK_BYTES, most)
                                : most;
}

/* Orders the groups so that those of one GPU are together. */
static uint64_t group_key_of(const ferry_plan *plan, const ferry_run *run)
{
    const ferry_device *gpu = ferry_group_gpu(&plan->groups[run->group]);
    return (gpu != NULL ? (uint64_t)gpu->index + 1 : 0) << 16 | run->group;
}

static uint64_t file_offset_of(const ferry_plan *plan, const ferry_run *run)
{
    return plan->groups[run->group].src.file != NULL ? run->src : 0;
}

/* The workspace holds a copy of the runs, and two keys for each. */
static void sort_runs(ferry_plan *plan, uint64_t (*key_of)(const ferry_plan *, const ferry_run *))
{
    const size_t count = plan->run_count;
    ferry_run *unsorted = memcpy(plan->workspace, plan->runs, count * sizeof(ferry_run));
    ferry_keyed *order = (ferry_keyed *)(unsorted + count);
    for (size_t i = 0; i < count; i++)
        order[i] = (ferry_keyed){.key = key_of(plan, &unsorted[i]), .index = i};
    ferry_sort(order, order + count, count);
    for (size_t i = 0; i < count; i++) {
        plan->runs[i] = unsorted[order[i].index];
        plan->runs[i].joins &= i > 0 && order[i - 1].index + 1 == order[i].index;
    }
}

/* Brings each group's runs together, and those that read a file into the file's order. */
static ferry_status group_runs(ferry_plan *plan, ferry_error *err)
{
    if (plan->group_count == 1 && plan->groups->src.file == NULL)
        return FERRY_OK;
    bool is_grouped = true;
    for (size_t i = 1; i < plan->run_count && is_grouped; i++) {
        const ferry_run *a = &plan->runs[i - 1];
        const ferry_run *b = &plan->runs[i];
        is_grouped = a->group == b->group ? file_offset_of(plan, a) <= file_offset_of(plan, b)
                                          : group_key_of(plan, a) < group_key_of(plan, b);
    }
    if (is_grouped)
        return FERRY_OK;

    const size_t needed = plan->run_count * (sizeof(ferry_run) + 2 * sizeof(ferry_keyed));
    FERRY_TRY(FERRY_RESERVE(plan->workspace, plan->workspace_capacity, needed, err));
    sort_runs(plan, file_offset_of);
    sort_runs(plan, group_key_of);
    if (!plan->is_recycled) {
        ferry_free(plan->workspace);
        plan->workspace = NULL;
        plan->workspace_capacity = 0;
    }
    return FERRY_OK;
}

/* Runs keep a file's spacing, so that one read fills a slot. Other runs are packed side by side. */
static uint64_t position_for(const ferry_run *run, const ferry_route_group *group,
                             const ferry_chunk *open)
{
    if (group->src.file != NULL && !ferry_group_converts(group))
        return run->src;
    if (open == NULL)
        return 0;
    return run->joins ? open->end : ferry_align_up(open->end, PACKING_ALIGNMENT);
}

static bool can_take(const ferry_chunk *chunk, uint64_t position, uint64_t limit)
{
    return chunk != NULL && chunk->run_count < FERRY_CHUNK_MAX_RUNS && position >= chunk->end &&
           position - chunk->end <= LARGEST_GAP && position < chunk->origin + limit;
}

typedef struct cutter {
    ferry_plan *plan;
    ferry_chunk *open; /* NULL at the start of a group */
    uint64_t limit;    /* the most bytes in one of the group's chunks */
} cutter;

static ferry_status open_chunk(cutter *c, const ferry_run *run, uint64_t origin, uint64_t begin,
                               ferry_error *err)
{
    ferry_plan *plan = c->plan;
    const size_t expected = plan->chunk_count + 1 + (run->position + run->bytes - begin) / c->limit;
    FERRY_TRY(FERRY_RESERVE(plan->chunks, plan->chunk_capacity, expected, err));
    c->open = &plan->chunks[plan->chunk_count++];
    *c->open = (ferry_chunk){.runs = run, .origin = origin, .begin = begin};
    return FERRY_OK;
}

static void extend(ferry_chunk *chunk, uint64_t begin, uint64_t end)
{
    chunk->run_count++;
    chunk->end = end;
    chunk->bytes += end - begin;
}

static ferry_status cut_bytes(cutter *c, const ferry_run *run, ferry_error *err)
{
    const uint64_t run_end = run->position + run->bytes;
    for (uint64_t at = run->position; at < run_end; at = c->open->end) {
        if (!can_take(c->open, at, c->limit))
            FERRY_TRY(open_chunk(c, run, ferry_align_down(at, FERRY_DIRECT_ALIGNMENT), at, err));
        extend(c->open, at, ferry_min(run_end, c->open->origin + c->limit));
    }
    return FERRY_OK;
}

/* A conversion that does not fit starts a new chunk, and is cut at whole granules of its box. */
static ferry_status cut_conversion(cutter *c, const ferry_run *run, const ferry_route_group *group,
                                   ferry_error *err)
{
    const uint64_t run_end = run->position + run->bytes;
    if (can_take(c->open, run->position, c->limit) && run_end <= c->open->origin + c->limit &&
        (c->open->run_count < MOST_KERNELS || !ferry_group_converts_on_gpu(group))) {
        extend(c->open, run->position, run_end);
        return FERRY_OK;
    }
    ferry_conversion conversion;
    ferry_conversion_load(&conversion, c->plan, run, (ferry_shift){0});
    const uint64_t granule = ferry_conversion_granule(&conversion, c->limit);
    for (uint64_t at = run->position; at < run_end; at = c->open->end) {
        FERRY_TRY(open_chunk(c, run, at, at, err));
        extend(c->open, at, run_end - at <= c->limit ? run_end : at + c->limit / granule * granule);
    }
    return FERRY_OK;
}

/* A run that decodes fills what is left of the open chunk, since short chunks leave the link idle.
 */
static ferry_status cut_decoding(cutter *c, const ferry_run *run, ferry_error *err)
{
    const uint64_t run_end = run->position + run->bytes;
    const uint64_t granule = ferry_decode_run_granule(c->plan, run, c->limit / FEWEST_GRANULES);
    for (uint64_t at = run->position; at < run_end; at = c->open->end) {
        if (!can_take(c->open, at, c->limit) || c->open->run_count >= MOST_KERNELS ||
            ferry_min(at + granule, run_end) > c->open->origin + c->limit)
            FERRY_TRY(open_chunk(c, run, at, at, err));
        const uint64_t room = c->open->origin + c->limit - at;
        extend(c->open, at, run_end - at <= room ? run_end : at + room / granule * granule);
    }
    return FERRY_OK;
}

ferry_status ferry_plan_cut(ferry_plan *plan, uint64_t slot_bytes, ferry_error *err)
{
    FERRY_TRY(group_runs(plan, err));
    plan->slot_bytes = 0;
    plan->chunk_count = 0;
    cutter c = {.plan = plan};
    for (size_t i = 0; i < plan->run_count; i++) {
        ferry_run *run = &plan->runs[i];
        const ferry_route_group *group = &plan->groups[run->group];
        if (i == 0 || run[-1].group != run->group)
            c = (cutter){.plan = plan, .limit = chunk_bytes(group->route, plan->bytes, slot_bytes)};
        run->position = position_for(run, group, c.open);
        FERRY_TRY(group->decoded != NULL        ? cut_decoding(&c, run, err)
                  : ferry_group_converts(group) ? cut_conversion(&c, run, group, err)
                                                : cut_bytes(&c, run, err));
    }
    plan->slot_bytes = slot_bytes;
    return FERRY_OK;
}
