/* Scratch memory, and allocators that a program plugs in. */
#include <stdatomic.h>

#include "support/lanes.h"
#include "support/strict.h"

static ferry_scratch_stats stats_of(ferry_device *on)
{
    ferry_scratch_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_scratch_get_stats(on, &stats, &error));
    return stats;
}

static void *take(ferry_device *on, size_t bytes, ferry_stream stream)
{
    void *memory = NULL;
    OK(ferry_scratch_alloc(on, bytes, stream, &memory, &error));
    assert_int_equal((uintptr_t)memory % 256, 0);
    return memory;
}

static void settle(ferry_stream stream)
{
    if (rig->is_gpu)
        rig->stream_sync(stream);
}

TEST(blocks_are_aligned_apart_and_freed_in_any_order)
{
    enum {
        BLOCKS = 40
    };
    struct {
        void *memory;
        unsigned char *model;
        size_t bytes;
    } blocks[BLOCKS] = {0};
    const ferry_scratch_stats before = stats_of(device);
    uint64_t used = 0;
    uint64_t peak = before.peak_bytes;
    for (int step = 0; step < 400 + BLOCKS; step++) {
        const size_t i = step < 400 ? random_below(BLOCKS) : (size_t)step - 400;
        if (blocks[i].memory != NULL) {
            expect_bytes(blocks[i].memory, blocks[i].model, blocks[i].bytes);
            OK(ferry_scratch_free(device, blocks[i].memory, NULL, &error));
            used -= ferry_align_up(blocks[i].bytes, 256);
            free(blocks[i].model);
            blocks[i].memory = NULL;
        } else if (step < 400) {
            blocks[i].bytes = 1 + random_below(50000);
            blocks[i].memory = take(device, blocks[i].bytes, NULL);
            blocks[i].model = random_bytes(blocks[i].bytes);
            OK(ferry_copy_bytes(blocks[i].memory, blocks[i].model, blocks[i].bytes, NULL, &error));
            used += ferry_align_up(blocks[i].bytes, 256);
            peak = ferry_max(peak, used);
        }
        assert_int_equal(stats_of(device).used_bytes, used);
    }
    assert_int_equal(stats_of(device).peak_bytes, peak);
    assert_int_equal(stats_of(device).overflows, before.overflows);
    settle(NULL);
}

TEST(what_does_not_fit_overflows)
{
    const ferry_scratch_stats before = stats_of(device);
    assert_in_range(before.capacity_bytes, 1, 1024 * MIB);
    OK(ferry_scratch_set_capacity(device, MIB, &error));
    void *blocks[] = {take(device, MIB - 300, NULL), take(device, 3 * MIB, NULL),
                      take(device, 256, NULL), take(device, 1, NULL)};
    ferry_scratch_stats now = stats_of(device);
    assert_int_equal(now.used_bytes, 4 * MIB + 256);
    assert_int_equal(now.overflow_bytes, 3 * MIB + 256);
    assert_int_equal(now.overflows - before.overflows, 2);
    assert_int_equal(now.allocations - before.allocations, 4);

    /* Blocks outlive a change of capacity. */
    OK(ferry_scratch_set_capacity(device, before.capacity_bytes, &error));
    unsigned char *data = random_bytes(3 * MIB);
    for (int i = 0; i < 2; i++) {
        OK(ferry_copy_bytes(blocks[i], data, i == 0 ? MIB - 300 : 3 * MIB, NULL, &error));
        expect_bytes(blocks[i], data, MIB - 300);
    }
    free(data);
    for (size_t i = 0; i < FERRY_COUNT_OF(blocks); i++)
        OK(ferry_scratch_free(device, blocks[i], NULL, &error));
    now = stats_of(device);
    assert_int_equal(now.used_bytes + now.overflow_bytes, 0);
    settle(NULL);
}

TEST(mistakes_are_named)
{
    void *memory = take(device, 1000, NULL);
    void *none = memory;
    OK(ferry_scratch_alloc(device, 0, NULL, &none, &error));
    assert_null(none);
    OK(ferry_scratch_free(device, NULL, NULL, &error));
    FAILS(ferry_scratch_alloc(device, SIZE_MAX, NULL, &none, &error), FERRY_E_NOMEM, "cannot give");
    FAILS(ferry_scratch_alloc(device, (size_t)1 << 50, NULL, &none, &error), FERRY_E_NOMEM, "");
    FAILS(ferry_scratch_free(device, (char *)memory + 256, NULL, &error), FERRY_E_INVALID,
          "not scratch memory");
    if (rig->is_gpu) {
        FAILS(ferry_scratch_alloc(device, 1, FERRY_STREAM_NONE, &none, &error), FERRY_E_INVALID,
              "needs a stream");
        FAILS(ferry_scratch_free(device, memory, FERRY_STREAM_NONE, &error), FERRY_E_INVALID,
              "needs a stream");
    }
    OK(ferry_scratch_free(device, memory, NULL, &error));
    FAILS(ferry_scratch_free(device, memory, NULL, &error), FERRY_E_INVALID, "freed before");
    settle(NULL);
}

