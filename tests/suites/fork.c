/* A child forked after the library, and the GPU, were used. */
#include <sys/mman.h>

#include "support/child.h"
#include "support/feed.h"
#include "support/files.h"
#include "support/lanes.h"

enum {
    BYTES = 3000000
};

static const int64_t shape = BYTES;

static ferry_tensor *copy_to(ferry_device *to, const ferry_view *src, ferry_device *pin_for)
{
    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_create(&(ferry_batch_options){sizeof(ferry_batch_options), 0, 0, pin_for},
                          &batch, &error));
    OK(ferry_batch_add(batch, to, src, NULL, &tensor, &error));
    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_batch_destroy(batch);
    return tensor;
}

TEST(a_worker_loads_on_the_cpu_and_reads_what_its_parent_downloaded)
{
    skip_unless(!UNDER_SANITIZER); /* whose own locks do not survive a fork beside threads */
    unsigned char *data = write_vectors("m.safetensors", (size_t[]){BYTES}, 1);
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open("m.safetensors", NULL, &checkpoint, &error));
    ferry_tensor *there = copy_to(device, &ferry_checkpoint_entry(checkpoint, 0)->view, NULL);
    ferry_checkpoint_close(checkpoint);
    ferry_tensor *downloads[] = {copy_to(cpu, ferry_tensor_view(there), NULL),
                                 copy_to(cpu, ferry_tensor_view(there), device)};

    if (is_child()) {
        const ferry_checkpoint_options staged = {.struct_size = sizeof(staged),
                                                 .read_mode = FERRY_READ_DIRECT};
        ferry_tensor *loaded = NULL;
        REQUIRE(ferry_checkpoint_open("m.safetensors", &staged, &checkpoint, &error) == FERRY_OK);
        REQUIRE(ferry_checkpoint_load(checkpoint, cpu, NULL, 1, NULL, &loaded, &error) == FERRY_OK);
        void *result = ferry_tensor_view(loaded)->data;
        REQUIRE(memcmp(result, data, BYTES) == 0);
        for (int i = 0; i < 2; i++) {
            memset(result, 0, BYTES);
            REQUIRE(ferry_copy(ferry_tensor_view(loaded), ferry_tensor_view(downloads[i]), NULL,
                               &error) == FERRY_OK);
            REQUIRE(memcmp(result, data, BYTES) == 0);
        }
        _exit(0);
    }

    /* The parent's pinned pages must still be the ones that the GPU writes. */
    memset(ferry_tensor_view(downloads[1])->data, 0, BYTES);
    OK(ferry_copy(ferry_tensor_view(downloads[1]), ferry_tensor_view(there), NULL, &error));
    assert_memory_equal(ferry_tensor_view(downloads[1])->data, data, BYTES);
    ferry_tensor_release(downloads[0]);
    ferry_tensor_release(downloads[1]);
    ferry_tensor_release(there);
    free(data);
}

