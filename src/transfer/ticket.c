/* Waiting on a job. */
#include <tensorferry/ticket.h>

#include "base/clock.h"
#include "base/team.h"
#include "transfer/engine.h"
#include "transfer/scheduler.h"

static bool is_done(const ferry_ticket *ticket)
{
    return (ticket->moments & ferry_moment_bit(FERRY_DONE)) != 0;
}

static ferry_status outcome(const ferry_ticket *ticket, ferry_error *err)
{
    return is_done(ticket) ? ferry_error_forward(err, &ticket->error) : FERRY_OK;
}

ferry_status ferry_ticket_wait(ferry_ticket *ticket, ferry_moment moment, uint64_t timeout_ns,
                               ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    if ((unsigned)moment > FERRY_QUEUED)
        return ferry_fail(err, FERRY_E_INVALID, "%d is not a moment", (int)moment);
    const unsigned awaited = ferry_moment_bit(moment) | ferry_moment_bit(FERRY_DONE);
    if ((ticket->moments & awaited) != 0)
        return outcome(ticket, err);
    if (ferry_engine_has_lost(ticket))
        return ferry_fail(err, FERRY_E_UNAVAILABLE,
                          "the transfer belongs to the process that this one was forked from");

    uint64_t deadline = 0;
    if (__builtin_add_overflow(ferry_now_ns(), timeout_ns, &deadline))
        deadline = FERRY_FOREVER;
    ferry_scheduler_turn();
    if (!ferry_team_help(&ticket->moments, awaited, deadline))
        return ferry_fail(err, FERRY_E_TIMEOUT, "the transfer is still under way");
    return outcome(ticket, err);
}

ferry_status ferry_ticket_order_stream(ferry_ticket *ticket, ferry_stream stream, ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    ferry_device *owner = NULL;
    ferry_streams streams;
    if (stream != FERRY_STREAM_NONE)
        FERRY_TRY(ferry_stream_device(stream, &owner, err));
    FERRY_TRY(ferry_streams_find(&streams, stream, owner != NULL ? 0 : ticket->plan.gpus, err));

    FERRY_TRY(ferry_ticket_wait(ticket, FERRY_QUEUED, FERRY_FOREVER, err));
    if (!is_done(ticket))
        FERRY_TRY(ferry_scheduler_order(ticket, &streams, err));
    /* A part that has failed already is no longer there for the stream to wait on. */
    return ticket->has_failed ? ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, err)
                              : FERRY_OK;
}

void ferry_ticket_cancel(ferry_ticket *ticket)
{
    if (ticket != NULL)
        ticket->is_cancelled = true;
}

uint64_t ferry_ticket_progress(const ferry_ticket *ticket)
{
    return ticket != NULL ? ticket->bytes_done : 0;
}
