/* How many bytes have gone by which kind of route. */
#ifndef FERRY_TRANSFER_COUNTERS_H
#define FERRY_TRANSFER_COUNTERS_H

#include <tensorferry/config.h>

#include "transfer/plan.h"

void ferry_count_bytes(ferry_route route, bool was_read_direct, uint64_t bytes);

/* Fills in the byte counts. */
void ferry_counters_read(ferry_stats *stats);

#endif
