/*
 * Learns how threads should write staging memory for an upload. The best kind of store depends on
 * the CPU, the size, the number of threads and even the neighbours' use of memory, and the worst is
 * under half as fast. So for each size the tuner times the uploads that happen anyway, uses the
 * fastest kind, and now and then tries another. A trial that falls behind is given up, so that the
 * upload is not much slower than its neighbours.
 *
 * Using fewer threads is tried in the same way. On a quiet machine that costs no speed, and on a
 * busy one it can.
 */
#ifndef FERRY_ENGINE_TUNER_H
#define FERRY_ENGINE_TUNER_H

#include "engine/job.h"

/* ---- One table of timings ---- */

/* A zeroed tuner has no timings. One thread at a time may use it. */
typedef struct ferry_tuner {
    struct ferry_tuner_size {
        uint64_t uploads;
        double rates[FERRY_FILL_METHODS]; /* 0 until tried */
    } sizes[64];                          /* by power of two */
} ferry_tuner;

/* Gives `guess` until there are timings. Only an upload that will be timed is used for a trial. */
ferry_fill_choice ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                                     bool will_be_timed);

/* Whether a trial that has moved `done` of its `bytes` in this time should be given up. */
bool ferry_trial_is_behind(const ferry_fill_choice *choice, uint64_t bytes, uint64_t done,
                           uint64_t elapsed_ns);

/* The method moved `done` bytes of an upload of `bytes` in this time. */
void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_fill_method method, uint64_t done,
                        uint64_t elapsed_ns);

/* ---- The engine's tables. These need the scheduler's lock. ---- */

/* Chooses `job->fill` at a job's first launch. `overlaps` says that other chunks are in flight. */
void ferry_tuner_begin(ferry_job *job, bool overlaps);

/* Is called whenever one of the job's chunks has arrived. */
void ferry_tuner_watch(ferry_job *job);

/* Every job that began calls this at its end. */
void ferry_tuner_end(const ferry_job *job);

void ferry_tuner_reset(void);

#endif
