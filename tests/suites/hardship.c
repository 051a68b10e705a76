/* A machine that turns against the process, and a process that leaves without tidying up. */
#include <pthread.h>
#include <sys/resource.h>

#include "backend/device.h"
#include "base/exit.h"
#include "support/child.h"
#include "support/feed.h"
#include "support/lanes.h"
#include "support/sample.h"
#include "support/strict.h"
#include "support/weights.h"

enum {
    LARGE = 6000000
};

static const int64_t large = LARGE;

TEST(the_gpu_runs_out_of_memory)
{
    skip_unless(rig->is_gpu);
    const int64_t bytes = (int64_t)ferry_device_describe(device)->memory_bytes + (1 << 20);
    char need[64];
    snprintf(need, sizeof(need), "%" PRId64 " bytes are needed, and ", bytes);
    ferry_tensor *tensor = NULL;
    FAILS(ferry_tensor_create(device, FERRY_U8, 1, &bytes, &tensor, &error), FERRY_E_NOMEM, need);
    assert_non_null(strstr(error.message, " are free"));
    FAILS(ferry_scratch_alloc(device, (size_t)bytes, NULL, &(void *){NULL}, &error), FERRY_E_NOMEM,
          need);

    const ferry_view repeated = {
        .data = need, .shape = &bytes, .strides = (int64_t[]){0}, .rank = 1};
    FAILS(ferry_ensure_on_device(device, &repeated, NULL, &tensor, &error), FERRY_E_NOMEM, need);
    ferry_batch *batch = NULL;
    OK(ferry_batch_create(NULL, &batch, &error));
    OK(ferry_batch_add(batch, device, &repeated, NULL, &tensor, &error));
    FAILS(ferry_batch_apply(batch, NULL, &error), FERRY_E_NOMEM, need);
    ferry_batch_destroy(batch);
    ferry_tensor_release(tensor);

    const ferry_view text = {.data = need, .shape = (int64_t[]){8}, .rank = 1};
    OK(ferry_ensure_on_device(device, &text, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, need, 8);
    ferry_tensor_release(tensor);
}

static const dimensions matrix = {2, {600, 700}};

/* Plain, scattered, cast and transposed, between the GPU and host memory or a file. */
static void copy_in_every_way(void)
{
    const int64_t *const strides[] = {NULL, (int64_t[]){4, 2400}};
    for (ferry_place place = FERRY_PLACE_PAGEABLE; place <= FERRY_PLACE_FILE;
         place += FERRY_PLACE_FILE) {
        for (int way = 0; way < 4; way++) {
            const ferry_dtype narrow = way % 2 ? FERRY_BF16 : FERRY_F32;
            convert_and_destroy(
                sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, strides[way / 2]),
                sample_create(place, narrow, &matrix, NULL), NULL);
            convert_and_destroy(
                sample_create(place, narrow, &matrix, NULL),
                sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, strides[way / 2]), NULL);
        }
        convert_and_destroy(
            sample_create(place, FERRY_F32, &matrix, NULL),
            sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, (int64_t[]){3200, 4}), NULL);
    }
}

/* NVIDIA's driver pins past the limit on most systems. */
TEST(little_memory_may_be_locked)
{
    skip_unless(rig->is_gpu);
    struct rlimit before;
    void *memory = NULL;
    getrlimit(RLIMIT_MEMLOCK, &before);
    use_small_staging();
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){4096, before.rlim_max}), 0);
    strict_heed_memlock(true);
    copy_in_every_way();
    const ferry_status status = ferry_pinned_alloc(device, LARGE, &memory, &error);
    strict_heed_memlock(false);
    setrlimit(RLIMIT_MEMLOCK, &before);

    if (status != FERRY_OK || rig == &strict_rig) {
        FAILS(status, FERRY_E_NOMEM, "locked memory limited to 4096 (ulimit -l)");
        OK(ferry_pinned_alloc(device, LARGE, &memory, &error));
    }
    OK(ferry_pinned_free(memory, &error));
}

