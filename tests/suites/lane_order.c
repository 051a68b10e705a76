/* Each wait that a transferer promises. `make mutants` shows that these notice its loss. */
#include <pthread.h>
#include <time.h>

#include "base/clock.h"
#include "support/lanes.h"
#include "support/strict.h"

/* Two buffers on the device, one in the place under test, a stream and a transferer. */
typedef struct stage {
    buffer there;
    buffer seen;
    buffer other;
    ferry_stream compute;
    lanes lanes;
} stage;

static stage set_stage(ferry_place place, const int64_t *bytes)
{
    return (stage){buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes),
                   buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes),
                   buffer_create(place, (size_t)*bytes), rig->is_gpu ? rig->stream_create() : NULL,
                   lanes_create(device)};
}

static void clear_stage(stage *s)
{
    ferry_transferer_destroy(s->lanes.transferer);
    if (rig->is_gpu) {
        rig->stream_sync(s->compute);
        rig->stream_destroy(s->compute);
    }
    buffer_destroy(&s->there);
    buffer_destroy(&s->seen);
    buffer_destroy(&s->other);
}

static void expect_lane_pending(ferry_lane *lane)
{
    FAILS(ferry_lane_wait(lane, 2 * FERRY_MILLISECOND, &error), FERRY_E_TIMEOUT, "under way");
}

static void wait_without_a_mark(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    lane_wait(s.lanes.up);
    buffer_check(&s.there);
    lane_copy(s.lanes.down, &s.other, &s.seen);
    lane_wait(s.lanes.down);
    buffer_check(&s.other);
    clear_stage(&s);
}

TEST(a_wait_with_no_mark_covers_all_that_was_queued)
{
    for_each_schedule(wait_without_a_mark);
}

static void wait_for_a_mark(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    ferry_ticket *mark = lane_mark(s.lanes.up);
    if (rig->is_gpu) {
        rig->stall(s.compute);
        lane_follow(s.lanes.up, stream_mark(s.compute));
    }
    lane_copy(s.lanes.up, &s.seen, &s.other);
    finish(mark);
    buffer_check(&s.there);
    if (rig->is_gpu)
        rig->resume();
    clear_stage(&s);
}

TEST(a_mark_covers_what_is_before_it_and_nothing_after)
{
    for_each_schedule(wait_for_a_mark);
}

static void download_after_compute(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    stall_then_fill(s.compute, &s.there);
    lane_follow(s.lanes.down, stream_mark(s.compute));
    lane_copy(s.lanes.down, &s.other, &s.there);
    expect_lane_pending(s.lanes.down);
    rig->resume();
    clear_stage(&s);
}

TEST(the_download_lane_follows_a_compute_mark)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(download_after_compute);
}

static void upload_after_compute(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    rig->stall(s.compute);
    queue_snapshot(s.compute, &s.seen, &s.there);
    lane_follow(s.lanes.up, stream_mark(s.compute));
    lane_copy(s.lanes.up, &s.there, &s.other);
    expect_lane_pending(s.lanes.up);
    rig->resume();
    clear_stage(&s);
}

TEST(the_upload_lane_follows_a_compute_mark)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(upload_after_compute);
}

static void share_a_mark(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    buffer second = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)*bytes);
    const lanes more = lanes_create(device);
    ferry_stream side = rig->stream_create();
    stall_then_fill(s.compute, &s.there);
    ferry_ticket *computed = stream_mark(s.compute);
    OK(ferry_lane_follow(s.lanes.down, computed, &error));
    OK(ferry_lane_follow(more.down, computed, &error));
    OK(ferry_ticket_order_stream(computed, side, &error));
    lane_copy(s.lanes.down, &s.other, &s.there);
    lane_copy(more.down, &second, &s.there);
    queue_snapshot(side, &s.seen, &s.there);

    ferry_ticket_cancel(computed); /* which does nothing */
    expect_pending(computed);
    rig->resume();
    rig->stream_sync(side);
    finish(computed);
    buffer_check(&s.there);
    rig->stream_destroy(side);
    ferry_transferer_destroy(more.transferer);
    buffer_destroy(&second);
    clear_stage(&s);
}