TEST(gpu_handles_give_errors_and_are_dropped_without_the_driver)
{
    skip_unless(rig->is_gpu && !UNDER_SANITIZER);
    buffer host = buffer_create(FERRY_PLACE_PAGEABLE, BYTES);
    buffer pinned = buffer_create(FERRY_PLACE_PINNED, BYTES);
    const ferry_view src = buffer_view(&host, 0, &shape);
    ferry_tensor *there = copy_to(device, &src, NULL);
    const ferry_pair pair = {.dst = *ferry_tensor_view(there), .src = src};
    ferry_ticket *ticket = NULL;
    rig->stall(NULL);
    OK(ferry_copy_many_async(&pair, 1, NULL, &ticket, &error));

    if (is_child()) {
        REQUIRE(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error) ==
                FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_ticket_order_stream(ticket, NULL, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_copy_many(&pair, 1, NULL, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(strstr(error.message, "forked") != NULL);
        REQUIRE(ferry_warm_up(device, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_pinned_alloc(device, 1, &(void *){NULL}, &error) == FERRY_E_UNAVAILABLE);
        ferry_device *fallback = NULL;
        REQUIRE(ferry_device_get(NULL, &fallback, &error) == FERRY_OK && fallback == cpu);

        ferry_ticket_release(ticket);
        ferry_tensor_release(there);
        REQUIRE(ferry_pinned_free(pinned.memory, &error) == FERRY_OK);
        ferry_pinned_trim(0);
        REQUIRE(ferry_configure(NULL, &error) == FERRY_OK);
        _exit(0);
    }
    rig->resume();
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
    expect_bytes(pair.dst.data, host.model, BYTES);
    ferry_tensor_release(there);
    buffer_destroy(&host);
    buffer_destroy(&pinned);
}

TEST(lanes_and_prefetchers_stay_with_the_parent)
{
    skip_unless(!UNDER_SANITIZER);
    const lanes l = lanes_create(device);
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 5000, 9);
    ferry_prefetcher *p = NULL;
    ferry_minibatch *minibatch = NULL;
    void *scratch = NULL;
    OK(ferry_prefetcher_create(device, feed_produce, &f, NULL, &p, &error));
    OK(ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error));
    OK(ferry_scratch_alloc(device, 1000, NULL, &scratch, &error));
    lane_stream(l.up);

    if (is_child()) {
        REQUIRE(ferry_lane_wait(l.up, FERRY_FOREVER, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_lane_copy(l.up, NULL, 0, NULL, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error) ==
                FERRY_E_UNAVAILABLE);
        REQUIRE(strstr(error.message, "forked") != NULL);
        ferry_lane_cancel(l.up);
        ferry_transferer_destroy(l.transferer);
        REQUIRE(ferry_prefetcher_give_back(p, minibatch, &error) == FERRY_OK);
        ferry_prefetcher_destroy(p);
        REQUIRE(ferry_scratch_free(device, scratch, NULL, &error) == FERRY_OK);
        ferry_scratch_trim(device);

        /* New ones work on the CPU. */
        size_t bytes = 0;
        f.calls = 0;
        REQUIRE(ferry_prefetcher_create(cpu, feed_produce, &f, NULL, &p, &error) == FERRY_OK);
        REQUIRE(ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error) == FERRY_OK);
        const unsigned char *model = feed_model(&f, 0, 1, &bytes);
        REQUIRE(memcmp(ferry_minibatch_view(minibatch, 1)->data, model, bytes) == 0);
        _exit(0);
    }
    OK(ferry_prefetcher_next(p, FERRY_STREAM_NONE, FERRY_FOREVER, &minibatch, &error));
    feed_check(&f, 1, minibatch);
    OK(ferry_scratch_free(device, scratch, NULL, &error));
    ferry_prefetcher_destroy(p);
    ferry_transferer_destroy(l.transferer);
    feed_destroy(&f);
}

static bool is_mapped(void *page)
{
    return mincore(page, 1, &(unsigned char){0}) == 0;
}

TEST(a_child_gets_none_of_the_pools_cache)
{
    skip_unless(!UNDER_SANITIZER);
    void *cached = NULL;
    void *held = NULL;
    OK(ferry_pinned_alloc(device, BYTES, &cached, &error));
    OK(ferry_pinned_free(cached, &error));
    if (is_child()) {
        ferry_pinned_stats stats = {.struct_size = sizeof(stats)};
        REQUIRE(!is_mapped(cached));
        REQUIRE(ferry_pinned_get_stats(&stats, &error) == FERRY_OK && stats.cached_bytes == 0);
        REQUIRE(ferry_pinned_alloc(cpu, BYTES, &held, &error) == FERRY_OK);
        memset(held, 1, BYTES);
        _exit(0);
    }

    /* Once it is in use again, a child has its own copy. */
    OK(ferry_pinned_alloc(device, BYTES, &held, &error));
    assert_ptr_equal(held, cached);
    *(char *)held = 7;
    if (is_child()) {
        REQUIRE(++*(char *)held == 8);
        _exit(0);
    }
    assert_int_equal(*(char *)held, 7);
    OK(ferry_pinned_free(held, &error));
}

static ferry_stash *offload_all(const buffer *b)
{
    ferry_stash *stash = NULL;
    const ferry_entry entry = {.view = buffer_view(b, 0, &shape)};
    const ferry_offload_options options = {sizeof(options), .pin_for = device};
    OK(ferry_offload(&entry, 1, &options, &stash, &error));
    return stash;
}

TEST(a_child_reads_a_stash_that_its_parent_has_since_replaced)
{
    skip_unless(!UNDER_SANITIZER);
    buffer old = buffer_create(FERRY_PLACE_DEVICE, BYTES);
    buffer new = buffer_create(FERRY_PLACE_DEVICE, BYTES);
    ferry_stash *stash = offload_all(&old);
    int replaced[2];
    assert_int_equal(pipe(replaced), 0);
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        const ferry_view result = {
            .data = malloc(BYTES), .shape = &shape, .rank = 1, .dtype = FERRY_U8};
        REQUIRE(read(replaced[0], &(char){0}, 1) == 1);
        REQUIRE(ferry_restore(stash, &result, 1, NULL, &error) == FERRY_OK);
        REQUIRE(memcmp(result.data, old.model, BYTES) == 0);
        ferry_stash_release(stash);
        _exit(0);
    }
    const uint64_t used_bytes = pool_stats().used_bytes;
    ferry_stash_release(stash);
    stash = offload_all(&new);
    assert_int_equal(write(replaced[1], "", 1), 1);
    expect_success_of(child);
    assert_int_equal(pool_stats().used_bytes, used_bytes);
    assert_int_equal(pool_stats().cached_bytes, 0);

    close(replaced[0]);
    close(replaced[1]);
    ferry_stash_release(stash);
    buffer_destroy(&old);
    buffer_destroy(&new);
}

SUITE(fork, CASE(a_child_gets_none_of_the_pools_cache),
      CASE(a_child_reads_a_stash_that_its_parent_has_since_replaced),
      CASE(lanes_and_prefetchers_stay_with_the_parent),
      CASE(a_worker_loads_on_the_cpu_and_reads_what_its_parent_downloaded),
      CASE(gpu_handles_give_errors_and_are_dropped_without_the_driver))
