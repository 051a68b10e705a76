#include "transfer/shortcut.h"

#include <string.h>

#include "base/clock.h"
#include "transfer/counters.h"
#include "transfer/engine.h"
#include "transfer/lanes.h"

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

static bool all_legs_take(const ferry_plan *plan, ferry_route route)
{
    for (size_t i = 0; i < plan->leg_count; i++) {
        const ferry_leg *leg = &plan->legs[i];
        if (leg->route != route || leg->dst.file != NULL || leg->src.file != NULL)
            return false;
    }
    return true;
}

bool ferry_shortcut_applies(const ferry_plan *plan, const ferry_streams *streams, bool may_block)
{
    if (plan->gpus == 0)
        return may_block && plan->bytes <= LARGEST_FOR_MEMCPY &&
               all_legs_take(plan, FERRY_ROUTE_HOST) && are_idle(streams);
    if ((plan->gpus & (plan->gpus - 1)) != 0 || streams->count > 1)
        return false;
    if (all_legs_take(plan, FERRY_ROUTE_DMA))
        return may_block || plan->run_count <= MOST_QUEUED_RUNS;
    /*
     * On a busy stream the driver may read a pageable source too early, or hold up other threads.
     */
    return may_block && plan->run_count == 1 && !plan->may_straddle &&
           (all_legs_take(plan, FERRY_ROUTE_UPLOAD) || all_legs_take(plan, FERRY_ROUTE_DOWNLOAD)) &&
           suits_driver(plan->bytes) && are_idle(streams);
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
    return ferry_lane_stream(gpu_of(plan),
                             ferry_dma_lane(plan->legs->dst.gpu, plan->legs->src.gpu));
}

static ferry_status queue_runs(const ferry_plan *plan, ferry_stream stream, ferry_error *err)
{
    ferry_device *gpu = gpu_of(plan);
    for (size_t next = 0; next < plan->run_count;) {
        ferry_run whole = plan->runs[next];
        while (++next < plan->run_count && plan->runs[next].joins)
            whole.bytes += plan->runs[next].bytes;
        FERRY_TRY(gpu->backend->copy(gpu, stream, whole.dst, whole.src, whole.bytes, err));
    }
    return FERRY_OK;
}

static ferry_status run_on_gpu(const ferry_plan *plan, ferry_stream stream, ferry_error *err)
{
    ferry_device *gpu = gpu_of(plan);
    const ferry_status queued = queue_runs(plan, stream, err);
    const ferry_status synced = gpu->backend->stream_sync(gpu, stream, queued ? NULL : err);
    FERRY_TRY(queued);
    FERRY_TRY(synced);
    ferry_count_bytes(plan->legs->route, false, plan->bytes);
    return FERRY_OK;
}

ferry_status ferry_shortcut_run(const ferry_plan *plan, const ferry_streams *streams,
                                ferry_error *err)
{
    if (plan->gpus == 0) {
        for (size_t i = 0; i < plan->run_count; i++)
            memcpy(ferry_pointer(plan->runs[i].dst), ferry_pointer(plan->runs[i].src),
                   plan->runs[i].bytes);
        ferry_count_bytes(FERRY_ROUTE_HOST, false, plan->bytes);
        return FERRY_OK;
    }
    if (streams->count > 0)
        return run_on_gpu(plan, stream_for(plan, streams), err);

    FERRY_TRY(ferry_engine_enter(&(ferry_needs){.gpus = plan->gpus}, err));
    const ferry_status status = run_on_gpu(plan, stream_for(plan, streams), err);
    ferry_engine_leave();
    return status;
}

ferry_status ferry_shortcut_start(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    const ferry_plan *plan = &job->plan;
    FERRY_TRY(ferry_engine_enter(&(ferry_needs){.gpus = plan->gpus, .copiers = true}, err));
    ferry_device *gpu = gpu_of(plan);
    ferry_stream stream = stream_for(plan, streams);
    ferry_status status = queue_runs(plan, stream, err);
    if (status == FERRY_OK)
        status = ferry_job_add_gate(job, gpu, stream, err);
    if (status == FERRY_OK) {
        ferry_job_reach(job, FERRY_QUEUED);
        ferry_engine_submit(job);
    } else {
        (void)gpu->backend->stream_sync(gpu, stream, NULL);
    }
    ferry_engine_leave();
    return status;
}