static void save_on_a_full_gpu(void)
{
    sample *transposed =
        sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, (int64_t[]){4, 2400});
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *loaded = NULL;
    OK(ferry_checkpoint_save("t", &(ferry_entry){"t", transposed->view, 0}, 1, NULL, &error));
    OK(ferry_checkpoint_open("t", NULL, &checkpoint, &error));
    OK(ferry_checkpoint_load(checkpoint, cpu, NULL, 1, NULL, &loaded, &error));
    expect_converted(ferry_tensor_view(loaded), transposed, NULL);
    ferry_tensor_release(loaded);
    ferry_checkpoint_close(checkpoint);
    sample_destroy(transposed);

    weights *saved = weights_create(FERRY_PLACE_DEVICE, MOST_WEIGHTS, 50000);
    ferry_save *save = NULL;
    OK(ferry_checkpoint_save_async("w", saved->entries, saved->count, NULL, &save, &error));
    OK(ferry_save_wait(save, FERRY_FOREVER, &error));
    ferry_save_release(save);
    assert_true(weights_are_at(saved, "w"));
    weights_destroy(saved);
}

/* The Python tests fill a real GPU. */
TEST(the_gpu_is_full_at_the_first_call_and_later_is_not)
{
    skip_unless(rig == &strict_rig);
    if (!IS_ALONE(hardship))
        return;
    sample *from = sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, NULL);
    sample *to = sample_create(FERRY_PLACE_DEVICE, FERRY_BF16, &matrix, NULL);
    strict_set_full(true);
    copy_in_every_way();
    save_on_a_full_gpu();
    FAILS(ferry_copy(&to->view, &from->view, NULL, &error), FERRY_E_NOMEM, "out of memory");
    assert_false(ferry_are_peers(device, ferry_gpu(1)));

    strict_set_full(false);
    convert_and_destroy(to, from, NULL);
    assert_true(ferry_are_peers(device, ferry_gpu(1)));
    copy_in_every_way();
    assert_true(strict_live_pins() > 0);
    assert_null(strict_take_violation());
    exit(0);
}

TEST(the_gpu_fills_up_after_the_kernels_are_loaded)
{
    skip_unless(rig == &strict_rig);
    OK(ferry_warm_up(device, &error));
    strict_set_full(true);
    copy_in_every_way();
    save_on_a_full_gpu();
    strict_set_full(false);
}

TEST(a_kernel_finds_no_memory_to_start)
{
    skip_unless(rig == &strict_rig);
    OK(ferry_warm_up(device, &error));
    strict_fill_at_next_launch();
    convert_and_destroy(
        sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &(dimensions){2, {100, 50}}, NULL),
        sample_create(FERRY_PLACE_DEVICE, FERRY_U8, &(dimensions){2, {100, 50}},
                      (int64_t[]){64, 1}),
        NULL);
    assert_false(ferry_has_kernels(device));
    strict_set_full(false);

    /* A conversion fails once, and the host does it at the second call. */
    sample *from = sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &matrix, NULL);
    sample *to = sample_create(FERRY_PLACE_PAGEABLE, FERRY_BF16, &matrix, NULL);
    strict_fill_at_next_launch();
    FAILS(ferry_copy(&to->view, &from->view, NULL, &error), FERRY_E_NOMEM, "out of memory");
    convert_and_destroy(to, from, NULL);
    strict_set_full(false);
    assert_true(ferry_has_kernels(device));
}

/* Work of every kind. It is static, since it may outlast the test's function. */
static struct {
    buffer host[2];
    buffer there[2];
    ferry_entry halves;
    feed minibatches;
    ferry_prefetcher *prefetcher;
    lanes lanes;
    ferry_stash *stash;
    ferry_ticket *tickets[3];
} busy;

/* On a GPU, it follows the default stream. */
static void get_busy(void)
{
    static const int64_t count = LARGE / 2;
    for (int i = 0; i < 2; i++) {
        busy.host[i] = buffer_create(FERRY_PLACE_PAGEABLE, LARGE);
        busy.there[i] = buffer_create(FERRY_PLACE_DEVICE, LARGE);
    }
    busy.lanes = lanes_create(device);
    busy.minibatches = feed_create(FERRY_PLACE_PAGEABLE, MIB, SIZE_MAX);
    busy.minibatches.keeps_sizes = true;
    OK(ferry_prefetcher_create(device, feed_produce, &busy.minibatches, NULL, &busy.prefetcher,
                               &error));
    busy.halves.view = buffer_view(&busy.there[1], 0, &count);
    busy.halves.view.dtype = FERRY_BF16;
}

