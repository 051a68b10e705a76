#include "engine/host_task.h"

#include "base/thread.h"
#include "base/thread_pool.h"
#include "engine/engine.h"

static void *work_in_background(void *argument)
{
    ferry_thread_task *task = argument;
    task->outcome.status = task->work(task, &task->outcome);
    task->is_over = true;
    ferry_threads_wake_one();
    return NULL;
}

static bool advance(ferry_job_task *job_task, ferry_job *job)
{
    ferry_thread_task *task = (ferry_thread_task *)job_task;
    if (!task->has_begun) {
        pthread_t thread;
        task->has_begun = true;
        if (job->has_failed) {
            task->outcome = job->error;
            return true;
        }
        if (ferry_thread_start(&thread, "ferry-chore", work_in_background, task, &task->outcome))
            task->is_over = true;
        else
            pthread_detach(thread);
    }
    if (!task->is_over)
        return false;
    if (task->outcome.status != FERRY_OK)
        ferry_job_fail(job, &task->outcome);
    return true;
}

static void dismiss(ferry_job_task *job_task)
{
    ferry_thread_task *task = (ferry_thread_task *)job_task;
    task->end(task, &task->outcome);
}

/* Gives a job that follows the streams. `job_task` may be NULL, and stays the caller's on failure.
 */
static ferry_status start(const ferry_streams *streams, uint64_t gpus, ferry_job_task *job_task,
                          ferry_job **started, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(NULL, streams->count, &job, err));
    job->gpus = gpus;
    if (job_task != NULL)
        ferry_job_give_job_task(job, job_task);
    const ferry_status status = ferry_engine_start(job, streams, err);
    if (status == FERRY_OK) {
        *started = job;
    } else {
        job->job_task = NULL;
        ferry_ticket_release(job);
    }
    return status;
}

static ferry_status work_here(ferry_thread_task *task, const ferry_streams *streams,
                              ferry_error *err)
{
    ferry_job *mark = NULL;
    if (streams->count > 0) {
        FERRY_TRY(start(streams, 0, NULL, &mark, err));
        const ferry_status status = ferry_ticket_wait(mark, FERRY_DONE, FERRY_FOREVER, err);
        ferry_ticket_release(mark);
        FERRY_TRY(status);
    }
    return task->work(task, err);
}

ferry_status ferry_thread_task_run(ferry_thread_task *task, ferry_stream stream, uint64_t gpus,
                                   ferry_ticket **ticket, ferry_error *err)
{
    ferry_streams streams;
    ferry_error outcome;
    task->job_task = (ferry_job_task){advance, dismiss};
    ferry_status status = ferry_streams_find(&streams, stream, gpus, &outcome);
    if (status == FERRY_OK && ticket == NULL) {
        status = work_here(task, &streams, &outcome);
    } else if (status == FERRY_OK &&
               (status = start(&streams, gpus, &task->job_task, ticket, &outcome)) == FERRY_OK) {
        ferry_threads_wake_one();
        return FERRY_OK;
    }
    outcome.status = status;
    task->end(task, &outcome);
    return ferry_error_forward(err, &outcome);
}
