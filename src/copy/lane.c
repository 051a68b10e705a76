#include "copy/lane.h"

#include "base/clock.h"
#include "base/thread_pool.h"
#include "copy/copy.h"
#include "engine/engine.h"
#include "engine/scheduler.h"

void ferry_lane_init(ferry_lane *lane, ferry_device *device, bool is_upload)
{
    *lane = (ferry_lane){device, is_upload, .generation = ferry_engine_generation()};
    pthread_mutex_init(&lane->lock, NULL);
}

static ferry_status check_owner(const ferry_lane *lane, ferry_error *err)
{
    return ferry_engine_check_generation(lane->generation, "lane", err);
}

void ferry_lane_close(ferry_lane *lane)
{
    if (check_owner(lane, NULL) == FERRY_OK) {
        if (lane->tail != NULL)
            ferry_scheduler_await(lane->tail, FERRY_IS_DONE, FERRY_FOREVER);
        if (lane->stream != NULL) {
            (void)lane->device->backend->stream_sync(lane->device, lane->stream, NULL);
            lane->device->backend->stream_destroy(lane->device, lane->stream);
        }
        pthread_mutex_destroy(&lane->lock);
    }
    ferry_ticket_release(lane->tail);
}

/* ---- Queueing ---- */

/*
 * A job that is clear of all unfinished ones starts as soon as its previous has launched its last
 * chunk, which keeps the link full between them.
 */
static ferry_status append(ferry_lane *lane, ferry_job *job, const ferry_footprint *footprint,
                           ferry_error *err)
{
    ferry_streams streams;
    streams.count = lane->stream != NULL;
    streams.items[0].gpu = lane->device;
    streams.items[0].stream = lane->stream;
    if (lane->stream != NULL)
        FERRY_TRY(lane->device->backend->stream_check(lane->device, lane->stream, err));

    const bool is_alone = lane->tail == NULL || ferry_job_is_done(lane->tail);
    const bool must_wait = !is_alone && ferry_footprints_clash(&lane->footprint, footprint);
    job->starts_after = must_wait ? FERRY_IS_DONE : FERRY_IS_LAUNCHED;
    job->previous = lane->tail;
    const ferry_status status = ferry_engine_start(job, &streams, err);
    if (status != FERRY_OK) {
        job->previous = NULL;
        return status;
    }
    lane->tail = ferry_job_retain(job); /* the job has taken over the reference to the old one */
    if (is_alone || must_wait)
        lane->footprint = (ferry_footprint){0};
    ferry_footprint_add(&lane->footprint, footprint);
    return FERRY_OK;
}

ferry_status ferry_lane_submit(ferry_lane *lane, ferry_job *job, ferry_error *err)
{
    const ferry_plan *plan = job->plan;
    if (lane->device->info.is_gpu)
        job->gpus |= UINT64_C(1) << lane->device->index;
    /* With nothing to copy, a job is only waits, and a stream can take those over. */
    if (plan->run_count == 0 &&
        (job->awaited == NULL || (job->awaited->moments & FERRY_IS_QUEUED) != 0))
        job->reached = FERRY_IS_QUEUED;
    const ferry_footprint footprint = ferry_footprint_of(plan, job->shift);

    pthread_mutex_lock(&lane->lock);
    const ferry_status status = append(lane, job, &footprint, err);
    pthread_mutex_unlock(&lane->lock);
    FERRY_TRY(status);

    /* A turn starts a DMA sooner than a thread could wake. For staging, it would wake them all. */
    if (plan->run_count == 0 || (plan->group_count == 1 && plan->groups->route == FERRY_ROUTE_DMA))
        ferry_scheduler_try_pass();
    if (ferry_scheduler_is_busy())
        ferry_threads_wake_one();
    return FERRY_OK;
}

