/*
 * Learns how to write staging for an upload. The best way depends on the CPU, the size, the number
 * of threads and even the neighbours' use of memory, and the worst is under half as fast. So for
 * each size the tuner times the uploads that happen anyway, and now and then tries another way.
 */
#ifndef FERRY_ENGINE_TUNER_H
#define FERRY_ENGINE_TUNER_H

#include <stdint.h>

#include "kernels/copy.h"

/* Zero is a tuner that knows nothing. It is for one thread at a time. */
typedef struct ferry_tuner {
    struct ferry_tuner_size {
        uint64_t uploads;
        double rates[FERRY_STORE_COUNT]; /* 0 until tried */
    } sizes[64];                         /* by power of two */
} ferry_tuner;

/* `guess` stands until there is something better to go by. Only a timed upload is a trial. */
ferry_store ferry_tuner_choose(const ferry_tuner *tuner, uint64_t bytes, ferry_store guess,
                               bool will_be_timed);

/* For an upload that no unrelated transfer has slowed. */
void ferry_tuner_record(ferry_tuner *tuner, uint64_t bytes, ferry_store store, uint64_t elapsed_ns);

#endif
