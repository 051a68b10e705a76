#include "engine/tuner.h"

#include "base/numbers.h"

enum {
    /* Smaller uploads are mostly waiting, and their times say little about the stores. */
    SMALLEST_TUNED = 4 << 20,
    /* The first upload runs cold, so the guess gets a second before it is compared. */
    GUESSES = 2,
    TRIAL_INTERVAL = 32,
};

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
    /*
     * Noise only ever slows an upload. So good news is believed at once, and bad news by degrees.
     */
    const double rate = (double)bytes / (double)ferry_max(elapsed_ns, 1);
    const double doubted = 0.97 * size->rates[store];
    size->rates[store] = rate > doubted ? rate : doubted;
}
