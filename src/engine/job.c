#include "engine/job.h"

#include <string.h>

#include "base/alloc.h"

ferry_status ferry_job_create(const ferry_work *work, size_t most_gates, ferry_job **job,
                              ferry_error *err)
{
    ferry_job *created = ferry_calloc(1, sizeof(*created) + most_gates * sizeof(ferry_gate), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    atomic_init(&created->references, 1);
    created->plan = &created->own_plan;
    if (work != NULL && work->shared != NULL) {
        work->shared->references++;
        created->shared = work->shared;
        created->plan = work->plan;
        created->shift = work->shift;
    } else if (work != NULL) {
        created->own_plan = *work->plan;
        *work->plan = (ferry_plan){0};
    }
    created->gpus = created->plan->gpus;
    *job = created;
    return FERRY_OK;
}

static void drop_last_gate(ferry_job *job)
{
    const ferry_gate *gate = &job->gates[--job->gate_count];
    if (!gate->is_borrowed)
        gate->gpu->backend->event_destroy(gate->gpu, gate->event);
}

static void drop_gates(ferry_job *job)
{
    while (job->gate_count > 0)
        drop_last_gate(job);
}

void ferry_job_renew(ferry_job *job)
{
    const ferry_plan plan = job->own_plan;
    memset(job, 0, sizeof(*job));
    atomic_init(&job->references, 1);
    job->own_plan = plan;
    job->plan = &job->own_plan;
}

ferry_status ferry_job_add_gate(ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    ferry_event event = NULL;
    FERRY_TRY(gpu->backend->event_record(gpu, stream, &event, err));
    job->gates[job->gate_count++] = (ferry_gate){gpu, event, false};
    return FERRY_OK;
}

static bool poll_awaited(ferry_job *job)
{
    if (job->awaited != NULL && !job->has_failed) {
        if (!ferry_job_is_done(job->awaited))
            return false;
        if (job->awaited->has_failed)
            ferry_job_fail(job, &job->awaited->error);
    }
    ferry_ticket_release(job->awaited);
    job->awaited = NULL;
    return true;
}

static void dismiss_job_task(ferry_job *job)
{
    if (job->job_task != NULL)
        job->job_task->dismiss(job->job_task);
    job->job_task = NULL;
}

static bool poll_job_task(ferry_job *job)
{
    if (job->job_task != NULL && !job->job_task->advance(job->job_task, job))
        return false;
    dismiss_job_task(job);
    return true;
}

bool ferry_job_poll_gates(ferry_job *job)
{
    while (job->gate_count > 0 && !job->has_failed) {
        const ferry_gate *gate = &job->gates[job->gate_count - 1];
        bool has_happened = false;
        ferry_error failure;
        if (gate->gpu->backend->event_query(gate->gpu, gate->event, &has_happened, &failure))
            ferry_job_fail(job, &failure);
        else if (!has_happened)
            return false;
        drop_last_gate(job);
    }
    drop_gates(job);
    return poll_awaited(job) && poll_job_task(job);
}

void ferry_job_fail(ferry_job *job, const ferry_error *failure)
{
    if (!atomic_exchange(&job->has_failed, true))
        job->error = *failure;
}

void ferry_job_apply_cancel(ferry_job *job)
{
    const bool waits_in_lane =
        job->starts_after != 0 && (job->awaited != NULL || job->gate_count > 0);
    if (job->is_cancelled && (job->launched < job->chunk_count || waits_in_lane))
        ferry_job_fail(job, &(ferry_error){FERRY_E_CANCELLED, "the transfer was cancelled"});
}

void ferry_ticket_release(ferry_ticket *ticket)
{
    if (ticket == NULL || atomic_fetch_sub(&ticket->references, 1) != 1)
        return;
    drop_gates(ticket); /* there are some only if it was never submitted */
    dismiss_job_task(ticket);
    ferry_plan_free(&ticket->own_plan);
    ferry_copy_plan_release(ticket->shared);
    ferry_free(ticket);
}
