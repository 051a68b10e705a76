/* Regions. */
#include "support/child.h"
#include "support/failure.h"
#include "support/parking.h"
#include "support/strict.h"

static ferry_gpu_region *region;

static void create_region(void)
{
    skip_unless(rig->is_gpu);
    OK(ferry_gpu_region_create(device, &region, &error));
}

/* The region frees its memory, so only the model is to be freed. */
static buffer weights_in_region(size_t bytes)
{
    buffer b = {.place = FERRY_PLACE_DEVICE, .bytes = bytes};
    OK(ferry_gpu_region_alloc(region, bytes, FERRY_BF16, (void **)&b.memory, &error));
    b.model = packable_bytes(bytes, FERRY_BF16);
    rig->copy(b.memory, b.model, bytes);
    return b;
}

static void finish(buffer *buffers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        buffer_check(&buffers[i]);
        free(buffers[i].model);
    }
    ferry_gpu_region_destroy(region);
}

static ferry_park_stats region_stats(void)
{
    ferry_park_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_gpu_region_get_stats(region, &stats, &error));
    return stats;
}

#define PARK(...)                                                                                  \
    ferry_gpu_region_park(region,                                                                  \
                          &(ferry_gpu_region_park_options){sizeof(ferry_gpu_region_park_options),  \
                                                           .flags = __VA_ARGS__},                  \
                          &error)
#define RESUME() ferry_gpu_region_resume(region, &error)

TEST(memory_comes_back_at_the_same_addresses)
{
    create_region();
    buffer b[] = {weights_in_region(10), weights_in_region(2 * MIB),
                  weights_in_region(5 * MIB + 2)};
    const uint64_t used_bytes = strict_used_bytes();
    for (int round = 0; round < 2; round++) {
        OK(ferry_gpu_region_park(region, NULL, &error));
        OK(PARK(FERRY_PARK_DISCARD)); /* which does nothing now */
        const ferry_park_stats stats = region_stats();
        assert_int_equal(stats.region_bytes, 10 * MIB);
        assert_int_equal(stats.parked_bytes, 10 * MIB);
        assert_in_range(stats.packed_bytes, 4 * MIB, 5 * MIB);
        if (rig == &strict_rig)
            assert_int_equal(strict_used_bytes(), used_bytes - 10 * MIB);
        OK(RESUME());
        OK(RESUME());
        assert_int_equal(region_stats().parked_bytes + region_stats().host_bytes, 0);
    }
    finish(b, 3);
}

TEST(kept_memory_saves_the_next_copy_until_it_is_trimmed)
{
    create_region();
    buffer b = weights_in_region(3 * MIB);
    OK(PARK(FERRY_PARK_KEEP));
    ferry_gpu_region_trim(region); /* which must not touch the only copy */
    OK(RESUME());
    b.model[MIB] ^= 1;
    rig->copy(b.memory, b.model, b.bytes);
    OK(PARK(FERRY_PARK_KEEP));
    assert_in_range(region_stats().copied_bytes, MIB / 2, MIB);
    OK(RESUME());
    assert_true(region_stats().host_bytes > 0);
    ferry_gpu_region_trim(region);
    assert_int_equal(region_stats().host_bytes, 0);
    finish(&b, 1);
}