static void start_transfers(void)
{
    const ferry_pair up = buffer_pair(&busy.there[0], 0, &busy.host[0], 0, &large);
    const ferry_offload_options options = {sizeof(options), .pin_for = device};
    OK(ferry_copy_many_async(&up, 1, NULL, &busy.tickets[0], &error));
    OK(ferry_offload_async(&busy.halves, 1, &options, &busy.stash, &busy.tickets[1], &error));
    lane_follow(busy.lanes.down, stream_mark(NULL));
    lane_copy(busy.lanes.down, &busy.host[1], &busy.there[1]);
    busy.tickets[2] = lane_mark(busy.lanes.down);
}

/* After the driver's own handlers, as the destructor of a C++ program's global runs. */
__attribute__((destructor)) static void end_handles(void)
{
    for (size_t i = 0; i < FERRY_COUNT_OF(busy.tickets); i++)
        ferry_ticket_release(busy.tickets[i]);
    ferry_stash_release(busy.stash);
    ferry_prefetcher_destroy(busy.prefetcher);
    ferry_transferer_destroy(busy.lanes.transferer);
    if (busy.host[0].memory != NULL) {
        char last[100];
        REQUIRE(ferry_copy_bytes(last, busy.host[0].memory, sizeof(last), NULL, &error) ==
                FERRY_OK);
        REQUIRE(memcmp(last, busy.host[0].model, sizeof(last)) == 0);
    }
}

