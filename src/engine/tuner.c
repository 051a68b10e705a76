#include "engine/tuner.h"

#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"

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
    const ferry_upload_sample *last_begun;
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
    const uint64_t rival = size->uploads / TRIAL_INTERVAL % (FERRY_STORE_COUNT - 1);
    return (ferry_store)((best + 1 + rival) % FERRY_STORE_COUNT);
}

void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_store store, uint64_t elapsed_ns)
{
    if (bytes < SMALLEST_TUNED)
        return;
    struct ferry_tuner_size *size = &tuner->sizes[ferry_log2(bytes)];
    size->uploads++;
    /* Noise only ever slows an upload, so a higher rate counts at once and a lower by degrees. */
    const double rate = (double)bytes / (double)ferry_max(elapsed_ns, 1);
    const double doubted = 0.97 * size->rates[store];
    size->rates[store] = rate > doubted ? rate : doubted;
}

void ferry_tuner_begin(ferry_upload_sample *sample, const ferry_upload_facts *facts)
{
    const bool is_pipelined = facts->overlaps && facts->previous == state.last_begun;
    const bool is_quiet = !facts->overlaps || (is_pipelined && facts->previous->tuner != NULL);
    state.epoch += facts->overlaps && !is_pipelined;
    state.last_begun = sample;

    ferry_tuner *tuner =
        &state.tuners[(is_pipelined ? PIPELINED : ALONE) | (facts->converts ? CONVERTING : 0)];
    sample->epoch = state.epoch;
    sample->tuner = facts->is_tunable && is_quiet ? tuner : NULL;
    sample->store = ferry_tuner_choose(tuner, facts->bytes, facts->guess, sample->tuner != NULL);
}

void ferry_tuner_end(const ferry_upload_sample *sample, uint64_t bytes, uint64_t started_ns,
                     bool has_succeeded)
{
    /* A pipelined upload has the link to itself only from the end of the one before it. */
    const uint64_t now = ferry_now_ns();
    if (sample->tuner != NULL && sample->epoch == state.epoch && has_succeeded)
        ferry_tuner_record(sample->tuner, bytes, sample->store,
                           now - ferry_max(started_ns, state.last_ended_ns));
    state.last_ended_ns = now;
}

void ferry_tuner_reset(void)
{
    memset(&state, 0, sizeof(state));
}
