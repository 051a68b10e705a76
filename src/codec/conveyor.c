#include "codec/conveyor.h"

#include <tensorferry/scratch.h>

#include "base/alloc.h"
#include "base/team.h"
#include "transfer/engine.h"
#include "transfer/rails.h"

/* What lasts until the work is over. */
typedef struct voyage {
    ferry_errand errand;
    ferry_device *gpu;
    ferry_stream own_streams[2]; /* one that calls shared would make each wait for the others */
    ferry_event end;
    void (*let_go)(void *held);
    void *held;
} voyage;

static void dismiss(ferry_errand *errand)
{
    voyage *v = (voyage *)errand;
    if (v->let_go != NULL)
        v->let_go(v->held);
    for (size_t i = 0; i < FERRY_COUNT_OF(v->own_streams); i++) {
        if (v->own_streams[i] != NULL)
            ferry_spare_stream_give(v->gpu, v->own_streams[i]);
    }
    if (v->end != NULL)
        v->gpu->backend->event_destroy(v->gpu, v->end);
    ferry_free(v);
}

/* A failure of the jobs before it drops the gate, while the kernels may still be running. */
static bool advance(ferry_errand *errand, ferry_job *job)
{
    const voyage *v = (voyage *)errand;
    bool has_ended = false;
    return !job->has_failed || v->gpu->backend->event_query(v->gpu, v->end, &has_ended, NULL) ||
           has_ended;
}

/* ---- Turns ---- */

ferry_status ferry_conveyor_step(const ferry_conveyor *conveyor, ferry_status status,
                                 ferry_error *err)
{
    ferry_device *gpu = conveyor->gpu;
    return status == FERRY_OK && conveyor->is_synchronous
               ? gpu->backend->stream_sync(gpu, conveyor->kernel_stream, err)
               : status;
}

ferry_status ferry_conveyor_dma(const ferry_conveyor *conveyor, uint64_t on_gpu, uint64_t home,
                                uint64_t bytes, ferry_error *err)
{
    const ferry_conveyor *c = conveyor;
    const ferry_status status = c->gpu->backend->copy(
        c->gpu, c->dma_stream, c->is_up ? on_gpu : home, c->is_up ? home : on_gpu, bytes, err);
    return ferry_conveyor_step(c, status, err);
}

static ferry_status follow(const ferry_conveyor *c, ferry_stream stream, ferry_stream leader,
                           ferry_error *err)
{
    return stream != leader ? ferry_stream_follow(c->gpu, stream, leader, err) : FERRY_OK;
}

ferry_status ferry_conveyor_turn(ferry_conveyor *conveyor, ferry_half_turn dmas,
                                 ferry_half_turn kernels, const void *load, ferry_error *err)
{
    ferry_conveyor *c = conveyor;
    const ferry_backend *backend = c->gpu->backend;
    ferry_stream filler = c->is_up ? c->dma_stream : c->kernel_stream;
    ferry_stream emptier = c->is_up ? c->kernel_stream : c->dma_stream;
    ferry_event *emptied = &c->emptied[c->turn];
    if (*emptied != NULL) {
        FERRY_TRY(backend->stream_wait(c->gpu, filler, *emptied, err));
        backend->event_destroy(c->gpu, *emptied);
        *emptied = NULL;
    }
    FERRY_TRY((c->is_up ? dmas : kernels)(c, load, err));
    FERRY_TRY(follow(c, emptier, filler, err));
    FERRY_TRY((c->is_up ? kernels : dmas)(c, load, err));
    c->turn = (c->turn + 1) % c->slots;
    return filler != emptier ? backend->event_record(c->gpu, emptier, emptied, err) : FERRY_OK;
}

/* ---- Beginning and ending ---- */

static ferry_status choose_kernel_stream(ferry_conveyor *c, voyage *v, ferry_error *err)
{
    const bool follows_callers = c->callers_stream != FERRY_STREAM_NONE;
    if (follows_callers)
        FERRY_TRY(ferry_stream_check(c->gpu, c->callers_stream, err));
    else if (!c->is_dedicated)
        FERRY_TRY(ferry_spare_stream_take(c->gpu, &v->own_streams[0], err));
    c->kernel_stream = c->is_dedicated   ? ferry_siding(c->gpu)
                       : follows_callers ? c->callers_stream
                                         : v->own_streams[0];
    c->dma_stream = c->kernel_stream;
    return follows_callers ? follow(c, c->kernel_stream, c->callers_stream, err) : FERRY_OK;
}