/*
 * A block is freed while a stalled stream has yet to read it, and another stream at once takes and
 * overwrites a block of the same size. On the strict device, reading freed memory is a violation.
 */
static void free_under_a_reader(bool reader_took_it, bool reader_frees_it)
{
    buffer seen = buffer_create(FERRY_PLACE_DEVICE, 100000);
    ferry_stream reader = rig->stream_create();
    ferry_stream other = rig->stream_create();
    ferry_stream taker = reader_took_it ? reader : other;
    void *memory = take(device, seen.bytes, taker);
    rig->queue_fill(taker, memory, 7, seen.bytes);
    rig->stream_sync(taker);

    rig->stall(reader);
    rig->queue_copy(reader, seen.memory, memory, seen.bytes);
    memset(seen.model, 7, seen.bytes);
    OK(ferry_scratch_free(device, memory, reader_frees_it ? reader : other, &error));
    void *next = take(device, seen.bytes, other);
    rig->queue_fill(other, next, 9, seen.bytes);
    OK(ferry_scratch_free(device, next, other, &error));

    ferry_ticket *read = stream_mark(reader);
    expect_pending(read);
    rig->resume();
    finish(read);
    rig->stream_sync(other);
    rig->stream_destroy(other);
    rig->stream_destroy(reader);
    buffer_destroy(&seen);
}

static void free_on_the_same_stream(void)
{
    free_under_a_reader(true, true);
}

static void free_on_the_reader(void)
{
    free_under_a_reader(false, true);
}

static void free_beside_the_reader(void)
{
    free_under_a_reader(true, false);
}

TEST(a_block_is_not_reused_before_its_stream_has_passed_it)
{
    skip_unless(rig->is_gpu);
    for_each_seed(free_on_the_same_stream);
}

TEST(a_block_waits_for_the_stream_that_frees_it)
{
    skip_unless(rig->is_gpu);
    for_each_seed(free_on_the_reader);
}

TEST(a_block_waits_for_the_stream_that_took_it)
{
    skip_unless(rig->is_gpu);
    for_each_seed(free_beside_the_reader);
}

static void trim_under_a_reader(void)
{
    buffer seen = buffer_create(FERRY_PLACE_DEVICE, 1000);
    ferry_stream reader = rig->stream_create();
    void *memory = take(device, seen.bytes, reader);
    rig->stall(reader);
    rig->queue_fill(reader, memory, 7, seen.bytes);
    rig->queue_copy(reader, seen.memory, memory, seen.bytes);
    memset(seen.model, 7, seen.bytes);
    OK(ferry_scratch_free(device, memory, reader, &error));
    assert_ptr_equal(take(device, seen.bytes, reader), memory);
    OK(ferry_scratch_free(device, memory, reader, &error));

    const pthread_t resumer = resume_soon();
    ferry_scratch_trim(device);
    pthread_join(resumer, NULL);
    rig->stream_sync(reader);
    rig->stream_destroy(reader);
    buffer_destroy(&seen);
}

TEST(a_block_is_reused_on_its_stream_at_once_but_trimmed_only_after_it)
{
    skip_unless(rig->is_gpu);
    for_each_seed(trim_under_a_reader);
}

static void free_with_no_pool(void)
{
    ferry_device *old = NULL;
    ferry_tensor *seen = NULL;
    OK(ferry_device_get("cuda:2", &old, &error));
    OK(ferry_tensor_create(old, FERRY_U8, 1, (int64_t[]){1000}, &seen, &error));
    ferry_stream streams[] = {strict_stream_on(2), strict_stream_on(2)};
    void *memory = NULL;
    FAILS(ferry_scratch_alloc(device, 1, streams[0], &memory, &error), FERRY_E_INVALID,
          "belongs to cuda:2");
    for (int reader = 0; reader < 2; reader++) {
        memory = take(old, 1000, streams[0]);
        rig->stall(streams[reader]);
        rig->queue_copy(streams[reader], ferry_tensor_view(seen)->data, memory, 1000);
        const pthread_t resumer = resume_soon();
        OK(ferry_scratch_free(old, memory, streams[reader], &error));
        pthread_join(resumer, NULL);
    }
    assert_int_equal(stats_of(old).used_bytes, 0);
    rig->stream_destroy(streams[0]);
    rig->stream_destroy(streams[1]);
    ferry_tensor_release(seen);
}

