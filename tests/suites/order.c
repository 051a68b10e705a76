/* Tickets, and ordering with the caller's streams. */
#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/schedule.h"
#include "support/watcher.h"

static const int64_t large = 3000000;

static ferry_ticket *start(ferry_pair pair, ferry_stream stream)
{
    const ferry_copy_options options = on_stream(stream);
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&pair, 1, &options, &ticket, &error));
    return ticket;
}

static void read_after_a_kernel(ferry_place place, const int64_t *bytes)
{
    ferry_stream own = rig->stream_create();
    for (int is_default = 0; is_default < 2; is_default++) {
        buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
        buffer dst = buffer_create(place, (size_t)*bytes);
        stall_then_fill(is_default ? NULL : own, &src);
        ferry_ticket *ticket = start(buffer_pair(&dst, 0, &src, 0, bytes), is_default ? NULL : own);
        FAILS(ferry_ticket_wait(ticket, FERRY_SOURCE_FREE, 2 * FERRY_MILLISECOND, &error),
              FERRY_E_TIMEOUT, "still under way");
        assert_int_equal(ferry_ticket_progress(ticket), 0);
        rig->resume();
        finish(ticket);
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
    rig->stream_destroy(own);
}

TEST(a_download_sees_what_the_stream_wrote_before_it)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(read_after_a_kernel);
}

/* The stream both reads the old destination and, where it can, writes the source. */
static void write_after_a_kernel(ferry_place place, const int64_t *bytes)
{
    ferry_stream stream = rig->stream_create();
    buffer src = buffer_create(place, (size_t)*bytes);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer fresh = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    rig->stall(stream);
    queue_snapshot(stream, &snapshot, &dst);
    if (place == FERRY_PLACE_PINNED || place == FERRY_PLACE_DEVICE)
        queue_snapshot(stream, &src, &fresh);

    const pthread_t resumer = resume_soon();
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, bytes);
    const ferry_copy_options options = on_stream(stream);
    OK(ferry_copy_many(&pair, 1, &options, &error));
    pthread_join(resumer, NULL);
    rig->stream_destroy(stream);
    buffer_destroy(&dst);
    buffer_destroy(&snapshot);
    buffer_destroy(&src);
    buffer_destroy(&fresh);
}

TEST(a_blocking_upload_waits_for_the_stream)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(write_after_a_kernel);
}

static void read_pinned_on_the_host(ferry_place place, const int64_t *bytes)
{
    buffer made = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer pinned = buffer_create(FERRY_PLACE_PINNED, (size_t)*bytes);
    buffer dst = buffer_create(place, (size_t)*bytes);
    rig->stall(NULL);
    queue_snapshot(NULL, &pinned, &made);

    const pthread_t resumer = resume_soon();
    const ferry_pair pair = buffer_pair(&dst, 0, &pinned, 0, bytes);
    OK(ferry_copy_many(&pair, 1, NULL, &error));
    pthread_join(resumer, NULL);
    buffer_destroy(&dst);
    buffer_destroy(&pinned);
    buffer_destroy(&made);
}

TEST(pinned_memory_is_read_after_the_default_stream_even_by_the_host)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(read_pinned_on_the_host);
}

static void use_on_another_stream(ferry_place place, const int64_t *bytes)
{
    ferry_stream consumer = rig->stream_create();
    buffer src = buffer_create(place, (size_t)*bytes);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer used = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    ferry_ticket *ticket = start(buffer_pair(&dst, 0, &src, 0, bytes), FERRY_STREAM_NONE);
    OK(ferry_ticket_order_stream(ticket, consumer, &error));
    queue_snapshot(consumer, &used, &dst);
    rig->stream_sync(consumer);
    buffer_check(&used);
    finish(ticket);
    rig->stream_destroy(consumer);
    buffer_destroy(&used);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(a_stream_ordered_after_a_ticket_sees_its_data)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(use_on_another_stream);
}

