/* Lossless offloading. Every tensor is packed and unpacked on both the device and the host. */
#include "base/isa.h"
#include "engine/gpu_streams.h"
#include "offload/stash.h"
#include "support/disk.h"
#include "support/schedule.h"
#include "support/strict.h"
#include "support/watcher.h"

typedef enum content {
    WEIGHTS,
    EVERY_PATTERN, /* in order, so that even NaNs and subnormals get codes */
    EVERY_ESCAPE,  /* the same, one in every 8 weights */
    WEIGHTS_AND_NOISE,
    NOISE,
    MISLEADING, /* what the base is chosen by is unlike all the rest */
    BORDERLINE, /* about as many escapes as packing can bear */
    CONTENTS
} content;

typedef struct specimen {
    int64_t count;
    buffer b;
    ferry_entry entry;
} specimen;

static uint16_t high_half(ferry_dtype dtype, content kind, uint32_t index)
{
    const uint16_t noise = (uint16_t)random_below(1 << 16);
    const int shift = dtype == FERRY_F16 ? 10 : 7;
    const unsigned exponent = 24 - (unsigned)__builtin_ctzll(random_below(1 << 20) | 1 << 20);
    const uint16_t weight =
        (uint16_t)((noise & (0x8000U | ((1U << shift) - 1))) | exponent << shift);
    const uint32_t place = index % FERRY_BLOCK_VALUES;
    switch (kind) {
    case EVERY_PATTERN:
        return (uint16_t)(index / 16 | index << 15);
    case EVERY_ESCAPE:
        return index % 8 == 3 ? (uint16_t)(index / 8) : weight;
    case WEIGHTS_AND_NOISE:
        return index / FERRY_BLOCK_VALUES % 3 == 1 || index % 7 == 0 ? noise : weight;
    case MISLEADING:
        return place == ferry_sample_at(place / FERRY_SAMPLE_STEP) ? 0xffff : weight;
    case BORDERLINE:
        return random_below(1000) < (dtype == FERRY_F16 ? 320 : 635) ? noise : weight;
    default:
        return kind == NOISE ? noise : weight;
    }
}

/* `skew` is in elements. */
static specimen *create(ferry_place place, ferry_dtype dtype, int64_t count, content kind,
                        size_t skew)
{
    const size_t width = (size_t)ferry_dtype_bits(dtype) / 8;
    specimen *s = malloc(sizeof(*s));
    const bool is_float = dtype == FERRY_F16 || dtype == FERRY_BF16 || dtype == FERRY_F32;
    *s = (specimen){count, .b = buffer_create(place, (skew + (size_t)count) * width + 16)};
    s->entry =
        (ferry_entry){"w", buffer_view(&s->b, skew * width, &s->count), (size_t)count * width};
    s->entry.view.dtype = dtype;
    if (kind == NOISE || !is_float)
        return s;
    for (uint32_t i = 0; i < count; i++) {
        const uint16_t half = high_half(dtype, kind, i);
        memcpy(s->b.model + (skew + i + 1) * width - 2, &half, 2);
    }
    const int64_t bytes = (int64_t)s->b.bytes;
    const ferry_view whole = buffer_view(&s->b, 0, &bytes);
    OK(ferry_copy(&whole, &(ferry_view){s->b.model, .shape = &bytes, .rank = 1}, NULL, &error));
    return s;
}

static void destroy(specimen *s)
{
    buffer_destroy(&s->b);
    free(s);
}

/* Noise, whose model is what restoring `s` there must leave. */
static specimen *destination_for(const specimen *s, ferry_place place, size_t skew)
{
    specimen *d = create(place, s->entry.view.dtype, s->count, NOISE, skew);
    memcpy(d->b.model + d->entry.view.offset, s->b.model + s->entry.view.offset, s->entry.bytes);
    return d;
}

static ferry_stash *offload(const ferry_entry *entries, size_t count, unsigned flags)
{
    const ferry_offload_options options = {sizeof(options), .pin_for = device, .flags = flags};
    ferry_stash *stash = NULL;
    OK(ferry_offload(entries, count, &options, &stash, &error));
    return stash;
}

