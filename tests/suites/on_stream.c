/* Copies in stream order, which have no ticket. */
#include <pthread.h>
#include <stdatomic.h>

#include "base/alloc.h"
#include "support/child.h"
#include "support/sample.h"
#include "support/strict.h"

static ferry_stream create_stream(void)
{
    return rig->is_gpu ? rig->stream_create() : NULL;
}

static void finish_stream(ferry_stream stream)
{
    if (!rig->is_gpu)
        return;
    rig->resume();
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
}

static void queue_part(buffer *dst, const buffer *src, size_t offset, size_t bytes,
                       ferry_stream stream)
{
    const int64_t size = (int64_t)bytes;
    const ferry_pair pair = buffer_pair(dst, offset, src, offset, &size);
    OK(ferry_copy_many_on_stream(&pair, 1, stream, &error));
}

static void queue_fill(buffer *b, int value, ferry_stream stream)
{
    rig->queue_fill(stream, b->memory, value, b->bytes);
    memset(b->model, value, b->bytes);
}

static void overwrite(buffer *on_host)
{
    for (size_t i = 0; i < on_host->bytes; i++)
        on_host->memory[i] = ++on_host->model[i];
}

/* Lists `count` parts of the buffers, with gaps, from the last part to the first. */
static void list_parts(ferry_pair *pairs, size_t count, buffer *dst, const buffer *src,
                       const int64_t *bytes)
{
    for (size_t i = 0; i < count; i++) {
        const size_t offset = (count - 1 - i) * ((size_t)*bytes + 3);
        pairs[i] = buffer_pair(dst, offset, src, offset + 1, bytes);
    }
}

/* A real driver may wait for the GPU to pin the ring or first launch a kernel, so that is done. */
static ferry_stream create_stalled_stream(void)
{
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 100);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, 100);
    ferry_stream stream = rig->stream_create();
    const int64_t bytes = 10;
    ferry_pair pairs[2];
    queue_fill(&dst, 0, stream);
    list_parts(pairs, 2, &dst, &src, &bytes);
    OK(ferry_copy_many_on_stream(pairs, 2, stream, &error));
    rig->stream_sync(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
    rig->stall(stream);
    return stream;
}

static void *sleep_and_resume(void *unused)
{
    usleep(100000);
    rig->resume();
    return unused;
}

/* For a test whose next call is meant to wait for the stalled stream. */
static pthread_t resume_soon(void)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, sleep_and_resume, NULL), 0);
    return thread;
}

