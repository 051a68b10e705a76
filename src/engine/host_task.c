/* Host tasks that block. Each runs on its caller's thread, or on a new one if it has a ticket. */
#include "engine/submit.h"

#include "base/thread.h"

static void end(ferry_thread_task *task, const ferry_error *outcome)
{
    ferry_job *job = task->job;
    task->end(task, outcome);
    ferry_job_end_task(job, outcome);
}

static void *work_in_background(void *argument)
{
    ferry_thread_task *task = argument;
    ferry_error outcome;
    outcome.status = task->work(task, &outcome);
    end(task, &outcome);
    return NULL;
}

static void start_thread(void *context, ferry_job *job)
{
    ferry_thread_task *task = context;
    task->job = job;
    pthread_t thread;
    ferry_error failure;
    if (ferry_job_check(job, &failure) == FERRY_OK &&
        ferry_thread_start(&thread, "ferry-task", work_in_background, task, &failure) == FERRY_OK)
        pthread_detach(thread);
    else
        end(task, &failure);
}

static ferry_status work_here(ferry_thread_task *task, const ferry_streams *streams,
                              ferry_error *err)
{
    ferry_job *mark = NULL;
    FERRY_TRY(ferry_submit(&(ferry_job_spec){.streams = streams, .defers_wake = true}, &mark, err));
    FERRY_TRY(ferry_job_join(mark, err));
    return task->work(task, err);
}

ferry_status ferry_thread_task_run(ferry_thread_task *task, ferry_stream stream, uint64_t gpus,
                                   ferry_ticket **ticket, ferry_error *err)
{
    ferry_streams streams;
    const ferry_job_spec spec = {.kind = FERRY_JOB_HOST_TASK,
                                 .streams = &streams,
                                 .run = start_thread,
                                 .context = task,
                                 .is_cancellable = true,
                                 .gpus = gpus};
    ferry_error outcome;
    ferry_status status = ferry_streams_find(&streams, stream, gpus, &outcome);
    if (status == FERRY_OK)
        status = ticket != NULL ? ferry_submit(&spec, ticket, &outcome)
                                : work_here(task, &streams, &outcome);
    outcome.status = status;
    if (ticket == NULL || status != FERRY_OK)
        task->end(task, &outcome);
    return ferry_error_forward(err, &outcome);
}
