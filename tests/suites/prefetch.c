/* Prefetchers. */
#include <semaphore.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "support/feed.h"
#include "support/strict.h"

static ferry_prefetcher *start(ferry_produce_fn produce, void *context, size_t depth,
                               uint64_t most_bytes)
{
    const ferry_prefetch_options options = {sizeof(options), depth, most_bytes};
    ferry_prefetcher *p = NULL;
    OK(ferry_prefetcher_create(device, produce, context, &options, &p, &error));
    return p;
}

static ferry_minibatch *next(ferry_prefetcher *p, ferry_stream stream)
{
    ferry_minibatch *minibatch = NULL;
    OK(ferry_prefetcher_next(p, stream, FERRY_FOREVER, &minibatch, &error));
    return minibatch;
}

static ferry_status try_next(ferry_prefetcher *p, uint64_t timeout_ns)
{
    ferry_minibatch *minibatch = NULL;
    return ferry_prefetcher_next(p, FERRY_STREAM_NONE, timeout_ns, &minibatch, &error);
}

static void check_next(ferry_prefetcher *p, const feed *f, size_t number)
{
    ferry_minibatch *minibatch = next(p, FERRY_STREAM_NONE);
    feed_check(f, number, minibatch);
    OK(ferry_prefetcher_give_back(p, minibatch, &error));
}

static ferry_prefetch_stats stats_of(ferry_prefetcher *p)
{
    ferry_prefetch_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_prefetcher_get_stats(p, &stats, &error));
    return stats;
}

static void take_all(ferry_place place, const int64_t *bytes)
{
    feed f = feed_create(place, (size_t)*bytes / 4, 7);
    ferry_prefetcher *p = start(feed_produce, &f, random_below(4), 0);
    for (size_t number = 0; number < f.count; number++)
        check_next(p, &f, number);
    for (int again = 0; again < 2; again++)
        FAILS(try_next(p, FERRY_FOREVER), FERRY_END, "no more data");
    assert_int_equal(stats_of(p).minibatches, f.count);
    ferry_prefetcher_destroy(p);
    assert_int_equal(f.calls, f.count + 1);
    feed_destroy(&f);
}

TEST(minibatches_of_changing_shapes_arrive_in_order_and_then_the_end)
{
    for_each_schedule(take_all);
}

/* The stream copies out each tensor, as a kernel would read it. It may start out stalled. */
static void read_on_a_stream(feed *f, bool is_stalled)
{
    const size_t room = f->source.bytes;
    buffer seen = buffer_create(FERRY_PLACE_DEVICE, f->count * FEED_TENSORS * room);
    ferry_stream stream = rig->stream_create();
    ferry_prefetcher *p = start(feed_produce, f, 1, 0);
    pthread_t resumer = pthread_self();
    for (size_t number = 0; number < f->count; number++) {
        ferry_minibatch *minibatch = next(p, stream);
        if (is_stalled && number == 1) {
            /* At once: a buffer that grows meanwhile may hold up our own calls until the end. */
            rig->stall(stream);
            resumer = resume_soon();
        }
        for (size_t index = 0; index < FEED_TENSORS - 1; index++) {
            size_t bytes = 0;
            const unsigned char *model = feed_model(f, number, index, &bytes);
            const size_t at = (number * FEED_TENSORS + index) * room;
            rig->queue_copy(stream, seen.memory + at, ferry_minibatch_view(minibatch, index)->data,
                            bytes);
            memcpy(seen.model + at, model, bytes);
        }
        if (!is_stalled)
            rig->stream_sync(stream);
        OK(ferry_prefetcher_give_back(p, minibatch, &error));
    }
    ferry_prefetcher_destroy(p);
    if (is_stalled)
        pthread_join(resumer, NULL);
    rig->stream_destroy(stream);
    buffer_destroy(&seen);
    feed_destroy(f);
}

static void read_early(ferry_place place, const int64_t *bytes)
{
    feed f = feed_create(place, (size_t)*bytes / 8, 4);
    read_on_a_stream(&f, false);
}

TEST(the_consumers_stream_waits_for_the_upload)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(read_early);
}

static void reuse_early(ferry_place place, const int64_t *bytes)
{
    feed f = feed_create(place, (size_t)*bytes / 8, 5);
    f.keeps_sizes = true;
    read_on_a_stream(&f, true);
}

TEST(a_released_buffer_is_not_reused_before_the_stream_has_passed_it)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(reuse_early);
}

static void grow_early(void)
{
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 10000, 8);
    read_on_a_stream(&f, true);
}

TEST(a_buffer_is_not_replaced_before_the_stream_has_passed_it)
{
    skip_unless(rig->is_gpu);
    for_each_seed(grow_early);
}

