#include "engine/counters.h"

#include "base/options.h"
#include "engine/job.h"

static const char *const route_names[] = {
    [FERRY_ROUTE_HOST] = "host copy",           [FERRY_ROUTE_UPLOAD] = "staged upload",
    [FERRY_ROUTE_DOWNLOAD] = "staged download", [FERRY_ROUTE_RELAY] = "staged relay",
    [FERRY_ROUTE_DMA] = "direct DMA",           [FERRY_ROUTE_SHUFFLE] = "device shuffle",
};

static struct {
    _Atomic uint64_t bytes;
    _Atomic uint64_t chunks;
    _Atomic uint64_t host_ns;
    _Atomic uint64_t gpu_ns;
} routes[FERRY_ROUTE_COUNT];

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
    routes[route].bytes += bytes;
    routes[route].chunks++;
    if (was_read_direct)
        read_direct += bytes;
}

void ferry_count_time(ferry_route route, bool is_on_gpu, uint64_t elapsed_ns)
{
    *(is_on_gpu ? &routes[route].gpu_ns : &routes[route].host_ns) += elapsed_ns;
}

void ferry_counters_read(ferry_stats *stats)
{
    stats->staged_bytes = routes[FERRY_ROUTE_UPLOAD].bytes + routes[FERRY_ROUTE_DOWNLOAD].bytes +
                          routes[FERRY_ROUTE_RELAY].bytes;
    stats->unstaged_bytes = routes[FERRY_ROUTE_DMA].bytes + routes[FERRY_ROUTE_SHUFFLE].bytes;
    stats->host_bytes = routes[FERRY_ROUTE_HOST].bytes;
    stats->direct_read_bytes = read_direct;
}

static uint64_t routes_of(const ferry_plan *plan)
{
    uint64_t taken = 0;
    for (size_t i = 0; plan->run_count > 0 && i < plan->group_count; i++)
        taken |= UINT64_C(1) << plan->groups[i].route;
    return taken;
}

const char *ferry_plan_label(const ferry_plan *plan)
{
    const uint64_t taken = routes_of(plan);
    return __builtin_popcountll(taken) == 1 ? route_names[ferry_log2(taken)] : "mixed routes";
}

const char *ferry_route_name(ferry_route route)
{
    return (unsigned)route < FERRY_COUNT_OF(route_names) ? route_names[route] : NULL;
}

ferry_status ferry_route_get_stats(ferry_route route, ferry_route_stats *stats, ferry_error *err)
{
    FERRY_REQUIRE(stats, err);
    if (ferry_route_name(route) == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%d is not a route", (int)route);
    const ferry_route_stats now = {
        .bytes = routes[route].bytes,
        .chunks = routes[route].chunks,
        .host_ns = routes[route].host_ns,
        .gpu_ns = routes[route].gpu_ns,
    };
    return FERRY_WRITE_RESULT(ferry_route_stats, stats, &now, err);
}

ferry_status ferry_ticket_get_stats(const ferry_ticket *ticket, ferry_ticket_stats *stats,
                                    ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    FERRY_REQUIRE(stats, err);
    if (!ferry_job_is_done(ticket))
        return ferry_fail(err, FERRY_E_BUSY, "the transfer is still under way");
    const ferry_ticket_stats figures = {
        .bytes = ticket->bytes_done,
        .routes =
            ticket->queued_bytes > 0 ? UINT64_C(1) << FERRY_ROUTE_DMA : routes_of(ticket->plan),
        .wait_ns = ticket->started_ns - ticket->submitted_ns,
        .run_ns = ticket->done_ns - ticket->started_ns,
        .host_ns = ticket->on_host.total_ns,
        .gpu_ns = ticket->on_gpu.total_ns,
    };
    return FERRY_WRITE_RESULT(ferry_ticket_stats, stats, &figures, err);
}
