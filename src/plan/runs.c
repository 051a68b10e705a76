#include "plan/runs.h"

#include "backend/device.h"
#include "base/alloc.h"
#include "plan/conversion.h"
#include "plan/decoded_file.h"

enum {
    /* Up to here, planning runs one by one costs less than a kernel for this tensor alone. */
    MOST_SHORT_RUNS = 128,
    /* Bounds the plan's own memory. */
    MOST_RUNS = 1 << 22,
    /* Sparing the CPU a pass over pinned memory is worth this many times the bytes on the link. */
    MOST_GROWTH_FOR_DMA = 2,
};

static bool is_same_group(const ferry_route_group *a, const ferry_route_group *b)
{
    return a->route == b->route && a->dst.gpu == b->dst.gpu && a->src.gpu == b->src.gpu &&
           a->dst.file == b->dst.file && a->src.file == b->src.file &&
           a->converts_src == b->converts_src && a->converts_dst == b->converts_dst &&
           a->is_fill == b->is_fill && a->decoded == b->decoded;
}

static unsigned facts_of(const ferry_route_group *g)
{
    return (g->src.gpu != NULL ? FERRY_FROM_GPU : 0U) | (g->dst.gpu != NULL ? FERRY_TO_GPU : 0U) |
           (g->src.gpu != NULL && g->src.gpu == g->dst.gpu ? FERRY_WITHIN_GPU : 0U) |
           (g->src.file != NULL ? FERRY_READS_FILE : 0U) |
           (g->src.file != NULL && ferry_file_is_remote(g->src.file) ? FERRY_REMOTE_FILE : 0U) |
           (g->dst.file != NULL ? FERRY_WRITES_FILE : 0U) |
           (g->decoded != NULL ? FERRY_DECODES : 0U) |
           (ferry_group_converts(g) ? FERRY_CONVERTS : 0U);
}

ferry_status ferry_open_group(ferry_planner *p, ferry_route_group *group, uint64_t run_count,
                              uint16_t *index, ferry_error *err)
{
    ferry_plan *plan = &p->plan;
    group->facts |= facts_of(group);
    group->route = ferry_route_for(group->facts);
    plan->routes |= UINT64_C(1) << group->route->counted_as;
    FERRY_TRY(FERRY_RESERVE(plan->runs, plan->run_capacity,
                            plan->run_count + run_count + (p->pair_count - p->pairs_added - 1),
                            err));
    for (size_t i = plan->group_count; i-- > 0;) {
        if (is_same_group(&plan->groups[i], group)) {
            *index = (uint16_t)i;
            return FERRY_OK;
        }
    }
    if (plan->group_count > UINT16_MAX)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "the transfer involves too many files: split it into several calls");
    FERRY_TRY(FERRY_RESERVE(plan->groups, plan->group_capacity, plan->group_count + 1, err));
    ferry_file_retain(group->dst.file);
    ferry_file_retain(group->src.file);
    ferry_file_retain(group->decoded);
    plan->groups[plan->group_count] = *group;
    *index = (uint16_t)plan->group_count++;
    return FERRY_OK;
}

/* ---- Plain runs ---- */

static bool suits_dma(const ferry_planner *p, uint64_t run_bytes, uint64_t run_count)
{
    ferry_device *to = p->dst.space.gpu;
    ferry_device *from = p->src.space.gpu;
    if (to != NULL && from != NULL && to != from)
        return p->locator.topology->are_peers(to, from);
    const bool is_reachable = to != NULL ? from != NULL || p->src.location.is_pinned
                                         : from != NULL && p->dst.location.is_pinned;
    return is_reachable && (run_bytes >= FERRY_SMALL_BYTES || p->prefers_dmas ||
                            (p->pair_count <= FERRY_FEW_RUNS && run_count <= FERRY_FEW_RUNS));
}

static ferry_route_group group_for_runs(const ferry_planner *p, uint64_t run_bytes,
                                        uint64_t run_count)
{
    return (ferry_route_group){.dst = p->dst.space,
                               .src = p->src.space,
                               .facts = suits_dma(p, run_bytes, run_count) ? FERRY_SUITS_DMA : 0};
}

ferry_status ferry_route_bytes(ferry_planner *p, uint64_t bytes, ferry_error *err)
{
    ferry_route_group group = group_for_runs(p, bytes, 1);
    uint16_t index = 0;
    FERRY_TRY(ferry_open_group(p, &group, 1, &index, err));
    if (p->dst.extent.first != p->src.extent.first || !ferry_planner_stays_in_place(p))
        ferry_add_run(p, p->dst.extent.first, p->src.extent.first, bytes, index);
    return FERRY_OK;
}