TEST(a_sticky_error_reaches_every_waiter_and_spares_the_cpu)
{
    skip_unless(rig->is_gpu);
    if (!IS_ALONE(hardship))
        return;
    const char *words = rig == &strict_rig ? "failed" : "unusable until the process restarts";
    get_busy();
    /* An allocation of the prefetcher's might wait for the stall, and hold up this thread. */
    for (int i = 0; i < 3; i++) {
        ferry_minibatch *minibatch = NULL;
        OK(ferry_prefetcher_next(busy.prefetcher, NULL, FERRY_FOREVER, &minibatch, &error));
        OK(ferry_prefetcher_give_back(busy.prefetcher, minibatch, &error));
    }
    rig->stall_and_fail(NULL);
    start_transfers();
    rig->resume();

    for (size_t i = 0; i < FERRY_COUNT_OF(busy.tickets); i++)
        FAILS(ferry_ticket_wait(busy.tickets[i], FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_DEVICE,
              words);
    FAILS(ferry_lane_wait(busy.lanes.down, FERRY_FOREVER, &error), FERRY_E_DEVICE, words);
    FAILS(ferry_prefetcher_next(busy.prefetcher, NULL, FERRY_FOREVER, &(ferry_minibatch *){NULL},
                                &error),
          FERRY_E_DEVICE, words);
    FAILS(ferry_restore(busy.stash, &busy.halves.view, 1, NULL, &error), FERRY_E_DEVICE, words);
    for (size_t bytes = 100; bytes < LARGE; bytes *= 200)
        FAILS(ferry_copy_bytes(busy.host[1].memory, busy.there[0].memory, bytes, NULL, &error),
              FERRY_E_DEVICE, words);
    FAILS(ferry_tensor_create(device, FERRY_U8, 1, &large, &(ferry_tensor *){NULL}, &error),
          FERRY_E_DEVICE, words);

    weights *rescued = weights_create(FERRY_PLACE_PAGEABLE, 2, MIB);
    OK(weights_save(rescued, "rescued", 0));
    assert_true(weights_are_at(rescued, "rescued"));
    weights_destroy(rescued);
    exit(0);
}

static void *keep_copying(void *memory)
{
    buffer *ends = memory;
    while (ferry_copy_bytes(ends[0].memory, ends[1].memory, LARGE, NULL, NULL) == FERRY_OK)
        continue;
    pause();
    return NULL;
}

TEST(exit_with_transfers_in_flight)
{
    static weights *saved;
    static buffer ends[2];
    saved = weights_create(FERRY_PLACE_DEVICE, 2, MIB);
    if (IS_ALONE(hardship)) {
        ferry_save *save = NULL;
        pthread_t thread;
        ends[0] = buffer_create(FERRY_PLACE_DEVICE, LARGE);
        ends[1] = buffer_create(FERRY_PLACE_PAGEABLE, LARGE);
        get_busy();
        assert_int_equal(pthread_create(&thread, NULL, keep_copying, ends), 0);
        OK(ferry_checkpoint_save_async("last", saved->entries, 2, NULL, &save, &error));
        ferry_save_release(save);
        start_transfers();
        exit(0);
    }
    assert_true(weights_are_at(saved, "last")); /* both drew the same random numbers */
    weights_destroy(saved);
}

static void *keep_queueing(void *pair)
{
    while (ferry_copy_many_on_stream(pair, 1, NULL, NULL) == FERRY_OK)
        continue;
    pause();
    return NULL;
}

TEST(exit_while_a_thread_copies_in_stream_order)
{
    static const int64_t bytes = 100000;
    static buffer ends[2];
    static ferry_pair pair;
    skip_unless(rig->is_gpu);
    if (!IS_ALONE(hardship))
        return;
    pthread_t thread;
    ends[0] = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    ends[1] = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    pair = buffer_pair(&ends[0], 0, &ends[1], 0, &bytes);
    assert_int_equal(pthread_create(&thread, NULL, keep_queueing, &pair), 0);
    while (engine_stats().staged_bytes < 20 * MIB)
        usleep(1000);
    exit(0);
}

static void *keep_saving(void *saved)
{
    const weights *w = saved;
    ferry_save *saves[2] = {NULL, NULL};
    for (size_t n = 0;
         !ferry_checkpoint_save_async("last", w->entries, 1, NULL, &saves[n % 2], NULL); n++) {
        (void)!ferry_save_wait(saves[1 - n % 2], FERRY_FOREVER, NULL);
        ferry_save_release(saves[1 - n % 2]);
    }
    pause();
    return NULL;
}

TEST(a_thread_that_keeps_saving_does_not_hold_up_exit)
{
    static weights *saved;
    saved = weights_create(FERRY_PLACE_PAGEABLE, 1, 1000);
    if (IS_ALONE(hardship)) {
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, keep_saving, saved), 0);
        while (access("last/model.safetensors", F_OK) != 0)
            usleep(1000);
        exit(0);
    }
    assert_true(weights_are_at(saved, "last"));
    weights_destroy(saved);
}

static void *try_driver(void *may_call)
{
    *(bool *)may_call = ferry_driver_enter();
    return NULL;
}

static void expect_others_shut_out(void)
{
    pthread_t thread;
    bool may_call = true;
    REQUIRE(pthread_create(&thread, NULL, try_driver, &may_call) == 0);
    pthread_join(thread, NULL);
    REQUIRE(!may_call && ferry_driver_enter());
}

TEST(only_the_exiting_thread_meets_the_drivers_handler)
{
    skip_unless(!rig->is_gpu); /* with a GPU, the guard is up already */
    if (!IS_ALONE(hardship))
        return;
    atexit(expect_others_shut_out);
    ferry_exit_guard_driver();
    exit(0);
}

SUITE(hardship, CASE(the_gpu_runs_out_of_memory), CASE(little_memory_may_be_locked),
      CASE(the_gpu_is_full_at_the_first_call_and_later_is_not),
      CASE(the_gpu_fills_up_after_the_kernels_are_loaded), CASE(a_kernel_finds_no_memory_to_start),
      CASE(a_sticky_error_reaches_every_waiter_and_spares_the_cpu),
      CASE(exit_with_transfers_in_flight), CASE(exit_while_a_thread_copies_in_stream_order),
      CASE(a_thread_that_keeps_saving_does_not_hold_up_exit),
      CASE(only_the_exiting_thread_meets_the_drivers_handler))
