/* The copy calls: plan, then take a direct or submit a job. */
#include "copy/copy.h"

#include "base/options.h"
#include "base/thread_pool.h"
#include "direct/copy.h"
#include "engine/engine.h"

static const ferry_topology this_machine = {ferry_find_region, ferry_gpu, ferry_are_peers,
                                            ferry_has_kernels, ferry_engine_has_convert_buffers};

typedef struct request {
    const ferry_work *work;
    ferry_copy_options options;
    ferry_streams streams;
} request;

ferry_status ferry_copy_begin(ferry_planner *planner, size_t pair_count, ferry_error *err)
{
    if (pair_count > INT32_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "%zu tensors are too many for one transfer",
                          pair_count);
    ferry_planner_begin(planner, pair_count, &this_machine);
    return FERRY_OK;
}

ferry_status ferry_copy_add_all(ferry_planner *planner, const ferry_pair *pairs, ferry_error *err)
{
    for (size_t i = 0; i < planner->pair_count; i++) {
        ferry_prefetch_ahead(&pairs[i].dst);
        ferry_prefetch_ahead(&pairs[i].src);
        FERRY_TRY(ferry_planner_add(planner, &pairs[i].dst, &pairs[i].src, pairs[i].scaling,
                                    pairs[i].name, err));
    }
    return ferry_planner_end(planner, err);
}

static ferry_status prepare(request *r, const ferry_work *work, const ferry_copy_options *options,
                            ferry_error *err)
{
    r->work = work;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &r->options, options, err));
    /* A copy among host memory may still depend on a GPU, which can write pinned memory. */
    const uint64_t gpus = work->plan->gpus != 0 ? work->plan->gpus : work->plan->pinning_gpus;
    return ferry_streams_find(&r->streams, r->options.stream, gpus, err);
}

static ferry_status start(const request *r, ferry_ticket **ticket, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(r->work, r->streams.count + 1, &job, err));
    ferry_status status = FERRY_OK;
    if (job->plan->run_count == 0)
        job->moments = FERRY_ALL_MOMENTS;
    else if (r->options.progress == NULL && ferry_direct_applies(job->plan, &r->streams, false))
        status = ferry_direct_start(job, &r->streams, err);
    else
        status = ferry_engine_start(job, &r->streams, err);

    if (status == FERRY_OK)
        *ticket = job;
    else
        ferry_ticket_release(job);
    return status;
}

static ferry_status follow(ferry_ticket *ticket, const ferry_copy_options *options,
                           ferry_error *err)
{
    if (options->progress == NULL)
        return ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, err);

    const uint64_t total = ticket->plan->bytes;
    while (ferry_ticket_wait(ticket, FERRY_DONE, FERRY_PROGRESS_INTERVAL_NS, NULL) ==
           FERRY_E_TIMEOUT) {
        if (!options->progress(options->progress_context, ferry_ticket_progress(ticket), total)) {
            ferry_ticket_cancel(ticket);
            break;
        }
    }
    return ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, err);
}

static ferry_status run(const request *r, ferry_error *err)
{
    const ferry_plan *plan = r->work->plan;
    if (plan->run_count > 0 && ferry_direct_applies(plan, &r->streams, true) &&
        (r->options.progress == NULL || ferry_direct_is_brief(plan, &r->streams)))
        return ferry_direct_run(r->work, &r->streams, err);

    ferry_ticket *ticket = NULL;
    FERRY_TRY(start(r, &ticket, err));
    const ferry_status status = follow(ticket, &r->options, err);
    ferry_ticket_release(ticket);
    return status;
}

ferry_status ferry_work_run(const ferry_work *work, const ferry_copy_options *options,
                            ferry_error *err)
{
    request r;
    FERRY_TRY(prepare(&r, work, options, err));
    const uint64_t total = work->plan->bytes; /* a job takes the plan over */
    FERRY_TRY(run(&r, err));
    if (r.options.progress != NULL)
        r.options.progress(r.options.progress_context, total, total);
    return FERRY_OK;
}

ferry_status ferry_work_start(const ferry_work *work, const ferry_copy_options *options,
                              ferry_ticket **ticket, ferry_error *err)
{
    request r;
    FERRY_TRY(prepare(&r, work, options, err));
    r.options.progress = NULL; /* it is for blocking calls */
    FERRY_TRY(start(&r, ticket, err));
    if ((*ticket)->plan->run_count > 0)
        ferry_threads_wake_one();
    return FERRY_OK;
}

ferry_status ferry_copy_finish(ferry_planner *planner, const ferry_copy_options *options,
                               ferry_error *err)
{
    FERRY_TRY(ferry_planner_end(planner, err));
    return ferry_work_run(&(ferry_work){.plan = &planner->plan}, options, err);
}

ferry_status ferry_copy_many(const ferry_pair *pairs, size_t count,
                             const ferry_copy_options *options, ferry_error *err)
{
    if (count > 0)
        FERRY_REQUIRE(pairs, err);
    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, count, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = ferry_work_run(&(ferry_work){.plan = &planner.plan}, options, err);
    ferry_plan_free(&planner.plan);
    return status;
}

ferry_status ferry_copy_many_async(const ferry_pair *pairs, size_t count,
                                   const ferry_copy_options *options, ferry_ticket **ticket,
                                   ferry_error *err)
{
    if (count > 0)
        FERRY_REQUIRE(pairs, err);
    FERRY_REQUIRE(ticket, err);
    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, count, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = ferry_work_start(&(ferry_work){.plan = &planner.plan}, options, ticket, err);
    ferry_plan_free(&planner.plan);
    return status;
}

ferry_status ferry_copy(const ferry_view *dst, const ferry_view *src,
                        const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(dst, err);
    FERRY_REQUIRE(src, err);
    return ferry_copy_many(&(ferry_pair){.dst = *dst, .src = *src}, 1, options, err);
}

ferry_status ferry_pair_of_bytes(ferry_pair *pair, int64_t *size, void *dst, const void *src,
                                 size_t bytes, ferry_error *err)
{
    if (bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "%zu bytes is too large a copy", bytes);
    *size = (int64_t)bytes;
    *pair = (ferry_pair){.dst = {.data = dst, .shape = size, .rank = 1},
                         .src = {.data = (void *)src, .shape = size, .rank = 1}};
    return FERRY_OK;
}

ferry_status ferry_copy_bytes(void *dst, const void *src, size_t bytes,
                              const ferry_copy_options *options, ferry_error *err)
{
    ferry_pair pair;
    int64_t size = 0;
    FERRY_TRY(ferry_pair_of_bytes(&pair, &size, dst, src, bytes, err));
    return ferry_copy_many(&pair, 1, options, err);
}
