/* Saves in the background, and saves that meet. */
#include <fcntl.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "support/child.h"
#include "support/weights.h"

static ferry_save *start(const weights *w, const char *path, size_t per_shard)
{
    const ferry_save_options options = weights_options(w, per_shard);
    ferry_save *save = NULL;
    OK(ferry_checkpoint_save_async(path, w->entries, w->count, &options, &save, &error));
    return save;
}

static ferry_status finish(ferry_save *save)
{
    const ferry_status status = ferry_save_wait(save, FERRY_FOREVER, &error);
    ferry_save_release(save);
    return status;
}

/* Locks the journal of folder "m", as a save by another process does. Closing it unlocks. */
static int hold_up_saves(void)
{
    mkdir("m", 0777);
    const int fd = open("m/.model.safetensors.journal", O_RDWR | O_CREAT, 0666);
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}), 0);
    return fd;
}

static void expect_unfinished(ferry_save *save)
{
    FAILS(ferry_save_wait(save, 20 * FERRY_MILLISECOND, &error), FERRY_E_TIMEOUT, "under way");
}

TEST(the_file_holds_the_values_from_before_a_late_change)
{
    for (int place = 0; place < FERRY_PLACE_FILE; place++) {
        weights *w = weights_create((ferry_place)place, 3, 2000001);
        const uint64_t reuses = pool_stats().reuses;
        const int lock = hold_up_saves();
        ferry_save *save = start(w, "m", 2);
        unsigned char *later = random_bytes(w->b.bytes);
        rig->copy(w->b.memory, later, w->b.bytes);
        expect_unfinished(save);
        close(lock);
        OK(finish(save));
        assert_true(weights_are_at(w, "m"));

        memcpy(w->b.model, later, w->b.bytes);
        OK(finish(start(w, "m", 0)));
        assert_true(weights_are_at(w, "m") && pool_stats().reuses > reuses);
        free(later);
        weights_destroy(w);
    }
}

TEST(a_snapshot_may_pass_the_pools_cap)
{
    OK(ferry_configure(&(ferry_config){sizeof(ferry_config), 0, 0, 2 * MIB}, &error));
    weights *w = weights_create(FERRY_PLACE_DEVICE, 3, 2 * MIB);
    ferry_save *first = start(w, "a", 0);
    ferry_save *second = start(w, "b", 0);
    OK(ferry_save_wait(first, 0, &error)); /* two such snapshots are never held at once */
    assert_in_range(pool_stats().used_bytes, 0, 2 * MIB);
    OK(finish(first));
    OK(finish(second));
    assert_true(weights_are_at(w, "a") && weights_are_at(w, "b"));
    weights_destroy(w);
}

TEST(saves_to_one_path_take_effect_in_the_order_of_their_calls)
{
    weights *w[4];
    ferry_save *saves[3];
    const int lock = hold_up_saves();
    for (size_t i = 0; i < 4; i++)
        w[i] = weights_create(FERRY_PLACE_PAGEABLE, 2, 1000);
    for (size_t i = 0; i < 3; i++)
        saves[i] = start(w[i], i == 1 ? "./m/" : "m", i % 2);
    OK(finish(start(w[0], "elsewhere", 0)));
    close(lock);
    OK(weights_save(w[3], "m", 0));
    for (size_t i = 0; i < 3; i++) {
        OK(ferry_save_wait(saves[i], 0, &error));
        ferry_save_release(saves[i]);
    }
    assert_true(weights_are_at(w[3], "m"));
    assert_string_equal(list_folder("m"), "model.safetensors");
    for (size_t i = 0; i < 4; i++)
        weights_destroy(w[i]);
}

TEST(a_late_failure_reaches_every_wait)
{
    weights *w = weights_create(FERRY_PLACE_DEVICE, 2, 1000);
    const int lock = hold_up_saves();
    ferry_save *save = start(w, "m", 0);
    mkdir("m/model.safetensors", 0777);
    close(lock);
    FAILS(ferry_save_wait(save, FERRY_FOREVER, &error), FERRY_E_IO, "cannot put in place");
    FAILS(finish(save), FERRY_E_IO, "m/model.safetensors");
    assert_string_equal(list_folder("m"), "model.safetensors");
    weights_destroy(w);
}

static bool refuse(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    (void)done;
    (void)total;
    return false;
}