TEST(what_is_not_kept_comes_back_as_zeros)
{
    create_region();
    buffer b[] = {weights_in_region(MIB), weights_in_region(MIB), weights_in_region(MIB)};
    const ferry_buffer kept[] = {{b[0].memory + 9000, 5000, FERRY_BF16, 0},
                                 {b[2].memory, 100, FERRY_U8, 0},
                                 {b[0].memory + 1, 8999, FERRY_F32, 0}};
    OK(PARK(FERRY_PARK_DISCARD, .kept = kept, .kept_count = 3,
            .staying = (void *[]){b[2].memory + 500}, .staying_count = 1));
    assert_int_equal(region_stats().parked_bytes, 4 * MIB);
    assert_int_equal(region_stats().unpacked_bytes, 13999);
    buffer_check(&b[2]);
    OK(RESUME());
    b[0].model[0] = 0;
    memset(b[0].model + 14000, 0, MIB - 14000);
    memset(b[1].model, 0, MIB);
    buffer_check(&b[1]);
    buffer_check(&b[0]);

    OK(PARK(FERRY_PARK_DISCARD));
    assert_int_equal(region_stats().host_bytes, 0);
    OK(RESUME());
    memset(b[0].model, 0, MIB);
    memset(b[2].model, 0, MIB);
    finish(b, 3);
}

TEST(memory_can_be_freed_but_not_taken_while_parked)
{
    create_region();
    buffer b[] = {weights_in_region(MIB), weights_in_region(MIB)};
    OK(PARK(0));
    FAILS(ferry_gpu_region_alloc(region, 1, FERRY_U8, &(void *){NULL}, &error), FERRY_E_BUSY,
          "resume it first");
    OK(ferry_gpu_region_free(region, b[0].memory, &error));
    free(b[0].model);
    OK(RESUME());
    assert_int_equal(region_stats().region_bytes, 2 * MIB);
    buffer_check(&b[1]);
    free(b[1].model);
    OK(PARK(0));
    ferry_gpu_region_destroy(region);
}

TEST(a_park_waits_for_every_stream)
{
    create_region();
    buffer b = weights_in_region(MIB);
    ferry_stream stream = rig->stream_create();
    OK(PARK(0)); /* so that nothing is left to set up, which could wait too */
    OK(RESUME());
    stall_briefly(stream);
    rig->queue_fill(stream, b.memory, 7, 1000);
    memset(b.model, 7, 1000);
    OK(PARK(0));
    end_of_stall();
    rig->stream_destroy(stream);
    OK(RESUME());
    finish(&b, 1);
}

TEST(a_free_waits_for_every_stream)
{
    create_region();
    buffer b = weights_in_region(MIB);
    buffer copy = buffer_create(FERRY_PLACE_DEVICE, MIB);
    ferry_stream stream = rig->stream_create();
    stall_briefly(stream);
    rig->queue_copy(stream, copy.memory, b.memory, MIB);
    memcpy(copy.model, b.model, MIB);
    OK(ferry_gpu_region_free(region, b.memory, &error));
    end_of_stall();
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
    buffer_destroy(&copy);
    free(b.model);
    ferry_gpu_region_destroy(region);
}

TEST(memory_can_be_taken_during_a_capture)
{
    create_region();
    buffer source = buffer_create(FERRY_PLACE_DEVICE, 1000);
    buffer b = {.place = FERRY_PLACE_DEVICE, .bytes = 1000, .model = malloc(1000)};
    ferry_stream stream = rig->stream_create();
    rig->capture_begin(stream);
    OK(ferry_gpu_region_alloc(region, b.bytes, FERRY_U8, (void **)&b.memory, &error));
    rig->queue_copy(stream, b.memory, source.memory, b.bytes);
    rig->capture_launch(stream);
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
    memcpy(b.model, source.model, b.bytes);
    buffer_destroy(&source);
    finish(&b, 1);
}

TEST(a_resume_that_does_not_fit_leaves_it_all_parked)
{
    skip_unless(rig == &strict_rig);
    create_region();
    buffer b[] = {weights_in_region(4 * MIB), weights_in_region(4 * MIB),
                  weights_in_region(4 * MIB)};
    OK(PARK(0));
    const uint64_t used_bytes = strict_used_bytes();
    strict_set_capacity(used_bytes + 13 * MIB);
    FAILS(RESUME(), FERRY_E_NOMEM, "out of memory");
    assert_int_equal(strict_used_bytes(), used_bytes);
    strict_set_capacity(used_bytes + 16 * MIB);
    OK(RESUME());
    strict_set_capacity(0);
    finish(b, 3);
}

