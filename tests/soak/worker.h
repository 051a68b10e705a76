/* One thread of the soak, and the operations that it draws from. None of them uses cmocka. */
#ifndef TESTS_SOAK_WORKER_H
#define TESTS_SOAK_WORKER_H

#include <pthread.h>

#include "support/buffer.h"

enum {
    SOAK_VALUES = 1 << 19, /* the most that an operation moves */
    SOAK_BYTES = SOAK_VALUES * sizeof(float),
};

typedef struct worker {
    pthread_t thread;
    int number;
    unsigned seed;
    /* Twice SOAK_VALUES, all exact in bfloat16. Each operation takes another window of them. */
    const float *numbers;
    buffer places[PLACES];
    buffer spare; /* on the device */
    float *back;  /* pageable, like the next */
    float *other;
    ferry_stream stream;
    ferry_copy_options copy;
    ferry_transferer *transferer;
    ferry_parking *parking;

    /* The operation under way: */
    const float *values;
    int64_t shape[2];
    int64_t count;
    size_t bytes;
    ferry_error error;

    uint64_t bytes_checked;
} worker;

/* `numbers` must outlast it. Both are for the main thread. */
void worker_open(worker *w, int number, unsigned seed, const float *numbers);
void worker_close(worker *w);

/* Does one operation and checks every byte of its result. A failure is in `error`. */
ferry_status worker_step(worker *w);

#endif