TEST(a_cancelled_save_leaves_the_old_checkpoint)
{
    weights *old = weights_create(FERRY_PLACE_DEVICE, 2, 1000);
    weights *w = weights_create(FERRY_PLACE_DEVICE, 2, 1000);
    OK(weights_save(old, "m", 0));
    const int lock = hold_up_saves();
    ferry_save *saves[] = {start(w, "m", 1), start(w, "m", 0)};
    for (int i = 1; i >= 0; i--) {
        ferry_save_cancel(saves[i]);
        FAILS(finish(saves[i]), FERRY_E_CANCELLED, "cancelled");
    }
    close(lock);

    const ferry_copy_options copy = {sizeof(copy), NULL, refuse, NULL};
    ferry_save_options options = weights_options(w, 1);
    options.copy = &copy;
    FAILS(ferry_checkpoint_save("m", w->entries, 2, &options, &error), FERRY_E_CANCELLED, "cancel");
    assert_true(weights_are_at(old, "m"));
    assert_string_equal(list_folder("m"), "model.safetensors");
    weights_destroy(old);
    weights_destroy(w);
}

TEST(cancelling_the_save_that_made_a_folder_does_not_harm_the_next)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 4, 2 * MIB);
    ferry_save *first = start(w, "new", 1);
    ferry_save *second = start(w, "new", 0);
    ferry_save_cancel(first);
    ferry_save_release(first);
    OK(finish(second));
    assert_true(weights_are_at(w, "new"));
    weights_destroy(w);
}

/* What a signal handler does, from the progress function of the save that it interrupts. */
typedef struct handler {
    const weights *saves;
    size_t per_shard;
    int calls_to_skip;
    bool is_async;
    bool fails;
    int lock; /* that holds up the interrupted save, or -1 */
} handler;

static ferry_status save_with(const weights *w, size_t per_shard, bool is_async,
                              ferry_progress_fn progress, void *context)
{
    const ferry_copy_options copy = {sizeof(copy), NULL, progress, context};
    ferry_save_options options = weights_options(w, per_shard);
    options.copy = &copy;
    options.flags = FERRY_SAVE_NOT_DURABLE;
    if (!is_async)
        return ferry_checkpoint_save("m", w->entries, w->count, &options, &error);
    ferry_save *save = NULL;
    const ferry_status status =
        ferry_checkpoint_save_async("m", w->entries, w->count, &options, &save, &error);
    return status == FERRY_OK ? finish(save) : status;
}

static bool handle(void *context, uint64_t done, uint64_t total)
{
    handler *h = context;
    if (done == total || h->calls_to_skip-- != 0)
        return true;
    if (h->lock >= 0)
        close(h->lock);
    assert_int_equal(save_with(h->saves, h->per_shard, h->is_async, h->fails ? refuse : NULL, NULL),
                     h->fails ? FERRY_E_CANCELLED : FERRY_OK);
    assert_true(h->fails || weights_are_at(h->saves, "m"));
    return true;
}

TEST(a_save_that_interrupts_another_lands_and_stays)
{
    weights *first = weights_create(FERRY_PLACE_DEVICE, 3, 1000);
    weights *second = weights_create(FERRY_PLACE_DEVICE, 3, 1000);
    for (unsigned way = 0; way < 64; way++) {
        handler h = {.saves = second,
                     .per_shard = (way & 1) != 0,
                     .is_async = (way & 2) != 0,
                     .fails = (way & 4) != 0,
                     .calls_to_skip = (way & 8) != 0,
                     .lock = -1};
        OK(save_with(first, (way & 16) != 0, (way & 32) != 0, handle, &h));
        assert_true(h.calls_to_skip < 0 && weights_are_at(h.fails ? first : second, "m"));
        assert_int_not_equal(list_folder("m")[0], '.');
        OK(save_with(first, 0, false, NULL, NULL));
        assert_string_equal(list_folder("m"), "model.safetensors");
    }
    weights_destroy(first);
    weights_destroy(second);
}

