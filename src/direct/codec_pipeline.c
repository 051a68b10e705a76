#include "direct/codec_pipeline.h"

#include <tensorferry/scratch.h>

#include "base/alloc.h"
#include "base/thread_pool.h"
#include "copy/copy.h"
#include "engine/engine.h"
#include "engine/gpu_streams.h"

/* A call has streams of its own, since sharing them would make each wait for the others. */
enum {
    FOR_KERNELS,
    FOR_DMAS,
    FOR_DMAS_TWIN,
    OWN_STREAMS
};

/* What lasts until the work is over. */
typedef struct ferry_pipeline_state {
    ferry_job_task job_task;
    ferry_device *gpu;
    ferry_stream own_streams[OWN_STREAMS];
    ferry_event end;
    void (*release)(void *context);
    void *context;
} pipeline_state;

static void dismiss(ferry_job_task *job_task)
{
    pipeline_state *v = (pipeline_state *)job_task;
    if (v->release != NULL)
        v->release(v->context);
    for (size_t i = 0; i < OWN_STREAMS; i++) {
        if (v->own_streams[i] != NULL)
            ferry_spare_stream_give(v->gpu, v->own_streams[i]);
    }
    if (v->end != NULL)
        v->gpu->backend->event_destroy(v->gpu, v->end);
    ferry_free(v);
}

/* A failure of the jobs before it drops the gate, while the kernels may still be running. */
static bool advance(ferry_job_task *job_task, ferry_job *job)
{
    const pipeline_state *v = (pipeline_state *)job_task;
    bool has_ended = false;
    return !job->has_failed || v->gpu->backend->event_query(v->gpu, v->end, &has_ended, NULL) ||
           has_ended;
}

/* ---- Turns ---- */

ferry_status ferry_pipeline_step(const ferry_codec_pipeline *pipeline, ferry_status status,
                                 ferry_error *err)
{
    ferry_device *gpu = pipeline->gpu;
    return status == FERRY_OK && pipeline->is_synchronous
               ? gpu->backend->stream_sync(gpu, pipeline->kernel_stream, err)
               : status;
}

ferry_status ferry_pipeline_dma(ferry_codec_pipeline *pipeline, uint64_t on_gpu,
                                uint64_t host_address, uint64_t bytes, ferry_error *err)
{
    ferry_codec_pipeline *c = pipeline;
    c->bytes += bytes;
    const ferry_status status =
        c->gpu->backend->copy(c->gpu, c->dma_stream, c->is_up ? on_gpu : host_address,
                              c->is_up ? host_address : on_gpu, bytes, err);
    return ferry_pipeline_step(c, status, err);
}

static ferry_status follow(const ferry_codec_pipeline *c, ferry_stream stream,
                           ferry_stream previous, ferry_error *err)
{
    return stream != previous ? ferry_stream_follow(c->gpu, stream, previous, err) : FERRY_OK;
}

/* Changes to the twin stream now and then, as the engine_streams do, to let other copies onto the
 * link. */
static ferry_status give_way(ferry_codec_pipeline *c, ferry_error *err)
{
    if (c->dma_stream == c->kernel_stream ||
        c->bytes - c->bytes_at_change < FERRY_BYTES_BETWEEN_CHANGES)
        return FERRY_OK;
    ferry_stream *own = c->pipeline_state->own_streams;
    ferry_stream *twin = &own[c->dma_stream == own[FOR_DMAS] ? FOR_DMAS_TWIN : FOR_DMAS];
    if (*twin == NULL)
        FERRY_TRY(ferry_spare_stream_take(c->gpu, twin, err));
    FERRY_TRY(follow(c, *twin, c->dma_stream, err));
    c->dma_stream = *twin;
    c->bytes_at_change = c->bytes;
    return FERRY_OK;
}

