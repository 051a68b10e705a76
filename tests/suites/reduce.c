/* The all-reduce with a thread for each rank, where the sanitizers and the strict device see it. */
#include "base/alloc.h"
#include "collective/reducer.h"
#include "reduce/scenarios.h"
#include "support/schedule.h"
#include "support/strict.h"

enum {
    MOST_RANKS = 5
};

static pthread_barrier_t barrier;
static const void *posted[MOST_RANKS];

static ferry_status exchange(const ferry_transport *t, const ferry_message *sends,
                             const ferry_message *receives, ferry_error *err)
{
    ferry_status status = FERRY_OK;
    posted[t->rank] = sends;
    pthread_barrier_wait(&barrier);
    for (int rank = 0; rank < t->ranks; rank++) {
        const ferry_message *sent = (const ferry_message *)posted[rank] + t->rank;
        if (rank != t->rank && sent->bytes != receives[rank].bytes)
            status = ferry_fail(err, FERRY_E_IO, "a message has the wrong size");
        else if (rank != t->rank)
            memcpy(receives[rank].data, sent->data, sent->bytes);
    }
    pthread_barrier_wait(&barrier);
    return status;
}

static ferry_status take_greatest(const ferry_transport *t, uint64_t *numbers, size_t count,
                                  ferry_error *err)
{
    (void)err;
    uint64_t own[sizeof(ferry_error)];
    posted[t->rank] = memcpy(own, numbers, count * sizeof(*numbers));
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < count * (size_t)t->ranks; i++)
        numbers[i % count] =
            ferry_max(numbers[i % count], ((const uint64_t *)posted[i / count])[i % count]);
    pthread_barrier_wait(&barrier);
    posted[t->rank] = NULL;
    return FERRY_OK;
}

static void leave(const ferry_transport *t)
{
    (void)t;
}

static bool allows_threads = true;

static ferry_status create(const world *w, const ferry_view *tensors, size_t count,
                           const ferry_reducer_options *options, ferry_reducer **reducer,
                           ferry_error *err)
{
    const ferry_transport t = {w->rank,  w->ranks,      allows_threads, 0,
                               exchange, take_greatest, leave};
    return ferry_reducer_open(&t, w->device, tensors, count, options, reducer, err);
}

static void (*scenario)(const world *w);

static void *play_rank(void *w)
{
    scenario(w);
    return NULL;
}