TEST(a_save_that_interrupts_a_waiting_one_follows_the_earlier_saves)
{
    weights *first = weights_create(FERRY_PLACE_PAGEABLE, 2, 1000);
    weights *second = weights_create(FERRY_PLACE_PAGEABLE, 2, 1000);
    for (int has_earlier = 0; has_earlier < 2; has_earlier++) {
        handler h = {.saves = second, .lock = hold_up_saves()};
        ferry_save *earlier = has_earlier ? start(first, "m", 1) : NULL;
        OK(save_with(first, 0, false, handle, &h));
        OK(has_earlier ? finish(earlier) : FERRY_OK);
        assert_true(weights_are_at(second, "m"));
        assert_string_equal(list_folder("m"), "model.safetensors");
    }
    weights_destroy(first);
    weights_destroy(second);
}

static bool let_saves_go(void *lock, uint64_t done, uint64_t total)
{
    if (done < total && *(int *)lock >= 0) {
        close(*(int *)lock);
        *(int *)lock = -1;
    }
    return true;
}

TEST(the_caller_waits_while_eight_saves_are_pending)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 1, 10);
    ferry_save *saves[9];
    int lock = hold_up_saves();
    for (size_t i = 0; i < 8; i++)
        saves[i] = start(w, "m", 0);
    expect_unfinished(saves[0]);
    const ferry_copy_options copy = {sizeof(copy), NULL, let_saves_go, &lock};
    const ferry_save_options options = {.struct_size = sizeof(options), .copy = &copy};
    OK(ferry_checkpoint_save_async("other", w->entries, 1, &options, &saves[8], &error));
    OK(ferry_save_wait(saves[0], 0, &error));
    for (size_t i = 0; i < FERRY_COUNT_OF(saves); i++)
        OK(finish(saves[i]));
    weights_destroy(w);
}

static bool is_locked(void)
{
    struct flock wanted = {.l_type = F_WRLCK};
    const int fd = open("m/.model.safetensors.journal", O_RDWR);
    const bool is_held = fcntl(fd, F_OFD_GETLK, &wanted) == 0 && wanted.l_type != F_UNLCK;
    close(fd);
    return is_held;
}

static bool read_meanwhile(void *old, uint64_t done, uint64_t total)
{
    if (done == total)
        return true;
    assert_true(weights_are_at(old, "m") && is_locked() && is_locked());
    return true;
}

TEST(the_lock_outlasts_a_reader_in_the_same_process)
{
    weights *old = weights_create(FERRY_PLACE_PAGEABLE, 2, 1000);
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 1000);
    OK(weights_save(old, "m", 0));
    const ferry_copy_options copy = {sizeof(copy), NULL, read_meanwhile, old};
    ferry_save_options options = weights_options(w, 1);
    options.copy = &copy;
    OK(ferry_checkpoint_save("m", w->entries, 2, &options, &error));
    assert_true(weights_are_at(w, "m") && !is_locked());
    weights_destroy(old);
    weights_destroy(w);
}

TEST(exit_waits_for_a_save_but_not_for_the_parents)
{
    skip_unless(!UNDER_SANITIZER && rig == &cpu_rig);
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 4, 2 * MIB);
    const int lock = hold_up_saves();
    ferry_save *parents = start(w, "m", 0);
    if (is_child()) {
        REQUIRE(ferry_save_wait(parents, FERRY_FOREVER, &error) == FERRY_E_UNAVAILABLE);
        ferry_save *save = NULL;
        REQUIRE(ferry_checkpoint_save_async("c", w->entries, 4, NULL, &save, &error) == FERRY_OK);
        ferry_save_release(save);
        exit(0); // NOLINT(concurrency-mt-unsafe): the point of the test
    }
    assert_true(weights_are_at(w, "c"));
    close(lock);
    OK(finish(parents));
    weights_destroy(w);
}

SUITE(save_async, CASE(the_file_holds_the_values_from_before_a_late_change),
      CASE(a_snapshot_may_pass_the_pools_cap),
      CASE(saves_to_one_path_take_effect_in_the_order_of_their_calls),
      CASE(a_late_failure_reaches_every_wait), CASE(a_cancelled_save_leaves_the_old_checkpoint),
      CASE(cancelling_the_save_that_made_a_folder_does_not_harm_the_next),
      CASE(a_save_that_interrupts_another_lands_and_stays),
      CASE(a_save_that_interrupts_a_waiting_one_follows_the_earlier_saves),
      CASE(the_caller_waits_while_eight_saves_are_pending),
      CASE(the_lock_outlasts_a_reader_in_the_same_process),
      CASE(exit_waits_for_a_save_but_not_for_the_parents))