static void destroy_under_a_reader(void)
{
    for (int is_released = 0; is_released < 2; is_released++) {
        feed f = feed_create(FERRY_PLACE_PAGEABLE, 1000, 9);
        f.keeps_sizes = true;
        buffer seen = buffer_create(FERRY_PLACE_DEVICE, 1000);
        ferry_stream stream = rig->stream_create();
        ferry_prefetcher *p = start(feed_produce, &f, 1, 0);
        ferry_minibatch *minibatch = next(p, stream);
        rig->stall(stream);
        rig->queue_copy(stream, seen.memory, ferry_minibatch_view(minibatch, 0)->data, seen.bytes);
        memcpy(seen.model, feed_model(&f, 0, 0, &seen.bytes), seen.bytes);
        if (is_released)
            OK(ferry_prefetcher_give_back(p, minibatch, &error));
        usleep((useconds_t)random_below(2) * 2000); /* the next upload may be waiting by then */
        const pthread_t resumer = resume_soon();
        ferry_prefetcher_destroy(p);
        pthread_join(resumer, NULL);
        rig->stream_destroy(stream);
        buffer_destroy(&seen);
        feed_destroy(&f);
    }
}

TEST(destroying_waits_for_the_consumers_stream)
{
    skip_unless(rig->is_gpu);
    for_each_seed(destroy_under_a_reader);
}

static ferry_status write_number(void *calls, ferry_minibatch *minibatch, ferry_error *err)
{
    void *data = NULL;
    const ferry_status status =
        ferry_minibatch_alloc(minibatch, "n", FERRY_U64, 0, NULL, NULL, &data, err);
    if (status == FERRY_OK)
        *(uint64_t *)data = (*(uint64_t *)calls)++;
    return status;
}

static void refill_early(void)
{
    uint64_t calls = 0;
    buffer seen = buffer_create(FERRY_PLACE_DEVICE, 30 * sizeof(uint64_t));
    ferry_stream stream = rig->stream_create();
    ferry_prefetcher *p = start(write_number, &calls, 1, 0);
    for (uint64_t number = 0; number < 30; number++) {
        ferry_minibatch *minibatch = next(p, stream);
        rig->queue_copy(stream, seen.memory + number * sizeof(number),
                        ferry_minibatch_find(minibatch, "n")->data, sizeof(number));
        memcpy(seen.model + number * sizeof(number), &number, sizeof(number));
        OK(ferry_prefetcher_give_back(p, minibatch, &error));
    }
    ferry_prefetcher_destroy(p);
    rig->stream_destroy(stream);
    buffer_destroy(&seen);
}

TEST(pinned_memory_is_not_refilled_before_it_is_uploaded)
{
    skip_unless(rig->is_gpu);
    for_each_seed(refill_early);
}

TEST(the_depth_bounds_the_producer_and_minibatches_come_back_in_any_order)
{
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 5000, 20);
    ferry_prefetcher *p = start(feed_produce, &f, 2, 16 * KIB);
    ferry_minibatch *held[3];
    for (int i = 0; i < 3; i++)
        held[i] = next(p, FERRY_STREAM_NONE);
    FAILS(try_next(p, FERRY_FOREVER), FERRY_E_BUSY, "all 3 minibatches are taken");
    assert_int_equal(f.calls, 3);
    assert_int_equal(stats_of(p).device_bytes, 3 * 16 * KIB);
    assert_int_equal(stats_of(p).host_bytes, 3 * 16 * KIB);

    OK(ferry_prefetcher_give_back(p, held[1], &error));
    FAILS(ferry_prefetcher_give_back(p, held[1], &error), FERRY_E_INVALID, "given back before");
    for (size_t number = 3; number < f.count; number++)
        check_next(p, &f, number);
    ferry_prefetcher_stop(p);
    feed_check(&f, 0, held[0]);
    feed_check(&f, 2, held[2]);
    ferry_prefetcher_destroy(p);
    feed_destroy(&f);
}

static atomic_size_t allocations;

static bool count_allocation(void)
{
    allocations++;
    return false;
}

TEST(the_steady_state_allocates_nothing)
{
    enum {
        WARM = 66 /* each of three minibatches has met all eleven shapes twice */
    };
    use_small_staging();
    for (int place = 0; place < PLACES; place++) {
        feed f = feed_create((ferry_place)place, 300000, WARM + 40);
        ferry_prefetcher *p = start(feed_produce, &f, 0, 0);
        ferry_prefetch_stats warm = {0};
        allocations = 0;
        for (size_t number = 0; number < f.count; number++) {
            if (number == WARM) {
                warm = stats_of(p);
                ferry_alloc_set_hook(count_allocation);
            }
            OK(ferry_prefetcher_give_back(p, next(p, NULL), &error));
        }
        ferry_alloc_set_hook(NULL);
        assert_int_equal(allocations, 0);
        assert_int_equal(stats_of(p).device_bytes, warm.device_bytes);
        assert_int_equal(stats_of(p).host_bytes, warm.host_bytes);
        assert_in_range(warm.device_bytes, 1, 3 * 3 * 300000 * 5 / 4);
        ferry_prefetcher_destroy(p);
        feed_destroy(&f);
    }
}

