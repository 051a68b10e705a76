/* The inside of a job. Only the engine sees it; clients use submit.h. */
#ifndef FERRY_ENGINE_JOB_H
#define FERRY_ENGINE_JOB_H

#include "base/trace.h"
#include "engine/actions.h"
#include "engine/counters.h"
#include "engine/job_spec.h"
#include "kernels/copy.h"

/* The public moments as bits, and one that is private. */
enum {
    FERRY_IS_DONE = 1U << FERRY_DONE,
    FERRY_IS_SOURCE_FREE = 1U << FERRY_SOURCE_FREE,
    FERRY_IS_QUEUED = 1U << FERRY_QUEUED,
    FERRY_IS_LAUNCHED = FERRY_IS_QUEUED << 1, /* no chunk is left to launch */
    FERRY_ALL_MOMENTS = 2 * FERRY_IS_LAUNCHED - 1,
};

/*
 * How threads fill an upload's slots. It is a ferry_store, or this: streaming stores by no more
 * threads than keep up with the link, which takes the least CPU time.
 */
typedef unsigned ferry_fill_method;
enum {
    FERRY_FILL_PACED = FERRY_STORE_COUNT,
    FERRY_FILL_METHODS,
};

typedef struct ferry_fill_choice {
    _Atomic ferry_fill_method method; /* threads read it for each piece */
    ferry_fill_method best;           /* differs from `method` during a trial */
    double best_rate;                 /* in bytes a nanosecond; 0 if there are no timings */
} ferry_fill_choice;

/* A point on one of the caller's streams. The job does not start until the stream has passed it. */
typedef struct ferry_gate {
    ferry_device *gpu;
    ferry_event event;
    bool is_borrowed; /* the job does not destroy the event */
} ferry_gate;

/*
 * A job's chunks for one GPU's link, or for the host. Each link launches its own chunks in order,
 * so a transfer to several GPUs keeps all their links busy. dispatch.c owns the fields.
 */
typedef struct ferry_link_queue {
    ferry_job *job;
    struct ferry_link_queue *next; /* in the line for a slot */
    const ferry_chunk *chunk;      /* the next to launch */
    const ferry_chunk *end;
    uint64_t bytes_in_flight;
    unsigned remote_ops;   /* in flight */
    size_t node;           /* which staging memory it uses; see ferry_engine_node_of() */
    ferry_pool_call probe; /* asks the page cache about the next few chunks */
    unsigned probed;       /* how many chunks, from `chunk` on, have been asked about */
    unsigned cold;         /* a bit for each of them, set if its file is not cached */
} ferry_link_queue;

typedef enum ferry_polling {
    FERRY_NOT_POLLED, /* a passive job, which passes look at only if they run for another reason */
    FERRY_POLLED,
    FERRY_POLLING_OVER,
} ferry_polling;

struct ferry_ticket {
    size_t room; /* the bytes allocated for it, with its gates and links */

    /* Any thread may read these: */
    atomic_uint references;
    atomic_uint moments; /* those that it and all the jobs before it in its chain have reached */
    atomic_bool is_cancelled;
    atomic_bool has_failed;
    atomic_bool has_callbacks;
    atomic_bool is_releasing; /* its direct work is over, and `release` is being called */
    _Atomic ferry_polling polling;
    _Atomic uint64_t bytes_done;
    struct ferry_callback *callbacks; /* guarded by the lock in callbacks.c */

    /* Constant once it is submitted; most are as in ferry_job_spec: */
    ferry_job_kind kind;
    unsigned fork_count;
    unsigned starts_after; /* the moment of `previous` that it waits for, or 0 */
    bool is_cancellable;
    bool was_gated; /* one of its streams was busy */
    uint64_t gpus;
    uint64_t bytes;
    uint64_t routes;
    ferry_plan *plan;    /* points to `own_plan`, or into `shared` */
    ferry_plan own_plan; /* empty unless the job is staged */
    ferry_copy_plan *shared;
    ferry_shift shift;
    void (*release)(void *context);
    void (*run)(void *context, ferry_job *job);
    void *context;

    /* To be read only once it is done: */
    ferry_error error;
    uint64_t submitted_ns;
    uint64_t started_ns;
    uint64_t done_ns;
    ferry_stopwatch on_host;
    ferry_stopwatch on_gpu;

    /* Guarded by the scheduler's lock: */
    ferry_action action;
    ferry_job *next;         /* in a queue of dependencies.c */
    ferry_job *previous;     /* retained until it is done */
    ferry_job *next_in_lane; /* the job whose `previous` this is */
    ferry_job *awaited;      /* retained until it is done */
    unsigned reached;        /* its own moments, which `previous` may be holding back */
    bool awaits_previous;
    ferry_trace_span trace;
    uint64_t last_visit; /* these two serve the walk in ferry_scheduler_order() */
    ferry_job *next_to_visit;
    ferry_fill_choice fill;    /* how threads write its slots; tuner.c sets these four */
    struct ferry_tuner *tuner; /* the table that is to get its timing, or NULL */
    uint64_t sample_epoch;
    bool has_given_up_trial;
    ferry_link_queue *links;
    size_t link_count;
    size_t links_launching; /* the links that may still launch a chunk */
    size_t ops_in_flight;
    size_t chunks_launched;
    size_t chunks_read;
    size_t chunks_queued;
    size_t gate_count;
    ferry_gate gates[];
};

/* Keeps the first failure. Any thread that works on the job may call it. */
void ferry_job_fail(ferry_job *job, const ferry_error *failure);

void ferry_job_drop_last_gate(ferry_job *job);

/* ferry_ticket_release() for the holder of the scheduler's lock. `job` may be NULL. */
void ferry_job_release_locked(ferry_job *job);

static inline bool ferry_job_has(const ferry_job *job, unsigned moments)
{
    return (job->moments & moments) != 0;
}

extern const ferry_error ferry_cancellation;

#endif