TEST(lists_of_any_size_arrive_between_any_places)
{
    static const struct {
        size_t count;
        int64_t bytes;
    } lists[] = {{0, 1}, {1, 0}, {1, 1}, {3, 4099}, {32, 50}, {33, 17000}, {2, 2200000}};
    for (int route = 0; route < PLACES * PLACES; route++) {
        buffer dst = buffer_create((ferry_place)(route / PLACES), 4500000);
        buffer src = buffer_create((ferry_place)(route % PLACES), 4500000);
        ferry_stream stream = create_stream();
        for (size_t i = 0; i < FERRY_COUNT_OF(lists); i++) {
            ferry_pair pairs[33];
            list_parts(pairs, lists[i].count, &dst, &src, &lists[i].bytes);
            OK(ferry_copy_many_on_stream(pairs, lists[i].count, stream, &error));
            if (rig->is_gpu)
                rig->stream_sync(stream);
            buffer_check(&dst);
        }
        finish_stream(stream);
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
}

TEST(random_conversions_arrive)
{
    static const ferry_dtype dtypes[] = {FERRY_U8, FERRY_F16, FERRY_F32, FERRY_I64};
    for (int round = 0; round < 150; round++) {
        sample *ends[6];
        ferry_pair pairs[3];
        for (size_t i = 0; i < 3; i++) {
            const dimensions shape = random_shape(3, 3000);
            const ferry_dtype from = dtypes[random_below(4)];
            const ferry_dtype to = random_below(2) ? from : dtypes[random_below(4)];
            const ferry_place place = (ferry_place)(round % 3 ? 0 : random_below(3));
            ends[2 * i] = round % 4 ? sample_create(FERRY_PLACE_DEVICE, to, &shape, NULL)
                                    : sample_with_random_strides(FERRY_PLACE_DEVICE, to, &shape, 0);
            ends[2 * i + 1] = sample_with_random_strides(place, from, &shape, true);
            pairs[i] = sample_pair(ends[2 * i], ends[2 * i + 1], NULL);
        }
        ferry_stream stream = create_stream();
        OK(ferry_copy_many_on_stream(pairs, 3, stream, &error));
        finish_stream(stream);
        for (size_t i = 0; i < FERRY_COUNT_OF(ends); i++)
            sample_destroy(ends[i]);
    }
}

TEST(a_pageable_source_is_free_at_once_and_lands_in_stream_order)
{
    skip_unless(rig->is_gpu);
    static const struct {
        size_t count;
        int64_t bytes;
    } lists[] = {{1, 4096},  {1, 65536},   {1, 65537},  {3, 20001},
                 {100, 777}, {1, 4 * MIB}, {2, 2 * MIB}};
    for (size_t i = 0; i < FERRY_COUNT_OF(lists); i++) {
        buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 4 * MIB + 10);
        buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
        buffer seen = buffer_create(FERRY_PLACE_PINNED, src.bytes);
        ferry_stream stream = create_stalled_stream();
        const uint64_t staged_before = engine_stats().staged_bytes;
        ferry_pair pairs[100];
        queue_fill(&dst, 7, stream);
        list_parts(pairs, lists[i].count, &dst, &src, &lists[i].bytes);
        OK(ferry_copy_many_on_stream(pairs, lists[i].count, stream, &error));
        overwrite(&src);
        queue_part(&seen, &dst, 0, dst.bytes, stream);
        finish_stream(stream);
        assert_int_equal(engine_stats().staged_bytes - staged_before,
                         lists[i].count * (uint64_t)lists[i].bytes);
        buffer_destroy(&src);
        buffer_destroy(&dst);
        buffer_destroy(&seen);
    }
}

TEST(a_pageable_slice_is_cast_without_waiting)
{
    skip_unless(rig->is_gpu);
    const dimensions shapes[] = {{2, {8, 100}}, {2, {300, 100}}};
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(shapes); i++) {
        const dimensions *shape = &shapes[i / 2];
        sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_I64, shape, (int64_t[]){808, 8});
        sample *dst = sample_create(FERRY_PLACE_DEVICE, i % 2 ? FERRY_I32 : FERRY_I64, shape, NULL);
        const ferry_pair pair = sample_pair(dst, src, NULL);
        ferry_stream stream = create_stalled_stream();
        OK(ferry_copy_many_on_stream(&pair, 1, stream, &error));
        overwrite(&src->b);
        finish_stream(stream);
        sample_destroy(src);
        sample_destroy(dst);
    }
}

TEST(a_pinned_slice_and_a_cast_within_the_gpu_are_captured)
{
    skip_unless(rig->is_gpu);
    const dimensions shape = {2, {128, 10}};
    sample *first = sample_create(FERRY_PLACE_PINNED, FERRY_I32, &shape, (int64_t[]){48, 4});
    sample *middle = sample_create(FERRY_PLACE_DEVICE, FERRY_I32, &shape, NULL);
    sample *last = sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &shape, (int64_t[]){4, 512});
    const ferry_pair up = sample_pair(middle, first, NULL);
    const ferry_pair cast = sample_pair(last, middle, NULL);
    ferry_stream stream = rig->stream_create();
    rig->capture_begin(stream);
    OK(ferry_copy_many_on_stream(&up, 1, stream, &error));
    OK(ferry_copy_many_on_stream(&cast, 1, stream, &error));
    rig->capture_launch(stream);
    finish_stream(stream);
    sample_destroy(first);
    sample_destroy(middle);
    sample_destroy(last);
}

