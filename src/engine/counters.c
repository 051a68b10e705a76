#include "engine/counters.h"

#include <stdatomic.h>

#include "base/options.h"

static struct {
    _Atomic uint64_t bytes;
    _Atomic uint64_t chunks;
    _Atomic uint64_t host_ns;
    _Atomic uint64_t gpu_ns;
} totals[FERRY_ROUTE_COUNT];

static _Atomic uint64_t read_direct;

uint64_t ferry_stopwatch_step(ferry_stopwatch *watch, int change, uint64_t now_ns)
{
    const uint64_t added = watch->users > 0 ? now_ns - watch->last_ns : 0;
    watch->users += (size_t)change;
    watch->last_ns = now_ns;
    watch->total_ns += added;
    return added;
}

void ferry_count_bytes(ferry_route route, bool was_read_direct, uint64_t bytes)
{
    totals[route].bytes += bytes;
    totals[route].chunks++;
    if (was_read_direct)
        read_direct += bytes;
}

void ferry_count_time(ferry_route route, bool is_on_gpu, uint64_t elapsed_ns)
{
    *(is_on_gpu ? &totals[route].gpu_ns : &totals[route].host_ns) += elapsed_ns;
}

void ferry_count_direct(uint64_t routes, bool is_on_gpu, uint64_t bytes, uint64_t elapsed_ns)
{
    const ferry_route route = (ferry_route)__builtin_ctzll(routes);
    ferry_count_bytes(route, false, bytes);
    ferry_count_time(route, is_on_gpu, elapsed_ns);
}

void ferry_counters_read(ferry_stats *stats)
{
    stats->staged_bytes = totals[FERRY_ROUTE_UPLOAD].bytes + totals[FERRY_ROUTE_DOWNLOAD].bytes +
                          totals[FERRY_ROUTE_RELAY].bytes;
    stats->unstaged_bytes = totals[FERRY_ROUTE_DMA].bytes + totals[FERRY_ROUTE_SHUFFLE].bytes;
    stats->host_bytes = totals[FERRY_ROUTE_HOST].bytes;
    stats->direct_read_bytes = read_direct;
}

ferry_status ferry_route_get_stats(ferry_route route, ferry_route_stats *stats, ferry_error *err)
{
    FERRY_REQUIRE(stats, err);
    if (ferry_route_name(route) == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%d is not a route: use one of FERRY_ROUTE_*",
                          (int)route);
    const ferry_route_stats now = {
        .bytes = totals[route].bytes,
        .chunks = totals[route].chunks,
        .host_ns = totals[route].host_ns,
        .gpu_ns = totals[route].gpu_ns,
    };
    return FERRY_WRITE_RESULT(ferry_route_stats, stats, &now, err);
}
