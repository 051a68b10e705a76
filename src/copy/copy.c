/* The copy calls: make a plan, and give it to the direct or the staged executor. */
#include "copy/copy.h"

#include "base/interrupt.h"
#include "base/options.h"
#include "direct/copy.h"
#include "direct/on_stream.h"

/* A copy that is one step of a larger call has no callback, and asks that call's interrupt. */
static bool is_still_wanted(ferry_ticket *ticket, const ferry_copy_options *options, uint64_t total)
{
    return options->progress != NULL
               ? options->progress(options->progress_context, ferry_ticket_progress(ticket), total)
               : ferry_interrupt_check(NULL) == FERRY_OK;
}

ferry_status ferry_wait_with_progress(ferry_ticket *ticket, const ferry_copy_options *options,
                                      uint64_t total, ferry_error *err)
{
    while ((options->progress != NULL || ferry_interrupt_is_possible()) &&
           ferry_ticket_wait(ticket, FERRY_DONE, FERRY_PROGRESS_INTERVAL_NS, NULL) ==
               FERRY_E_TIMEOUT) {
        if (!is_still_wanted(ticket, options, total)) {
            ferry_ticket_cancel(ticket);
            break;
        }
    }
    return ferry_job_join(ticket, err);
}

static ferry_status execute(const ferry_work *work, const ferry_copy_options *options,
                            ferry_ticket **ticket, ferry_error *err)
{
    /* A copy among host memory may still depend on a GPU, which can write pinned memory. */
    const ferry_plan *plan = work->plan;
    ferry_streams streams;
    FERRY_TRY(ferry_streams_find(&streams, options->stream,
                                 plan->gpus != 0 ? plan->gpus : plan->pinning_gpus, err));
    const ferry_wait_style style = ticket != NULL              ? FERRY_BY_TICKET
                                   : options->progress != NULL ? FERRY_BLOCKING_WITH_PROGRESS
                                                               : FERRY_BLOCKING;
    if (plan->run_count == 0)
        streams.count = 0; /* with nothing to copy, there is nothing to wait for */
    else if (ferry_direct_accepts(plan, &streams, style))
        return ferry_direct_copy(work, &streams, ticket, err);

    const ferry_job_spec spec = {
        .kind = FERRY_JOB_STAGED, .streams = &streams, .work = work, .defers_wake = ticket == NULL};
    if (ticket != NULL)
        return ferry_submit(&spec, ticket, err);
    const uint64_t total = plan->bytes;
    ferry_job *job = NULL;
    FERRY_TRY(ferry_submit(&spec, &job, err));
    ferry_job_spin_if_gated(job, FERRY_PROGRESS_INTERVAL_NS);
    return ferry_wait_with_progress(job, options, total, err);
}

ferry_status ferry_work_run(const ferry_work *work, const ferry_copy_options *options,
                            ferry_ticket **ticket, ferry_error *err)
{
    ferry_copy_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &chosen, options, err));
    const uint64_t total = work->plan->bytes; /* a job takes the plan over */
    FERRY_TRY(execute(work, &chosen, ticket, err));
    if (ticket == NULL && chosen.progress != NULL)
        chosen.progress(chosen.progress_context, total, total);
    return FERRY_OK;
}

static ferry_status copy(const ferry_pair *pairs, size_t count, const ferry_copy_options *options,
                         ferry_ticket **ticket, ferry_error *err)
{
    ferry_plan plan;
    FERRY_TRY(ferry_plan_pairs(&plan, pairs, count, &ferry_this_machine, err));
    const ferry_status status = ferry_work_run(&(ferry_work){.plan = &plan}, options, ticket, err);
    ferry_plan_free(&plan);
    return status;
}

ferry_status ferry_copy_many(const ferry_pair *pairs, size_t count,
                             const ferry_copy_options *options, ferry_error *err)
{
    return copy(pairs, count, options, NULL, err);
}

ferry_status ferry_copy_many_async(const ferry_pair *pairs, size_t count,
                                   const ferry_copy_options *options, ferry_ticket **ticket,
                                   ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    return copy(pairs, count, options, ticket, err);
}

ferry_status ferry_copy_many_on_stream(const ferry_pair *pairs, size_t count, ferry_stream stream,
                                       ferry_error *err)
{
    bool is_queued = false;
    /* The blocking copy explains what is wrong with a list that is missing or too long. */
    if (stream != FERRY_STREAM_NONE && pairs != NULL && count <= INT32_MAX)
        FERRY_TRY(ferry_queue_on_stream(pairs, count, stream, &is_queued, err));
    if (is_queued)
        return FERRY_OK;
    const ferry_copy_options options = {
        .struct_size = sizeof(options),
        .stream = FERRY_WAITS(unqueued_list_for_stream) ? stream : FERRY_STREAM_NONE};
    return copy(pairs, count, &options, NULL, err);
}

ferry_status ferry_copy(const ferry_view *dst, const ferry_view *src,
                        const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(dst, err);
    FERRY_REQUIRE(src, err);
    return copy(&(ferry_pair){.dst = *dst, .src = *src}, 1, options, NULL, err);
}

ferry_status ferry_copy_bytes(void *dst, const void *src, size_t bytes,
                              const ferry_copy_options *options, ferry_error *err)
{
    ferry_pair pair;
    int64_t size = 0;
    FERRY_TRY(ferry_pair_of_bytes(&pair, &size, dst, src, bytes, err));
    return copy(&pair, 1, options, NULL, err);
}