TEST(a_long_list_reads_pinned_sources_in_stream_order)
{
    skip_unless(rig->is_gpu);
    buffer first = buffer_create(FERRY_PLACE_DEVICE, 10000);
    buffer pinned = buffer_create(FERRY_PLACE_PINNED, first.bytes);
    buffer pageable = buffer_create(FERRY_PLACE_PAGEABLE, first.bytes);
    buffer last = buffer_create(FERRY_PLACE_DEVICE, first.bytes);
    ferry_stream stream = create_stalled_stream();
    queue_part(&pinned, &first, 0, first.bytes, stream);
    const int64_t bytes = 100;
    ferry_pair pairs[100];
    for (size_t i = 0; i < FERRY_COUNT_OF(pairs); i++)
        pairs[i] = buffer_pair(&last, i * 100, i % 5 < 3 ? &pinned : &pageable, i * 100, &bytes);
    OK(ferry_copy_many_on_stream(pairs, FERRY_COUNT_OF(pairs), stream, &error));
    finish_stream(stream);
    buffer_destroy(&first);
    buffer_destroy(&pinned);
    buffer_destroy(&pageable);
    buffer_destroy(&last);
}

TEST(a_list_that_needs_the_host_waits_for_the_stream)
{
    skip_unless(rig->is_gpu);
    const dimensions shape = {1, {1000}};
    sample *first = sample_create(FERRY_PLACE_DEVICE, FERRY_I64, &shape, NULL);
    sample *pinned = sample_create(FERRY_PLACE_PINNED, FERRY_I64, &shape, NULL);
    sample *last = sample_create(FERRY_PLACE_DEVICE, FERRY_I32, &shape, NULL);
    const ferry_pair down = sample_pair(pinned, first, NULL);
    const ferry_pair cast_up = sample_pair(last, pinned, NULL);
    ferry_stream stream = create_stalled_stream();
    OK(ferry_copy_many_on_stream(&down, 1, stream, &error));
    const pthread_t resumer = resume_soon();
    OK(ferry_copy_many_on_stream(&cast_up, 1, stream, &error));
    pthread_join(resumer, NULL);
    finish_stream(stream);
    sample_destroy(first);
    sample_destroy(pinned);
    sample_destroy(last);
}

TEST(a_source_whose_end_is_pinned_waits_for_the_stream)
{
    skip_unless(rig->is_gpu);
    const int64_t half = 64 * KIB;
    const int64_t whole = 2 * half;
    unsigned char *host = aligned_alloc(64 * KIB, 128 * KIB);
    memset(host, 1, 128 * KIB);
    OK(ferry_pinned_register(device, host + half, 64 * KIB, &error));
    buffer first = buffer_create(FERRY_PLACE_DEVICE, 64 * KIB);
    buffer last = buffer_create(FERRY_PLACE_DEVICE, 128 * KIB);
    memset(last.model, 1, 64 * KIB);
    memcpy(last.model + half, first.model, 64 * KIB);
    const ferry_pair down = {.dst = {host + half, .shape = &half, .rank = 1},
                             .src = buffer_view(&first, 0, &half)};
    const ferry_pair up = {.dst = buffer_view(&last, 0, &whole),
                           .src = {host, .shape = &whole, .rank = 1}};
    ferry_stream stream = create_stalled_stream();
    OK(ferry_copy_many_on_stream(&down, 1, stream, &error));
    const pthread_t resumer = resume_soon();
    OK(ferry_copy_many_on_stream(&up, 1, stream, &error));
    pthread_join(resumer, NULL);
    finish_stream(stream);
    buffer_destroy(&first);
    buffer_destroy(&last);
    OK(ferry_pinned_unregister(device, host + half, &error));
    free(host);
}

static atomic_int allocations;

static bool count_allocation(void)
{
    allocations++;
    return false;
}

