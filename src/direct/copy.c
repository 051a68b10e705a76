#include "direct/copy.h"

#include <string.h>

#include "direct/direct.h"
#include "engine/gpu_streams.h"
#include "kernels/convert.h"
#include "plan/conversion.h"

enum {
    /* Up to here, the driver's own path for pageable memory is about as quick as staging. */
    LARGEST_FOR_DRIVER = 256 << 10,
    LARGEST_FOR_MEMCPY = 64 << 10,
    /* A copy of this size is over before anyone could follow its progress, or cancel it. */
    LARGEST_BRIEF = 1 << 20,
    /* The driver blocks its caller once a stream's queue is full. */
    MOST_QUEUED_RUNS = 256,
};

/* ---- Choosing ---- */

static bool are_idle(const ferry_streams *streams)
{
    for (size_t i = 0; i < streams->count; i++) {
        ferry_device *gpu = streams->items[i].gpu;
        if (!gpu->backend->stream_is_idle(gpu, streams->items[i].stream))
            return false;
    }
    return true;
}

static bool all_groups_are(const ferry_plan *plan, ferry_direct_use use)
{
    for (const ferry_route_group *g = plan->groups; g < plan->groups + plan->group_count; g++) {
        if (g->route->direct != use || (g->facts & (FERRY_READS_FILE | FERRY_WRITES_FILE)) != 0)
            return false;
    }
    return true;
}

static bool is_small_enough(const ferry_plan *plan)
{
    if (plan->gpus == 0)
        return plan->bytes <= LARGEST_FOR_MEMCPY;
    return plan->bytes <= LARGEST_FOR_DRIVER && plan->run_count == 1 && plan->group_count == 1 &&
           !plan->may_straddle && !ferry_group_converts(plan->groups);
}

bool ferry_direct_accepts(const ferry_plan *plan, const ferry_streams *streams,
                          ferry_wait_style style)
{
    if (plan->gpus != 0 && (__builtin_popcountll(plan->gpus) > 1 || streams->count > 1))
        return false;
    if (!all_groups_are(plan, FERRY_ALWAYS_DIRECT)) {
        /* On a busy stream the driver may read a pageable source too early, or hold up others. */
        return style != FERRY_BY_TICKET && all_groups_are(plan, FERRY_DIRECT_IF_SMALL) &&
               is_small_enough(plan) && are_idle(streams);
    }
    if (style == FERRY_BLOCKING_WITH_PROGRESS)
        return plan->bytes <= LARGEST_BRIEF && are_idle(streams);
    return style == FERRY_BLOCKING || plan->run_count <= MOST_QUEUED_RUNS;
}

/* ---- Copying ---- */

typedef struct copy_call {
    ferry_direct_call call; /* first, so that a pointer to it is one to this */
    const ferry_work *work;
    const ferry_streams *streams;
} copy_call;

static ferry_stream choose_stream(const copy_call *c)
{
    const ferry_plan *plan = c->work->plan;
    const ferry_route_group *group = plan->groups;
    const ferry_direction direction = ferry_direction_of(group->dst.gpu, group->src.gpu);
    if (c->streams->count > 0)
        return c->streams->items[0].stream;
    if (ferry_group_converts(group))
        return ferry_kernel_stream(c->call.gpu, 0);
    return ferry_dma_stream(c->call.gpu, direction,
                            ferry_plan_is_small(plan) ? FERRY_SMALL_STREAM : FERRY_BULK_STREAM);
}

ferry_status ferry_direct_queue_runs(const ferry_work *work, ferry_device *gpu, ferry_stream stream,
                                     ferry_error *err)
{
    const ferry_plan *plan = work->plan;
    for (size_t next = 0; next < plan->run_count;) {
        const ferry_run *run = &plan->runs[next++];
        if (ferry_group_converts(&plan->groups[run->group])) {
            ferry_conversion conversion;
            ferry_conversion_load(&conversion, plan, run, work->shift);
            if (gpu != NULL)
                FERRY_TRY(gpu->backend->convert(gpu, stream, &conversion.box, err));
            else
                ferry_host_convert(ferry_isa_best(), FERRY_STORE_CACHED, &conversion.box);
            continue;
        }
        const uint64_t dst = run->dst + work->shift.dst;
        const uint64_t src = run->src + work->shift.src;
        uint64_t bytes = run->bytes;
        while (next < plan->run_count && plan->runs[next].joins)
            bytes += plan->runs[next++].bytes;
        if (gpu != NULL)
            FERRY_TRY(gpu->backend->copy(gpu, stream, dst, src, bytes, err));
        else
            memcpy(ferry_pointer(dst), ferry_pointer(src), bytes);
    }
    return FERRY_OK;
}

static ferry_status queue(ferry_direct_call *call, ferry_error *err)
{
    const copy_call *c = (copy_call *)call;
    if (call->gpu != NULL)
        call->stream = choose_stream(c);
    return ferry_direct_queue_runs(c->work, call->gpu, call->stream, err);
}

ferry_status ferry_direct_copy(const ferry_work *work, const ferry_streams *streams,
                               ferry_ticket **ticket, ferry_error *err)
{
    uint64_t gpus = work->plan->gpus;
    copy_call c = {.call = {.queue = queue,
                            .uses_engine_streams = gpus != 0 && streams->count == 0,
                            .stream = FERRY_STREAM_NONE,
                            .bytes = work->plan->bytes,
                            .routes = work->plan->routes},
                   .work = work,
                   .streams = streams};
    c.call.gpu = gpus != 0 ? ferry_take_gpu(&gpus) : NULL;
    return ferry_direct_run(&c.call, ticket, err);
}
