#include "engine/stages.h"

#include <string.h>

#include "base/clock.h"
#include "engine/dependencies.h"

static struct {
    ferry_chunk_op *on_gpu; /* oldest first */
    ferry_stopwatch host_time[FERRY_ROUTE_COUNT];
    ferry_stopwatch gpu_time[FERRY_ROUTE_COUNT];
} state;

void ferry_stages_init(void)
{
    memset(&state, 0, sizeof(state));
}

/* `change` is 1 as the stage starts, and -1 as it ends. */
static void time_stage(ferry_chunk_op *op, int change)
{
    const uint64_t now = ferry_now_ns();
    const bool is_on_gpu = op->stage.is_on_gpu;
    const ferry_route route = op->route->counted_as;
    ferry_stopwatch *total = is_on_gpu ? &state.gpu_time[route] : &state.host_time[route];
    ferry_stopwatch_step(is_on_gpu ? &op->job->on_gpu : &op->job->on_host, change, now);
    ferry_count_time(route, is_on_gpu, ferry_stopwatch_step(total, change, now));
    if (change > 0)
        op->trace = ferry_trace_begin(is_on_gpu ? "chunk on the GPU" : "chunk on the host",
                                      op->chunk->bytes);
    else
        ferry_trace_end(op->trace);
}

/* The job reaches `moment` when all its chunks have been counted. */
static void count_chunk(ferry_job *job, size_t *counter, unsigned moment)
{
    if (++*counter == job->plan->chunk_count)
        ferry_job_reach(job, moment);
}

static void end_stage(ferry_chunk_op *op)
{
    ferry_job *job = op->job;
    const ferry_stage stage = op->stage;
    time_stage(op, -1);
    if (!stage.reads_slot)
        count_chunk(job, &job->chunks_read, FERRY_IS_SOURCE_FREE);
    if (!stage.writes_slot && !stage.is_on_gpu)
        count_chunk(job, &job->chunks_queued, FERRY_IS_QUEUED);

    if (stage.writes_slot && !job->has_failed)
        ferry_stage_start(op, 1);
    else
        op->complete(op);
}

static void end_host_stage(ferry_action *action)
{
    end_stage(FERRY_OWNER(action, ferry_chunk_op, call.action));
}

void ferry_stage_start(ferry_chunk_op *op, size_t index)
{
    const ferry_worker *workers = op->route->stages;
    op->stage = (ferry_stage){.is_on_gpu = workers[index] == FERRY_GPU,
                              .reads_slot = index == 1,
                              .writes_slot = index == 0 && workers[1] != FERRY_NOBODY};
    time_stage(op, 1);
    if (!op->stage.is_on_gpu) {
        ferry_host_stage_prepare(op);
        op->call.on_done = end_host_stage;
        ferry_run_on_threads(&op->call);
        return;
    }
    ferry_error failure;
    if (ferry_gpu_stage_start(op, &failure) != FERRY_OK) {
        ferry_job_fail(op->job, &failure);
        time_stage(op, -1);
        op->complete(op);
        return;
    }
    ferry_chunk_op **end = &state.on_gpu;
    while (*end != NULL)
        end = &(*end)->next;
    op->next = NULL;
    *end = op;
    if (!op->stage.writes_slot)
        count_chunk(op->job, &op->job->chunks_queued, FERRY_IS_QUEUED);
}

/* An op cannot have ended before an older one on its stream, so the driver need not be asked. */
static bool is_behind_another(const ferry_chunk_op *op)
{
    for (const ferry_chunk_op *older = state.on_gpu; older != op; older = older->next) {
        if (older->stream == op->stream)
            return true;
    }
    return false;
}

static bool has_left_gpu(ferry_chunk_op *op)
{
    ferry_device *gpu = op->gpu;
    bool has_happened = false;
    ferry_error failure;
    if (gpu->backend->event_query(gpu, op->event, &has_happened, &failure) != FERRY_OK)
        ferry_job_fail(op->job, &failure);
    else if (!has_happened)
        return false;
    gpu->backend->event_destroy(gpu, op->event);
    return true;
}

bool ferry_stages_poll_gpus(void)
{
    bool advanced = false;
    for (ferry_chunk_op **at = &state.on_gpu; *at != NULL;) {
        ferry_chunk_op *op = *at;
        if (is_behind_another(op) || !has_left_gpu(op)) {
            at = &op->next;
            continue;
        }
        *at = op->next;
        end_stage(op);
        advanced = true;
    }
    return advanced;
}

ferry_status ferry_stages_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    for (const ferry_chunk_op *op = state.on_gpu; op != NULL; op = op->next) {
        if (op->job == job)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, op->event, err));
    }
    return FERRY_OK;
}