static void expect_restored(ferry_stash *stash, const specimen *s, ferry_place place)
{
    specimen *d = destination_for(s, place, random_below(2) * random_below(8));
    OK(ferry_restore(stash, &d->entry.view, 1, NULL, &error));
    destroy(d);
}

/* Gives the packed size over the plain one. */
static double check_all_ways(ferry_dtype dtype, int64_t count, content kind)
{
    specimen *s = create(FERRY_PLACE_DEVICE, dtype, count, kind, random_below(2) * random_below(8));
    ferry_stash *stash = offload(&s->entry, 1, 0);
    const uint64_t bytes = ferry_stash_bytes(stash);
    assert_true(bytes <= ferry_align_up(s->entry.bytes, 16));
    expect_restored(stash, s, FERRY_PLACE_DEVICE);

    ferry_entry on_host = s->entry;
    on_host.view.data = s->b.model;
    for (ferry_isa isa = FERRY_ISA_PORTABLE; isa < FERRY_ISA_COUNT; isa++) {
        ferry_isa_set_limit(isa);
        ferry_stash *twin = offload(&on_host, 1, 0);
        assert_int_equal(ferry_stash_bytes(twin), bytes);
        assert_true(memcmp(twin->parts[0], stash->parts[0], bytes) == 0);
        expect_restored(stash, s, FERRY_PLACE_PAGEABLE);
        ferry_stash_release(twin);
    }
    ferry_isa_set_limit(FERRY_ISA_COUNT);
    const double ratio = (double)bytes / (double)s->entry.bytes;
    ferry_stash_release(stash);
    destroy(s);
    return ratio;
}

static const ferry_dtype floats[] = {FERRY_BF16, FERRY_F16, FERRY_F32};

TEST(every_pattern_of_16_bits_comes_back)
{
    for (size_t i = 0; i < (UNDER_SANITIZER ? 2 : 6); i++)
        assert_true(check_all_ways(floats[i / 2], 8 << 16, i % 2 ? EVERY_ESCAPE : EVERY_PATTERN) <
                    0.96);
}

TEST(weights_shrink_and_noise_does_not_grow)
{
    static const double limits[] = {0.70, 0.89, 0.85};
    for (size_t i = 0; i < 3; i++) {
        assert_true(check_all_ways(floats[i], UNDER_SANITIZER ? 40000 : 600001, WEIGHTS) <
                    limits[i]);
        assert_true(check_all_ways(floats[i], 40000, NOISE) == 1);
        assert_true(check_all_ways(floats[i], 40000, MISLEADING) == 1);
    }
    assert_true(check_all_ways(FERRY_F64, 4000, WEIGHTS) == 1);
}

TEST(ragged_lengths_and_the_worst_blocks)
{
    static const int64_t edges[] = {0, 16, 128, 256, 4096, 8192, 40960};
    const int rounds = UNDER_SANITIZER ? 40 : rig->is_gpu && rig != &strict_rig ? 1500 : 400;
    for (int round = 0; round < rounds; round++) {
        const int64_t edge = edges[random_below(FERRY_COUNT_OF(edges))];
        const int64_t beyond = (int64_t)random_below(random_below(2) ? 3 : 4096);
        check_all_ways(round % 10 ? floats[round % 3] : FERRY_I8, edge + beyond + (edge ? -1 : 1),
                       (content)random_below(CONTENTS));
    }
}

enum {
    MANY = 300
};

