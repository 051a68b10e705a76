#include "direct/on_stream.h"

#include <string.h>

#include "base/trace.h"
#include "direct/copy.h"
#include "engine/counters.h"
#include "kernels/convert.h"
#include "memory/upload_ring.h"
#include "plan/conversion.h"
#include "plan/overlap.h"
#include "plan/planner.h"
#include "tensor/view.h"

enum {
    SMALLEST_PAGE = 4096,
    LEGACY_STREAM = 1, /* cudaStreamLegacy, another handle for the default stream */
    /* Half of the ring, so that one list can be filled while another is on its way. */
    LARGEST_FOR_RING = 4 << 20,
    /* Past this, the engine's threads are quicker than the caller, if they can start at once. */
    LARGEST_ON_IDLE_STREAM = 512 << 10,
    /* Suits every dtype, and the widest loads of the kernel that empties the ring. */
    PIECE_ALIGNMENT = 16,
};

/* ---- Planning ---- */

/* A plan that needs the buffers is not queued, so planning must not allocate them. */
static bool assume_convert_buffers(ferry_device *gpu, bool from_gpu)
{
    (void)gpu;
    (void)from_gpu;
    return true;
}

static const ferry_topology topology = {.find_region = ferry_find_region,
                                        .gpu = ferry_gpu,
                                        .are_peers = ferry_are_peers,
                                        .has_kernels = ferry_has_kernels,
                                        .has_convert_buffers = assume_convert_buffers};

/* Whether the run is a DMA or a kernel. Any other run of a queued plan goes through the ring. */
static bool is_direct(const ferry_plan *plan, const ferry_run *run)
{
    return plan->groups[run->group].route->direct == FERRY_ALWAYS_DIRECT;
}

/* The planner asks only about a source's first byte, but a caller may have pinned just its end. */
static bool is_any_pinned(const ferry_side *side)
{
    const uint64_t last = side->extent.end - 1;
    ferry_region region;
    return side->location.pinned_by != NULL ||
           (last / SMALLEST_PAGE != side->extent.begin / SMALLEST_PAGE &&
            (ferry_find_region(last, &region, NULL) != FERRY_OK ||
             region.place == FERRY_PLACE_PINNED));
}

/* Whether the runs of the last pair, from `first` on, can be queued. Adds to `*ring_bytes`. */
static bool can_queue_pair(const ferry_planner *p, size_t first, uint64_t *ring_bytes)
{
    const ferry_plan *plan = &p->plan;
    for (size_t i = first; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        if (is_direct(plan, run))
            continue;
        /* The stream's earlier work may write a pinned source, so the host cannot read it now. */
        const ferry_route_group *group = &plan->groups[run->group];
        if (group->route->counted_as != FERRY_ROUTE_UPLOAD || group->converts_dst ||
            (i == first && is_any_pinned(&p->src) && FERRY_WAITS(pinned_source_for_stream)))
            return false;
        *ring_bytes += run->bytes;
    }
    return *ring_bytes <= LARGEST_FOR_RING && (plan->gpus & (plan->gpus - 1)) == 0;
}

/* Stops at the first pair that cannot be queued. */
static ferry_status plan_pairs(ferry_planner *p, const ferry_pair *pairs, size_t count,
                               bool *can_queue, ferry_error *err)
{
    uint64_t ring_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const ferry_pair *pair = &pairs[i];
        if (pair->dst.file != NULL || pair->src.file != NULL)
            return FERRY_OK;
        const size_t first = p->plan.run_count;
        FERRY_TRY(ferry_planner_add(p, &pair->dst, &pair->src, pair->scaling, pair->name, err));
        if (!can_queue_pair(p, first, &ring_bytes))
            return FERRY_OK;
    }
    *can_queue = true;
    return ferry_planner_end(p, err);
}

/* Frameworks give strides even to dense tensors. */
static void drop_needless_strides(ferry_view *view)
{
    uint64_t bytes = 0;
    if (view->strides != NULL && view->layout == NULL &&
        ferry_view_bytes(view, &bytes, NULL) == FERRY_OK && ferry_view_is_dense(view))
        view->strides = NULL;
}

/*
 * Copies a short list to `plain`, if its plan will have no more than one run and one group for each
 * pair, and nothing else.
 */
static bool make_plain(ferry_pair *plain, const ferry_pair *pairs, size_t count)
{
    if (count > FERRY_SHORT_LIST)
        return false;
    for (size_t i = 0; i < count; i++) {
        plain[i] = pairs[i];
        drop_needless_strides(&plain[i].dst);
        drop_needless_strides(&plain[i].src);
        if (plain[i].scaling != NULL || !ferry_views_are_alike(&plain[i].dst, &plain[i].src))
            return false;
    }
    return true;
}

/* ---- Through the ring ---- */

/* Runs that lie end to end in the ring and on the GPU, so that one DMA can move them. */
typedef struct piece {
    size_t first; /* the runs' indexes */
    size_t end;
    uint64_t offset; /* in the lease */
    uint64_t bytes;
} piece;