static void change_a_freed_source(ferry_place place, const int64_t *bytes)
{
    if (place == FERRY_PLACE_FILE)
        return;
    for (int is_upload = 0; is_upload < 2; is_upload++) {
        buffer src = buffer_create(is_upload ? place : FERRY_PLACE_DEVICE, (size_t)*bytes);
        buffer dst = buffer_create(is_upload ? FERRY_PLACE_DEVICE : place, (size_t)*bytes);
        ferry_ticket *ticket = start(buffer_pair(&dst, 0, &src, 0, bytes), NULL);
        memset(src.model, 0, src.bytes);
        OK(ferry_ticket_wait(ticket, FERRY_SOURCE_FREE, FERRY_FOREVER, &error));
        rig->copy(src.memory, src.model, src.bytes);
        finish(ticket);
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
}

TEST(a_source_may_change_once_it_is_free)
{
    for_each_schedule(change_a_freed_source);
}

TEST(pinned_memory_is_queued_at_once_even_on_a_stalled_stream)
{
    skip_unless(rig->is_gpu);
    ferry_stream stream = rig->stream_create();
    buffer src = buffer_create(FERRY_PLACE_PINNED, (size_t)large);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    const uint64_t counted = engine_stats().unstaged_bytes;
    rig->stall(stream);
    ferry_ticket *ticket = start(buffer_pair(&dst, 0, &src, 0, &large), stream);
    OK(ferry_ticket_wait(ticket, FERRY_QUEUED, 0, &error));
    assert_int_equal(engine_stats().unstaged_bytes, counted);
    ferry_ticket_cancel(ticket); /* too late, so it must still end well */
    FAILS(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_MILLISECOND, &error), FERRY_E_TIMEOUT, "");
    rig->resume();
    finish(ticket);
    assert_int_equal(engine_stats().unstaged_bytes, counted + (uint64_t)large);
    rig->stream_destroy(stream);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(transfers_that_wait_for_a_stream_hold_up_no_others)
{
    skip_unless(rig->is_gpu);
    use_small_staging();
    OK(ferry_warm_up(device, &error));
    ferry_stream stream = rig->stream_create();
    buffer hosts[4];
    buffer devices[4];
    ferry_pair pairs[4];
    for (int i = 0; i < 4; i++) {
        hosts[i] = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
        devices[i] = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
        pairs[i] = i % 2 ? buffer_pair(&hosts[i], 0, &devices[i], 0, &large)
                         : buffer_pair(&devices[i], 0, &hosts[i], 0, &large);
    }
    rig->stall(stream);
    ferry_ticket *waiting[] = {start(pairs[0], stream), start(pairs[1], stream)};
    finish(start(pairs[2], FERRY_STREAM_NONE));
    finish(start(pairs[3], NULL));
    FAILS(ferry_configure(NULL, &error), FERRY_E_BUSY, "in flight");
    rig->resume();
    finish(waiting[0]);
    finish(waiting[1]);
    rig->stream_destroy(stream);
    for (int i = 0; i < 4; i++) {
        buffer_destroy(&hosts[i]);
        buffer_destroy(&devices[i]);
    }
}

static void *expect_cancelled(void *ticket)
{
    ferry_error failure;
    const ferry_status status = ferry_ticket_wait(ticket, FERRY_QUEUED, FERRY_FOREVER, &failure);
    return status == FERRY_E_CANCELLED && strstr(failure.message, "cancelled") ? ticket : NULL;
}

TEST(a_cancelled_transfer_fails_for_every_waiter)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    ferry_stream stream = rig->stream_create();
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    rig->stall(stream);
    ferry_ticket *ticket = start(
        (ferry_pair){.dst = buffer_view(&dst, 0, &large), .src = buffer_view(&src, 0, &large)},
        stream);
    pthread_t waiters[3];
    for (size_t i = 0; i < FERRY_COUNT_OF(waiters); i++)
        pthread_create(&waiters[i], NULL, expect_cancelled, ticket);
    usleep(2000);
    ferry_ticket_cancel(ticket);
    for (size_t i = 0; i < FERRY_COUNT_OF(waiters); i++) {
        void *result = NULL;
        pthread_join(waiters[i], &result);
        assert_non_null(result);
    }
    FAILS(ferry_ticket_order_stream(ticket, stream, &error), FERRY_E_CANCELLED, "cancelled");
    ferry_ticket_release(ticket);
    rig->resume();
    rig->stream_destroy(stream);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(a_transfer_finishes_with_nobody_waiting)
{
    use_small_staging();
    for (int place = 0; place < PLACES; place++) {
        buffer src = buffer_create((ferry_place)place, (size_t)large);
        buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
        ferry_ticket_release(start(buffer_pair(&dst, 0, &src, 0, &large), NULL));
        while (ferry_configure(NULL, NULL) == FERRY_E_BUSY)
            usleep(1000);
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
}

TEST(progress_is_reported_and_can_cancel)
{
    buffer src = buffer_create(FERRY_PLACE_PINNED, (size_t)large);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &large);
    watcher w = {0};
    const ferry_copy_options options = {sizeof(options), NULL, watch, &w};
    OK(ferry_copy_many(&pair, 1, &options, &error));
    assert_true(w.calls >= 1 && w.done == (uint64_t)large && w.total == (uint64_t)large);

    if (rig->is_gpu) {
        w = (watcher){.cancelling_call = 1};
        rig->stall(NULL);
        FAILS(ferry_copy_many(&pair, 1, &options, &error), FERRY_E_CANCELLED, "cancelled");
        assert_true(w.calls == 1 && w.done == 0);
        rig->resume();
        rig->stream_sync(NULL);
    }
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

SUITE(order, CASE(pinned_memory_is_read_after_the_default_stream_even_by_the_host),
      CASE(a_download_sees_what_the_stream_wrote_before_it),
      CASE(a_blocking_upload_waits_for_the_stream),
      CASE(a_stream_ordered_after_a_ticket_sees_its_data),
      CASE(a_source_may_change_once_it_is_free),
      CASE(pinned_memory_is_queued_at_once_even_on_a_stalled_stream),
      CASE(transfers_that_wait_for_a_stream_hold_up_no_others),
      CASE(a_cancelled_transfer_fails_for_every_waiter),
      CASE(a_transfer_finishes_with_nobody_waiting), CASE(progress_is_reported_and_can_cancel))
