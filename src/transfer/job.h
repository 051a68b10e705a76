/* A transfer in progress. Its public face is the ticket. */
#ifndef FERRY_TRANSFER_JOB_H
#define FERRY_TRANSFER_JOB_H

#include "kernels/copy.h"
#include "transfer/plan.h"

/* A point on one of the caller's streams that the job waits for. */
typedef struct ferry_gate {
    ferry_device *gpu;
    ferry_event event;
} ferry_gate;

typedef struct ferry_ticket ferry_job;

struct ferry_ticket {
    atomic_uint references;
    atomic_uint moments; /* a bit for each that has been reached */
    atomic_bool is_cancelled;
    atomic_bool has_failed;
    _Atomic uint64_t bytes_done;
    unsigned generation; /* of the engine that runs it, which a fork replaces */
    ferry_plan plan;     /* constant once the job is submitted */
    ferry_error error;   /* to be read only after FERRY_DONE */

    /* The scheduler's own: */
    ferry_job *next;
    bool is_listed; /* it waits for its gates, or has chunks to launch */
    bool next_is_cold;
    ferry_store store; /* for packing; set before the first launch */
    size_t launched;
    uint64_t bytes_in_flight;
    size_t chunks_read;
    size_t chunks_queued;
    size_t gate_count;
    ferry_gate gates[];
};

static inline unsigned ferry_moment_bit(ferry_moment moment)
{
    return 1U << moment;
}

/* Takes over the plan, on success. The job starts with the caller's one reference. */
ferry_status ferry_job_create(ferry_plan *plan, size_t most_gates, ferry_job **job,
                              ferry_error *err);

/* Makes the job wait for the work now on `stream`. */
ferry_status ferry_job_add_gate(ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err);

/* Drops the gates that have been passed, or all once the job has failed. True if none is left. */
bool ferry_job_poll_gates(ferry_job *job);

void ferry_job_drop_gates(ferry_job *job);

/* Keeps the first failure. Any thread that works on the job may call it. */
void ferry_job_fail(ferry_job *job, const ferry_error *failure);

/* Tells the waiters. FERRY_DONE implies the other moments, which a failed job never reaches. */
void ferry_job_reach(ferry_job *job, ferry_moment moment);

#endif