TEST(a_gpu_with_no_pools_waits_instead)
{
    skip_unless(rig == &strict_rig);
    for_each_seed(free_with_no_pool);
}

/* ---- A plugged-in allocator, which carves up one block ---- */

typedef struct heap {
    char *memory;
    size_t used;
    size_t skew;
    atomic_size_t live_bytes;
    ferry_stream last_stream;
} heap;

static void *heap_alloc(void *context, size_t bytes, ferry_stream stream)
{
    heap *h = context;
    if (bytes > MIB - h->used)
        return NULL;
    char *memory = h->memory + h->used + h->skew;
    h->used += ferry_align_up(bytes, 256);
    h->live_bytes += bytes;
    h->last_stream = stream;
    return memory;
}

static void heap_free(void *context, void *memory, size_t bytes, ferry_stream stream)
{
    heap *h = context;
    assert_in_range((char *)memory - h->memory, 0, MIB);
    h->live_bytes -= bytes;
    h->last_stream = stream;
}

TEST(all_device_memory_comes_from_a_plugged_in_allocator_and_goes_back_to_it)
{
    ferry_tensor *backing = NULL;
    OK(ferry_tensor_create(device, FERRY_U8, 1, (int64_t[]){MIB}, &backing, &error));
    heap h = {.memory = ferry_tensor_view(backing)->data};
    ferry_allocator allocator = {sizeof(allocator), heap_alloc, NULL, &h};
    FAILS(ferry_device_set_allocator(device, &allocator, &error), FERRY_E_INVALID, "both");
    allocator.free = heap_free;
    OK(ferry_device_set_allocator(device, &allocator, &error));

    ferry_stream stream = rig->is_gpu ? rig->stream_create() : FERRY_STREAM_NONE;
    void *scratch = take(device, 1000, stream);
    assert_true(scratch == h.memory && h.last_stream == stream);
    ferry_tensor *tensor = NULL;
    OK(ferry_tensor_create(device, FERRY_F32, 1, (int64_t[]){100}, &tensor, &error));
    assert_true(h.live_bytes == 1024 + 400 && h.last_stream == FERRY_STREAM_NONE);
    assert_int_equal(stats_of(device).used_bytes, 1024);

    void *refused = NULL;
    FAILS(ferry_scratch_alloc(device, MIB, stream, &refused, &error), FERRY_E_NOMEM,
          "the allocator set for");
    h.skew = 16;
    FAILS(ferry_scratch_alloc(device, 1, stream, &refused, &error), FERRY_E_INVALID, "aligned");

    OK(ferry_device_set_allocator(device, NULL, &error));
    ferry_tensor_release(tensor);
    OK(ferry_scratch_free(device, scratch, NULL, &error));
    assert_true(h.live_bytes == 0 && h.last_stream == stream);
    if (rig->is_gpu)
        rig->stream_destroy(stream);
    ferry_tensor_release(backing);
}

static void *churn(void *stream)
{
    void *held[4] = {NULL};
    bool is_well = true;
    for (size_t step = 0; step < 300 + 4; step++) {
        is_well &= ferry_scratch_free(device, held[step % 4], stream, NULL) == FERRY_OK;
        if (step < 300)
            is_well &= !ferry_scratch_alloc(device, 1 + step * 99, stream, &held[step % 4], NULL);
        if (step % 100 == 0)
            ferry_scratch_trim(device);
    }
    return is_well ? device : NULL;
}

TEST(threads_share_the_scratch_memory)
{
    pthread_t threads[4];
    ferry_stream streams[4] = {NULL};
    for (int i = 0; i < 4; i++) {
        streams[i] = rig->is_gpu ? rig->stream_create() : NULL;
        pthread_create(&threads[i], NULL, churn, streams[i]);
    }
    for (int i = 0; i < 4; i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        assert_non_null(result);
        if (rig->is_gpu)
            rig->stream_destroy(streams[i]);
    }
    assert_int_equal(stats_of(device).used_bytes, 0);
}

SUITE(scratch, CASE(blocks_are_aligned_apart_and_freed_in_any_order),
      CASE(what_does_not_fit_overflows), CASE(mistakes_are_named),
      CASE(a_block_is_not_reused_before_its_stream_has_passed_it),
      CASE(a_block_waits_for_the_stream_that_frees_it),
      CASE(a_block_waits_for_the_stream_that_took_it),
      CASE(a_block_is_reused_on_its_stream_at_once_but_trimmed_only_after_it),
      CASE(a_gpu_with_no_pools_waits_instead),
      CASE(all_device_memory_comes_from_a_plugged_in_allocator_and_goes_back_to_it),
      CASE(threads_share_the_scratch_memory))
