/* A chore: blocking work that follows the caller's streams, on its thread or on a new one. */
#ifndef FERRY_ENGINE_HOST_TASK_H
#define FERRY_ENGINE_HOST_TASK_H

#include "engine/job.h"

typedef struct ferry_chore ferry_chore;
struct ferry_chore {
    ferry_errand errand;
    ferry_status (*work)(ferry_chore *chore, ferry_error *err);
    /* Is called once, whatever happens, and before the ticket is done. It must not wait. */
    void (*end)(ferry_chore *chore, const ferry_error *outcome);

    /* These start as zeros: */
    bool has_begun;
    atomic_bool is_over;
    ferry_error outcome;
};

/* `stream` and `gpus` are as for ferry_streams_find(). With `ticket` NULL it blocks. */
ferry_status ferry_chore_run(ferry_chore *chore, ferry_stream stream, uint64_t gpus,
                             ferry_ticket **ticket, ferry_error *err);

#endif