static ferry_status explain_failure(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    const ferry_status status = feed_produce(context, minibatch, err);
    if (status != FERRY_OK)
        snprintf(err->message, sizeof(err->message), "shard 7 is\nbad");
    return status;
}

TEST(a_producers_failure_comes_after_its_minibatches)
{
    static const struct {
        ferry_produce_fn produce;
        ferry_status returned;
        ferry_status seen;
        const char *words;
    } cases[] = {
        {explain_failure, FERRY_E_FORMAT, FERRY_E_FORMAT, "producer failed: shard 7 is\\x0abad"},
        {feed_produce, FERRY_E_NOMEM, FERRY_E_NOMEM, "producer failed: it returned FERRY_E_NOMEM"},
        {feed_produce, FERRY_E_TIMEOUT, FERRY_E_IO, "it returned FERRY_E_TIMEOUT"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        feed f = feed_create(FERRY_PLACE_PAGEABLE, 5000, 2);
        f.ending = cases[i].returned;
        ferry_prefetcher *p = start(cases[i].produce, &f, 0, 0);
        check_next(p, &f, 0);
        check_next(p, &f, 1);
        for (int again = 0; again < 2; again++)
            FAILS(try_next(p, FERRY_FOREVER), cases[i].seen, cases[i].words);
        ferry_prefetcher_destroy(p);
        assert_int_equal(f.calls, 3);
        feed_destroy(&f);
    }
}

static ferry_status add_view(void *view, ferry_minibatch *minibatch, ferry_error *err)
{
    return ferry_minibatch_add(minibatch, "x", view, NULL, err);
}

TEST(bad_tensors_and_options_are_named)
{
    static char data[300];
    const struct {
        ferry_view view;
        const char *words;
    } cases[] = {
        {{.data = data, .shape = (int64_t[]){257}, .rank = 1},
         "\"x\": it would bring the minibatch to 512 bytes, and the most is 300"},
        {{.data = data, .shape = (int64_t[]){-1}, .rank = 1}, "\"x\": "},
        {{.shape = (int64_t[]){1}, .rank = 1}, "\"x\": source: its data is NULL"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        ferry_prefetcher *p = start(add_view, (void *)&cases[i].view, 0, 300);
        FAILS(try_next(p, FERRY_FOREVER), FERRY_E_INVALID, cases[i].words);
        ferry_prefetcher_destroy(p);
    }
    ferry_prefetcher *p = NULL;
    const ferry_prefetch_options deep = {sizeof(deep), 1025, 0};
    FAILS(ferry_prefetcher_create(device, add_view, NULL, &deep, &p, &error), FERRY_E_INVALID,
          "depth is 1025");
    FAILS(ferry_prefetcher_create(device, NULL, NULL, NULL, &p, &error), FERRY_E_INVALID,
          "produce is NULL");
}

TEST(a_strided_source_arrives_dense)
{
    unsigned char rows[3][4] = {{1, 2, 0, 0}, {3, 4, 0, 0}, {5, 6, 0, 0}};
    ferry_view src = {
        .data = rows, .shape = (int64_t[]){3, 2}, .strides = (int64_t[]){4, 1}, .rank = 2};
    ferry_prefetcher *p = start(add_view, &src, 0, 0);
    const ferry_view *view = ferry_minibatch_find(next(p, FERRY_STREAM_NONE), "x");
    assert_null(view->strides);
    expect_bytes(view->data, (unsigned char[]){1, 2, 3, 4, 5, 6}, 6);
    ferry_prefetcher_destroy(p);
}

/* It makes an empty minibatch for each permit. */
typedef struct slow_producer {
    sem_t permits;
    sem_t entered;
    ferry_status last_add;
    bool was_wanted;
} slow_producer;

static ferry_status produce_slowly(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    slow_producer *s = context;
    sem_post(&s->entered);
    sem_wait(&s->permits);
    void *data = NULL;
    s->was_wanted = ferry_minibatch_is_wanted(minibatch);
    s->last_add =
        ferry_minibatch_alloc(minibatch, "x", FERRY_U8, 1, (int64_t[]){0}, NULL, &data, err);
    return s->last_add;
}

static ferry_prefetcher *start_slow(slow_producer *s)
{
    sem_init(&s->permits, 0, 0);
    sem_init(&s->entered, 0, 0);
    return start(produce_slowly, s, 1, 0);
}

static void *wait_for_cancel(void *p)
{
    ferry_minibatch *minibatch = NULL;
    return ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, NULL) == FERRY_E_CANCELLED
               ? p
               : NULL;
}

TEST(stopping_reaches_both_sides)
{
    slow_producer s;
    ferry_prefetcher *p = start_slow(&s);
    pthread_t consumer;
    pthread_create(&consumer, NULL, wait_for_cancel, p);
    sem_wait(&s.entered);
    usleep(2000);
    ferry_prefetcher_stop(p);
    void *result = NULL;
    pthread_join(consumer, &result);
    assert_non_null(result);
    FAILS(try_next(p, 0), FERRY_E_CANCELLED, "stopped");
    sem_post(&s.permits);
    ferry_prefetcher_destroy(p);
    assert_true(s.last_add == FERRY_E_CANCELLED && !s.was_wanted);
}

static void *stop(void *p)
{
    ferry_prefetcher_stop(p);
    return NULL;
}

TEST(a_consumer_may_destroy_it_as_soon_as_another_thread_has_stopped_it)
{
    for (int round = 0; round < 30; round++) {
        uint64_t calls = 0;
        ferry_prefetcher *p = start(write_number, &calls, 1, 0);
        pthread_t stopper;
        pthread_create(&stopper, NULL, stop, p);
        ferry_minibatch *minibatch = NULL;
        while (ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error) == FERRY_OK)
            OK(ferry_prefetcher_give_back(p, minibatch, &error));
        assert_int_equal(error.status, FERRY_E_CANCELLED);
        ferry_prefetcher_destroy(p);
        pthread_join(stopper, NULL);
        if (rig->is_gpu)
            rig->stream_sync(NULL);
    }
}