TEST(a_short_list_takes_no_memory_and_no_thread)
{
    skip_unless(rig->is_gpu);
    for (int place = FERRY_PLACE_PAGEABLE; place <= FERRY_PLACE_DEVICE; place++) {
        buffer src = buffer_create((ferry_place)place, 10000);
        buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
        ferry_stream stream = create_stalled_stream();
        const int64_t bytes = 100;
        const int64_t dense = 1;
        ferry_pair pairs[32];
        list_parts(pairs, 32, &dst, &src, &bytes);
        pairs[5].src.strides = &dense;
        allocations = 0;
        ferry_alloc_set_hook(count_allocation);
        const ferry_status status = ferry_copy_many_on_stream(pairs, 32, stream, &error);
        ferry_alloc_set_hook(NULL);
        OK(status);
        assert_int_equal(allocations, 0);
        finish_stream(stream);
        buffer_destroy(&src);
        buffer_destroy(&dst);
    }
}

TEST(a_full_ring_waits_for_its_own_stream)
{
    skip_unless(rig->is_gpu);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 20 * MIB);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    ferry_stream stream = create_stalled_stream();
    const pthread_t resumer = resume_soon();
    for (size_t at = 0, bytes = 0; at < src.bytes; at += bytes) {
        bytes = ferry_min(1 + random_below(random_below(2) ? 30000 : 500000), src.bytes - at);
        queue_part(&dst, &src, at, bytes, stream);
    }
    pthread_join(resumer, NULL);
    finish_stream(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

TEST(a_stalled_stream_holds_up_no_other)
{
    skip_unless(rig->is_gpu);
    /* The second leaves the other stream no room in the ring. */
    static const size_t parts[] = {100 * KIB, MIB - 64 * KIB};
    for (size_t i = 0; i < FERRY_COUNT_OF(parts); i++) {
        OK(ferry_configure(NULL, &error));
        OK(ferry_warm_up(device, &error));
        buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 12 * MIB);
        buffer held = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
        buffer passing = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
        ferry_stream other = rig->stream_create();
        ferry_stream stalled = create_stalled_stream();
        for (size_t part = 0; part < 8; part++)
            queue_part(&held, &src, part * parts[i], parts[i], stalled);
        overwrite(&src);
        for (size_t at = 0; at < src.bytes; at += MIB)
            queue_part(&passing, &src, at, MIB, other);
        rig->stream_sync(other);
        finish_stream(stalled);
        finish_stream(other);
        buffer_destroy(&src);
        buffer_destroy(&held);
        buffer_destroy(&passing);
    }
}

