#include "transfer/job.h"

#include "base/alloc.h"
#include "base/team.h"

ferry_status ferry_job_create(ferry_plan *plan, size_t most_gates, ferry_job **job,
                              ferry_error *err)
{
    ferry_job *created = ferry_calloc(1, sizeof(*created) + most_gates * sizeof(ferry_gate), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    atomic_init(&created->references, 1);
    created->plan = *plan;
    *plan = (ferry_plan){0};
    *job = created;
    return FERRY_OK;
}

ferry_status ferry_job_add_gate(ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    ferry_event event = NULL;
    FERRY_TRY(gpu->backend->event_record(gpu, stream, &event, err));
    job->gates[job->gate_count++] = (ferry_gate){gpu, event};
    return FERRY_OK;
}

static void drop_last_gate(ferry_job *job)
{
    const ferry_gate *gate = &job->gates[--job->gate_count];
    gate->gpu->backend->event_destroy(gate->gpu, gate->event);
}

void ferry_job_drop_gates(ferry_job *job)
{
    while (job->gate_count > 0)
        drop_last_gate(job);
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
    ferry_job_drop_gates(job);
    return true;
}

void ferry_job_fail(ferry_job *job, const ferry_error *failure)
{
    if (!atomic_exchange(&job->has_failed, true))
        job->error = *failure;
}

void ferry_job_reach(ferry_job *job, ferry_moment moment)
{
    if (moment != FERRY_DONE && job->has_failed)
        return;
    job->moments |= ferry_moment_bit(moment);
    ferry_team_notify();
}

void ferry_ticket_release(ferry_ticket *ticket)
{
    if (ticket == NULL || atomic_fetch_sub(&ticket->references, 1) != 1)
        return;
    ferry_job_drop_gates(ticket); /* there are some only if it was never submitted */
    ferry_plan_free(&ticket->plan);
    ferry_free(ticket);
}