/* Steps from a zeroed piece through all of them. Returns false after the last. */
static bool next_piece(const ferry_plan *plan, piece *p)
{
    size_t at = p->end;
    while (at < plan->run_count && is_direct(plan, &plan->runs[at]))
        at++;
    if (at == plan->run_count)
        return false;
    *p = (piece){.first = at, .offset = ferry_align_up(p->offset + p->bytes, PIECE_ALIGNMENT)};
    const bool converts = ferry_group_converts(&plan->groups[plan->runs[at].group]);
    do
        p->bytes += plan->runs[at++].bytes;
    while (at < plan->run_count && plan->runs[at].joins && !converts);
    p->end = at;
    return true;
}

/* A lease holds the pieces, and then the table of the kernel that moves them, if one does. */
typedef struct ring_use {
    uint64_t bytes; /* of the pieces, without the gaps between them */
    uint64_t table_offset;
    size_t move_count; /* 0 if DMAs move the pieces */
} ring_use;

static uint64_t lease_bytes(const ring_use *use)
{
    return use->table_offset + use->move_count * sizeof(ferry_move);
}

static ring_use measure_pieces(const ferry_plan *plan, const ferry_device *gpu)
{
    ring_use use = {0};
    size_t pieces = 0;
    for (piece p = {0}; next_piece(plan, &p); pieces++) {
        use.bytes += p.bytes;
        use.table_offset = ferry_align_up(p.offset + p.bytes, sizeof(ferry_move));
        use.move_count += ferry_align_up(p.bytes, FERRY_MOVE_MAX_BYTES) / FERRY_MOVE_MAX_BYTES;
    }
    /* Launching a kernel takes about as long as starting one DMA. */
    if (pieces == 1 || !gpu->can_move)
        use.move_count = 0;
    return use;
}

static void convert_into(char *memory, const ferry_plan *plan, const ferry_run *run)
{
    ferry_conversion conversion;
    ferry_conversion_load(&conversion, plan, run, (ferry_shift){0});
    ferry_parts parts = {.conversion = &conversion,
                         .half = FERRY_SRC_TO_SLOT,
                         .slot = (uintptr_t)memory,
                         .end = ferry_box_elements(&conversion.box)};
    for (ferry_box part; ferry_parts_next(&parts, &part);)
        ferry_host_convert(ferry_isa_best(), FERRY_STORE_CACHED, &part);
}

static void fill_piece(char *memory, const ferry_plan *plan, const piece *p)
{
    for (const ferry_run *run = plan->runs + p->first; run < plan->runs + p->end; run++) {
        if (ferry_group_converts(&plan->groups[run->group]))
            convert_into(memory, plan, run);
        else
            memcpy(memory, ferry_pointer(run->src), run->bytes);
        memory += run->bytes;
    }
}

static ferry_status queue_pieces(const ferry_plan *plan, const ring_use *use,
                                 const ferry_ring_lease *lease, ferry_error *err)
{
    ferry_device *gpu = lease->gpu;
    ferry_move *const table = (ferry_move *)(void *)(lease->memory + use->table_offset);
    ferry_move *move = table;
    for (piece p = {0}; next_piece(plan, &p);) {
        fill_piece(lease->memory + p.offset, plan, &p);
        const uint64_t dst = plan->runs[p.first].dst;
        const uint64_t src = (uintptr_t)lease->memory + p.offset;
        if (use->move_count == 0)
            FERRY_TRY(gpu->backend->copy(gpu, lease->stream, dst, src, p.bytes, err));
        for (uint64_t at = 0; use->move_count > 0 && at < p.bytes; at += FERRY_MOVE_MAX_BYTES)
            *move++ = (ferry_move){.dst = dst + at,
                                   .src = src + at,
                                   .bytes = ferry_min(p.bytes - at, FERRY_MOVE_MAX_BYTES)};
    }
    return use->move_count > 0 ? gpu->backend->move(gpu, lease->stream, table, use->move_count, err)
                               : FERRY_OK;
}

/* Leaves `lease->memory` NULL if the staged executor should take the list. */
static ferry_status lease_ring(ferry_device *gpu, ferry_stream stream, const ring_use *use,
                               ferry_ring_lease *lease, ferry_error *err)
{
    if (use->bytes > LARGEST_ON_IDLE_STREAM) {
        FERRY_TRY(gpu->backend->stream_check(gpu, stream, err));
        if (gpu->backend->stream_is_idle(gpu, stream))
            return FERRY_OK;
    }
    return ferry_ring_acquire(gpu, stream, lease_bytes(use), lease, err);
}

/* ---- Queueing ---- */

static ferry_status queue_direct_runs(const ferry_plan *plan, ferry_device *gpu,
                                      ferry_stream stream, ferry_error *err)
{
    ferry_plan part = *plan;
    for (size_t at = 0; at < plan->run_count; at++) {
        const size_t first = at;
        while (at < plan->run_count && is_direct(plan, &plan->runs[at]))
            at++;
        part.runs = plan->runs + first;
        part.run_count = at - first;
        FERRY_TRY(ferry_direct_queue_runs(&(ferry_work){.plan = &part}, gpu, stream, err));
    }
    return FERRY_OK;
}

