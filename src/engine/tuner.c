#include "engine/tuner.h"

#include <string.h>

#include "base/clock.h"
#include "engine/chunk_op.h"

enum {
    /* Smaller uploads are mostly waiting, and their times say little about the stores. */
    SMALLEST_TUNED = 4 << 20,
    /* The first upload runs cold, so the guess gets a second before it is compared. */
    GUESSES = 2,
    TRIAL_INTERVAL = 24,
    /* At any moment, about so many chunks are on their way but have not arrived. */
    CHUNKS_UNDER_WAY = 2,
};

/* The share of the best method's time that a trial may lose. */
#define MOST_LAG 0.07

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

/* Pacing saves CPU time, so it wins a near tie. */
static double merit(const struct ferry_tuner_size *size, ferry_fill_method method)
{
    return size->rates[method] * (method == FERRY_FILL_PACED ? 1.02 : 1);
}

static ferry_fill_method choose_trial(const struct ferry_tuner_size *size, ferry_fill_method best)
{
    for (ferry_fill_method method = 0; method < FERRY_FILL_METHODS; method++) {
        if (size->rates[method] == 0)
            return method;
    }
    if (size->uploads % TRIAL_INTERVAL != 0)
        return best;
    const uint64_t trial = size->uploads / TRIAL_INTERVAL % (FERRY_FILL_METHODS - 1);
    return (ferry_fill_method)((best + 1 + trial) % FERRY_FILL_METHODS);
}

ferry_fill_choice ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                                     bool will_be_timed)
{
    const struct ferry_tuner_size *size = &tuner->sizes[ferry_log2(bytes)];
    if (size->uploads < GUESSES)
        return (ferry_fill_choice){.method = guess, .best = guess};
    ferry_fill_method best = 0;
    for (ferry_fill_method method = 1; method < FERRY_FILL_METHODS; method++)
        best = merit(size, method) > merit(size, best) ? method : best;
    return (ferry_fill_choice){.method = will_be_timed ? choose_trial(size, best) : best,
                               .best = best,
                               .best_rate = size->rates[best]};
}

bool ferry_trial_is_behind(const ferry_fill_choice *choice, uint64_t bytes, uint64_t done,
                           uint64_t elapsed_ns)
{
    return choice->method != choice->best &&
           (double)elapsed_ns * choice->best_rate > (double)done + MOST_LAG * (double)bytes;
}

void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_fill_method method, uint64_t done,
                        uint64_t elapsed_ns)
{
    if (bytes < SMALLEST_TUNED)
        return;
    struct ferry_tuner_size *size = &tuner->sizes[ferry_log2(bytes)];
    size->uploads++;
    /* Noise only ever slows an upload, so a higher rate counts at once and a lower one slowly. */
    const double rate = (double)done / (double)ferry_max(elapsed_ns, 1);
    const double decayed = 0.97 * size->rates[method];
    size->rates[method] = rate > decayed ? rate : decayed;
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
    job->fill = ferry_tuner_choose(tuner, job->bytes, ferry_guess_store(job->plan->chunks),
                                   job->tuner != NULL);
}

/* A pipelined upload has the link to itself only from the end of the one before it. */
static uint64_t time_on_link(const ferry_job *job, uint64_t now_ns)
{
    return now_ns - ferry_max(job->started_ns, state.last_ended_ns);
}

static void record(const ferry_job *job, uint64_t elapsed_ns)
{
    if (job->tuner != NULL && job->sample_epoch == state.epoch && !job->has_failed)
        ferry_tuner_record(job->tuner, job->bytes, job->fill.method, job->bytes_done, elapsed_ns);
}

void ferry_tuner_watch(ferry_job *job)
{
    if (job->fill.method == job->fill.best)
        return;
    const uint64_t elapsed_ns = time_on_link(job, ferry_now_ns());
    const uint64_t done = job->bytes_done + CHUNKS_UNDER_WAY * job->plan->chunks->bytes;
    if (ferry_trial_is_behind(&job->fill, job->bytes, done, elapsed_ns)) {
        record(job, elapsed_ns);
        job->fill.method = job->fill.best;
        job->has_given_up_trial = true;
    }
}

void ferry_tuner_end(const ferry_job *job)
{
    const uint64_t now = ferry_now_ns();
    if (!job->has_given_up_trial)
        record(job, time_on_link(job, now));
    state.last_ended_ns = now;
}

void ferry_tuner_reset(void)
{
    memset(&state, 0, sizeof(state));
}
