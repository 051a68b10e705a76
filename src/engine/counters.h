/* How many bytes have gone by which route, and how long they took. */
#ifndef FERRY_ENGINE_COUNTERS_H
#define FERRY_ENGINE_COUNTERS_H

#include <tensorferry/config.h>

#include "plan/routes.h"

/* Adds up the time in which at least one of several things is going on. */
typedef struct ferry_stopwatch {
    size_t users;
    uint64_t last_ns;
    uint64_t total_ns;
} ferry_stopwatch;

/* `change` is 1 when a thing starts and -1 when one ends. Returns the time added to the total. */
uint64_t ferry_stopwatch_step(ferry_stopwatch *watch, int change, uint64_t now_ns);

/* Each call counts one chunk. */
void ferry_count_bytes(ferry_route route, bool was_read_direct, uint64_t bytes);

void ferry_count_time(ferry_route route, bool is_on_gpu, uint64_t elapsed_ns);

/* Counts work that went by the direct executor, under the first of a set of routes. */
void ferry_count_direct(uint64_t routes, bool is_on_gpu, uint64_t bytes, uint64_t elapsed_ns);

/* Fills in the byte counts. */
void ferry_counters_read(ferry_stats *stats);

#endif