static ferry_status check_direction(const ferry_lane *lane, const ferry_plan *plan,
                                    ferry_error *err)
{
    const ferry_space host_address = {.gpu = lane->device->info.is_gpu ? lane->device : NULL};
    for (size_t i = 0; i < plan->group_count; i++) {
        const ferry_space *end = lane->is_upload ? &plan->groups[i].dst : &plan->groups[i].src;
        if (ferry_space_is_same(end, &host_address) || plan->groups[i].is_fill)
            continue;
        const char *place = end->gpu != NULL ? end->gpu->info.name : "host memory";
        return ferry_fail(err, FERRY_E_INVALID, "the %s lane of %s cannot copy %s %s",
                          lane->is_upload ? "upload" : "download", lane->device->info.name,
                          lane->is_upload ? "to" : "from",
                          end->file != NULL ? end->file->path : place);
    }
    return FERRY_OK;
}

/* `work`, `awaited` and `ticket` may be NULL. */
static ferry_status queue(ferry_lane *lane, const ferry_work *work, ferry_job *awaited,
                          ferry_ticket **ticket, ferry_error *err)
{
    FERRY_TRY(check_owner(lane, err));
    if (work != NULL)
        FERRY_TRY(check_direction(lane, work->plan, err));
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(work, 1, &job, err));
    job->awaited = awaited != NULL ? ferry_job_retain(awaited) : NULL;

    const ferry_status status = ferry_lane_submit(lane, job, err);
    if (status != FERRY_OK)
        ferry_ticket_release(awaited);
    if (status == FERRY_OK && ticket != NULL)
        *ticket = job;
    else
        ferry_ticket_release(job);
    return status;
}

ferry_status ferry_lane_copy(ferry_lane *lane, const ferry_pair *pairs, size_t count,
                             ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    if (count > 0)
        FERRY_REQUIRE(pairs, err);
    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, count, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = queue(lane, &(ferry_work){.plan = &planner.plan}, NULL, ticket, err);
    ferry_plan_free(&planner.plan);
    return status;
}

ferry_status ferry_lane_copy_bytes(ferry_lane *lane, void *dst, const void *src, size_t bytes,
                                   ferry_ticket **ticket, ferry_error *err)
{
    ferry_pair pair;
    int64_t size = 0;
    FERRY_TRY(ferry_pair_of_bytes(&pair, &size, dst, src, bytes, err));
    return ferry_lane_copy(lane, &pair, 1, ticket, err);
}

ferry_status ferry_lane_run(ferry_lane *lane, ferry_copy_plan *plan, uint64_t dst_offset,
                            uint64_t src_offset, ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_REQUIRE(plan, err);
    ferry_work work;
    FERRY_TRY(ferry_work_from_plan(&work, plan, (ferry_shift){dst_offset, src_offset}, err));
    return queue(lane, &work, NULL, ticket, err);
}

ferry_status ferry_lane_mark(ferry_lane *lane, ferry_ticket **mark, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_REQUIRE(mark, err);
    return queue(lane, NULL, NULL, mark, err);
}

ferry_status ferry_lane_follow(ferry_lane *lane, ferry_ticket *ticket, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_REQUIRE(ticket, err);
    FERRY_TRY(ferry_engine_check_job(ticket, err));
    return queue(lane, NULL, ticket, NULL, err);
}

/* ---- Waiting ---- */

/* The caller releases the tail, which may be NULL. */
static ferry_job *hold_tail(ferry_lane *lane, ferry_stream *stream)
{
    pthread_mutex_lock(&lane->lock);
    ferry_job *tail = lane->tail != NULL ? ferry_job_retain(lane->tail) : NULL;
    if (stream != NULL)
        *stream = lane->stream;
    pthread_mutex_unlock(&lane->lock);
    return tail;
}

bool ferry_lane_forget(ferry_lane *lane, ferry_job *job)
{
    pthread_mutex_lock(&lane->lock);
    const bool is_last = lane->tail == job;
    if (is_last)
        lane->tail = NULL;
    pthread_mutex_unlock(&lane->lock);
    if (is_last)
        ferry_ticket_release(job);
    return is_last;
}

