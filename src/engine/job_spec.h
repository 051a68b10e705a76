/* What a client tells the engine about a job. submit.h has the call that takes it. */
#ifndef FERRY_ENGINE_JOB_SPEC_H
#define FERRY_ENGINE_JOB_SPEC_H

#include "engine/user_streams.h"
#include "plan/locator.h"
#include "plan/shared.h"

/* What the planner is told about the real machine. Defined in engine.c. */
extern const ferry_topology ferry_this_machine;

/* A job is work that the engine follows until it is done. Users hold it as a ticket. */
typedef struct ferry_ticket ferry_job;

/* Which executor does the work. */
typedef enum ferry_job_kind {
    FERRY_JOB_STAGED,    /* the scheduler moves a plan's chunks; with no plan, the job only waits */
    FERRY_JOB_DIRECT,    /* the work is already on a stream, and the job waits for its end */
    FERRY_JOB_HOST_TASK, /* a function does the work on the host */
} ferry_job_kind;

/* When a job may start, as far as the previous job in its chain is concerned. */
typedef enum ferry_start_rule {
    FERRY_START_AT_ONCE,
    FERRY_START_AFTER_LAUNCH, /* once the previous job has launched its last chunk */
    FERRY_START_AFTER_DONE,
} ferry_start_rule;

/* A field that does not apply is left zero. */
typedef struct ferry_job_spec {
    ferry_job_kind kind;

    /* ---- What the job waits for. It retains the two jobs. ---- */

    const ferry_streams *streams; /* the work that is on these now */
    ferry_device *event_gpu;
    ferry_event event;  /* its owner keeps it until the job is done */
    ferry_job *awaited; /* must be done first, and passes on its failure */
    /*
     * The job is not reported as queued, source-free or done until `previous` is. If that one
     * fails, so does this one. No other job may have the same `previous`.
     */
    ferry_job *previous;
    ferry_start_rule start;

    /* ---- The work ---- */

    /* Staged: on success the job has taken over the plan, or retained it if it is shared. */
    const ferry_work *work;
    /* Direct: what was queued, for the statistics. `routes` has a bit for each ferry_route. */
    uint64_t bytes;
    uint64_t routes;
    /* Direct: frees what the work used. It is called after the work and before the job is done. */
    void (*release)(void *context);
    /*
     * Host task: is called once, when the waits are over or the job has failed. It hands the work
     * to other threads, which end it with ferry_job_end_task().
     */
    void (*run)(void *context, ferry_job *job);
    void *context;
    bool is_cancellable; /* for a host task. A staged job always is, and a direct job never. */

    /* ---- The rest ---- */

    uint64_t gpus;    /* beside the plan's: those whose default streams a NULL stream stands for */
    bool defers_wake; /* the caller will at once wait for the job, or call ferry_job_wake() */
    /* Nothing hangs on the job's end, so no thread polls for it until somebody waits. */
    bool is_passive;
    ferry_job *storage; /* from ferry_job_reserve(), to save an allocation. Success consumes it. */
} ferry_job_spec;

#endif
