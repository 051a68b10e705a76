/*
 * Learns how threads should write staging memory for an upload. The best kind of store depends on
 * the CPU, the size, the number of threads and even the neighbours' use of memory, and the worst is
 * under half as fast. So for each size the tuner times the uploads that happen anyway, uses the
 * fastest kind, and now and then tries another.
 */
#ifndef FERRY_ENGINE_TUNER_H
#define FERRY_ENGINE_TUNER_H

#include <stdint.h>

#include "kernels/copy.h"

/* ---- One table of timings ---- */

/* A zeroed tuner knows nothing. It is for one thread at a time. */
typedef struct ferry_tuner {
    struct ferry_tuner_size {
        uint64_t uploads;
        double rates[FERRY_STORE_COUNT]; /* 0 until tried */
    } sizes[64];                         /* by power of two */
} ferry_tuner;

/* Gives `guess` until there are timings. Only an upload that will be timed is used for a trial. */
ferry_store ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                               bool will_be_timed);

void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_store store, uint64_t elapsed_ns);

/* ---- The engine's tables. These need the scheduler's lock. ---- */

/* What the tuner keeps about one staged job. */
typedef struct ferry_upload_sample {
    ferry_store store;  /* how the job's threads write its slots */
    ferry_tuner *tuner; /* that is to learn from the job, or NULL */
    uint64_t epoch;
} ferry_upload_sample;

typedef struct ferry_upload_facts {
    const ferry_upload_sample *previous; /* of the job before it in its lane, or NULL */
    uint64_t bytes;
    ferry_store guess;
    bool is_tunable; /* the job is one upload from memory */
    bool converts;
    bool overlaps; /* other chunks are in flight */
} ferry_upload_facts;

/* Every staged job calls these, at its first launch and at its end. */
void ferry_tuner_begin(ferry_upload_sample *sample, const ferry_upload_facts *facts);
void ferry_tuner_end(const ferry_upload_sample *sample, uint64_t bytes, uint64_t started_ns,
                     bool has_succeeded);

void ferry_tuner_reset(void);

#endif
