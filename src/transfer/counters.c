#include "transfer/counters.h"

static _Atomic uint64_t by_route[FERRY_ROUTE_COUNT];
static _Atomic uint64_t read_direct;

void ferry_count_bytes(ferry_route route, bool was_read_direct, uint64_t bytes)
{
    by_route[route] += bytes;
    if (was_read_direct)
        read_direct += bytes;
}

void ferry_counters_read(ferry_stats *stats)
{
    stats->staged_bytes =
        by_route[FERRY_ROUTE_UPLOAD] + by_route[FERRY_ROUTE_DOWNLOAD] + by_route[FERRY_ROUTE_RELAY];
    stats->unstaged_bytes = by_route[FERRY_ROUTE_DMA] + by_route[FERRY_ROUTE_SHUFFLE];
    stats->host_bytes = by_route[FERRY_ROUTE_HOST];
    stats->direct_read_bytes = read_direct;
}