/* Large and small, packed and raw, and some empty. A place of PLACES means any. */
static void check_many(unsigned from, unsigned to, unsigned flags, bool is_async)
{
    specimen *sources[MANY];
    specimen *targets[MANY];
    ferry_entry entries[MANY];
    ferry_view views[MANY];
    for (int i = 0; i < MANY; i++) {
        const int64_t count = i % 100 == 7 ? 1100000 : (int64_t)random_below(i % 9 ? 2000 : 2);
        const uint64_t source = from < PLACES ? from : random_below(i % 10 == 7 ? PLACES : 3);
        sources[i] = create((ferry_place)source, i % 4 < 3 ? floats[i % 4] : FERRY_BF16, count,
                            i == 107 || i % 5 == 0 ? NOISE : WEIGHTS, (size_t)i % 2);
        targets[i] =
            destination_for(sources[i], (ferry_place)(to < PLACES ? to : random_below(3)), 0);
        entries[i] = sources[i]->entry;
        views[i] = targets[i]->entry.view;
    }
    const ferry_offload_options options = {sizeof(options), .pin_for = device, .flags = flags};
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    OK(is_async ? ferry_offload_async(entries, MANY, &options, &stash, &ticket, &error)
                : ferry_offload(entries, MANY, &options, &stash, &error));
    if (is_async)
        finish(ticket);
    for (int i = 0; i < MANY; i++)
        destroy(sources[i]);
    OK(is_async ? ferry_restore_async(stash, views, MANY, NULL, &ticket, &error)
                : ferry_restore(stash, views, MANY, NULL, &error));
    ferry_stash_release(stash);
    if (is_async)
        finish(ticket);
    for (int i = 0; i < MANY; i++)
        destroy(targets[i]);
}

TEST(many_tensors_from_and_to_anywhere)
{
    check_many(FERRY_PLACE_DEVICE, FERRY_PLACE_DEVICE, 0, true);
    check_many(PLACES, PLACES, 0, true);
    if (UNDER_SANITIZER)
        return;
    check_many(PLACES, FERRY_PLACE_DEVICE, 0, false);
    check_many(FERRY_PLACE_DEVICE, PLACES, FERRY_OFFLOAD_RAW, false);
}

static bool refuse(void)
{
    return true;
}

TEST(a_file_passes_through_a_window)
{
    enum {
        PARTS = 1500,
        LENGTH = 300
    };
    static ferry_entry entries[PARTS];
    static ferry_tensor *tensors[PARTS];
    static const int64_t length = LENGTH;
    specimen *s = create(FERRY_PLACE_FILE, FERRY_BF16, PARTS * LENGTH, WEIGHTS, 1);
    for (size_t i = 0; i < PARTS; i++) {
        entries[i] = s->entry;
        entries[i].view.shape = &length;
        entries[i].view.offset += i * LENGTH * 2;
    }
    ferry_stash *stash = offload(entries, PARTS, 0);
    assert_int_equal(stash->part_count, 1);
    assert_int_equal(ferry_stash_count(stash), PARTS);
    assert_string_equal(ferry_stash_entry(stash, 0)->name, "w");
    assert_null(ferry_stash_entry(stash, PARTS));
    OK(ferry_restore_new(stash, device, ferry_stash_count(stash), NULL, tensors, &error));
    ferry_stash_release(stash);
    for (size_t i = 0; i < PARTS; i++) {
        expect_bytes(ferry_tensor_view(tensors[i])->data, s->b.model + entries[i].view.offset,
                     LENGTH * 2);
        ferry_tensor_release(tensors[i]);
    }

    ferry_ticket *ticket = NULL;
    disk_set_read_hook(refuse);
    OK(ferry_offload_async(entries, 1, NULL, &stash, &ticket, &error));
    FAILS(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_IO, "cannot read");
    disk_set_read_hook(NULL);
    FAILS(ferry_restore_new(stash, cpu, 1, NULL, tensors, &error), FERRY_E_IO, "cannot read");
    entries[0].view.offset = s->b.bytes - 2;
    FAILS(ferry_offload(entries, 1, NULL, &stash, &error), FERRY_E_INVALID, "\"w\"");
    ferry_ticket_release(ticket);
    ferry_stash_release(stash);
    destroy(s);
}

