/*
 * A lane is a chain of staged jobs, in which each is the `previous` of the next. The scheduler does
 * all of a lane's waiting, and the GPU none. A GPU has only a few copy queues, and four streams
 * whose copies wait for an event can block every copy in the process.
 */
#ifndef FERRY_COPY_LANE_H
#define FERRY_COPY_LANE_H

#include <pthread.h>

#include <tensorferry/transferer.h>

#include "engine/submit.h"
#include "plan/footprint.h"

struct ferry_lane {
    ferry_device *device;
    bool is_upload;
    unsigned fork_count;

    pthread_mutex_t lock;      /* guards all below */
    ferry_job *tail;           /* the last job, or NULL */
    ferry_footprint footprint; /* of the jobs that the next one could run beside */
    /* For the caller's kernels. It is NULL until asked for, and may be read without the lock. */
    _Atomic(ferry_stream) stream;
};

/* The device must be open. */
void ferry_lane_init(ferry_lane *lane, ferry_device *device, bool is_upload);

/* Waits for the lane, unless it was inherited through a fork. */
void ferry_lane_close(ferry_lane *lane);

/* Submits a job at the end of the lane. The lane sets the spec's streams, previous job and GPUs. */
ferry_status ferry_lane_submit(ferry_lane *lane, ferry_job_spec spec, ferry_job **job,
                               ferry_error *err);

/*
 * If `job`, which is done, is the lane's last, the lane lets go of it. Later jobs then do not
 * inherit its failure. Returns whether it was the last.
 */
bool ferry_lane_forget(ferry_lane *lane, ferry_job *job);

#endif
