/* A task: blocking work that follows the caller's streams, on its thread or on a new one. */
#ifndef FERRY_ENGINE_HOST_TASK_H
#define FERRY_ENGINE_HOST_TASK_H

#include "engine/job.h"

typedef struct ferry_thread_task ferry_thread_task;
struct ferry_thread_task {
    ferry_job_task job_task;
    ferry_status (*work)(ferry_thread_task *task, ferry_error *err);
    /* Is called once, whatever happens, and before the ticket is done. It must not wait. */
    void (*end)(ferry_thread_task *task, const ferry_error *outcome);

    /* These start as zeros: */
    bool has_begun;
    atomic_bool is_over;
    ferry_error outcome;
};

/* `stream` and `gpus` are as for ferry_streams_find(). With `ticket` NULL it blocks. */
ferry_status ferry_thread_task_run(ferry_thread_task *task, ferry_stream stream, uint64_t gpus,
                                   ferry_ticket **ticket, ferry_error *err);

#endif
