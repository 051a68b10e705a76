#include "engine/submit.h"

#include <sched.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/fork.h"
#include "engine/engine.h"
#include "engine/scheduler.h"

/* Reserved storage is enough for one stream, one event, one GPU and the host. */
#define LEAST_ROOM (sizeof(ferry_job) + 2 * sizeof(ferry_gate) + 2 * sizeof(ferry_link_queue))

enum {
    /* Passive jobs that nobody asks about would otherwise pile up. */
    MOST_UNSEEN_JOBS = 16
};

static ferry_status allocate(size_t room, ferry_job **job, ferry_error *err)
{
    if ((*job = ferry_malloc(1, room, err)) == NULL)
        return FERRY_E_NOMEM;
    **job = (ferry_job){.room = room, .references = 1};
    return FERRY_OK;
}

static size_t stream_count(const ferry_job_spec *spec)
{
    return spec->streams != NULL ? spec->streams->count : 0;
}

static bool has_chunks(const ferry_job_spec *spec)
{
    return spec->work != NULL && spec->work->plan->run_count > 0;
}

static ferry_status add_gates(ferry_job *job, const ferry_job_spec *spec, ferry_error *err)
{
    if (spec->event != NULL)
        job->gates[job->gate_count++] =
            (ferry_gate){.gpu = spec->event_gpu, .event = spec->event, .is_borrowed = true};
    for (size_t i = 0; FERRY_WAITS(job_for_streams) && i < stream_count(spec); i++) {
        ferry_device *gpu = spec->streams->items[i].gpu;
        ferry_stream stream = spec->streams->items[i].stream;
        if (spec->kind != FERRY_JOB_DIRECT && gpu->backend->stream_is_idle(gpu, stream))
            continue;
        ferry_event event = NULL;
        FERRY_TRY(gpu->backend->event_record(gpu, stream, &event, err));
        job->gates[job->gate_count++] = (ferry_gate){.gpu = gpu, .event = event};
    }
    return FERRY_OK;
}

static void take_plan(ferry_job *job, const ferry_work *work)
{
    job->plan = &job->own_plan;
    if (work == NULL)
        return;
    job->shift = work->shift;
    job->shared = work->shared;
    if (work->shared != NULL) {
        work->shared->references++;
        job->plan = work->plan;
    } else {
        job->own_plan = *work->plan;
        *work->plan = (ferry_plan){0};
    }
    job->gpus |= job->plan->gpus;
    job->bytes = job->plan->bytes;
    job->routes = job->plan->run_count > 0 ? job->plan->routes : 0;
}

static void make_links(ferry_job *job)
{
    const ferry_plan *plan = job->plan;
    job->links = (ferry_link_queue *)(void *)(job->gates + job->gate_count);
    const ferry_device *last = NULL;
    for (size_t i = 0; i < plan->chunk_count; i++) {
        const ferry_chunk *chunk = &plan->chunks[i];
        const ferry_device *gpu = ferry_group_gpu(&plan->groups[chunk->runs->group]);
        if (i == 0 || gpu != last)
            job->links[job->link_count++] =
                (ferry_link_queue){.job = job, .chunk = chunk, .node = ferry_engine_node_of(gpu)};
        job->links[job->link_count - 1].end = chunk + 1;
        last = gpu;
    }
}

/* Whether all that is left of the job is in GPUs' queues, so that a stream can wait for it. */
static bool starts_queued(const ferry_job_spec *spec)
{
    return spec->kind != FERRY_JOB_HOST_TASK && !has_chunks(spec) &&
           (spec->awaited == NULL || ferry_job_has(spec->awaited, FERRY_IS_QUEUED));
}

static void fill(ferry_job *job, const ferry_job_spec *spec)
{
    static const unsigned moments[] = {
        [FERRY_START_AFTER_LAUNCH] = FERRY_IS_LAUNCHED, [FERRY_START_AFTER_DONE] = FERRY_IS_DONE};
    job->kind = spec->kind;
    job->fork_count = ferry_fork_count();
    job->starts_after = moments[spec->start];
    job->is_cancellable = spec->kind == FERRY_JOB_STAGED || spec->is_cancellable;
    job->was_gated = job->gate_count > 0;
    job->gpus = spec->gpus;
    job->bytes = spec->bytes;
    job->routes = spec->routes;
    job->release = spec->release;
    job->run = spec->run;
    job->context = spec->context;
    job->previous = ferry_job_retain(spec->previous);
    job->awaited = ferry_job_retain(spec->awaited);
    job->reached = starts_queued(spec) ? FERRY_IS_QUEUED : 0;
    job->moments = spec->previous == NULL ? job->reached : 0;
    take_plan(job, spec->work);
    make_links(job);
}

void ferry_job_wake(const ferry_job *job)
{
    /*
     * A pass here starts a DMA sooner than a sleeping thread could. A host stage is left to that
     * thread, since posting one from here would wake all the copiers.
     */
    const ferry_plan *plan = job->plan;
    if (job->kind == FERRY_JOB_STAGED &&
        (plan->chunk_count == 0 ||
         (plan->group_count == 1 && plan->groups->route->slot == FERRY_NO_SLOT &&
          plan->groups->route->stages[0] == FERRY_GPU)))
        ferry_scheduler_try_pass();
    if (ferry_engine_is_busy())
        ferry_threads_wake_one();
}