TEST(progress_is_reported_after_each_part_and_can_cancel)
{
    skip_unless(!UNDER_TSAN);
    specimen *in_memory = create(FERRY_PLACE_DEVICE, FERRY_BF16, 5000, WEIGHTS, 0);
    specimen *in_file = create(FERRY_PLACE_FILE, FERRY_U8, MIB, NOISE, 0);
    static ferry_entry entries[130]; /* more than a window holds */
    const size_t count = FERRY_COUNT_OF(entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = i == 7 ? in_memory->entry : in_file->entry;
    watcher w;
    const ferry_offload_options options = {sizeof(options), .pin_for = device, .progress = watch,
                                           .progress_context = &w};
    ferry_stash *stash = NULL;
    for (int calls = 1; calls < 3; calls++) {
        w = (watcher){.cancelling_call = calls, .skips_repeats = true};
        FAILS(ferry_offload(entries, count, &options, &stash, &error), FERRY_E_CANCELLED,
              "the offload was cancelled");
        assert_true(w.calls == calls && w.done < w.total && stash == NULL);
    }
    w = (watcher){.cancelling_call = 3, .skips_repeats = true};
    OK(ferry_offload(entries, count, &options, &stash, &error));
    assert_int_equal(w.done, in_memory->entry.bytes + (count - 1) * in_file->entry.bytes);
    assert_int_equal(w.done, w.total);
    ferry_stash_release(stash);

    ferry_ticket *ticket = NULL;
    OK(ferry_offload_async(entries, count, &options, &stash, &ticket, &error));
    finish(ticket);
    assert_int_equal(w.calls, 3);
    ferry_stash_release(stash);
    destroy(in_file);
    destroy(in_memory);
}

TEST(offloading_follows_the_stream)
{
    skip_unless(rig->is_gpu);
    specimen *s = create(FERRY_PLACE_DEVICE, FERRY_BF16, 100000, WEIGHTS, 0);
    ferry_stash_release(offload(&s->entry, 1, 0));
    const ferry_offload_options options = {sizeof(options), .stream = rig->stream_create()};
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    stall_then_fill(options.stream, &s->b);
    OK(ferry_offload_async(&s->entry, 1, &options, &stash, &ticket, &error));
    for (int i = 0; i < 10; i++)
        expect_pending(ticket);
    FAILS(ferry_restore(stash, &s->entry.view, 1, NULL, &error), FERRY_E_BUSY,
          "still being filled");
    assert_int_equal(ferry_stash_bytes(stash), 0);
    rig->resume();
    finish(ticket);
    expect_restored(stash, s, FERRY_PLACE_PAGEABLE);
    ferry_stash_release(stash);
    rig->stream_destroy(options.stream);
    destroy(s);
}

TEST(restoring_is_work_on_the_stream_in_any_workspace)
{
    skip_unless(rig->is_gpu);
    specimen *s = create(FERRY_PLACE_PAGEABLE, FERRY_BF16, 3000000, WEIGHTS, 0);
    ferry_stash *stash = offload(&s->entry, 1, 0);
    buffer workspace = buffer_create(FERRY_PLACE_DEVICE, 4 * MIB);
    ferry_stream stream = rig->stream_create();
    expect_restored(stash, s, FERRY_PLACE_DEVICE);
    for (size_t room = 4 * MIB; room >= MIB / 4; room /= 4) {
        specimen *d = destination_for(s, FERRY_PLACE_DEVICE, 0);
        buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, d->b.bytes);
        const ferry_restore_options options = {sizeof(options), stream,
                                               room < MIB ? NULL : workspace.memory,
                                               .workspace_bytes = room < MIB ? 0 : room};
        ferry_ticket *ticket = NULL;
        rig->stall(stream);
        rig->queue_fill(stream, d->b.memory, 0, d->entry.bytes);
        for (int i = 0; i < 2; i++) {
            ferry_ticket_release(ticket);
            OK(ferry_restore_async(stash, &d->entry.view, 1, &options, &ticket, &error));
        }
        queue_snapshot(stream, &snapshot, &d->b);
        expect_pending(ticket);
        rig->resume();
        finish(ticket);
        rig->stream_sync(stream);
        buffer_destroy(&snapshot);
        destroy(d);
    }
    rig->copy(workspace.model, workspace.memory, workspace.bytes);
    buffer_destroy(&workspace);
    rig->stream_destroy(stream);
    ferry_stash_release(stash);
    destroy(s);
}