/* After a failure, nothing that was queued is still in flight. `lease` may have no memory. */
static ferry_status queue_all(const ferry_plan *plan, const ring_use *use,
                              const ferry_ring_lease *lease, ferry_error *err)
{
    ferry_device *gpu = lease->gpu;
    ferry_status status = FERRY_OK;
    if (lease->memory != NULL) {
        status = queue_pieces(plan, use, lease, err);
        const ferry_status released = ferry_ring_release(lease, status == FERRY_OK ? err : NULL);
        status = status != FERRY_OK ? status : released;
    }
    if (status == FERRY_OK && use->bytes < plan->bytes)
        status = queue_direct_runs(plan, gpu, lease->stream, err);
    if (status != FERRY_OK)
        (void)gpu->backend->stream_sync(gpu, lease->stream, NULL);
    return status;
}

static void count_bytes(const ferry_plan *plan, const ring_use *use)
{
    const uint64_t direct_routes = plan->routes & ~(UINT64_C(1) << FERRY_ROUTE_UPLOAD);
    if (use->bytes > 0)
        ferry_count_bytes(FERRY_ROUTE_UPLOAD, false, use->bytes);
    if (use->bytes < plan->bytes)
        ferry_count_bytes((ferry_route)__builtin_ctzll(direct_routes), false,
                          plan->bytes - use->bytes);
}

/* The driver's way of uploading one small run is quicker than the ring and its event. */
static bool is_inline_upload(const ferry_plan *plan)
{
    return plan->run_count == 1 && plan->bytes <= FERRY_MOST_INLINE_BYTES &&
           !is_direct(plan, plan->runs) && !ferry_group_converts(plan->groups);
}

static ferry_status queue_plan(const ferry_plan *plan, ferry_stream stream, bool *is_queued,
                               ferry_error *err)
{
    uint64_t gpus = plan->gpus;
    ferry_device *gpu = ferry_take_gpu(&gpus);
    ferry_device *owner = NULL;
    FERRY_TRY(ferry_device_open(gpu, err));
    FERRY_TRY(ferry_stream_device(stream, &owner, err));
    if (owner != NULL && owner != gpu)
        return FERRY_OK;

    const ring_use use = measure_pieces(plan, gpu);
    const bool is_inline = is_inline_upload(plan);
    ferry_ring_lease lease = {.gpu = gpu, .stream = stream};
    if (use.bytes > 0) {
        const ferry_status status = is_inline ? gpu->backend->stream_check(gpu, stream, err)
                                              : lease_ring(gpu, stream, &use, &lease, err);
        if (status == FERRY_E_UNSUPPORTED)
            ferry_error_prefix(err, "a source is pageable");
        if (status != FERRY_OK || (lease.memory == NULL && !is_inline))
            return status;
    } else if (stream == NULL || (uintptr_t)stream == LEGACY_STREAM) {
        /* The default stream is never captured, and work on it could break another's capture. */
        FERRY_TRY(gpu->backend->stream_check(gpu, stream, err));
    }
    const ferry_trace_span span = ferry_trace_begin(ferry_routes_label(plan->routes), plan->bytes);
    const ferry_status status = is_inline ? gpu->backend->copy(gpu, stream, plan->runs->dst,
                                                               plan->runs->src, plan->bytes, err)
                                          : queue_all(plan, &use, &lease, err);
    ferry_trace_end(span);
    *is_queued = status == FERRY_OK;
    if (*is_queued)
        count_bytes(plan, &use);
    return status;
}

ferry_status ferry_queue_on_stream(const ferry_pair *pairs, size_t count, ferry_stream stream,
                                   bool *is_queued, ferry_error *err)
{
    ferry_planner planner;
    ferry_planner_begin(&planner, count, &topology);
    planner.is_exact = true; /* a pinned source must never be taken for a pageable one */
    planner.prefers_dmas = true;

    ferry_plan *plan = &planner.plan;
    ferry_pair plain[FERRY_SHORT_LIST];
    ferry_route_group groups[FERRY_SHORT_LIST];
    ferry_run runs[FERRY_SHORT_LIST];
    const bool is_on_stack = make_plain(plain, pairs, count);
    if (is_on_stack) {
        pairs = plain;
        plan->groups = groups;
        plan->runs = runs;
        plan->group_capacity = plan->run_capacity = FERRY_SHORT_LIST;
    }
    bool can_queue = false;
    ferry_status status = plan_pairs(&planner, pairs, count, &can_queue, err);
    *is_queued = can_queue && plan->run_count == 0;
    if (status == FERRY_OK && can_queue && plan->run_count > 0)
        status = queue_plan(plan, stream, is_queued, err);
    if (!is_on_stack)
        ferry_plan_free(plan);
    return status;
}