static ferry_status start(ferry_job *job, const ferry_job_spec *spec, ferry_error *err)
{
    if (spec->kind == FERRY_JOB_STAGED && !has_chunks(spec) && stream_count(spec) == 0 &&
        spec->event == NULL && spec->previous == NULL && spec->awaited == NULL) {
        fill(job, spec);
        job->moments = FERRY_ALL_MOMENTS;
        return FERRY_OK;
    }

    FERRY_TRY(ferry_engine_enter(&(ferry_needs){.copiers = true, .work = spec->work}, err));
    const ferry_status status = add_gates(job, spec, err);
    if (status == FERRY_OK) {
        fill(job, spec);
        ferry_dependencies_add(job);
        if (!spec->is_passive)
            ferry_scheduler_poll_for(job);
    }
    ferry_engine_leave();
    while (status != FERRY_OK && job->gate_count > 0)
        ferry_job_drop_last_gate(job);
    if (status == FERRY_OK && spec->is_passive && ferry_unfinished_jobs() > MOST_UNSEEN_JOBS)
        ferry_scheduler_try_pass();
    if (status == FERRY_OK && !spec->defers_wake)
        ferry_job_wake(job);
    return status;
}

ferry_status ferry_submit(const ferry_job_spec *spec, ferry_job **job, ferry_error *err)
{
    const size_t links =
        has_chunks(spec) ? (size_t)__builtin_popcountll(spec->work->plan->gpus) + 1 : 0;
    const size_t room = sizeof(ferry_job) + (stream_count(spec) + 1) * sizeof(ferry_gate) +
                        links * sizeof(ferry_link_queue);
    ferry_job *made = spec->storage;
    if (made == NULL || made->room < room)
        FERRY_TRY(allocate(room, &made, err));
    const ferry_status status = start(made, spec, err);
    if (made != spec->storage)
        ferry_ticket_release(status == FERRY_OK ? spec->storage : made);
    if (status == FERRY_OK)
        *job = made;
    return status;
}

ferry_status ferry_job_reserve(ferry_job **storage, ferry_error *err)
{
    return allocate(LEAST_ROOM, storage, err);
}

void ferry_job_reclaim(ferry_job *job, ferry_plan *plan)
{
    while (job->references > 1) { /* the scheduler and the next job let go within a pass */
        ferry_scheduler_catch_up();
        sched_yield();
    }
    *plan = job->own_plan;
    *job = (ferry_job){.room = job->room, .references = 1};
}

ferry_job *ferry_job_retain(ferry_job *job)
{
    if (job != NULL)
        job->references++;
    return job;
}

bool ferry_job_is_done(const ferry_job *job)
{
    return ferry_job_has(job, FERRY_IS_DONE);
}

void ferry_job_await(ferry_job *job, ferry_moment moment)
{
    if (job != NULL)
        ferry_scheduler_await(job, 1U << moment | FERRY_IS_DONE, FERRY_FOREVER);
}

void ferry_job_spin_if_gated(ferry_job *job, uint64_t timeout_ns)
{
    if (job->was_gated)
        ferry_threads_help_awake(&job->moments, FERRY_IS_DONE, ferry_deadline(timeout_ns));
}

uint64_t ferry_job_started_ns(const ferry_job *job)
{
    return job->started_ns;
}

void ferry_job_abandon(ferry_job *mark)
{
    ferry_job_fail(mark, &ferry_cancellation);
}

ferry_status ferry_job_check(const ferry_job *job, ferry_error *err)
{
    if (job != NULL && (job->has_failed || job->is_cancelled))
        return ferry_error_forward(err, job->has_failed ? &job->error : &ferry_cancellation);
    return FERRY_OK;
}

void ferry_job_end_task(ferry_job *job, const ferry_error *outcome)
{
    if (outcome->status != FERRY_OK)
        ferry_job_fail(job, outcome);
    ferry_defer_to_pass(&job->action, ferry_job_finish);
    ferry_scheduler_try_pass();
    if (ferry_engine_is_busy())
        ferry_threads_wake_one();
}

typedef struct loop_part {
    void (*run)(void *context, size_t piece);
    void *context;
    size_t first;
} loop_part;

static void run_in_part(void *context, size_t piece)
{
    const loop_part *part = context;
    part->run(part->context, part->first + piece);
}

ferry_status ferry_engine_for_each(size_t pieces, void (*run)(void *context, size_t piece),
                                   void *context, ferry_error *err)
{
    const size_t most = 1024; /* well within what the copiers' queue holds */
    for (loop_part part = {.run = run, .context = context}; part.first < pieces;
         part.first += most) {
        FERRY_TRY(ferry_engine_enter(&(ferry_needs){0}, err));
        ferry_threads_for_each(ferry_min(pieces - part.first, most), run_in_part, &part);
        ferry_engine_leave();
    }
    return FERRY_OK;
}

ferry_status ferry_engine_check_job(const ferry_job *job, ferry_error *err)
{
    return ferry_job_is_done(job) ? FERRY_OK : ferry_fork_check(job->fork_count, "transfer", err);
}