ferry_status ferry_pipeline_use_slot(ferry_codec_pipeline *pipeline, ferry_slot_fn dmas,
                                     ferry_slot_fn kernels, const void *load, ferry_error *err)
{
    ferry_codec_pipeline *c = pipeline;
    const ferry_backend *backend = c->gpu->backend;
    FERRY_TRY(give_way(c, err));
    ferry_stream filler = c->is_up ? c->dma_stream : c->kernel_stream;
    ferry_stream emptier = c->is_up ? c->kernel_stream : c->dma_stream;
    ferry_event *emptied = &c->emptied[c->index];
    if (*emptied != NULL) {
        FERRY_TRY(backend->stream_wait(c->gpu, filler, *emptied, err));
        backend->event_destroy(c->gpu, *emptied);
        *emptied = NULL;
    }
    FERRY_TRY((c->is_up ? dmas : kernels)(c, load, err));
    FERRY_TRY(follow(c, emptier, filler, err));
    FERRY_TRY((c->is_up ? kernels : dmas)(c, load, err));
    c->index = (c->index + 1) % c->slots;
    return filler != emptier ? backend->event_record(c->gpu, emptier, emptied, err) : FERRY_OK;
}

/* ---- Pageable memory ---- */

/* Submits a job that starts once the DMAs so far are over, and is done after those before it. */
static ferry_status copy_later(ferry_codec_pipeline *c, const ferry_work *work, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(work, 1, &job, err));
    job->previous = c->last_job;
    ferry_status status = ferry_job_add_gate(job, c->gpu, c->dma_stream, err);
    if (status == FERRY_OK)
        status = ferry_engine_start(job, NULL, err);
    if (status == FERRY_OK)
        c->last_job = job; /* which has taken over the reference to the one before */
    else
        ferry_ticket_release(job);
    return status;
}

ferry_status ferry_pipeline_host_copy(ferry_codec_pipeline *pipeline, const ferry_pair *pairs,
                                      size_t count, ferry_error *err)
{
    const ferry_copy_options at_once = {sizeof(at_once), .stream = FERRY_STREAM_NONE};
    if (count == 0)
        return FERRY_OK;
    if (pipeline->is_up || pipeline->is_synchronous)
        return ferry_copy_many(pairs, count, &at_once, err);

    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, count, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = copy_later(pipeline, &(ferry_work){.plan = &planner.plan}, err);
    ferry_plan_free(&planner.plan);
    return status;
}

/* ---- Beginning and ending ---- */

static ferry_status choose_kernel_stream(ferry_codec_pipeline *c, ferry_error *err)
{
    ferry_stream *own = &c->pipeline_state->own_streams[FOR_KERNELS];
    const bool follows_callers = c->callers_stream != FERRY_STREAM_NONE;
    if (follows_callers)
        FERRY_TRY(ferry_stream_check(c->gpu, c->callers_stream, err));
    else if (!c->is_dedicated)
        FERRY_TRY(ferry_spare_stream_take(c->gpu, own, err));
    c->kernel_stream = c->is_dedicated   ? ferry_quantizer_stream(c->gpu)
                       : follows_callers ? c->callers_stream
                                         : *own;
    c->dma_stream = c->kernel_stream;
    return follows_callers ? follow(c, c->kernel_stream, c->callers_stream, err) : FERRY_OK;
}

/* `*scratch` is left for the caller to free only after a failure. */
static ferry_status queue_all(ferry_codec_pipeline *c, void **scratch, ferry_error *err)
{
    if (c->memory == NULL) {
        FERRY_TRY(ferry_scratch_alloc(c->gpu, c->workspace_bytes + c->slots * c->slot_bytes,
                                      c->kernel_stream, scratch, err));
        c->memory = *scratch;
    }
    if (c->slots > 1 && !c->is_synchronous) {
        FERRY_TRY(ferry_spare_stream_take(c->gpu, &c->pipeline_state->own_streams[FOR_DMAS], err));
        c->dma_stream = c->pipeline_state->own_streams[FOR_DMAS];
    }
    FERRY_TRY(follow(c, c->dma_stream, c->kernel_stream, err));
    FERRY_TRY(c->queue(c, err));
    FERRY_TRY(follow(c, c->kernel_stream, c->dma_stream, err));
    FERRY_TRY(ferry_scratch_free(c->gpu, *scratch, c->kernel_stream, err));
    *scratch = NULL;
    return FERRY_OK;
}

