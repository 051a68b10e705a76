#include "engine/tuner.h"

#include <string.h>

#include "base/clock.h"
#include "engine/chunk_op.h"

enum {
    /* Smaller uploads are mostly waiting, and their times say little about the stores. */
    SMALLEST_TUNED = 4 << 20,
    /* The first upload runs cold, so the guess gets a second before it is compared. */
    GUESSES = 2,
    ROUND_INTERVAL = 32,
    STEPS = 3,
};

/* The fraction of an upload that a trial gets at each step. */
static const unsigned divisors[STEPS] = {8, 3, 1};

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

typedef struct ferry_tuner_size size_timings;

ferry_fill_choice ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                                     bool will_be_timed)
{
    const size_timings *size = &tuner->sizes[ferry_log2(bytes)];
    ferry_fill_choice choice = {.usual = size->uploads == 0 ? guess : size->best,
                                .trial = size->candidate};
    if (size->is_trial_due && will_be_timed)
        choice.trial_bytes = bytes / divisors[size->step];
    return choice;
}

static ferry_fill_method method_after(ferry_fill_method method)
{
    return (method + FERRY_FILL_METHODS - 1) % FERRY_FILL_METHODS;
}

static void begin_round(size_timings *size)
{
    size->candidate = method_after(size->best);
    size->candidates_left = FERRY_FILL_METHODS - 1;
    size->step = 0;
}

/* As a share of the usual rate. Pacing saves CPU time, so it wins a tie. */
static double rate_to_pass(const size_timings *size)
{
    if (size->step < STEPS - 1)
        return 0.96;
    if (size->candidate == FERRY_FILL_PACED)
        return 0.97;
    return size->best == FERRY_FILL_PACED ? 1.04 : 1.02;
}

static void judge_trial(size_timings *size, double rate)
{
    /* Noise only ever slows an upload, so the higher of the two rates is the truer. */
    const double usual_rate = size->rates[0] > size->rates[1] ? size->rates[0] : size->rates[1];
    if (rate < rate_to_pass(size) * usual_rate) {
        size->candidate = method_after(size->candidate);
        size->candidates_left--;
        size->step = 0;
    } else if (++size->step == STEPS) {
        size->best = size->candidate;
        size->rates[0] = rate;
        begin_round(size); /* which soon undoes a win by luck */
    }
}

void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_fill_choice choice,
                        uint64_t elapsed_ns)
{
    if (bytes < SMALLEST_TUNED)
        return;
    size_timings *size = &tuner->sizes[ferry_log2(bytes)];
    const double rate = (double)bytes / (double)ferry_max(elapsed_ns, 1);
    if (size->uploads++ == 0)
        size->best = choice.usual;

    /* Uploads in a lane overlap, so one may have chosen before the last trial was judged. */
    if (choice.trial_bytes > 0 && size->is_trial_due) {
        judge_trial(size, rate);
        size->is_trial_due = false;
    } else if (choice.trial_bytes == 0 && choice.usual == size->best) {
        size->rates[1] = size->rates[0];
        size->rates[0] = rate;
        size->is_trial_due = size->candidates_left > 0;
    }
    if (size->uploads % ROUND_INTERVAL == GUESSES && size->candidates_left == 0)
        begin_round(size);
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

void ferry_tuner_end(const ferry_job *job)
{
    /* A pipelined upload has the link to itself only from the end of the one before it. */
    const uint64_t now = ferry_now_ns();
    if (job->tuner != NULL && job->sample_epoch == state.epoch && !job->has_failed)
        ferry_tuner_record(job->tuner, job->bytes, job->fill,
                           now - ferry_max(job->started_ns, state.last_ended_ns));
    state.last_ended_ns = now;
}

void ferry_tuner_reset(void)
{
    memset(&state, 0, sizeof(state));
}