TEST(one_compute_mark_orders_the_host_two_lanes_and_a_stream)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(share_a_mark);
}

static void compute_after_upload(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    ferry_ticket *mark = lane_mark(s.lanes.up);
    OK(ferry_ticket_order_stream(mark, s.compute, &error));
    ferry_ticket_release(mark);
    queue_snapshot(s.compute, &s.seen, &s.there);
    rig->stream_sync(s.compute);
    clear_stage(&s);
}

TEST(a_stream_follows_the_mark_of_a_lane)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(compute_after_upload);
}

static void *resume_later(void *unused)
{
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    rig->resume();
    return unused;
}

static bool is_idle(ferry_stream stream)
{
    bool answer = false;
    OK(ferry_stream_query(device, stream, &answer, &error));
    return answer;
}

TEST(the_host_can_query_a_stream_and_wait_for_it)
{
    assert_true(is_idle(FERRY_STREAM_NONE));
    OK(ferry_stream_sync(device, FERRY_STREAM_NONE, &error));
    FAILS(ferry_stream_query(device, NULL, NULL, &error), FERRY_E_INVALID, "is_idle");
    FAILS(ferry_stream_sync(NULL, NULL, &error), FERRY_E_INVALID, "device");
    skip_unless(rig->is_gpu);

    ferry_stream stream = rig->stream_create();
    bool answer = false;
    rig->capture_begin(stream);
    FAILS(ferry_stream_query(device, stream, &answer, &error), FERRY_E_UNSUPPORTED, "capture");
    FAILS(ferry_stream_sync(device, stream, &error), FERRY_E_UNSUPPORTED, "capture");
    rig->capture_end(stream);

    pthread_t thread;
    rig->stall(stream);
    const bool was_idle_when_stalled = is_idle(stream);
    assert_int_equal(pthread_create(&thread, NULL, resume_later, NULL), 0);
    OK(ferry_stream_sync(device, stream, &error));
    const bool was_idle_afterwards = is_idle(stream);
    pthread_join(thread, NULL);
    rig->stream_destroy(stream);
    assert_false(was_idle_when_stalled);
    assert_true(was_idle_afterwards);
}

static void download_after_upload(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    buffer back = buffer_create(place, (size_t)*bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    lane_follow(s.lanes.down, lane_mark(s.lanes.up));
    lane_copy(s.lanes.down, &back, &s.there);
    lane_wait(s.lanes.down);
    buffer_destroy(&back);
    clear_stage(&s);
}

TEST(one_lane_follows_the_other)
{
    for_each_schedule(download_after_upload);
}

/* Pinned and device sources take other routes, so they could overtake or fall behind. */
static void depend_on_earlier_copies(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    buffer first = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)*bytes);
    lane_copy(s.lanes.up, &s.there, &first);
    lane_copy(s.lanes.up, &s.there, &s.other); /* write after write */
    ferry_ticket_release(lane_mark(s.lanes.up));
    lane_copy(s.lanes.up, &s.seen, &s.there); /* read after write */
    lane_copy(s.lanes.up, &s.there, &first);  /* write after read */
    lane_wait(s.lanes.up);
    lane_copy(s.lanes.down, &s.other, &s.there);
    lane_copy(s.lanes.down, &s.other, &s.seen);
    lane_wait(s.lanes.down);
    buffer_destroy(&first);
    clear_stage(&s);
}

TEST(copies_on_a_lane_take_effect_in_order)
{
    for_each_schedule(depend_on_earlier_copies);
}