static ferry_status make_ticket(const ferry_codec_pipeline *c, ferry_ticket **ticket,
                                ferry_error *err)
{
    pipeline_state *v = c->pipeline_state;
    ferry_job *job = NULL;
    FERRY_TRY(c->gpu->backend->event_record(c->gpu, c->kernel_stream, &v->end, err));
    FERRY_TRY(ferry_job_create(NULL, 1, &job, err));
    job->gpus = UINT64_C(1) << c->gpu->index;
    job->queued_bytes = c->bytes;
    job->gates[job->gate_count++] = (ferry_gate){c->gpu, v->end, .is_borrowed = true};
    ferry_job_give_job_task(job, &v->job_task);
    job->previous = c->last_job;
    if (job->previous != NULL)
        job->starts_after = FERRY_IS_DONE;
    else
        job->moments = FERRY_IS_QUEUED;
    ferry_engine_submit(job);
    ferry_threads_wake_one();
    *ticket = job;
    return FERRY_OK;
}

/* Waits for all that was queued, even after a failure, and gives the first. */
static ferry_status drain(const ferry_codec_pipeline *c, ferry_status status, ferry_error *err)
{
    const ferry_backend *backend = c->gpu->backend;
    if (c->last_job != NULL) {
        const ferry_status chained = ferry_ticket_wait(c->last_job, FERRY_DONE, FERRY_FOREVER,
                                                       status == FERRY_OK ? err : NULL);
        status = status != FERRY_OK ? status : chained;
        ferry_ticket_release(c->last_job);
    }
    if (status != FERRY_OK && c->dma_stream != c->kernel_stream)
        (void)backend->stream_sync(c->gpu, c->dma_stream, NULL);
    const ferry_status synced =
        backend->stream_sync(c->gpu, c->kernel_stream, status == FERRY_OK ? err : NULL);
    return status != FERRY_OK ? status : synced;
}

/* It dismisses the pipeline_state, or gives it to the ticket, which then keeps the accounts. */
static ferry_status run(ferry_codec_pipeline *c, ferry_ticket **ticket, ferry_error *err)
{
    const uint64_t began = ferry_now_ns();
    ferry_status status = choose_kernel_stream(c, err);
    if (status == FERRY_OK) {
        void *scratch = NULL;
        status = queue_all(c, &scratch, err);
        if (status == FERRY_OK && ticket != NULL &&
            (status = make_ticket(c, ticket, err)) == FERRY_OK)
            return FERRY_OK;
        status = drain(c, status, err);
        (void)ferry_scratch_free(c->gpu, scratch, c->kernel_stream, NULL);
    }
    if (status == FERRY_OK && c->bytes > 0) {
        ferry_count_bytes(FERRY_ROUTE_DMA, false, c->bytes);
        ferry_count_time(FERRY_ROUTE_DMA, true, ferry_now_ns() - began);
    }
    dismiss(&c->pipeline_state->job_task);
    return status;
}

ferry_status ferry_pipeline_run(ferry_codec_pipeline *pipeline, ferry_ticket **ticket,
                                ferry_error *err)
{
    ferry_codec_pipeline *c = pipeline;
    const ferry_needs needs = {.gpus = UINT64_C(1) << c->gpu->index, .copiers = ticket != NULL};
    pipeline_state *v = ferry_malloc(1, sizeof(*v), err);
    ferry_status status = v != NULL ? ferry_engine_enter(&needs, err) : FERRY_E_NOMEM;
    if (status != FERRY_OK) {
        if (c->release != NULL)
            c->release(c->context);
        ferry_free(v);
        return status;
    }
    *v = (pipeline_state){{advance, dismiss}, c->gpu, .release = c->release, .context = c->context};
    c->pipeline_state = v;
    const ferry_trace_span range = ferry_trace_begin("conveyor", 0);
    status = run(c, ticket, err);
    ferry_trace_end(range);
    for (size_t i = 0; i < FERRY_RING_SLOTS; i++) {
        if (c->emptied[i] != NULL)
            c->gpu->backend->event_destroy(c->gpu, c->emptied[i]);
    }
    ferry_engine_leave();
    return status;
}