static void play(void (*chosen)(const world *w), int ranks)
{
    world worlds[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    scenario = chosen;
    pthread_barrier_init(&barrier, NULL, (unsigned)ranks);
    for (int rank = 0; rank < ranks; rank++) {
        worlds[rank] = (world){rank, ranks, device, create};
        assert_int_equal(pthread_create(&threads[rank], NULL, play_rank, &worlds[rank]), 0);
    }
    for (int rank = 0; rank < ranks; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&barrier);
}

TEST(steps_equal_the_model)
{
    for (int ranks = 1; ranks <= MOST_RANKS; ranks += UNDER_SANITIZER ? 2 : 1)
        play(scenario_steps_equal_the_model, ranks);
}

TEST(residuals_are_saved_restored_and_reset)
{
    play(scenario_residuals_are_saved_restored_and_reset, 3);
}

TEST(a_nan_reaches_all_and_passes)
{
    play(scenario_a_nan_reaches_all_and_passes, 3);
}

TEST(mistakes_reach_all)
{
    play(scenario_mistakes_reach_all, 3);
}

TEST(the_default_range_loses_no_column)
{
    play(scenario_the_default_range_loses_no_column, 2);
    play(scenario_the_default_range_loses_no_column, 3);
}

TEST(default_blocks_suit_any_shape)
{
    play(scenario_default_blocks_suit_any_shape, 2);
}

TEST(residuals_of_version_1_0_are_all_sent)
{
    play(scenario_residuals_of_version_1_0_are_all_sent, 3);
}

static const int64_t values = 100;
static buffer gradients[2];
static ferry_status outcomes[2];
static ferry_reducer_options chosen_options;

static ferry_view gradient_of(const world *w)
{
    return (ferry_view){gradients[w->rank].memory, .shape = &values, .rank = 1, .dtype = FERRY_F32};
}

static void reduce_once(const world *w)
{
    const ferry_view tensor = gradient_of(w);
    ferry_reducer *reducer = NULL;
    ferry_status status = create(w, &tensor, 1, &chosen_options, &reducer, NULL);
    if (status == FERRY_OK)
        status = ferry_allreduce_async(reducer, &tensor, 1, NULL, NULL);
    if (status == FERRY_OK)
        status = ferry_allreduce_wait(reducer, FERRY_FOREVER, NULL);
    ferry_reducer_destroy(reducer);
    outcomes[w->rank] = status;
}

static atomic_long calls_left;

static bool refuse(void)
{
    return calls_left-- == 0;
}

static void fail_each_call_of_a_step(ferry_reducer_options options)
{
    chosen_options = options;
    chosen_options.struct_size = sizeof(options);
    float ones[100];
    float twos[100];
    for (int i = 0; i < values; i++)
        twos[i] = 2 * (ones[i] = 1);
    int shared_failures = 0;
    for (int rank = 0; rank < 2; rank++)
        gradients[rank] = buffer_create(FERRY_PLACE_DEVICE, sizeof(ones));
    for (long n = 0; n == 0 || calls_left < 0; n++) {
        for (int rank = 0; rank < 2; rank++)
            rig->copy(gradients[rank].memory, ones, sizeof(ones));
        calls_left = n;
        ferry_alloc_set_hook(refuse);
        strict_set_hook(refuse);
        play(reduce_once, 2);
        ferry_alloc_set_hook(NULL);
        strict_set_hook(NULL);
        assert_int_equal(outcomes[0], outcomes[1]);
        shared_failures += outcomes[0] != FERRY_OK;
        for (int rank = 0; rank < 2; rank++) {
            if (outcomes[rank] == FERRY_OK)
                expect_bytes(gradients[rank].memory, twos, sizeof(twos));
        }
    }
    assert_true(shared_failures > 0 && outcomes[0] == FERRY_OK);

    allows_threads = false;
    play(reduce_once, 2);
    allows_threads = true;
    for (int rank = 0; rank < 2; rank++) {
        assert_int_equal(outcomes[rank], FERRY_E_UNSUPPORTED);
        memcpy(gradients[rank].model, twos, sizeof(twos));
        buffer_destroy(&gradients[rank]);
    }
}

TEST(any_failure_on_one_rank_ends_the_step_on_all)
{
    fail_each_call_of_a_step((ferry_reducer_options){.block_size = 50});
    fail_each_call_of_a_step((ferry_reducer_options){.bits = 32}); /* which is sent plain */
}

TEST(a_step_in_the_background_follows_the_stream)
{
    skip_unless(rig->is_gpu);
    const world alone = {0, 1, device, create};
    const ferry_reducer_options whole_words = {sizeof(whole_words), .bits = 32};
    ferry_reducer *reducer = NULL;
    gradients[0] = buffer_create(FERRY_PLACE_DEVICE, (size_t)values * sizeof(float));
    const ferry_view tensor = gradient_of(&alone);
    ferry_stream stream = rig->stream_create();
    pthread_barrier_init(&barrier, NULL, 1);
    OK(create(&alone, &tensor, 1, &whole_words, &reducer, &error));

    stall_then_fill(stream, &gradients[0]);
    OK(ferry_allreduce_async(reducer, &tensor, 1, stream, &error));
    FAILS(ferry_allreduce_wait(reducer, 3 * FERRY_MILLISECOND, &error), FERRY_E_TIMEOUT,
          "under way");
    rig->resume();
    OK(ferry_allreduce_wait(reducer, FERRY_FOREVER, &error));

    ferry_reducer_destroy(reducer);
    pthread_barrier_destroy(&barrier);
    rig->stream_destroy(stream);
    buffer_destroy(&gradients[0]);
}

SUITE(reduce, CASE(steps_equal_the_model), CASE(residuals_are_saved_restored_and_reset),
      CASE(a_nan_reaches_all_and_passes), CASE(mistakes_reach_all),
      CASE(the_default_range_loses_no_column), CASE(default_blocks_suit_any_shape),
      CASE(residuals_of_version_1_0_are_all_sent),
      CASE(any_failure_on_one_rank_ends_the_step_on_all),
      CASE(a_step_in_the_background_follows_the_stream))