/* Three times as many packed bytes as one stream takes, so that the first is used again. */
TEST(a_long_crossing_keeps_its_order_as_it_changes_streams)
{
    skip_unless(rig->is_gpu && !UNDER_SANITIZER);
    enum {
        COPIES = 64
    };
    specimen *s = create(FERRY_PLACE_DEVICE, FERRY_BF16, 900000, WEIGHTS, 0);
    const int64_t shorter = s->count - COPIES; /* so that each starts at another place */
    ferry_entry entries[COPIES];
    ferry_tensor *tensors[COPIES];
    for (size_t i = 0; i < COPIES; i++) {
        entries[i] = s->entry;
        entries[i].view.shape = &shorter;
        entries[i].view.offset = 2 * i;
    }
    ferry_stash *stash = offload(entries, COPIES, 0);
    assert_true(ferry_stash_bytes(stash) > 3 * FERRY_BYTES_BETWEEN_CHANGES);
    OK(ferry_restore_new(stash, device, COPIES, NULL, tensors, &error));
    for (size_t i = 0; i < COPIES; i++) {
        expect_bytes(ferry_tensor_view(tensors[i])->data, s->b.model + 2 * i, 2 * (size_t)shorter);
        ferry_tensor_release(tensors[i]);
    }
    ferry_stash_release(stash);
    destroy(s);
}

/* Raw bytes need no slot, so only their stream holds them back. The weights bring the change. */
TEST(a_change_of_streams_does_not_overtake_the_callers)
{
    skip_unless(rig->is_gpu && !UNDER_SANITIZER);
    enum {
        COUNT = 3
    };
    specimen *sources[COUNT] = {
        create(FERRY_PLACE_PAGEABLE, FERRY_U8, FERRY_BYTES_BETWEEN_CHANGES, NOISE, 0),
        create(FERRY_PLACE_PAGEABLE, FERRY_BF16, 1000000, WEIGHTS, 0),
        create(FERRY_PLACE_PAGEABLE, FERRY_U8, FERRY_SEGMENT_BYTES, NOISE, 0),
    };
    specimen *targets[COUNT];
    ferry_entry entries[COUNT];
    ferry_view views[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        targets[i] = destination_for(sources[i], FERRY_PLACE_DEVICE, 0);
        entries[i] = sources[i]->entry;
        views[i] = targets[i]->entry.view;
    }
    ferry_stash *stash = offload(entries, COUNT, 0);
    OK(ferry_restore(stash, views, COUNT, NULL, &error)); /* the first use may wait for the GPU */
    const ferry_restore_options options = {sizeof(options), .stream = rig->stream_create()};
    ferry_ticket *ticket = NULL;
    rig->stall(options.stream);
    for (size_t i = 0; i < COUNT; i++)
        rig->queue_fill(options.stream, targets[i]->b.memory, 0, entries[i].bytes);
    OK(ferry_restore_async(stash, views, COUNT, &options, &ticket, &error));
    for (int i = 0; i < 10; i++)
        expect_pending(ticket);
    rig->resume();
    finish(ticket);
    for (size_t i = 0; i < COUNT; i++) {
        destroy(targets[i]);
        destroy(sources[i]);
    }
    rig->stream_destroy(options.stream);
    ferry_stash_release(stash);
}

TEST(bad_requests_are_refused)
{
    specimen *s = create(FERRY_PLACE_DEVICE, FERRY_F32, 1000, WEIGHTS, 0);
    ferry_stash *stash = NULL;
    ferry_entry odd = s->entry;
    odd.view.data = NULL;
    FAILS(ferry_offload(&odd, 1, NULL, &stash, &error), FERRY_E_INVALID,
          "\"w\": source: its data is NULL");
    FAILS(ferry_offload(NULL, 1, NULL, &stash, &error), FERRY_E_INVALID, "tensors is NULL");

    stash = offload((ferry_entry[]){s->entry, s->entry}, 2, 0);
    specimen *d = create(FERRY_PLACE_DEVICE, FERRY_F32, 1000, NOISE, 0);
    ferry_view views[] = {d->entry.view, d->entry.view};
    const ferry_restore_options from_last = {sizeof(from_last), .first = 1};
    FAILS(ferry_restore(stash, views, 2, &from_last, &error), FERRY_E_INVALID,
          "2 tensors from index 1 on, since the stash has only 2");
    FAILS(ferry_restore(stash, views, 2, NULL, &error), FERRY_E_INVALID,
          "overlaps the destination of");
    views[1].dtype = FERRY_I32;
    FAILS(ferry_restore(stash, views, 2, NULL, &error), FERRY_E_INVALID,
          "offloaded as float32 [1000], but");
    views[1] = s->entry.view;
    ferry_restore_options options = {sizeof(options), .workspace = d->b.model,
                                     .workspace_bytes = 16};
    FAILS(ferry_restore(stash, views, 2, &options, &error), FERRY_E_INVALID,
          "on the GPU that has all");
    if (rig->is_gpu) {
        options.workspace = d->b.memory;
        FAILS(ferry_restore(stash, views, 2, &options, &error), FERRY_E_INVALID, "the workspace");
        options.workspace = d->b.memory + 4000;
        FAILS(ferry_restore(stash, views, 2, &options, &error), FERRY_E_INVALID, "has 16 bytes");
        ferry_stash_release(stash);

        const ferry_offload_options unpinned = {sizeof(unpinned), .pin_for = cpu};
        odd = s->entry;
        FAILS(ferry_offload(&odd, 1, &unpinned, &stash, &error), FERRY_E_INVALID,
              "pin_for is the CPU");
        odd.view.data = s->b.model;
        OK(ferry_offload(&odd, 1, &unpinned, &stash, &error));
        FAILS(ferry_restore(stash, views, 1, NULL, &error), FERRY_E_INVALID, "not pinned");
    }
    ferry_stash_release(stash);
    destroy(d);
    destroy(s);

    stash = offload(NULL, 0, 0);
    OK(ferry_restore(stash, NULL, 0, NULL, &error));
    ferry_stash_release(stash);
}

