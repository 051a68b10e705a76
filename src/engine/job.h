/* A transfer in progress, or with nothing to copy, a mark. Its public face is the ticket. */
#ifndef FERRY_ENGINE_JOB_H
#define FERRY_ENGINE_JOB_H

#include "base/trace.h"
#include "engine/counters.h"
#include "kernels/copy.h"
#include "plan/shared.h"

/* The public moments, as bits, and one more. */
enum {
    FERRY_IS_DONE = 1U << FERRY_DONE,
    FERRY_IS_READ = 1U << FERRY_SOURCE_FREE,
    FERRY_IS_QUEUED = 1U << FERRY_QUEUED,
    FERRY_IS_LAUNCHED = FERRY_IS_QUEUED << 1, /* every chunk has a op, or has had one */
    FERRY_ALL_MOMENTS = 2 * FERRY_IS_LAUNCHED - 1,
};

/* A point on one of the caller's streams that the job waits for. */
typedef struct ferry_gate {
    ferry_device *gpu;
    ferry_event event;
    bool is_borrowed; /* its owner keeps it until the job is done */
} ferry_gate;

typedef struct ferry_ticket ferry_job;

/* Work other than copying, for a job that has no chunks. Such a job cannot be cancelled. */
typedef struct ferry_job_task ferry_job_task;
struct ferry_job_task {
    /*
     * Is polled under the scheduler's lock once the gates have passed or the job has failed, until
     * it says that the work is over. It must not wait.
     */
    bool (*advance)(ferry_job_task *job_task, ferry_job *job);
    /* Frees it, as soon as it is over, or if the job was never submitted. */
    void (*dismiss)(ferry_job_task *job_task);
};

struct ferry_ticket {
    atomic_uint references;
    atomic_uint moments; /* that it and all its leaders have reached */
    atomic_bool is_cancelled;
    atomic_bool has_failed;
    atomic_bool has_callbacks;
    _Atomic uint64_t bytes_done;
    struct ferry_callback *callbacks; /* the notifier's own */

    /* Constant once the job is submitted: */
    unsigned generation; /* of the engine that runs it, which a fork replaces */
    uint64_t gpus;       /* whose default streams NULL stands for */
    ferry_plan *plan;    /* its own, or the shared one's */
    ferry_plan own_plan;
    ferry_copy_plan *shared;
    ferry_shift shift;
    bool has_job_task;
    uint64_t queued_bytes; /* that a pipeline has queued for it */
    size_t chunk_count;    /* for the engine to move: none if the copies took the direct */
    unsigned starts_after; /* which moment of its previous; 0 outside a lane */

    /* To be read only once it is done: */
    ferry_error error;
    uint64_t submitted_ns;
    uint64_t started_ns;
    uint64_t done_ns;
    ferry_stopwatch on_host;
    ferry_stopwatch on_gpu;

    /* The scheduler's own: */
    ferry_job_task *job_task; /* NULL once it is over */
    ferry_job *next;
    ferry_job *previous;     /* the job before it in its lane, held until that is done */
    ferry_job *next_in_lane; /* the one after it */
    ferry_job *awaited;      /* any other job that must be done first, held until it is */
    unsigned reached;        /* by itself, whatever its previous has */
    bool awaits_previous;    /* it waits for its previous, and is in no queue */
    bool is_listed;          /* it has yet to launch all that it is going to */
    bool next_is_cold;
    ferry_store store;         /* for packing; set before the first launch */
    struct ferry_tuner *tuner; /* that is to learn from it, or NULL */
    uint64_t sample_epoch;
    ferry_trace_span trace;
    uint64_t last_visit; /* these two are for walks through what it depends on */
    ferry_job *next_to_visit;
    size_t launched;
    uint64_t bytes_in_flight;
    size_t chunks_read;
    size_t chunks_queued;
    size_t gate_count;
    ferry_gate gates[];
};

/* First in, first out. A job is in one at most. Zero is empty. */
typedef struct ferry_job_queue {
    ferry_job *first;
    ferry_job *last;
} ferry_job_queue;

static inline void ferry_job_push(ferry_job_queue *queue, ferry_job *job)
{
    job->next = NULL;
    *(queue->first != NULL ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static inline ferry_job *ferry_job_pop(ferry_job_queue *queue)
{
    ferry_job *job = queue->first;
    if (job != NULL)
        queue->first = job->next;
    return job;
}

static inline ferry_job *ferry_job_retain(ferry_job *job)
{
    job->references++;
    return job;
}

static inline bool ferry_job_is_done(const ferry_job *job)
{
    return (job->moments & FERRY_IS_DONE) != 0;
}

/*
 * On success it has taken over the work's plan, or retained it if it is shared. `work` is NULL for
 * a mark. The job starts with the caller's one reference.
 */
ferry_status ferry_job_create(const ferry_work *work, size_t most_gates, ferry_job **job,
                              ferry_error *err);

/* Makes a done job that nobody else holds as good as new, except for its own plan. */
void ferry_job_renew(ferry_job *job);

/* Makes the job wait for the work now on `stream`. */
ferry_status ferry_job_add_gate(ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err);

/* The job owns it from then on. */
static inline void ferry_job_give_job_task(ferry_job *job, ferry_job_task *job_task)
{
    job->job_task = job_task;
    job->has_job_task = true;
}

/* Drops what need not be waited for any more, which is all once it has failed. True if all is. */
bool ferry_job_poll_gates(ferry_job *job);

/* Keeps the first failure. Any thread that works on the job may call it. */
void ferry_job_fail(ferry_job *job, const ferry_error *failure);

/* Fails a job that was cancelled, if it has anything left to give up. */
void ferry_job_apply_cancel(ferry_job *job);

#endif
