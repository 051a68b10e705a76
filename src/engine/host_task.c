#include "engine/host_task.h"

#include "base/thread.h"
#include "base/thread_pool.h"
#include "engine/engine.h"

static void *work_in_background(void *argument)
{
    ferry_chore *chore = argument;
    chore->outcome.status = chore->work(chore, &chore->outcome);
    chore->is_over = true;
    ferry_team_rouse();
    return NULL;
}

static bool advance(ferry_errand *errand, ferry_job *job)
{
    ferry_chore *chore = (ferry_chore *)errand;
    if (!chore->has_begun) {
        pthread_t thread;
        chore->has_begun = true;
        if (job->has_failed) {
            chore->outcome = job->error;
            return true;
        }
        if (ferry_thread_start(&thread, "ferry-chore", work_in_background, chore, &chore->outcome))
            chore->is_over = true;
        else
            pthread_detach(thread);
    }
    if (!chore->is_over)
        return false;
    if (chore->outcome.status != FERRY_OK)
        ferry_job_fail(job, &chore->outcome);
    return true;
}

static void dismiss(ferry_errand *errand)
{
    ferry_chore *chore = (ferry_chore *)errand;
    chore->end(chore, &chore->outcome);
}

/* Gives a job that follows the streams. `errand` may be NULL, and stays the caller's on failure. */
static ferry_status start(const ferry_streams *streams, uint64_t gpus, ferry_errand *errand,
                          ferry_job **started, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(NULL, streams->count, &job, err));
    job->gpus = gpus;
    if (errand != NULL)
        ferry_job_give_errand(job, errand);
    const ferry_status status = ferry_engine_start(job, streams, err);
    if (status == FERRY_OK) {
        *started = job;
    } else {
        job->errand = NULL;
        ferry_ticket_release(job);
    }
    return status;
}

static ferry_status work_here(ferry_chore *chore, const ferry_streams *streams, ferry_error *err)
{
    ferry_job *mark = NULL;
    if (streams->count > 0) {
        FERRY_TRY(start(streams, 0, NULL, &mark, err));
        const ferry_status status = ferry_ticket_wait(mark, FERRY_DONE, FERRY_FOREVER, err);
        ferry_ticket_release(mark);
        FERRY_TRY(status);
    }
    return chore->work(chore, err);
}

ferry_status ferry_chore_run(ferry_chore *chore, ferry_stream stream, uint64_t gpus,
                             ferry_ticket **ticket, ferry_error *err)
{
    ferry_streams streams;
    ferry_error outcome;
    chore->errand = (ferry_errand){advance, dismiss};
    ferry_status status = ferry_streams_find(&streams, stream, gpus, &outcome);
    if (status == FERRY_OK && ticket == NULL) {
        status = work_here(chore, &streams, &outcome);
    } else if (status == FERRY_OK &&
               (status = start(&streams, gpus, &chore->errand, ticket, &outcome)) == FERRY_OK) {
        ferry_team_rouse();
        return FERRY_OK;
    }
    outcome.status = status;
    chore->end(chore, &outcome);
    return ferry_error_forward(err, &outcome);
}
