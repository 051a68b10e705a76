#include "copy/lane.h"

#include <tensorferry/config.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/fork.h"
#include "plan/planner.h"

struct ferry_transferer {
    ferry_lane uploads;
    ferry_lane downloads;
};

void ferry_lane_init(ferry_lane *lane, ferry_device *device, bool is_upload)
{
    *lane =
        (ferry_lane){.device = device, .is_upload = is_upload, .fork_count = ferry_fork_count()};
    pthread_mutex_init(&lane->lock, NULL);
}

static ferry_status check_owner(const ferry_lane *lane, ferry_error *err)
{
    return ferry_fork_check(lane->fork_count, "lane", err);
}

void ferry_lane_close(ferry_lane *lane)
{
    if (check_owner(lane, NULL) == FERRY_OK) {
        ferry_job_await(lane->tail, FERRY_DONE);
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
 * A job that touches nothing of the unfinished ones starts as soon as the previous job has launched
 * its last chunk, which keeps the link full between them. Any other waits until that one is done.
 */
static ferry_status append(ferry_lane *lane, ferry_job_spec *spec, const ferry_footprint *footprint,
                           ferry_job **job, ferry_error *err)
{
    ferry_streams streams;
    if (lane->stream != NULL && FERRY_WAITS(lane_for_its_stream)) {
        FERRY_TRY(lane->device->backend->stream_check(lane->device, lane->stream, err));
        spec->streams = ferry_one_stream(&streams, lane->device, lane->stream);
    }
    const bool is_alone = lane->tail == NULL || ferry_job_is_done(lane->tail);
    const bool must_wait = !is_alone && ferry_footprints_clash(&lane->footprint, footprint);
    spec->start = must_wait && FERRY_WAITS(lane_for_clash) ? FERRY_START_AFTER_DONE
                                                           : FERRY_START_AFTER_LAUNCH;
    spec->previous = lane->tail;
    spec->defers_wake = true; /* until the lane is unlocked */
    spec->gpus = ferry_gpu_bit(lane->device);
    FERRY_TRY(ferry_submit(spec, job, err));
    lane->tail = ferry_job_retain(*job);
    if (is_alone || must_wait)
        lane->footprint = (ferry_footprint){0};
    ferry_footprint_add(&lane->footprint, footprint);
    return FERRY_OK;
}

ferry_status ferry_lane_submit(ferry_lane *lane, ferry_job_spec spec, ferry_job **job,
                               ferry_error *err)
{
    const ferry_footprint footprint = spec.work != NULL
                                          ? ferry_footprint_of(spec.work->plan, spec.work->shift)
                                          : (ferry_footprint){0};
    pthread_mutex_lock(&lane->lock);
    const ferry_status status = append(lane, &spec, &footprint, job, err);
    pthread_mutex_unlock(&lane->lock);
    FERRY_TRY(status);
    ferry_job_wake(*job);
    ferry_ticket_release(spec.previous); /* the reference that the lane had to its old tail */
    return FERRY_OK;
}

static ferry_status check_direction(const ferry_lane *lane, const ferry_plan *plan,
                                    ferry_error *err)
{
    const ferry_space own_space = {.gpu = lane->device->info.is_gpu ? lane->device : NULL};
    for (size_t i = 0; i < plan->group_count; i++) {
        const ferry_space *end = lane->is_upload ? &plan->groups[i].dst : &plan->groups[i].src;
        if (ferry_space_is_same(end, &own_space) || plan->groups[i].is_fill)
            continue;
        const char *place = end->gpu != NULL ? end->gpu->info.name : "host memory";
        return ferry_fail(err, FERRY_E_INVALID,
                          "the %s lane of %s cannot copy %s %s: an upload must end on the lane's "
                          "device, and a download start there",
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
    FERRY_TRY(
        ferry_lane_submit(lane, (ferry_job_spec){.awaited = awaited, .work = work}, &job, err));
    if (ticket != NULL)
        *ticket = job;
    else
        ferry_ticket_release(job);
    return FERRY_OK;
}

ferry_status ferry_lane_copy(ferry_lane *lane, const ferry_pair *pairs, size_t count,
                             ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    ferry_plan plan;
    FERRY_TRY(ferry_plan_pairs(&plan, pairs, count, &ferry_this_machine, err));
    const ferry_status status = queue(lane, &(ferry_work){.plan = &plan}, NULL, ticket, err);
    ferry_plan_free(&plan);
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
    FERRY_TRY(ferry_work_from_plan(&work, plan, dst_offset, src_offset, err));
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

/* Retains and returns the lane's last job, which may be NULL. */
static ferry_job *hold_tail(ferry_lane *lane)
{
    pthread_mutex_lock(&lane->lock);
    ferry_job *tail = ferry_job_retain(lane->tail);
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
    /* A new mark takes a moment even on an idle stream, so a timeout of 0 would expire. */
    FERRY_TRY(gpu->backend->stream_check(gpu, stream, err));
    if (gpu->backend->stream_is_idle(gpu, stream))
        return FERRY_OK;
    ferry_job *mark = NULL;
    FERRY_TRY(ferry_stream_mark(gpu, stream, &mark, err));
    const ferry_status status =
        ferry_ticket_wait(mark, FERRY_DONE, ferry_time_until(deadline_ns), err);
    if (status == FERRY_E_TIMEOUT) /* so that polling does not pile up marks */
        ferry_job_abandon(mark);
    ferry_ticket_release(mark);
    return status;
}

ferry_status ferry_lane_wait(ferry_lane *lane, uint64_t timeout_ns, ferry_error *err)
{
    FERRY_REQUIRE(lane, err);
    FERRY_TRY(check_owner(lane, err));
    const uint64_t deadline = ferry_deadline(timeout_ns);
    ferry_stream stream = lane->stream;
    ferry_job *tail = hold_tail(lane);

    /* Wait for the caller's kernels first, so that they have ended even if a copy has failed. */
    ferry_status status = stream != NULL && FERRY_WAITS(host_for_lane_stream)
                              ? await_kernels(lane->device, stream, deadline, err)
                              : FERRY_OK;
    if (tail != NULL && status != FERRY_E_TIMEOUT && FERRY_WAITS(host_for_lane)) {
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
    /* Repeats if another thread has queued a job meanwhile, since that job shares the failure. */
    for (bool is_clear = false; !is_clear;) {
        ferry_job *tail = hold_tail(lane);
        is_clear = tail == NULL ||
                   ferry_ticket_wait(tail, FERRY_DONE, FERRY_FOREVER, NULL) == FERRY_OK ||
                   ferry_lane_forget(lane, tail);
        ferry_ticket_release(tail);
    }
}

void ferry_lane_cancel(ferry_lane *lane)
{
    if (lane == NULL || check_owner(lane, NULL) != FERRY_OK)
        return;
    ferry_job *tail = hold_tail(lane);
    ferry_ticket_cancel(tail);
    ferry_ticket_release(tail);
}

static ferry_status open_stream(ferry_lane *lane, ferry_stream *stream, ferry_error *err)
{
    ferry_device *gpu = lane->device;
    pthread_mutex_lock(&lane->lock);
    *stream = lane->stream;
    const ferry_status status =
        *stream == NULL ? gpu->backend->stream_create(gpu, stream, err) : FERRY_OK;
    lane->stream = *stream;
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

    ferry_job *tail = hold_tail(lane);
    const ferry_status status =
        tail != NULL ? FERRY_WAIT(lane_stream_for_copies, ferry_ticket_order_stream(tail, own, err))
                     : FERRY_OK;
    ferry_ticket_release(tail);
    if (status == FERRY_OK)
        *stream = own;
    return status;
}

/* ---- A transferer is a pair of lanes ---- */

ferry_status ferry_transferer_create(ferry_device *device, ferry_transferer **transferer,
                                     ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(transferer, err);
    FERRY_TRY(ferry_warm_up(device, err));
    ferry_transferer *created = ferry_malloc(1, sizeof(*created), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    ferry_lane_init(&created->uploads, device, true);
    ferry_lane_init(&created->downloads, device, false);
    *transferer = created;
    return FERRY_OK;
}

ferry_lane *ferry_transferer_uploads(ferry_transferer *transferer)
{
    return transferer != NULL ? &transferer->uploads : NULL;
}

ferry_lane *ferry_transferer_downloads(ferry_transferer *transferer)
{
    return transferer != NULL ? &transferer->downloads : NULL;
}

void ferry_transferer_destroy(ferry_transferer *transferer)
{
    if (transferer == NULL)
        return;
    ferry_lane_close(&transferer->uploads);
    ferry_lane_close(&transferer->downloads);
    ferry_free(transferer);
}
