/* For tests of ordering: running a scenario many ways, and holding a stream back meanwhile. */
#ifndef TESTS_SCHEDULE_H
#define TESTS_SCHEDULE_H

#include <pthread.h>

#include "support/buffer.h"

/* Runs it for each place, at a small and a large size, and on the strict device for many seeds. */
void for_each_schedule(void (*scenario)(ferry_place place, const int64_t *bytes));

/* The same for a scenario that has no use for a place and a size. */
void for_each_seed(void (*scenario)(void));

/* The model takes the fill at once. */
void stall_then_fill(ferry_stream stream, buffer *b);

/* Likewise, a copy of the whole buffer by the rig. */
void queue_snapshot(ferry_stream stream, buffer *dst, const buffer *src);

/* Starts a thread, to be joined, that ends the stall in a few milliseconds. */
pthread_t resume_soon(void);

/* Keeps the engine going for a while, in which the ticket must not get done. */
void expect_pending(ferry_ticket *ticket);

/* Waits for the ticket, which must succeed, and releases it. */
void finish(ferry_ticket *ticket);

#endif
