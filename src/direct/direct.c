#include "direct/direct.h"

#include "base/clock.h"
#include "base/trace.h"
#include "engine/counters.h"
#include "engine/engine.h"

/* The job then counts the bytes and calls `release`, in place of finish(). */
static ferry_status make_ticket(const ferry_direct_call *call, ferry_job *storage,
                                ferry_ticket **ticket, ferry_error *err)
{
    ferry_streams streams;
    const ferry_job_spec spec = {.kind = FERRY_JOB_DIRECT,
                                 .streams = ferry_one_stream(&streams, call->gpu, call->stream),
                                 .previous = call->previous,
                                 .start = FERRY_START_AFTER_DONE,
                                 .bytes = call->bytes,
                                 .routes = call->routes,
                                 .release = call->release,
                                 .context = call->context,
                                 .gpus = ferry_gpu_bit(call->gpu),
                                 .storage = storage};
    return ferry_submit(&spec, ticket, err);
}

/* Waits for all that was queued, even after a failure, and gives the first failure. */
static ferry_status finish(const ferry_direct_call *call, ferry_status status, uint64_t began_ns,
                           ferry_error *err)
{
    if (call->previous != NULL) {
        const ferry_status waited = ferry_ticket_wait(call->previous, FERRY_DONE, FERRY_FOREVER,
                                                      status == FERRY_OK ? err : NULL);
        status = status != FERRY_OK ? status : waited;
    }
    if (call->stream != FERRY_STREAM_NONE) {
        const ferry_status synced = call->gpu->backend->stream_sync(
            call->gpu, call->stream, status == FERRY_OK ? err : NULL);
        status = status != FERRY_OK ? status : synced;
    }
    if (status == FERRY_OK && call->bytes > 0)
        ferry_count_direct(call->routes, call->gpu != NULL, call->bytes, ferry_now_ns() - began_ns);
    if (call->release != NULL)
        call->release(call->context);
    return status;
}

ferry_status ferry_direct_run(ferry_direct_call *call, ferry_ticket **ticket, ferry_error *err)
{
    const uint64_t began = ferry_now_ns();
    const ferry_trace_span span =
        ticket == NULL ? ferry_trace_begin(ferry_routes_label(call->routes), call->bytes) : 0;

    /* Get what a ticket needs first: a failure after queueing would mean waiting for the stream. */
    ferry_job *storage = NULL;
    const ferry_needs needs = {.gpus = ferry_gpu_bit(call->gpu), .copiers = ticket != NULL};
    const bool enters = call->uses_engine_streams || ticket != NULL;
    ferry_status status = enters ? ferry_engine_enter(&needs, err) : FERRY_OK;
    const bool has_entered = enters && status == FERRY_OK;
    if (status == FERRY_OK && ticket != NULL)
        status = ferry_job_reserve(&storage, err);
    if (status == FERRY_OK)
        status = call->queue(call, err);
    if (status == FERRY_OK && ticket != NULL)
        status = make_ticket(call, storage, ticket, err);
    if (status != FERRY_OK || ticket == NULL) {
        ferry_ticket_release(storage);
        status = finish(call, status, began, err);
    }
    ferry_ticket_release(call->previous);
    if (has_entered)
        ferry_engine_leave();
    ferry_trace_end(span);
    return status;
}
