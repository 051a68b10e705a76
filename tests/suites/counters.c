/* Bytes, time and route, for one transfer and for the process. */
#include <unistd.h>

#include "base/clock.h"
#include "support/lanes.h"

static const int64_t bytes = 3000000;

static ferry_route_stats route_stats(ferry_route route)
{
    ferry_route_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_route_get_stats(route, &stats, &error));
    return stats;
}

static ferry_ticket_stats finish_with_stats(ferry_ticket *ticket)
{
    ferry_ticket_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    OK(ferry_ticket_get_stats(ticket, &stats, &error));
    ferry_ticket_release(ticket);
    return stats;
}

static void count_one(ferry_place to, ferry_place from, ferry_route on_gpu)
{
    const ferry_route route = rig->is_gpu ? on_gpu : FERRY_ROUTE_HOST;
    buffer dst = buffer_create(to, (size_t)bytes);
    buffer src = buffer_create(from, (size_t)bytes);
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &bytes);
    const ferry_route_stats before = route_stats(route);
    const uint64_t began = ferry_now_ns();
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&pair, 1, NULL, &ticket, &error));
    const ferry_ticket_stats stats = finish_with_stats(ticket);
    assert_int_equal(stats.bytes, bytes);
    assert_int_equal(stats.routes, UINT64_C(1) << route);
    assert_in_range(stats.wait_ns + stats.run_ns, 1, ferry_now_ns() - began);
    assert_true(stats.host_ns <= stats.run_ns && stats.gpu_ns <= stats.run_ns);
    assert_int_equal(stats.host_ns > 0, route != FERRY_ROUTE_DMA);
    assert_int_equal(stats.gpu_ns > 0, route != FERRY_ROUTE_HOST);

    const ferry_route_stats after = route_stats(route);
    assert_int_equal(after.bytes - before.bytes, bytes);
    assert_int_equal(after.host_ns - before.host_ns, stats.host_ns);
    assert_int_equal(after.gpu_ns - before.gpu_ns, stats.gpu_ns);
    assert_true(after.chunks > before.chunks);
    OK(ferry_copy_many(&pair, 1, NULL, &error));
    assert_int_equal(route_stats(route).bytes - after.bytes, bytes);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(a_transfer_and_its_route_agree)
{
    use_small_staging();
    count_one(FERRY_PLACE_DEVICE, FERRY_PLACE_PAGEABLE, FERRY_ROUTE_UPLOAD);
    count_one(FERRY_PLACE_FILE, FERRY_PLACE_DEVICE, FERRY_ROUTE_DOWNLOAD);
    count_one(FERRY_PLACE_DEVICE, FERRY_PLACE_PINNED, FERRY_ROUTE_DMA);
    count_one(FERRY_PLACE_PAGEABLE, FERRY_PLACE_PINNED, FERRY_ROUTE_HOST);
}

TEST(packed_bytes_count_as_dma)
{
    skip_unless(rig->is_gpu);
    const int64_t count = 100000;
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 2 * (size_t)count);
    ferry_entry entry = {"ones", buffer_view(&b, 0, &count), b.bytes};
    entry.view.dtype = FERRY_BF16;
    memset(b.model, 0x3f, b.bytes);
    rig->copy(b.memory, b.model, b.bytes);
    ferry_stash *stash = NULL;
    const uint64_t at_first = route_stats(FERRY_ROUTE_DMA).bytes;
    OK(ferry_offload(&entry, 1, NULL, &stash, &error));
    const uint64_t packed = ferry_stash_bytes(stash);
    const ferry_route_stats before = route_stats(FERRY_ROUTE_DMA);
    assert_true(packed < b.bytes * 3 / 4);
    assert_in_range(before.bytes - at_first, packed, packed + packed / 100); /* with its measures */

    ferry_ticket *ticket = NULL;
    OK(ferry_restore_async(stash, &entry.view, 1, NULL, &ticket, &error));
    const ferry_ticket_stats stats = finish_with_stats(ticket);
    assert_int_equal(stats.bytes, packed);
    assert_int_equal(stats.routes, UINT64_C(1) << FERRY_ROUTE_DMA);
    assert_in_range(stats.gpu_ns, 1, stats.run_ns);
    assert_int_equal(route_stats(FERRY_ROUTE_DMA).gpu_ns - before.gpu_ns, stats.gpu_ns);
    OK(ferry_restore(stash, &entry.view, 1, NULL, &error));
    assert_int_equal(route_stats(FERRY_ROUTE_DMA).bytes - before.bytes, 2 * packed);
    ferry_stash_release(stash);
    buffer_destroy(&b);
}

TEST(time_behind_compute_counts_as_waiting)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    const lanes l = lanes_create(device);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    buffer src = buffer_create(FERRY_PLACE_PINNED, (size_t)bytes);
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &bytes);
    ferry_ticket *ticket = NULL;
    rig->stall(NULL);
    lane_follow(l.up, stream_mark(NULL));
    OK(ferry_lane_copy(l.up, &pair, 1, &ticket, &error));
    ferry_ticket_stats stats = {.struct_size = sizeof(stats)};
    FAILS(ferry_ticket_get_stats(ticket, &stats, &error), FERRY_E_BUSY, "under way");
    usleep(5000);
    rig->resume();
    assert_true(finish_with_stats(ticket).wait_ns >= 5 * FERRY_MILLISECOND);
    stats = finish_with_stats(lane_mark(l.up));
    assert_int_equal(stats.bytes + stats.routes, 0);
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(routes_can_be_listed_by_name)
{
    int count = 0;
    while (ferry_route_name((ferry_route)count) != NULL)
        route_stats((ferry_route)count++);
    assert_int_equal(count, FERRY_ROUTE_SHUFFLE + 1);
    ferry_route_stats stats = {.struct_size = sizeof(stats)};
    FAILS(ferry_route_get_stats((ferry_route)count, &stats, &error), FERRY_E_INVALID,
          "6 is not a route");
}

SUITE(counters, CASE(a_transfer_and_its_route_agree), CASE(packed_bytes_count_as_dma),
      CASE(time_behind_compute_counts_as_waiting), CASE(routes_can_be_listed_by_name))
