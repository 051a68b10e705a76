#include "direct/copy.h"

#include <string.h>

#include "base/clock.h"
#include "engine/counters.h"
#include "engine/engine.h"
#include "engine/gpu_streams.h"
#include "kernels/convert.h"
#include "plan/conversion.h"

enum {
    /* Up to here, the driver's own path for pageable memory is as quick as staging... */
    LARGEST_FOR_DRIVER = 256 << 10,
    /* ...and up to here after a pause, when our staging is cold and the team asleep. */
    LARGEST_FOR_DRIVER_AT_REST = 1 << 20,
    LARGEST_FOR_MEMCPY = 64 << 10,
    /* The driver blocks its caller once a stream's queue is full. */
    MOST_QUEUED_RUNS = 256,
};

#define PAUSE_NS FERRY_MILLISECOND

static bool suits_driver(uint64_t bytes)
{
    static _Atomic uint64_t last_asked_ns;
    if (bytes <= LARGEST_FOR_DRIVER || bytes > LARGEST_FOR_DRIVER_AT_REST)
        return bytes <= LARGEST_FOR_DRIVER;
    const uint64_t now = ferry_now_ns();
    return now > atomic_exchange(&last_asked_ns, now) + PAUSE_NS;
}

static bool are_idle(const ferry_streams *streams)
{
    for (size_t i = 0; i < streams->count; i++) {
        ferry_device *gpu = streams->items[i].gpu;
        if (!gpu->backend->stream_is_idle(gpu, streams->items[i].stream))
            return false;
    }
    return true;
}

static bool all_groups_take(const ferry_plan *plan, ferry_route route)
{
    for (size_t i = 0; i < plan->group_count; i++) {
        const ferry_route_group *group = &plan->groups[i];
        if (group->route != route || group->dst.file != NULL || group->src.file != NULL)
            return false;
    }
    return true;
}

/* Whether each run is one DMA, or one conversion within the GPU. */
static bool needs_no_slots(const ferry_plan *plan)
{
    for (const ferry_route_group *group = plan->groups; group < plan->groups + plan->group_count;
         group++) {
        if (group->route != (ferry_group_converts(group) ? FERRY_ROUTE_SHUFFLE : FERRY_ROUTE_DMA))
            return false;
    }
    return true;
}

bool ferry_direct_applies(const ferry_plan *plan, const ferry_streams *streams, bool may_block)
{
    if (plan->gpus == 0)
        return may_block && plan->bytes <= LARGEST_FOR_MEMCPY &&
               all_groups_take(plan, FERRY_ROUTE_HOST) && are_idle(streams);
    if ((plan->gpus & (plan->gpus - 1)) != 0 || streams->count > 1)
        return false;
    if (needs_no_slots(plan))
        return may_block || plan->run_count <= MOST_QUEUED_RUNS;
    /* On a busy stream the driver may read a pageable source too early, or hold up others. */
    return may_block && plan->run_count == 1 && !plan->may_straddle &&
           !ferry_group_converts(&plan->groups[plan->runs->group]) &&
           (all_groups_take(plan, FERRY_ROUTE_UPLOAD) ||
            all_groups_take(plan, FERRY_ROUTE_DOWNLOAD)) &&
           suits_driver(plan->bytes) && are_idle(streams);
}

bool ferry_direct_is_brief(const ferry_plan *plan, const ferry_streams *streams)
{
    return plan->bytes <= LARGEST_FOR_DRIVER_AT_REST && are_idle(streams);
}

static ferry_device *gpu_of(const ferry_plan *plan)
{
    uint64_t gpus = plan->gpus;
    return ferry_take_gpu(&gpus);
}

static ferry_stream stream_for(const ferry_plan *plan, const ferry_streams *streams)
{
    if (streams->count > 0)
        return streams->items[0].stream;
    ferry_device *gpu = gpu_of(plan);
    const ferry_route_group *group = plan->groups;
    if (ferry_group_converts(group))
        return ferry_kernel_stream(gpu, 0);
    return ferry_plan_is_small(plan) ? ferry_small_stream(gpu, group->dst.gpu, group->src.gpu)
                                     : ferry_bulk_stream(gpu, group->dst.gpu, group->src.gpu);
}