TEST(any_range_of_a_stash_can_be_restored)
{
    enum {
        COUNT = 4
    };
    specimen *originals[COUNT];
    ferry_entry entries[COUNT];
    for (int i = 0; i < COUNT; i++) {
        originals[i] = create(i == 1 ? FERRY_PLACE_PAGEABLE : FERRY_PLACE_DEVICE, FERRY_BF16,
                              200000 * (i + 1), WEIGHTS, 0);
        entries[i] = originals[i]->entry;
    }
    ferry_stash *stash = offload(entries, COUNT, 0);
    for (size_t first = 0; first <= COUNT; first++) {
        for (size_t count = 0; first + count <= COUNT; count++) {
            const ferry_restore_options options = {sizeof(options), .first = first};
            ferry_tensor *tensors[COUNT];
            OK(ferry_restore_new(stash, device, count, &options, tensors, &error));
            for (size_t i = 0; i < count; i++) {
                expect_bytes(ferry_tensor_view(tensors[i])->data, originals[first + i]->b.model,
                             entries[first + i].bytes);
                ferry_tensor_release(tensors[i]);
            }
        }
    }
    ferry_stash_release(stash);
    for (int i = 0; i < COUNT; i++)
        destroy(originals[i]);
}

TEST(a_file_may_be_closed_while_it_is_offloaded)
{
    specimen *s = create(FERRY_PLACE_FILE, FERRY_BF16, 900000, WEIGHTS, 0);
    ferry_entry entry = s->entry;
    const ferry_offload_options options = {sizeof(options), .pin_for = device};
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_file_open(ferry_file_path(s->b.file), NULL, &entry.view.file, &error));
    OK(ferry_offload_async(&entry, 1, &options, &stash, &ticket, &error));
    ferry_file_close(entry.view.file);
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    OK(ferry_restore_new(stash, device, 1, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, s->b.model, entry.bytes);
    ferry_tensor_release(tensor);
    ferry_ticket_release(ticket);
    ferry_stash_release(stash);
    destroy(s);
}

SUITE(offload, CASE(a_file_may_be_closed_while_it_is_offloaded),
      CASE(any_range_of_a_stash_can_be_restored), CASE(every_pattern_of_16_bits_comes_back),
      CASE(weights_shrink_and_noise_does_not_grow), CASE(ragged_lengths_and_the_worst_blocks),
      CASE(many_tensors_from_and_to_anywhere), CASE(a_file_passes_through_a_window),
      CASE(progress_is_reported_after_each_part_and_can_cancel),
      CASE(offloading_follows_the_stream), CASE(restoring_is_work_on_the_stream_in_any_workspace),
      CASE(a_long_crossing_keeps_its_order_as_it_changes_streams),
      CASE(a_change_of_streams_does_not_overtake_the_callers), CASE(bad_requests_are_refused))
