/* The public calls on tickets. */
#include <tensorferry/ticket.h>

#include "base/options.h"
#include "engine/callbacks.h"
#include "engine/scheduler.h"
#include "engine/submit.h"

ferry_status ferry_stream_mark(ferry_device *device, ferry_stream stream, ferry_ticket **mark,
                               ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(mark, err);
    if (!device->info.is_gpu || stream == FERRY_STREAM_NONE)
        return ferry_submit(&(ferry_job_spec){0}, mark, err);
    FERRY_TRY(ferry_stream_check(device, stream, err));
    ferry_streams marked;
    const ferry_job_spec spec = {
        .kind = FERRY_JOB_DIRECT,
        .streams = FERRY_WAITS(mark_for_stream) ? ferry_one_stream(&marked, device, stream) : NULL,
        .gpus = ferry_gpu_bit(device),
        .is_passive = true};
    return ferry_submit(&spec, mark, err);
}

ferry_status ferry_ticket_wait(ferry_ticket *ticket, ferry_moment moment, uint64_t timeout_ns,
                               ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    if ((unsigned)moment > FERRY_QUEUED)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%d is not a moment: use FERRY_DONE, FERRY_SOURCE_FREE or FERRY_QUEUED",
                          (int)moment);
    const unsigned awaited = 1U << moment | FERRY_IS_DONE;
    FERRY_TRY(ferry_job_has(ticket, awaited) ? FERRY_OK : ferry_engine_check_job(ticket, err));
    if (!ferry_scheduler_await(ticket, awaited, timeout_ns))
        return ferry_fail(err, FERRY_E_TIMEOUT, "the transfer is still under way");
    return ferry_job_is_done(ticket) ? ferry_error_forward(err, &ticket->error) : FERRY_OK;
}

ferry_status ferry_job_join(ferry_job *job, ferry_error *err)
{
    const ferry_status status = ferry_ticket_wait(job, FERRY_DONE, FERRY_FOREVER, err);
    ferry_ticket_release(job);
    return status;
}

ferry_status ferry_ticket_order_stream(ferry_ticket *ticket, ferry_stream stream, ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    ferry_device *owner = NULL;
    ferry_streams streams;
    if (stream != FERRY_STREAM_NONE)
        FERRY_TRY(ferry_stream_device(stream, &owner, err));
    FERRY_TRY(ferry_streams_find(&streams, stream, owner != NULL ? 0 : ticket->gpus, err));

    /* With no stream to do the waiting, the host must. */
    const ferry_moment moment = streams.count > 0 ? FERRY_QUEUED : FERRY_DONE;
    FERRY_TRY(ferry_ticket_wait(ticket, moment, FERRY_FOREVER, err));
    const ferry_status status =
        ferry_job_is_done(ticket) ? FERRY_E_BUSY : ferry_scheduler_order(ticket, &streams, err);
    return status == FERRY_E_BUSY ? ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, err)
                                  : status;
}

ferry_status ferry_ticket_on_done(ferry_ticket *ticket, ferry_done_fn callback, void *context,
                                  ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    FERRY_REQUIRE(callback, err);
    FERRY_TRY(ferry_engine_check_job(ticket, err));
    if (!ferry_job_is_done(ticket) && ferry_scheduler_poll_for(ticket))
        ferry_threads_wake_one();
    return ferry_callbacks_add(ticket, callback, context, err);
}

void ferry_ticket_cancel(ferry_ticket *ticket)
{
    if (ticket == NULL || !ticket->is_cancellable || ferry_job_is_done(ticket) ||
        ferry_engine_check_job(ticket, NULL) != FERRY_OK)
        return;
    ferry_scheduler_cancel_through(ticket);
    ferry_threads_wake_one();
}

uint64_t ferry_ticket_progress(const ferry_ticket *ticket)
{
    return ticket != NULL ? ticket->bytes_done : 0;
}

ferry_status ferry_ticket_get_stats(const ferry_ticket *ticket, ferry_ticket_stats *stats,
                                    ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    FERRY_REQUIRE(stats, err);
    if (!ferry_job_is_done(ticket) && ferry_engine_check_job(ticket, NULL) == FERRY_OK)
        ferry_scheduler_catch_up(); /* no thread polls for a mark */
    if (!ferry_job_is_done(ticket))
        return ferry_fail(err, FERRY_E_BUSY, "the transfer is still under way");
    const ferry_ticket_stats figures = {
        .bytes = ticket->bytes_done,
        .routes = ticket->routes,
        .wait_ns = ticket->started_ns - ticket->submitted_ns,
        .run_ns = ticket->done_ns - ticket->started_ns,
        .host_ns = ticket->on_host.total_ns,
        .gpu_ns = ticket->on_gpu.total_ns,
    };
    return FERRY_WRITE_RESULT(ferry_ticket_stats, stats, &figures, err);
}
