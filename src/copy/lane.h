/*
 * A lane is a chain of jobs, each the previous of the next. All its waiting is done by the
 * scheduler, and none on the GPU: a GPU has only a few copy queues, and four streams whose copies
 * wait for an event can block every copy in the process.
 */
#ifndef FERRY_COPY_LANE_H
#define FERRY_COPY_LANE_H

#include <pthread.h>

#include <tensorferry/transferer.h>

#include "engine/job.h"
#include "plan/footprint.h"

struct ferry_lane {
    ferry_device *device;
    bool is_upload;
    unsigned generation;

    pthread_mutex_t lock; /* for all below */
    ferry_job *tail;
    ferry_footprint footprint; /* of the jobs that the next one could run beside */
    ferry_stream stream;       /* NULL until it is asked for */
};

/* The device is open. */
void ferry_lane_init(ferry_lane *lane, ferry_device *device, bool is_upload);

/* Waits for the lane, unless it was inherited through a fork. */
void ferry_lane_close(ferry_lane *lane);

/* Submits a job that has room for one gate more. The caller keeps its reference. */
ferry_status ferry_lane_submit(ferry_lane *lane, ferry_job *job, ferry_error *err);

/* If a done job is the last, lets go of it and so of its failure. Returns whether it was. */
bool ferry_lane_forget(ferry_lane *lane, ferry_job *job);

#endif
