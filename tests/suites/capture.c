/* Streams that are being captured into a graph. */
#include <pthread.h>

#include "support/feed.h"
#include "support/lanes.h"

#define REFUSED(call) FAILS((call), FERRY_E_UNSUPPORTED, "CUDA graph capture")

static const int64_t bytes = 3000000;

TEST(every_call_refuses_a_capturing_stream_and_leaves_its_capture_whole)
{
    skip_unless(rig->is_gpu);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    const ferry_pair pair = {buffer_view(&there, 0, &bytes), buffer_view(&here, 0, &bytes), NULL,
                             NULL};
    const lanes l = lanes_create(device);
    ferry_stream stream = lane_stream(l.up);
    const ferry_copy_options options = on_stream(stream);
    const ferry_placement_options temporary = {sizeof(temporary), stream, FERRY_PLACEMENT_TEMPORARY,
                                               0};
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 1000, 2);
    ferry_prefetcher *p = NULL;
    ferry_minibatch *minibatch = NULL;
    ferry_copy_plan *plan = NULL;
    ferry_ticket *ticket = stream_mark(NULL);
    ferry_tensor *tensor = NULL;
    void *scratch = NULL;
    OK(ferry_prefetcher_create(device, feed_produce, &f, NULL, &p, &error));
    OK(ferry_prefetcher_next(p, stream, FERRY_FOREVER, &minibatch, &error));
    OK(ferry_copy_plan_create(&pair, 1, NULL, &plan, &error));
    OK(ferry_scratch_alloc(device, 1, stream, &scratch, &error));
    finish(lane_mark(l.up));

    rig->capture_begin(stream);
    REFUSED(ferry_copy_many(&pair, 1, &options, &error));
    REFUSED(ferry_copy_many_async(&pair, 1, &options, &ticket, &error));
    REFUSED(ferry_copy_plan_run(plan, 0, 0, &options, &error));
    REFUSED(ferry_lane_copy(l.up, &pair, 1, NULL, &error));
    REFUSED(ferry_lane_stream(l.up, &stream, &error));
    REFUSED(ferry_stream_mark(device, stream, &ticket, &error));
    REFUSED(ferry_ticket_order_stream(ticket, stream, &error));
    REFUSED(ferry_ensure_on_device(device, &pair.src, &temporary, &tensor, &error));
    REFUSED(ferry_scratch_alloc(device, 1, stream, &scratch, &error));
    REFUSED(ferry_scratch_free(device, scratch, stream, &error));
    REFUSED(ferry_prefetcher_next(p, stream, 0, &minibatch, &error));
    REFUSED(ferry_prefetcher_give_back(p, minibatch, &error));
    OK(ferry_ensure_on_device(device, &pair.dst, &temporary, &tensor, &error)); /* an alias */
    rig->capture_end(stream);

    OK(ferry_prefetcher_give_back(p, minibatch, &error));
    OK(ferry_scratch_free(device, scratch, stream, &error));
    ferry_tensor_release(tensor);
    finish(ticket);
    ferry_copy_plan_release(plan);
    ferry_prefetcher_destroy(p);
    ferry_transferer_destroy(l.transferer);
    feed_destroy(&f);
    buffer_destroy(&here);
    buffer_destroy(&there);
}

/* From a cold start, so that threads, staging, pools and buffers are all made during it. */
TEST(a_capture_elsewhere_survives_the_librarys_threads)
{
    skip_unless(rig->is_gpu);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 500000, 12);
    ferry_stream captured = rig->stream_create();
    ferry_stream compute = rig->stream_create();
    rig->capture_begin(captured);

    const lanes l = lanes_create(device);
    lane_follow(l.down, stream_mark(compute));
    lane_copy(l.down, &here, &there);
    ferry_transferer_destroy(l.transferer);
    void *scratch = NULL;
    OK(ferry_scratch_alloc(device, MIB, compute, &scratch, &error));
    OK(ferry_scratch_free(device, scratch, compute, &error));
    ferry_prefetcher *p = NULL;
    OK(ferry_prefetcher_create(device, feed_produce, &f, NULL, &p, &error));
    for (size_t number = 0; number < f.count; number++) {
        ferry_minibatch *minibatch = NULL;
        OK(ferry_prefetcher_next(p, compute, FERRY_FOREVER, &minibatch, &error));
        OK(ferry_prefetcher_give_back(p, minibatch, &error));
    }
    ferry_prefetcher_destroy(p);

    rig->capture_end(captured);
    rig->stream_destroy(captured);
    rig->stream_destroy(compute);
    feed_destroy(&f);
    buffer_destroy(&here);
    buffer_destroy(&there);
}

static void *allocate_with_the_runtime(void *memory)
{
    if (ferry_thread_relax_capture_mode(device, NULL) == FERRY_OK)
        *(void **)memory = rig->alloc(MIB);
    return NULL;
}

TEST(a_capture_survives_the_calls_of_a_relaxed_thread)
{
    skip_unless(rig->is_gpu);
    pthread_t thread;
    void *memory = NULL;
    ferry_stream captured = rig->stream_create();
    rig->capture_begin(captured);
    assert_int_equal(pthread_create(&thread, NULL, allocate_with_the_runtime, &memory), 0);
    pthread_join(thread, NULL);
    rig->capture_end(captured);
    assert_non_null(memory);
    rig->free(memory);
    rig->stream_destroy(captured);
}

SUITE(capture, CASE(a_capture_survives_the_calls_of_a_relaxed_thread),
      CASE(every_call_refuses_a_capturing_stream_and_leaves_its_capture_whole),
      CASE(a_capture_elsewhere_survives_the_librarys_threads))