TEST(configuring_waits_for_what_is_in_the_ring)
{
    skip_unless(rig->is_gpu);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 70000);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    ferry_stream stream = create_stalled_stream();
    queue_part(&dst, &src, 0, src.bytes, stream);
    const pthread_t resumer = resume_soon();
    OK(ferry_configure(NULL, &error));
    buffer_check(&dst);
    pthread_join(resumer, NULL);
    finish_stream(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

typedef struct uploader {
    pthread_t thread;
    ferry_stream stream;
    buffer src;
    buffer dst;
    bool configures;
    ferry_status status;
} uploader;

static void *upload_in_parts(void *context)
{
    uploader *u = context;
    const int64_t bytes = 70000;
    for (size_t part = 0; u->status == FERRY_OK && part < u->src.bytes / 70000; part++) {
        const ferry_pair pair = buffer_pair(&u->dst, part * 70000, &u->src, part * 70000, &bytes);
        u->status = ferry_copy_many_on_stream(&pair, 1, u->stream, NULL);
        if (u->configures && part % 50 == 0)
            (void)!ferry_configure(NULL, NULL);
    }
    return NULL;
}

TEST(threads_share_the_ring_while_one_configures)
{
    ferry_stream streams[] = {create_stream(), create_stream()};
    uploader uploaders[4];
    for (size_t i = 0; i < 4; i++)
        uploaders[i] = (uploader){.stream = streams[i % 2],
                                  .src = buffer_create(FERRY_PLACE_PAGEABLE, 6 * MIB),
                                  .dst = buffer_create(FERRY_PLACE_DEVICE, 6 * MIB),
                                  .configures = i == 0};
    for (uploader *u = uploaders; u < uploaders + 4; u++)
        assert_int_equal(pthread_create(&u->thread, NULL, upload_in_parts, u), 0);
    for (uploader *u = uploaders; u < uploaders + 4; u++)
        pthread_join(u->thread, NULL);
    finish_stream(streams[0]);
    finish_stream(streams[1]);
    for (uploader *u = uploaders; u < uploaders + 4; u++) {
        assert_int_equal(u->status, FERRY_OK);
        buffer_destroy(&u->src);
        buffer_destroy(&u->dst);
    }
}

TEST(a_graph_holds_pinned_copies_and_refuses_pageable_ones)
{
    skip_unless(rig->is_gpu);
    buffer in = buffer_create(FERRY_PLACE_PINNED, 5000);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, in.bytes);
    buffer out = buffer_create(FERRY_PLACE_PINNED, in.bytes);
    buffer pageable = buffer_create(FERRY_PLACE_PAGEABLE, in.bytes);
    const int64_t bytes = 100;
    const ferry_view on_host = buffer_view(&pageable, 0, &bytes);
    const ferry_view on_gpu = buffer_view(&there, 0, &bytes);
    ferry_pair pairs[40];
    ferry_stream stream = rig->stream_create();

    rig->capture_begin(stream);
    FAILS(
        ferry_copy_many_on_stream(&(ferry_pair){.dst = on_gpu, .src = on_host}, 1, stream, &error),
        FERRY_E_UNSUPPORTED, "a source is pageable");
    FAILS(
        ferry_copy_many_on_stream(&(ferry_pair){.dst = on_host, .src = on_gpu}, 1, stream, &error),
        FERRY_E_UNSUPPORTED, "CUDA graph capture");
    list_parts(pairs, 40, &there, &in, &bytes);
    OK(ferry_copy_many_on_stream(pairs, 40, stream, &error));
    queue_part(&out, &there, 0, out.bytes, stream);
    overwrite(&in);
    rig->capture_launch(stream);
    finish_stream(stream);

    list_parts(pairs, 40, &there, &in, &bytes); /* the graph read the source as it is now */
    memcpy(out.model, there.model, out.bytes);
    buffer_destroy(&in);
    buffer_destroy(&there);
    buffer_destroy(&out);
    buffer_destroy(&pageable);
}

TEST(a_bad_list_is_refused_with_nothing_queued)
{
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 1000);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    const int64_t sizes[] = {100, 99};
    ferry_pair pairs[] = {
        {.dst = buffer_view(&dst, 0, sizes), .src = buffer_view(&src, 0, sizes)},
        {.dst = buffer_view(&dst, 99, sizes), .src = buffer_view(&src, 0, sizes)}};
    ferry_stream stream = create_stream();
    FAILS(ferry_copy_many_on_stream(pairs, 2, stream, &error), FERRY_E_INVALID, "overlaps");
    pairs[1].dst = buffer_view(&dst, 200, &sizes[1]);
    FAILS(ferry_copy_many_on_stream(pairs, 2, stream, &error), FERRY_E_INVALID, "tensor 1");
    FAILS(ferry_copy_many_on_stream(NULL, 2, stream, &error), FERRY_E_INVALID, "pairs");
    OK(ferry_copy_many_on_stream(NULL, 0, stream, &error));
    finish_stream(stream);
    buffer_check(&dst);
    queue_part(&dst, &src, 0, src.bytes, FERRY_STREAM_NONE);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

TEST(other_gpus_and_their_streams_work_too)
{
    skip_unless(rig == &strict_rig);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 1000);
    buffer first = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    buffer last = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    const int64_t bytes = 1000;
    const int64_t part = 100;
    ferry_device *without_kernels = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_device_get("cuda:2", &without_kernels, &error));
    OK(ferry_tensor_create(without_kernels, FERRY_U8, 1, &bytes, &tensor, &error));
    buffer there = {.memory = ferry_tensor_view(tensor)->data, .model = random_bytes(src.bytes)};
    ferry_stream stream = strict_stream_on(2);
    ferry_pair pairs[3];

    queue_part(&first, &src, 0, src.bytes, stream);
    buffer_check(&first);
    queue_part(&there, &first, 0, src.bytes, stream);
    list_parts(pairs, 3, &there, &src, &part);
    OK(ferry_copy_many_on_stream(pairs, 3, stream, &error));
    queue_part(&last, &there, 0, src.bytes, stream);
    finish_stream(stream);
    free(there.model);
    ferry_tensor_release(tensor);
    buffer_destroy(&src);
    buffer_destroy(&first);
    buffer_destroy(&last);
}