static ferry_status use_a_region(void)
{
    unsigned char *model = packable_bytes(9000, FERRY_BF16);
    void *memory = NULL;
    region = NULL;
    ferry_status status = ferry_gpu_region_create(device, &region, &error);
    if (status == FERRY_OK)
        status = ferry_gpu_region_alloc(region, 9000, FERRY_BF16, &memory, &error);
    if (status == FERRY_OK) {
        rig->copy(memory, model, 9000);
        status = PARK(FERRY_PARK_DISCARD, .kept = &(ferry_buffer){memory, 8000, FERRY_BF16, 0},
                      .kept_count = 1);
    }
    if (status == FERRY_OK)
        status = RESUME();
    stop_failing();
    if (memory != NULL) {
        OK(ferry_gpu_region_resume(region, NULL));
        expect_bytes(memory, model, 8000);
    }
    ferry_gpu_region_destroy(region);
    free(model);
    return status;
}

TEST(nothing_is_lost_whichever_call_fails)
{
    skip_unless(rig->is_gpu);
    fail_each_call(use_a_region);
}

TEST(bad_arguments_are_refused)
{
    FAILS(ferry_gpu_region_create(cpu, &region, &error), FERRY_E_UNSUPPORTED, "virtual memory");
    create_region();
    buffer b = weights_in_region(1000);
    FAILS(ferry_gpu_region_alloc(region, SIZE_MAX, FERRY_U8, &(void *){NULL}, &error),
          FERRY_E_NOMEM, "out of memory");
    FAILS(ferry_gpu_region_free(region, b.memory + 1, &error), FERRY_E_INVALID, "not from");
    const ferry_buffer parts[] = {
        {b.memory, .bytes = 500}, {b.memory + 499, .bytes = 2}, {b.memory + 600, .bytes = 401}};
    FAILS(PARK(0, .kept = parts, .kept_count = 1), FERRY_E_INVALID, "FERRY_PARK_DISCARD");
    FAILS(PARK(FERRY_PARK_DISCARD, .kept = parts, .kept_count = 2), FERRY_E_INVALID, "overlaps");
    FAILS(PARK(FERRY_PARK_DISCARD, .kept = parts + 2, .kept_count = 1), FERRY_E_INVALID,
          "not within");
    FAILS(PARK(0, .staying = (void *[]){b.model}, .staying_count = 1), FERRY_E_INVALID,
          "not in the region");
    assert_int_equal(region_stats().parked_bytes, 0);
    finish(&b, 1);
}

TEST(a_forked_child_can_only_destroy_it)
{
    skip_unless(!UNDER_SANITIZER);
    create_region();
    buffer b = weights_in_region(9000);
    OK(PARK(0));
    if (is_child()) {
        REQUIRE(RESUME() == FERRY_E_UNAVAILABLE && strstr(error.message, "forked") != NULL);
        REQUIRE(ferry_gpu_region_free(region, b.memory, &error) == FERRY_E_UNAVAILABLE);
        ferry_gpu_region_trim(region);
        ferry_gpu_region_destroy(region);
        _exit(0);
    }
    OK(RESUME());
    finish(&b, 1);
}

SUITE(park_regions, CASE(memory_comes_back_at_the_same_addresses),
      CASE(kept_memory_saves_the_next_copy_until_it_is_trimmed),
      CASE(what_is_not_kept_comes_back_as_zeros),
      CASE(memory_can_be_freed_but_not_taken_while_parked), CASE(a_park_waits_for_every_stream),
      CASE(a_free_waits_for_every_stream), CASE(memory_can_be_taken_during_a_capture),
      CASE(a_resume_that_does_not_fit_leaves_it_all_parked),
      CASE(nothing_is_lost_whichever_call_fails), CASE(bad_arguments_are_refused),
      CASE(a_forked_child_can_only_destroy_it))
