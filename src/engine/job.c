#include "engine/job.h"

#include "base/alloc.h"

const ferry_error ferry_cancellation = {.status = FERRY_E_CANCELLED,
                                        .message = "the transfer was cancelled"};

void ferry_job_fail(ferry_job *job, const ferry_error *failure)
{
    if (!atomic_exchange(&job->has_failed, true))
        job->error = *failure;
}

void ferry_job_drop_last_gate(ferry_job *job)
{
    const ferry_gate *gate = &job->gates[--job->gate_count];
    if (!gate->is_borrowed)
        gate->gpu->backend->event_destroy(gate->gpu, gate->event);
}

static void destroy(ferry_action *action)
{
    ferry_job *job = FERRY_OWNER(action, ferry_job, action);
    ferry_plan_free(&job->own_plan);
    ferry_copy_plan_release(job->shared);
    ferry_free(job);
}

void ferry_ticket_release(ferry_ticket *ticket)
{
    if (ticket != NULL && atomic_fetch_sub(&ticket->references, 1) == 1)
        destroy(&ticket->action);
}

/* Freeing the plan may close a file, which can block. */
void ferry_job_release_locked(ferry_job *job)
{
    if (job != NULL && atomic_fetch_sub(&job->references, 1) == 1)
        ferry_defer_past_unlock(&job->action, destroy);
}