static ferry_status await_kernels(ferry_device *gpu, ferry_stream stream, uint64_t deadline_ns,
                                  ferry_error *err)
{
    /* Even on an idle stream a new mark takes a moment, which a poll does not have. */
    FERRY_TRY(gpu->backend->stream_check(gpu, stream, err));
    if (gpu->backend->stream_is_idle(gpu, stream))
        return FERRY_OK;
    ferry_job *mark = NULL;
    FERRY_TRY(ferry_stream_mark(gpu, stream, &mark, err));
    ferry_error failure;
    const ferry_status status =
        ferry_ticket_wait(mark, FERRY_DONE, ferry_time_until(deadline_ns), &failure);
    if (status == FERRY_E_TIMEOUT) /* which ends it, so that polling does not pile up marks */
        ferry_job_fail(mark, &failure);
    ferry_ticket_release(mark);
    return status == FERRY_OK ? FERRY_OK : ferry_error_forward(err, &failure);
}

ferry_status ferry_lane_wait(ferry_lane *lane, uint64_t timeout_ns, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_TRY(check_owner(lane, err));
    const uint64_t deadline = ferry_deadline(timeout_ns);
    ferry_stream stream = NULL;
    ferry_job *tail = hold_tail(lane, &stream);

    /* The caller's kernels come first, so that a failure too means that all has stopped. */
    ferry_status status =
        stream != NULL ? await_kernels(lane->device, stream, deadline, err) : FERRY_OK;
    if (tail != NULL && status != FERRY_E_TIMEOUT) {
        const ferry_status copied =
            ferry_ticket_wait(tail, FERRY_DONE, ferry_time_until(deadline), err);
        status = copied != FERRY_OK ? copied : status;
    }
    ferry_ticket_release(tail);
    return status;
}

void ferry_lane_reset(ferry_lane *lane)
{
    if (lane == NULL || check_owner(lane, NULL) != FERRY_OK)
        return;
    /* Again if another thread has queued something meanwhile, which then shares the failure. */
    for (bool is_clear = false; !is_clear;) {
        ferry_job *tail = hold_tail(lane, NULL);
        if (tail != NULL)
            ferry_scheduler_await(tail, FERRY_IS_DONE, FERRY_FOREVER);
        is_clear = tail == NULL || !tail->has_failed || ferry_lane_forget(lane, tail);
        ferry_ticket_release(tail);
    }
}

void ferry_lane_cancel(ferry_lane *lane)
{
    if (lane == NULL || check_owner(lane, NULL) != FERRY_OK)
        return;
    ferry_job *tail = hold_tail(lane, NULL);
    ferry_ticket_cancel(tail);
    ferry_ticket_release(tail);
}

static ferry_status open_stream(ferry_lane *lane, ferry_stream *stream, ferry_error *err)
{
    ferry_device *gpu = lane->device;
    pthread_mutex_lock(&lane->lock);
    const ferry_status status =
        lane->stream == NULL ? gpu->backend->stream_create(gpu, &lane->stream, err) : FERRY_OK;
    *stream = lane->stream;
    pthread_mutex_unlock(&lane->lock);
    return status;
}

ferry_status ferry_lane_stream(ferry_lane *lane, ferry_stream *stream, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_REQUIRE(stream, err);
    FERRY_TRY(check_owner(lane, err));
    ferry_stream own = FERRY_STREAM_NONE;
    if (lane->device->info.is_gpu)
        FERRY_TRY(open_stream(lane, &own, err));

    ferry_job *tail = hold_tail(lane, NULL);
    const ferry_status status = tail != NULL ? ferry_ticket_order_stream(tail, own, err) : FERRY_OK;
    ferry_ticket_release(tail);
    if (status == FERRY_OK)
        *stream = own;
    return status;
}