/* `*scratch` is left for the caller to free only after a failure. */
static ferry_status queue_all(ferry_conveyor *c, voyage *v, void **scratch, ferry_error *err)
{
    if (c->memory == NULL) {
        FERRY_TRY(ferry_scratch_alloc(c->gpu, c->workspace_bytes + c->slots * c->slot_bytes,
                                      c->kernel_stream, scratch, err));
        c->memory = *scratch;
    }
    if (c->slots > 1 && !c->is_synchronous) {
        FERRY_TRY(ferry_spare_stream_take(c->gpu, &v->own_streams[1], err));
        c->dma_stream = v->own_streams[1];
    }
    FERRY_TRY(follow(c, c->dma_stream, c->kernel_stream, err));
    FERRY_TRY(c->queue(c, err));
    FERRY_TRY(follow(c, c->kernel_stream, c->dma_stream, err));
    FERRY_TRY(ferry_scratch_free(c->gpu, *scratch, c->kernel_stream, err));
    *scratch = NULL;
    return FERRY_OK;
}

static ferry_status hand_over(const ferry_conveyor *c, voyage *v, ferry_ticket **ticket,
                              ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(c->gpu->backend->event_record(c->gpu, c->kernel_stream, &v->end, err));
    FERRY_TRY(ferry_job_create(NULL, 1, &job, err));
    job->gpus = UINT64_C(1) << c->gpu->index;
    job->gates[job->gate_count++] = (ferry_gate){c->gpu, v->end, .is_borrowed = true};
    ferry_job_give_errand(job, &v->errand);
    job->leader = c->last_job;
    if (job->leader != NULL)
        job->starts_after = FERRY_IS_DONE;
    else
        job->moments = FERRY_IS_QUEUED;
    ferry_engine_submit(job);
    ferry_team_rouse();
    *ticket = job;
    return FERRY_OK;
}

/* Waits for all that was queued, even after a failure, and gives the first. */
static ferry_status see_out(const ferry_conveyor *c, ferry_status status, ferry_error *err)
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

/* It dismisses the voyage, or gives it to the ticket. */
static ferry_status run(ferry_conveyor *c, voyage *v, ferry_ticket **ticket, ferry_error *err)
{
    ferry_status status = choose_kernel_stream(c, v, err);
    if (status == FERRY_OK) {
        void *scratch = NULL;
        status = queue_all(c, v, &scratch, err);
        if (status == FERRY_OK && ticket != NULL &&
            (status = hand_over(c, v, ticket, err)) == FERRY_OK)
            return FERRY_OK;
        status = see_out(c, status, err);
        (void)ferry_scratch_free(c->gpu, scratch, c->kernel_stream, NULL);
    }
    dismiss(&v->errand);
    return status;
}

ferry_status ferry_conveyor_run(ferry_conveyor *conveyor, ferry_ticket **ticket, ferry_error *err)
{
    ferry_conveyor *c = conveyor;
    const ferry_needs needs = {.gpus = UINT64_C(1) << c->gpu->index, .copiers = ticket != NULL};
    voyage *v = ferry_malloc(1, sizeof(*v), err);
    ferry_status status = v != NULL ? ferry_engine_enter(&needs, err) : FERRY_E_NOMEM;
    if (status != FERRY_OK) {
        if (c->let_go != NULL)
            c->let_go(c->held);
        ferry_free(v);
        return status;
    }
    *v = (voyage){{advance, dismiss}, c->gpu, .let_go = c->let_go, .held = c->held};
    status = run(c, v, ticket, err);
    for (size_t i = 0; i < FERRY_RING_SLOTS; i++) {
        if (c->emptied[i] != NULL)
            c->gpu->backend->event_destroy(c->gpu, c->emptied[i]);
    }
    ferry_engine_leave();
    return status;
}