static ferry_status queue_runs(const ferry_plan *plan, ferry_shift shift, ferry_stream stream,
                               ferry_error *err)
{
    ferry_device *gpu = gpu_of(plan);
    for (size_t next = 0; next < plan->run_count;) {
        const ferry_run *first = &plan->runs[next];
        if (ferry_group_converts(&plan->groups[first->group])) {
            ferry_conversion conversion;
            ferry_conversion_load(&conversion, plan, &plan->runs[next++], shift);
            FERRY_TRY(gpu->backend->convert(gpu, stream, &conversion.box, err));
            continue;
        }
        uint64_t bytes = first->bytes;
        while (++next < plan->run_count && plan->runs[next].joins)
            bytes += plan->runs[next].bytes;
        FERRY_TRY(gpu->backend->copy(gpu, stream, first->dst + shift.dst, first->src + shift.src,
                                     bytes, err));
    }
    return FERRY_OK;
}

static ferry_status run_on_gpu(const ferry_work *work, ferry_stream stream, ferry_error *err)
{
    ferry_device *gpu = gpu_of(work->plan);
    const ferry_status queued = queue_runs(work->plan, work->shift, stream, err);
    const ferry_status synced = gpu->backend->stream_sync(gpu, stream, queued ? NULL : err);
    return queued != FERRY_OK ? queued : synced;
}

static void run_on_host(const ferry_work *work, const ferry_run *run)
{
    if (!ferry_group_converts(&work->plan->groups[run->group])) {
        memcpy(ferry_pointer(run->dst + work->shift.dst), ferry_pointer(run->src + work->shift.src),
               run->bytes);
        return;
    }
    ferry_conversion conversion;
    ferry_conversion_load(&conversion, work->plan, run, work->shift);
    ferry_host_convert(ferry_isa_best(), FERRY_STORE_CACHED, &conversion.box);
}

static ferry_status run(const ferry_work *work, const ferry_streams *streams, ferry_error *err)
{
    const ferry_plan *plan = work->plan;
    if (plan->gpus == 0) {
        for (size_t i = 0; i < plan->run_count; i++)
            run_on_host(work, &plan->runs[i]);
        return FERRY_OK;
    }
    if (streams->count > 0)
        return run_on_gpu(work, stream_for(plan, streams), err);

    FERRY_TRY(ferry_engine_enter(&(ferry_needs){.gpus = plan->gpus}, err));
    const ferry_status status = run_on_gpu(work, stream_for(plan, streams), err);
    ferry_engine_leave();
    return status;
}

ferry_status ferry_direct_run(const ferry_work *work, const ferry_streams *streams,
                              ferry_error *err)
{
    const ferry_plan *plan = work->plan;
    const ferry_route route = plan->groups->route;
    const ferry_trace_span range = ferry_trace_begin(ferry_route_name(route), plan->bytes);
    const uint64_t began = ferry_now_ns();
    const ferry_status status = run(work, streams, err);
    ferry_count_time(route, plan->gpus != 0, ferry_now_ns() - began);
    ferry_trace_end(range);
    if (status == FERRY_OK)
        ferry_count_bytes(route, false, plan->bytes);
    return status;
}

ferry_status ferry_direct_start(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    const ferry_plan *plan = job->plan;
    FERRY_TRY(ferry_engine_enter(&(ferry_needs){.gpus = plan->gpus, .copiers = true}, err));
    ferry_device *gpu = gpu_of(plan);
    ferry_stream stream = stream_for(plan, streams);
    ferry_status status = queue_runs(plan, job->shift, stream, err);
    if (status == FERRY_OK)
        status = ferry_job_add_gate(job, gpu, stream, err);
    if (status == FERRY_OK) {
        job->moments = FERRY_IS_QUEUED;
        ferry_engine_submit(job);
    } else {
        (void)gpu->backend->stream_sync(gpu, stream, NULL);
    }
    ferry_engine_leave();
    return status;
}