/* The number of runs in a box that converts nothing, and the size of each. */
static uint64_t count_runs(const ferry_box *box, uint64_t *run_bytes)
{
    const int64_t row = ferry_box_has_rows(box) ? box->axes->size : 1;
    *run_bytes = (uint64_t)(row * ferry_end_bytes(&box->ends[FERRY_DST]));
    return (uint64_t)(ferry_box_elements(box) / row);
}

static ferry_status add_runs(ferry_planner *p, const ferry_box *box, ferry_error *err)
{
    uint64_t run_bytes = 0;
    const uint64_t run_count = count_runs(box, &run_bytes);
    ferry_route_group group = group_for_runs(p, run_bytes, run_count);
    uint16_t index = 0;
    FERRY_TRY(ferry_open_group(p, &group, run_count, &index, err));
    ferry_cursor at;
    ferry_cursor_begin(&at, box);
    do
        ferry_add_run(p, ferry_cursor_address(&at, box, FERRY_DST),
                      ferry_cursor_address(&at, box, FERRY_SRC), run_bytes, index);
    while (ferry_cursor_next(&at, box, ferry_box_has_rows(box)));
    return FERRY_OK;
}

bool ferry_box_makes_runs(const ferry_planner *p, const ferry_box *box)
{
    if (!ferry_box_is_raw(box))
        return false;
    uint64_t run_bytes = 0;
    const uint64_t run_count = count_runs(box, &run_bytes);
    if (run_count == 1)
        return true;
    const bool stays_on_gpu = p->dst.space.gpu != NULL && p->dst.space.gpu == p->src.space.gpu;
    return p->plan.run_count + run_count <= MOST_RUNS &&
           (run_bytes < FERRY_SMALL_BYTES && !p->prefers_kernels ? run_count <= MOST_SHORT_RUNS
                                                                 : !stays_on_gpu);
}

/* ---- Conversions ---- */

static bool can_convert(const ferry_planner *p, const ferry_route_group *group, ferry_device *gpu)
{
    const ferry_topology *topology = p->locator.topology;
    return gpu == NULL || (topology->has_kernels(gpu) &&
                           (group->dst.gpu == group->src.gpu ||
                            topology->has_convert_buffers(gpu, gpu == group->src.gpu)));
}

/* A GPU that lacks the kernels or the memory for its part of the conversion, or NULL. */
static ferry_device *find_unable_gpu(const ferry_planner *p, const ferry_route_group *group)
{
    if (group->converts_dst && !can_convert(p, group, group->dst.gpu))
        return group->dst.gpu;
    return group->converts_src && !can_convert(p, group, group->src.gpu) ? group->src.gpu : NULL;
}

static void mark_converting_ends(ferry_route_group *group, const ferry_conversion *c)
{
    const bool casts = ferry_box_casts(&c->box);
    group->converts_src = (casts && c->casts_src) || !ferry_box_is_dense(&c->box, FERRY_SRC) ||
                          group->src.file != NULL;
    group->converts_dst = (casts && !c->casts_src) || !ferry_box_is_dense(&c->box, FERRY_DST);
}

/*
 * Shares a conversion between the host and a GPU. By default the host goes through its memory in
 * order, and the narrower dtype crosses the link.
 */
static void share_conversion(const ferry_planner *p, ferry_route_group *group, ferry_conversion *c,
                             bool prefers_host)
{
    const bool is_upload = group->dst.gpu != NULL;
    const ferry_role on_host = is_upload ? FERRY_SRC : FERRY_DST;
    const ferry_role on_gpu = is_upload ? FERRY_DST : FERRY_SRC;
    const int64_t host_bytes = ferry_end_bytes(&c->box.ends[on_host]);
    const int64_t gpu_bytes = ferry_end_bytes(&c->box.ends[on_gpu]);
    const int64_t elements = ferry_box_elements(&c->box);

    /* A small tensor is converted by the host, so that it can share a DMA with others. */
    const bool spares_gpu = prefers_host || elements * gpu_bytes < FERRY_SMALL_BYTES;
    ferry_box_order(&c->box, on_gpu);
    bool host_casts = spares_gpu && ferry_box_is_dense(&c->box, on_gpu);
    if (!host_casts) {
        ferry_box_order(&c->box, on_host);
        host_casts = gpu_bytes < host_bytes;
        if (!spares_gpu && (is_upload ? &p->src : &p->dst)->location.is_pinned &&
            ferry_box_is_dense(&c->box, on_host) && host_bytes <= MOST_GROWTH_FOR_DMA * gpu_bytes) {
            group->facts = FERRY_SUITS_DMA;
            host_casts = false;
        }
    }
    c->casts_src = host_casts == is_upload;
    mark_converting_ends(group, c);
}