static void free_a_source(ferry_place place, const int64_t *bytes)
{
    if (place == FERRY_PLACE_FILE)
        return;
    stage s = set_stage(place, bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    ferry_ticket *mark = lane_mark(s.lanes.up);
    OK(ferry_ticket_wait(mark, FERRY_SOURCE_FREE, FERRY_FOREVER, &error));
    memset(s.other.model, 0, s.other.bytes);
    rig->copy(s.other.memory, s.other.model, s.other.bytes);
    ferry_ticket_release(mark);
    clear_stage(&s);
}

TEST(a_mark_frees_the_sources_before_it)
{
    for_each_schedule(free_a_source);
}

static void kernel_after_a_copy(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    lane_copy(s.lanes.up, &s.there, &s.other);
    ferry_stream own = lane_stream(s.lanes.up);
    queue_snapshot(own, &s.seen, &s.there);
    rig->stream_sync(own);
    assert_ptr_equal(lane_stream(s.lanes.up), own);
    clear_stage(&s);
}

TEST(a_kernel_on_the_lanes_stream_follows_its_copies)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(kernel_after_a_copy);
}

static void copy_after_a_kernel(ferry_place place, const int64_t *bytes)
{
    stage s = set_stage(place, bytes);
    stall_then_fill(lane_stream(s.lanes.down), &s.there);
    lane_copy(s.lanes.down, &s.other, &s.there);
    ferry_ticket *mark = lane_mark(s.lanes.down);
    expect_pending(mark);
    ferry_ticket_release(mark);
    rig->resume();
    clear_stage(&s);
}

TEST(a_copy_follows_a_kernel_on_the_lanes_stream)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(copy_after_a_kernel);
}

static void wait_for_a_kernel(void)
{
    stage s = set_stage(FERRY_PLACE_PAGEABLE, &(int64_t){1000});
    stall_then_fill(lane_stream(s.lanes.up), &s.there);
    for (int poll = 0; poll < 3; poll++)
        FAILS(ferry_lane_wait(s.lanes.up, 0, &error), FERRY_E_TIMEOUT, "under way");
    rig->resume();
    lane_wait(s.lanes.up);
    buffer_check(&s.there);
    rig->stream_sync(lane_stream(s.lanes.up));
    OK(ferry_lane_wait(s.lanes.up, 0, &error));
    clear_stage(&s);
}

TEST(waiting_for_a_lane_covers_kernels_on_its_stream)
{
    skip_unless(rig->is_gpu);
    for_each_seed(wait_for_a_kernel);
}

/* None of this may block, since the stall ends only afterwards. */
static void kernel_after_a_compute_mark(void)
{
    stage s = set_stage(FERRY_PLACE_PAGEABLE, &(int64_t){1000});
    stall_then_fill(s.compute, &s.there);
    lane_follow(s.lanes.down, stream_mark(s.compute));
    lane_follow(s.lanes.down, stream_mark(NULL));
    ferry_stream own = lane_stream(s.lanes.down);
    queue_snapshot(own, &s.seen, &s.there);
    const pthread_t resumer = resume_soon();
    rig->stream_sync(own);
    pthread_join(resumer, NULL);
    clear_stage(&s);
}

TEST(a_kernel_on_the_lanes_stream_follows_its_compute_marks)
{
    skip_unless(rig->is_gpu);
    for_each_seed(kernel_after_a_compute_mark);
}

TEST(downloads_finish_while_large_uploads_wait_on_stalled_compute)
{
    enum {
        WAITERS = 12 /* more than a real GPU has copy queues */
    };
    static const int64_t bytes = 20000000; /* ten times the staging memory for uploads */
    skip_unless(rig->is_gpu);
    use_small_staging();
    OK(ferry_warm_up(device, &error));
    for (int place = FERRY_PLACE_PAGEABLE; place <= FERRY_PLACE_PINNED; place++) {
        stage s = set_stage((ferry_place)place, &bytes);
        buffer back = buffer_create((ferry_place)place, (size_t)bytes);
        buffer late = buffer_create((ferry_place)place, WAITERS * KIB);
        lanes waiters[WAITERS];
        rig->stall(s.compute);
        lane_follow(s.lanes.up, stream_mark(s.compute));
        lane_copy(s.lanes.up, &s.there, &s.other);
        for (size_t i = 0; i < WAITERS; i++) {
            const int64_t part = KIB;
            const ferry_pair pair = buffer_pair(&late, i * KIB, &s.seen, i, &part);
            waiters[i] = lanes_create(device);
            lane_follow(waiters[i].down, stream_mark(s.compute));
            OK(ferry_lane_copy(waiters[i].down, &pair, 1, NULL, &error));
        }

        lane_copy(s.lanes.down, &back, &s.seen);
        lane_wait(s.lanes.down);
        buffer_check(&back);
        lane_copy(waiters[0].up, &s.seen, &back);
        lane_wait(waiters[0].up);
        expect_lane_pending(s.lanes.up);

        rig->resume();
        for (size_t i = 0; i < WAITERS; i++)
            ferry_transferer_destroy(waiters[i].transferer);
        buffer_destroy(&late);
        buffer_destroy(&back);
        clear_stage(&s);
    }
}

