#include "engine/tuner.h"

#include <string.h>

#include "base/clock.h"
#include "engine/chunk_op.h"

enum {
    /* Smaller uploads are mostly waiting, and their times say little about the stores. */
    SMALLEST_TUNED = 4 << 20,
    /* The first upload runs cold, so the guess gets a second before it is compared. */
    GUESSES = 2,
    TRIAL_INTERVAL = 32,
};

/* Uploads behave differently enough in these cases to be tuned apart. */
enum {
    ALONE = 0,
    PIPELINED = 1,  /* the upload overlaps the previous one in its lane */
    CONVERTING = 2, /* the host converts as it writes */
    CASES = 4,
};

static struct {
    ferry_tuner tuners[CASES];
    /* A timing counts only if no unrelated job ran at the same time. This rises when one does. */
    uint64_t epoch;
    const ferry_job *last_begun;
    uint64_t last_ended_ns;
} state;

ferry_store ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                               bool will_be_timed)
{
    const struct ferry_tuner_size *size = &tuner->sizes[ferry_log2(bytes)];
    if (size->uploads < GUESSES)
        return guess;
    unsigned best = 0;
    for (unsigned store = 0; store < FERRY_STORE_COUNT; store++) {
        if (size->rates[store] == 0 && will_be_timed)
            return (ferry_store)store;
        if (size->rates[store] > size->rates[best])
            best = store;
    }
    if (size->uploads % TRIAL_INTERVAL != 0 || !will_be_timed)
        return (ferry_store)best;
    const uint64_t trial = size->uploads / TRIAL_INTERVAL % (FERRY_STORE_COUNT - 1);
    return (ferry_store)((best + 1 + trial) % FERRY_STORE_COUNT);
}

void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_store store, uint64_t elapsed_ns)
{
    if (bytes < SMALLEST_TUNED)
        return;
    struct ferry_tuner_size *size = &tuner->sizes[ferry_log2(bytes)];
    size->uploads++;
    /* Noise only ever slows an upload, so a higher rate counts at once and a lower one slowly. */
    const double rate = (double)bytes / (double)ferry_max(elapsed_ns, 1);
    const double decayed = 0.97 * size->rates[store];
    size->rates[store] = rate > decayed ? rate : decayed;
}

void ferry_tuner_begin(ferry_job *job, bool overlaps)
{
    const ferry_route_group *group = job->plan->groups;
    const bool is_tunable =
        job->plan->group_count == 1 && group->route->is_tuned && group->src.file == NULL;
    const bool is_pipelined = overlaps && job->previous == state.last_begun;
    const bool is_quiet = !overlaps || (is_pipelined && job->previous->tuner != NULL);
    state.epoch += overlaps && !is_pipelined;
    state.last_begun = job;

    ferry_tuner *tuner =
        &state.tuners[(is_pipelined ? PIPELINED : ALONE) | (group->converts_src ? CONVERTING : 0)];
    job->sample_epoch = state.epoch;
    job->tuner = is_tunable && is_quiet ? tuner : NULL;
    job->store = ferry_tuner_choose(tuner, job->bytes, ferry_guess_store(job->plan->chunks),
                                    job->tuner != NULL);
}

void ferry_tuner_end(const ferry_job *job)
{
    /* A pipelined upload has the link to itself only from the end of the one before it. */
    const uint64_t now = ferry_now_ns();
    if (job->tuner != NULL && job->sample_epoch == state.epoch && !job->has_failed)
        ferry_tuner_record(job->tuner, job->bytes, job->store,
                           now - ferry_max(job->started_ns, state.last_ended_ns));
    state.last_ended_ns = now;
}

void ferry_tuner_reset(void)
{
    memset(&state, 0, sizeof(state));
}