static ferry_route_group group_for_conversion(const ferry_planner *p, ferry_conversion *c,
                                              bool prefers_host)
{
    ferry_box *box = &c->box;
    ferry_route_group group = {.dst = p->dst.space, .src = p->src.space, .is_fill = box->is_fill};
    if (box->is_fill)
        group.src = (ferry_space){.gpu = group.dst.gpu};

    if (group.dst.gpu == group.src.gpu) {
        group.converts_src = group.converts_dst = c->casts_src = true;
        if (group.dst.file != NULL || group.src.file != NULL)
            ferry_box_order(box, group.dst.file != NULL ? FERRY_DST : FERRY_SRC);
        else
            ferry_box_order_for_both(box);
    } else if (group.dst.gpu != NULL && group.src.gpu != NULL) {
        c->casts_src =
            ferry_end_bytes(&box->ends[FERRY_DST]) <= ferry_end_bytes(&box->ends[FERRY_SRC]);
        ferry_box_order(box, FERRY_SRC);
        mark_converting_ends(&group, c);
    } else {
        share_conversion(p, &group, c, prefers_host);
    }
    return group;
}

static ferry_status do_without_kernels(ferry_planner *p, const ferry_box *box,
                                       const ferry_device *gpu, ferry_error *err)
{
    uint64_t run_bytes = 0;
    if (ferry_box_is_raw(box) && p->plan.run_count + count_runs(box, &run_bytes) <= MOST_RUNS)
        return add_runs(p, box, err);
    return ferry_fail_for_kernels(gpu, "converting it", err);
}

ferry_status ferry_route_box(ferry_planner *p, const ferry_box *box, ferry_error *err)
{
    if (ferry_box_makes_runs(p, box))
        return add_runs(p, box, err);
    if (p->dst.space.file != NULL && box->ends[FERRY_DST].packed_bits != 0)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "elements cannot be packed into a file: pack them in memory first");

    ferry_conversion c;
    ferry_box_copy(&c.box, box);
    ferry_route_group group = group_for_conversion(p, &c, false);
    if (find_unable_gpu(p, &group) != NULL) {
        ferry_box_copy(&c.box, box);
        group = group_for_conversion(p, &c, true);
        const ferry_device *unable = find_unable_gpu(p, &group);
        if (unable != NULL)
            return do_without_kernels(p, box, unable, err);
    }

    uint16_t index = 0;
    uint32_t record = 0;
    c.affines_record = p->affines_record;
    FERRY_TRY(ferry_open_group(p, &group, 1, &index, err));
    FERRY_TRY(ferry_conversion_store(&p->plan, &c, &record, err));
    ferry_run *run =
        ferry_add_run(p, ferry_box_address(&c.box, FERRY_DST), ferry_box_address(&c.box, FERRY_SRC),
                      (uint64_t)(ferry_box_elements(&c.box) * ferry_conversion_unit(&c)), index);
    run->conversion = record;
    run->joins &= !ferry_group_converts_on_gpu(&group);
    return FERRY_OK;
}

/* ---- Decoding ---- */

static ferry_route_group group_for_decoding(const ferry_planner *p, const ferry_decode_run *run)
{
    return (ferry_route_group){.dst = p->dst.space,
                               .src = {.file = run->tensor->codes.file},
                               .converts_src = true,
                               .converts_dst = true,
                               .decoded = p->src.space.file};
}

bool ferry_box_decodes(const ferry_planner *p, const ferry_box *box, ferry_decode_run *run)
{
    if (!ferry_file_is_decoded(p->src.space.file) ||
        !ferry_decode_run_make(run, p->src.space.file, box))
        return false;
    if (p->dst.space.gpu == NULL)
        return true;
    const ferry_dtype dtype = box->ends[FERRY_DST].dtype;
    const ferry_route_group group = group_for_decoding(p, run);
    return ferry_dtype_is_float(dtype) && ferry_dtype_bits(dtype) > 8 &&
           run->decoding.scheme.elements % FERRY_DECODE_STRIP == 0 &&
           find_unable_gpu(p, &group) == NULL;
}

ferry_status ferry_route_decoding(ferry_planner *p, ferry_decode_run *run, ferry_error *err)
{
    const ferry_scheme *scheme = &run->decoding.scheme;
    const ferry_box *blocks = &run->decoding.blocks;
    const uint64_t src =
        run->tensor->codes.at + (uint64_t)(blocks->offsets[FERRY_SRC] * scheme->code_bytes);
    ferry_route_group group = group_for_decoding(p, run);
    uint16_t index = 0;
    uint32_t record = 0;
    FERRY_TRY(ferry_open_group(p, &group, 1, &index, err));
    FERRY_TRY(ferry_decode_run_store(&p->plan, run, &record, err));
    ferry_run *added =
        ferry_add_run(p, ferry_box_address(blocks, FERRY_DST), src,
                      (uint64_t)(ferry_box_elements(blocks) * ferry_scheme_bytes(scheme)), index);
    added->conversion = record;
    added->joins = false;
    return FERRY_OK;
}