/* A kernel on GPU 0, its download lane to the other GPU, then a kernel there. */
static void cross_to(int index, const int64_t *bytes)
{
    ferry_device *far = NULL;
    OK(ferry_device_get(index == 1 ? "cuda:1" : "cuda:2", &far, &error));
    stage s = set_stage(FERRY_PLACE_PAGEABLE, bytes);
    ferry_tensor *landed = NULL;
    ferry_tensor *used = NULL;
    OK(ferry_tensor_create(far, FERRY_U8, 1, bytes, &landed, &error));
    OK(ferry_tensor_create(far, FERRY_U8, 1, bytes, &used, &error));
    const lanes far_lanes = lanes_create(far);
    ferry_stream far_stream = strict_stream_on(index);
    ferry_ticket *mark = NULL;
    FAILS(ferry_stream_mark(far, s.compute, &mark, &error), FERRY_E_INVALID, "belongs to cuda:0");

    stall_then_fill(s.compute, &s.there);
    lane_follow(far_lanes.up, stream_mark(s.compute));
    const ferry_pair pair = {*ferry_tensor_view(landed), buffer_view(&s.there, 0, bytes), NULL,
                             NULL};
    OK(ferry_lane_copy(far_lanes.up, &pair, 1, &mark, &error));
    expect_pending(mark);
    rig->resume();
    OK(ferry_ticket_order_stream(mark, far_stream, &error));
    rig->queue_copy(far_stream, ferry_tensor_view(used)->data, pair.dst.data, s.there.bytes);
    rig->stream_destroy(far_stream);
    expect_bytes(ferry_tensor_view(used)->data, s.there.model, s.there.bytes);

    finish(mark);
    ferry_transferer_destroy(far_lanes.transferer);
    ferry_tensor_release(landed);
    ferry_tensor_release(used);
    clear_stage(&s);
}

static void cross_to_both(void)
{
    const int64_t bytes = 1 + (int64_t)random_below(600000);
    cross_to(1, &bytes);
    cross_to(2, &bytes);
}

TEST(marks_and_copies_cross_between_gpus)
{
    skip_unless(rig == &strict_rig);
    for_each_seed(cross_to_both);
}

SUITE(lane_order, CASE(a_wait_with_no_mark_covers_all_that_was_queued),
      CASE(a_mark_covers_what_is_before_it_and_nothing_after),
      CASE(the_download_lane_follows_a_compute_mark), CASE(the_upload_lane_follows_a_compute_mark),
      CASE(one_compute_mark_orders_the_host_two_lanes_and_a_stream),
      CASE(a_stream_follows_the_mark_of_a_lane), CASE(one_lane_follows_the_other),
      CASE(copies_on_a_lane_take_effect_in_order), CASE(a_mark_frees_the_sources_before_it),
      CASE(a_kernel_on_the_lanes_stream_follows_its_copies),
      CASE(a_copy_follows_a_kernel_on_the_lanes_stream),
      CASE(waiting_for_a_lane_covers_kernels_on_its_stream),
      CASE(a_kernel_on_the_lanes_stream_follows_its_compute_marks),
      CASE(downloads_finish_while_large_uploads_wait_on_stalled_compute),
      CASE(the_host_can_query_a_stream_and_wait_for_it), CASE(marks_and_copies_cross_between_gpus))