TEST(a_gpu_that_cannot_pin_the_ring_still_copies)
{
    skip_unless(rig == &strict_rig);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 140000);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    ferry_stream stream = rig->stream_create();
    OK(ferry_warm_up(device, &error));
    strict_set_full(true);
    queue_part(&dst, &src, 0, 70000, stream);
    strict_set_full(false);
    rig->stall(stream);
    queue_part(&dst, &src, 70000, 70000, stream);
    finish_stream(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

TEST(placing_and_copying_out_only_queue)
{
    skip_unless(rig->is_gpu);
    const int64_t bytes = 5000;
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    buffer dst = buffer_create(FERRY_PLACE_PINNED, src.bytes);
    void *scratch = NULL;
    OK(ferry_scratch_alloc(device, src.bytes, NULL, &scratch, &error)); /* makes the pool */
    OK(ferry_scratch_free(device, scratch, NULL, &error));
    rig->stream_sync(NULL);
    ferry_stream stream = create_stalled_stream();
    const ferry_pair ends = buffer_pair(&dst, 0, &src, 0, &bytes);
    const ferry_placement_options options = {.struct_size = sizeof(options),
                                             .stream = stream,
                                             .flags = FERRY_PLACEMENT_TEMPORARY |
                                                      FERRY_PLACEMENT_ON_STREAM};
    ferry_tensor *tensor = NULL;
    OK(ferry_ensure_on_device(device, &ends.src, &options, &tensor, &error));
    overwrite(&src);
    OK(ferry_copy_out_on_stream(ferry_tensor_view(tensor), tensor, stream, &error)); /* an alias */
    OK(ferry_copy_out_on_stream(&ends.dst, tensor, stream, &error));
    ferry_tensor_release(tensor);
    finish_stream(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

TEST(a_forked_child_leaves_the_ring_to_its_parent)
{
    skip_unless(rig->is_gpu && !UNDER_SANITIZER);
    const int64_t bytes = 70000;
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &bytes);
    ferry_stream stream = create_stalled_stream();
    OK(ferry_copy_many_on_stream(&pair, 1, stream, &error));
    if (is_child()) {
        REQUIRE(ferry_copy_many_on_stream(&pair, 1, stream, &error) == FERRY_E_UNAVAILABLE);
        REQUIRE(ferry_configure(NULL, &error) == FERRY_OK);
        _exit(0);
    }
    overwrite(&src);
    queue_part(&dst, &src, 0, 70000, stream);
    finish_stream(stream);
    buffer_destroy(&src);
    buffer_destroy(&dst);
}

SUITE(on_stream, CASE(lists_of_any_size_arrive_between_any_places), CASE(random_conversions_arrive),
      CASE(a_pageable_source_is_free_at_once_and_lands_in_stream_order),
      CASE(a_pageable_slice_is_cast_without_waiting),
      CASE(a_pinned_slice_and_a_cast_within_the_gpu_are_captured),
      CASE(a_long_list_reads_pinned_sources_in_stream_order),
      CASE(a_list_that_needs_the_host_waits_for_the_stream),
      CASE(a_source_whose_end_is_pinned_waits_for_the_stream),
      CASE(a_short_list_takes_no_memory_and_no_thread), CASE(a_full_ring_waits_for_its_own_stream),
      CASE(a_stalled_stream_holds_up_no_other), CASE(configuring_waits_for_what_is_in_the_ring),
      CASE(threads_share_the_ring_while_one_configures),
      CASE(a_graph_holds_pinned_copies_and_refuses_pageable_ones),
      CASE(a_bad_list_is_refused_with_nothing_queued), CASE(other_gpus_and_their_streams_work_too),
      CASE(a_gpu_that_cannot_pin_the_ring_still_copies), CASE(placing_and_copying_out_only_queue),
      CASE(a_forked_child_leaves_the_ring_to_its_parent))
