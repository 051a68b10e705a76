/* A producer whose minibatches follow from their numbers, so that a consumer can check them. */
#ifndef TESTS_FEED_H
#define TESTS_FEED_H

#include <stdatomic.h>

#include "support/schedule.h"

enum {
    FEED_TENSORS = 4
};

/*
 * Each minibatch has "viewed", a part of `source`; "reused", from one buffer that every call
 * overwrites; "written", in the prefetcher's memory; and an empty one with no name.
 */
typedef struct feed {
    buffer source;
    size_t count;        /* of minibatches, and then comes... */
    ferry_status ending; /* ...FERRY_END unless it is set */
    bool keeps_sizes;
    unsigned char *reused;
    atomic_size_t calls;
} feed;

feed feed_create(ferry_place place, size_t most_bytes, size_t count);
void feed_destroy(feed *f);

ferry_status feed_produce(void *context, ferry_minibatch *minibatch, ferry_error *err);

/* What the tensor at `index` of minibatch `number` holds. */
const unsigned char *feed_model(const feed *f, size_t number, size_t index, size_t *bytes);

/* Checks names, shapes and alignment, and the bytes too, which must have arrived. */
void feed_check(const feed *f, size_t number, const ferry_minibatch *minibatch);

#endif