TEST(each_side_reports_its_waiting)
{
    slow_producer s;
    ferry_prefetcher *p = start_slow(&s);
    sem_wait(&s.entered);
    FAILS(try_next(p, 0), FERRY_E_TIMEOUT, "has not filled");
    FAILS(try_next(p, 3 * FERRY_MILLISECOND), FERRY_E_TIMEOUT, "has not filled");
    assert_true(stats_of(p).consumer_wait_ns >= 3 * FERRY_MILLISECOND);
    assert_int_equal(stats_of(p).producer_wait_ns, 0);

    /* Sooner or later the producer is ahead of a consumer that keeps it waiting. */
    while (stats_of(p).producer_wait_ns == 0) {
        sem_post(&s.permits);
        sem_post(&s.permits);
        ferry_minibatch *minibatch = next(p, NULL);
        usleep(2000);
        OK(ferry_prefetcher_give_back(p, minibatch, &error));
    }
    assert_true(stats_of(p).produce_ns >= 3 * FERRY_MILLISECOND);
    ferry_prefetcher_stop(p);
    sem_post(&s.permits);
    ferry_prefetcher_destroy(p);
}

TEST(a_minibatch_goes_from_one_gpu_to_another)
{
    skip_unless(rig == &strict_rig);
    for (int index = 1; index < STRICT_GPUS; index++) {
        feed f = feed_create(FERRY_PLACE_DEVICE, 400000, 6);
        ferry_device *far = NULL;
        ferry_prefetcher *p = NULL;
        ferry_stream near = rig->stream_create();
        ferry_minibatch *minibatch = NULL;
        OK(ferry_device_get(index == 1 ? "cuda:1" : "cuda:2", &far, &error));
        OK(ferry_prefetcher_create(far, feed_produce, &f, NULL, &p, &error));
        FAILS(ferry_prefetcher_next(p, near, 0, &minibatch, &error), FERRY_E_INVALID,
              "belongs to cuda:0");
        for (size_t number = 0; number < f.count; number++)
            check_next(p, &f, number);
        ferry_prefetcher_destroy(p);
        rig->stream_destroy(near);
        feed_destroy(&f);
    }
}

SUITE(prefetch, CASE(minibatches_of_changing_shapes_arrive_in_order_and_then_the_end),
      CASE(the_consumers_stream_waits_for_the_upload),
      CASE(a_released_buffer_is_not_reused_before_the_stream_has_passed_it),
      CASE(a_buffer_is_not_replaced_before_the_stream_has_passed_it),
      CASE(destroying_waits_for_the_consumers_stream),
      CASE(pinned_memory_is_not_refilled_before_it_is_uploaded),
      CASE(the_depth_bounds_the_producer_and_minibatches_come_back_in_any_order),
      CASE(the_steady_state_allocates_nothing),
      CASE(a_producers_failure_comes_after_its_minibatches),
      CASE(bad_tensors_and_options_are_named), CASE(a_strided_source_arrives_dense),
      CASE(stopping_reaches_both_sides),
      CASE(a_consumer_may_destroy_it_as_soon_as_another_thread_has_stopped_it),
      CASE(each_side_reports_its_waiting), CASE(a_minibatch_goes_from_one_gpu_to_another))
