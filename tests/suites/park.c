/* Parkings. */
#include <sys/mman.h>

#include "base/machine.h"
#include "kernels/hash.h"
#include "park/parking.h"
#include "support/child.h"
#include "support/failure.h"
#include "support/files.h"
#include "support/parking.h"
#include "support/strict.h"

enum {
    MOST = 1500,
    SMALL_WORKSPACE = 4 << 20, /* which makes each segment a batch */
};

/* Buffers, and a parking for them. */
typedef struct lot {
    ferry_parking *parking;
    size_t count;
    buffer memory[MOST];
    ferry_buffer buffers[MOST];
    void *destinations[MOST];
} lot;

static lot *lot_create(void)
{
    lot *l = calloc(1, sizeof(*l));
    OK(ferry_parking_create(&l->parking, &error));
    return l;
}

/* The buffer starts `skew` bytes into its memory. */
static void add(lot *l, ferry_place place, size_t bytes, ferry_dtype dtype, size_t skew)
{
    buffer *b = &l->memory[l->count];
    *b = packable_buffer(place, skew + bytes + 16, dtype);
    l->destinations[l->count] = b->memory + skew;
    l->buffers[l->count++] =
        (ferry_buffer){.data = b->memory + skew, .bytes = bytes, .dtype = dtype};
}

static lot *lot_of_weights(size_t count, size_t bytes)
{
    lot *l = lot_create();
    while (l->count < count)
        add(l, FERRY_PLACE_DEVICE, bytes, FERRY_BF16, 0);
    return l;
}

static void lot_destroy(lot *l)
{
    ferry_parking_destroy(l->parking);
    for (size_t i = 0; i < l->count; i++)
        buffer_destroy(&l->memory[i]);
    free(l);
}

static ferry_park_stats stats_of(const lot *l)
{
    ferry_park_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_parking_get_stats(l->parking, &stats, &error));
    return stats;
}

static ferry_status park(const lot *l, unsigned flags, uint64_t workspace_bytes)
{
    const ferry_park_options options = {
        .struct_size = sizeof(options), .flags = flags, .workspace_bytes = workspace_bytes};
    return ferry_park(l->parking, l->buffers, l->count, &options, &error);
}

static ferry_status resume(const lot *l, uint64_t workspace_bytes)
{
    const ferry_resume_options options = {.struct_size = sizeof(options),
                                          .workspace_bytes = workspace_bytes};
    return ferry_resume(l->parking, l->destinations, l->count, &options, &error);
}

/* Overwrites the buffers but not their models, as another user of the memory would. */
static void spoil(const lot *l)
{
    for (size_t i = 0; i < l->count; i++) {
        void *zeros = calloc(1, l->buffers[i].bytes + 1);
        rig->copy(l->buffers[i].data, zeros, l->buffers[i].bytes);
        free(zeros);
    }
}

static void check(const lot *l)
{
    for (size_t i = 0; i < l->count; i++)
        buffer_check(&l->memory[i]);
}

static void there_and_back(const lot *l, unsigned flags, uint64_t workspace_bytes)
{
    OK(park(l, flags, workspace_bytes));
    spoil(l);
    OK(resume(l, workspace_bytes));
    check(l);
}

static void flip(buffer *b, size_t at, unsigned bits)
{
    b->model[at] ^= (unsigned char)bits;
    rig->copy(b->memory + at, b->model + at, 1);
}

/* ---- There and back ---- */

TEST(buffers_of_every_kind_come_back)
{
    static const ferry_dtype dtypes[] = {FERRY_BF16, FERRY_F16, FERRY_F32, FERRY_I64};
    static const size_t sizes[] = {0, 1, 4, 255, 8192, 8196, MIB - 4, MIB, 2 * MIB + 12};
    use_small_staging();
    lot *l = lot_create();
    for (size_t i = 0; i < 4 * FERRY_COUNT_OF(sizes); i++)
        add(l, i % 5 == 4 ? (ferry_place)random_below(2) : FERRY_PLACE_DEVICE, sizes[i / 4],
            dtypes[i % 4], random_below(3) == 0 ? random_below(9) : 0);
    there_and_back(l, 0, SMALL_WORKSPACE);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    there_and_back(l, FERRY_PARK_KEEP, 7 * MIB);
    assert_int_equal(stats_of(l).copied_bytes, 0);
    lot_destroy(l);
}

TEST(more_buffers_than_a_batch_holds_come_back)
{
    lot *l = lot_create();
    while (l->count < MOST)
        add(l, FERRY_PLACE_DEVICE, 2 * random_below(500), l->count % 7 ? FERRY_BF16 : FERRY_U8, 0);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    lot_destroy(l);
}

TEST(weights_shrink_and_noise_does_not_grow)
{
    lot *l = lot_of_weights(2, 4 * MIB);
    there_and_back(l, 0, 0);
    ferry_park_stats stats = stats_of(l);
    assert_int_equal(stats.unpacked_bytes, 8 * MIB);
    assert_in_range(stats.packed_bytes, 8 * MIB * 11 / 16, 8 * MIB * 72 / 100);
    assert_int_equal(stats.copied_bytes, stats.packed_bytes);
    assert_int_equal(stats.host_bytes, 6 * MIB);
    assert_int_equal(pool_stats().used_bytes, 0);

    buffer_destroy(&l->memory[--l->count]);
    buffer_destroy(&l->memory[0]);
    l->memory[0] = buffer_create(FERRY_PLACE_DEVICE, 2 * MIB);
    l->destinations[0] = l->memory[0].memory;
    l->buffers[0] =
        (ferry_buffer){.data = l->memory[0].memory, .bytes = 2 * MIB, .dtype = FERRY_BF16};
    there_and_back(l, 0, 0);
    stats = stats_of(l);
    assert_int_equal(stats.packed_bytes, 2 * MIB);
    assert_int_equal(stats.host_bytes, 2 * MIB);
    lot_destroy(l);
}

TEST(buffers_on_several_gpus_come_back)
{
    skip_unless(rig == &strict_rig);
    lot *l = lot_of_weights(6, MIB + 600);
    for (size_t i = 0; i < l->count; i++) {
        buffer *b = &l->memory[i];
        rig->free(b->memory);
        strict_lock();
        l->buffers[i].data = l->destinations[i] = b->memory = strict_alloc((int)i % 3, b->bytes);
        strict_unlock();
        rig->copy(b->memory, b->model, b->bytes);
    }
    there_and_back(l, FERRY_PARK_KEEP, 0);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    /* The last GPU has no kernels, so it neither packs nor hashes. */
    assert_int_equal(stats_of(l).copied_bytes, 2 * (MIB + ferry_pad(600)));
    lot_destroy(l);
}

TEST(host_memory_follows_the_stream)
{
    skip_unless(rig->is_gpu);
    lot *l = lot_create();
    add(l, FERRY_PLACE_PINNED, 5000, FERRY_U8, 0);
    buffer source = buffer_create(FERRY_PLACE_DEVICE, 5000);
    memcpy(l->memory[0].model, source.model, source.bytes);
    stall_briefly(NULL);
    rig->queue_copy(NULL, l->memory[0].memory, source.memory, source.bytes);
    OK(park(l, 0, 0));
    end_of_stall();
    rig->stream_sync(NULL);
    spoil(l);
    OK(resume(l, 0));
    buffer_destroy(&source);
    lot_destroy(l);
}

/* ---- Telling what has changed ---- */

TEST(only_what_has_changed_is_copied_again)
{
    lot *l = lot_of_weights(3, 2 * MIB + 1002);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    const ferry_park_stats first = stats_of(l);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    assert_int_equal(stats_of(l).copied_bytes, 0);
    assert_int_equal(stats_of(l).host_bytes, first.host_bytes);

    const size_t places[] = {0, 7, 8, MIB - 1, MIB, 2 * MIB + 999, 2 * MIB + 1001};
    for (size_t i = 0; i < FERRY_COUNT_OF(places); i++) {
        flip(&l->memory[i % 3], places[i], 1U << random_below(8));
        there_and_back(l, FERRY_PARK_KEEP, 0);
        assert_in_range(stats_of(l).copied_bytes, 1, places[i] < 2 * MIB ? MIB : 1008);
    }

    /* It is the content that counts, and not the order. */
    const ferry_buffer moved = l->buffers[0];
    l->destinations[0] = (l->buffers[0] = l->buffers[2]).data;
    l->destinations[2] = (l->buffers[2] = moved).data;
    there_and_back(l, 0, 0);
    assert_int_equal(stats_of(l).copied_bytes, 0);
    lot_destroy(l);
}

/* Sums and XORs, even weighted by position, miss some of these. */
TEST(changes_that_keep_a_checksum_are_noticed)
{
    lot *l = lot_of_weights(1, 64 * KIB);
    buffer *b = &l->memory[0];
    there_and_back(l, FERRY_PARK_KEEP, 0);
    for (size_t apart = 2; apart <= 32 * KIB; apart *= 2) {
        unsigned char kept[2];
        memcpy(kept, b->model, 2);
        memcpy(b->model, b->model + apart, 2);
        memcpy(b->model + apart, kept, 2);
        rig->copy(b->memory, b->model, b->bytes);
        there_and_back(l, FERRY_PARK_KEEP, 0);
        flip(b, 7, 0x80);
        flip(b, 7 + apart, 0x80);
        there_and_back(l, FERRY_PARK_KEEP, 0);
    }
    lot_destroy(l);
}

TEST(the_device_computes_the_hash_as_it_is_defined)
{
    static const size_t sizes[] = {1, 8, 15, 16, 16 * KIB + 24, MIB - 3, MIB};
    lot *l = lot_create();
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(sizes); i++)
        add(l, FERRY_PLACE_DEVICE, sizes[i / 2], FERRY_U8, i % 2 * 5);
    OK(park(l, FERRY_PARK_KEEP, 0));
    const uint32_t *key = (const uint32_t *)l->parking->key;
    for (size_t i = 0; i < l->count; i++) {
        uint32_t *words = calloc(MIB / 4, sizeof(*words));
        memcpy(words, l->memory[i].model + i % 2 * 5, sizes[i / 2]);
        for (size_t pass = 0; pass < FERRY_HASH_PASSES; pass++) {
            uint64_t sum = 0;
            for (size_t at = 0; 4 * at < sizes[i / 2]; at += 2)
                sum += (uint64_t)(words[at] + key[at + 2 * pass]) *
                       (words[at + 1] + key[at + 1 + 2 * pass]);
            assert_int_equal(l->parking->list.segments[i].digest.sums[pass], sum);
        }
        free(words);
    }

    lot *other = lot_create();
    OK(park(other, FERRY_PARK_KEEP, 0));
    assert_memory_not_equal(other->parking->key + MIB / 8, key + MIB / 4, 32);
    lot_destroy(other);
    lot_destroy(l);
}

TEST(segments_that_grow_and_shrink_reuse_the_host_memory)
{
    lot *l = lot_of_weights(24, 300 * KIB);
    for (int round = 0; round < 25; round++) {
        for (size_t changes = random_below(l->count); changes > 0; changes--) {
            buffer *b = &l->memory[random_below(l->count)];
            const size_t noise = random_below(b->bytes);
            free(b->model);
            b->model = packable_bytes(b->bytes, FERRY_BF16);
            for (size_t at = 1; at < noise; at += 2)
                b->model[at] = b->model[at - 1];
            rig->copy(b->memory, b->model, b->bytes);
        }
        there_and_back(l, FERRY_PARK_KEEP, 0);
        assert_true(stats_of(l).host_bytes <= 2 * stats_of(l).unpacked_bytes);
    }
    lot_destroy(l);
}

TEST(no_segment_lies_across_two_mappings)
{
    ferry_host_pages pages = {0};
    uint64_t places[200];
    ferry_keyed claims[100];
    ferry_host_pages_begin(&pages, NULL, 0);
    for (size_t i = 0; i < 200; i++)
        OK(ferry_host_pages_take(&pages, 700001, -1, &places[i], &error));
    for (size_t i = 0; i < 100; i++)
        claims[i] = (ferry_keyed){.key = places[2 * i + 1], .index = 700001};
    ferry_host_pages_begin(&pages, claims, 100);
    for (size_t i = 0; i < 300; i++) {
        const size_t bytes = 1 + random_below(i < 100 ? 700001 : MIB);
        uint64_t place = 0;
        OK(ferry_host_pages_take(&pages, bytes, -1, &place, &error));
        assert_int_equal(place / (128 * MIB), (place + bytes - 1) / (128 * MIB));
        for (size_t c = 0; c < 100; c++)
            assert_true(place + bytes <= claims[c].key || place >= claims[c].key + 700001);
    }
    ferry_host_pages_free(&pages, false);
}

/* ---- Providing destinations ---- */

typedef struct provider {
    const lot *l;
    void *made[MOST];
    size_t left_out;
} provider;

static ferry_status provide(void *context, size_t first, size_t count, void **destinations,
                            ferry_error *err)
{
    provider *p = context;
    for (size_t i = first; i < first + count; i++) {
        if (p->made[i] == NULL && i != p->left_out &&
            (p->made[i] = rig->alloc(p->l->buffers[i].bytes)) == NULL)
            return ferry_fail(err, FERRY_E_NOMEM, "the provider is out of memory");
        destinations[i - first] = p->made[i];
    }
    return FERRY_OK;
}

static ferry_status resume_into_new(const lot *l, size_t left_out)
{
    provider p = {.l = l, .left_out = left_out};
    const ferry_resume_options options = {
        .struct_size = sizeof(options), .provide = provide, .provide_context = &p};
    const ferry_status status = ferry_resume(l->parking, NULL, l->count, &options, &error);
    for (size_t i = 0; i < l->count; i++) {
        if (status == FERRY_OK && i != left_out)
            expect_bytes(p.made[i], l->memory[i].model, l->buffers[i].bytes);
        if (p.made[i] != NULL)
            rig->free(p.made[i]);
    }
    return status;
}

TEST(destinations_can_be_provided_or_left_out)
{
    lot *l = lot_of_weights(9, MIB + 2);
    OK(park(l, 0, 0));
    OK(resume_into_new(l, 4));
    OK(resume_into_new(l, 8));
    lot_destroy(l);
}

/* ---- Running out ---- */

TEST(a_full_gpu_parks_with_what_room_it_has)
{
    skip_unless(rig == &strict_rig);
    lot *l = lot_of_weights(4, 4 * MIB);
    strict_set_capacity(strict_used_bytes() + 5 * MIB);
    there_and_back(l, FERRY_PARK_KEEP, 0);
    assert_true(stats_of(l).packed_bytes < 12 * MIB);

    strict_set_capacity(strict_used_bytes());
    FAILS(resume(l, 0), FERRY_E_NOMEM, "out of memory");
    there_and_back(l, FERRY_PARK_KEEP, 0);
    assert_int_equal(stats_of(l).copied_bytes, 16 * MIB);
    strict_set_capacity(0);
    lot_destroy(l);
}

TEST(a_resume_gives_up_its_workspace_for_the_last_destinations)
{
    skip_unless(rig == &strict_rig);
    lot *l = lot_of_weights(8, 2 * MIB);
    OK(park(l, 0, 0));
    strict_set_capacity(strict_used_bytes() + 15 * MIB);
    FAILS(resume_into_new(l, MOST), FERRY_E_NOMEM, "out of memory");
    strict_set_capacity(strict_used_bytes() + 16 * MIB + SMALL_WORKSPACE);
    OK(resume_into_new(l, MOST));
    strict_set_capacity(0);
    lot_destroy(l);
}

TEST(a_host_that_lacks_the_memory_says_so_before_it_is_taken)
{
    lot *l = lot_of_weights(2, 4 * MIB);
    OK(ferry_warm_up(device, &error));
    ferry_machine_set_root(".");
    write_under("proc/meminfo", "MemAvailable: 68000 kB\n");
    FAILS(park(l, 0, 0), FERRY_E_NOMEM, "out of host memory");
    assert_int_equal(stats_of(l).host_bytes, 0);
    check(l);
    ferry_machine_set_root("");
    there_and_back(l, 0, 0);

    /* The memory that it has is enough for the same again. */
    ferry_machine_set_root(".");
    there_and_back(l, 0, 0);
    ferry_machine_set_root("");
    lot_destroy(l);
}

static lot *failing;

/* The park replaces one segment of the last run's, and keeps the others. */
static ferry_status park_and_resume(void)
{
    flip(&failing->memory[0], 100, 1);
    FERRY_TRY(park(failing, FERRY_PARK_KEEP, 0));
    spoil(failing);
    const ferry_status status = resume(failing, 0);
    const ferry_error failure = error;
    stop_failing();
    if (status != FERRY_OK)
        OK(resume(failing, 0));
    check(failing);
    error = failure;
    return status;
}

TEST(nothing_is_lost_whichever_call_fails)
{
    failing = lot_of_weights(1, 9000);
    add(failing, FERRY_PLACE_DEVICE, 3000, FERRY_I32, 0);
    add(failing, FERRY_PLACE_PAGEABLE, 9000, FERRY_F32, 0);
    fail_each_call(park_and_resume);
    lot_destroy(failing);
}

/* ---- Refusals ---- */

TEST(bad_arguments_change_nothing)
{
    lot *l = lot_of_weights(2, 8192);
    OK(park(l, 0, 0));
    FAILS(park(l, FERRY_PARK_DISCARD, 0), FERRY_E_INVALID, "unknown flag");
    FAILS(park(l, 0, MIB), FERRY_E_INVALID, "workspace_bytes");
    FAILS(ferry_park(l->parking, &(ferry_buffer){.bytes = 4}, 1, NULL, &error), FERRY_E_INVALID,
          "");
    FAILS(ferry_park(l->parking, &(ferry_buffer){.reserved = 1}, 1, NULL, &error), FERRY_E_INVALID,
          "reserved");
    const ferry_park_options unordered = {sizeof(unordered), .stream = FERRY_STREAM_NONE};
    FAILS(ferry_park(l->parking, l->buffers, 2, &unordered, &error), FERRY_E_INVALID, "a stream");

    unsigned char *first = l->memory[0].memory;
    FAILS(ferry_resume(l->parking, l->destinations, 1, NULL, &error), FERRY_E_INVALID,
          "2 buffers are parked, but the count given is 1");
    FAILS(ferry_resume(l->parking, NULL, 2, NULL, &error), FERRY_E_INVALID, "either");
    FAILS(ferry_resume(l->parking, (void *[]){first, first + 2}, 2, NULL, &error), FERRY_E_INVALID,
          "overlaps");
    FAILS(ferry_resume(l->parking, (void *[]){NULL, first + 1}, 2, NULL, &error), FERRY_E_INVALID,
          "buffer 1 must be aligned to 2 bytes");
    if (rig->is_gpu) {
        FAILS(ferry_resume(l->parking, (void *[]){l->memory[0].model, NULL}, 2, NULL, &error),
              FERRY_E_INVALID, "cannot go to cpu");
        FAILS(ferry_park(l->parking, &(ferry_buffer){.data = first, .bytes = 1024 * MIB}, 1, NULL,
                         &error),
              FERRY_E_INVALID, "past the end");
    }
    check(l);
    spoil(l);
    OK(resume(l, 0));
    lot_destroy(l);
}

static bool refuse_while_busy(void *parking, uint64_t done, uint64_t total)
{
    if (done < total)
        FAILS(ferry_park(parking, NULL, 0, NULL, &error), FERRY_E_BUSY, "another call");
    return false;
}

TEST(a_call_can_be_cancelled_and_shuts_out_others)
{
    skip_unless(rig->is_gpu); /* the host's batches are larger than a test should be */
    lot *l = lot_of_weights(1, 3 * MIB);
    const ferry_park_options out = {sizeof(out), .progress = refuse_while_busy,
                                    .progress_context = l->parking};
    FAILS(ferry_park(l->parking, l->buffers, 1, &out, &error), FERRY_E_CANCELLED, "cancelled");
    assert_int_equal(stats_of(l).unpacked_bytes + stats_of(l).host_bytes, 0);
    OK(park(l, 0, 0));
    spoil(l);
    const ferry_resume_options in = {sizeof(in), .progress = refuse_while_busy,
                                     .progress_context = l->parking};
    FAILS(ferry_resume(l->parking, l->destinations, 1, &in, &error), FERRY_E_CANCELLED,
          "cancelled");
    OK(resume(l, 0));
    lot_destroy(l);
}

TEST(a_forked_child_gets_an_error_and_none_of_the_memory)
{
    skip_unless(!UNDER_SANITIZER);
    lot *l = lot_of_weights(1, 9000);
    OK(park(l, FERRY_PARK_KEEP, 0));
    void *page = l->parking->pages.mappings[0].memory;
    if (is_child()) {
        REQUIRE(mincore(page, 1, &(unsigned char){0}) != 0);
        REQUIRE(resume(l, 0) == FERRY_E_UNAVAILABLE && strstr(error.message, "forked") != NULL);
        REQUIRE(park(l, 0, 0) == FERRY_E_UNAVAILABLE);
        ferry_parking_destroy(l->parking);

        /* A new one works on the CPU. */
        l->buffers[0].data = l->memory[0].model;
        l->destinations[0] = malloc(9000);
        REQUIRE(ferry_parking_create(&l->parking, &error) == FERRY_OK);
        REQUIRE(park(l, 0, 0) == FERRY_OK && resume(l, 0) == FERRY_OK);
        REQUIRE(memcmp(l->destinations[0], l->memory[0].model, 9000) == 0);
        _exit(0);
    }
    spoil(l);
    OK(resume(l, 0));
    lot_destroy(l);
}

SUITE(park, CASE(buffers_of_every_kind_come_back), CASE(more_buffers_than_a_batch_holds_come_back),
      CASE(weights_shrink_and_noise_does_not_grow), CASE(buffers_on_several_gpus_come_back),
      CASE(host_memory_follows_the_stream), CASE(only_what_has_changed_is_copied_again),
      CASE(changes_that_keep_a_checksum_are_noticed),
      CASE(the_device_computes_the_hash_as_it_is_defined),
      CASE(segments_that_grow_and_shrink_reuse_the_host_memory),
      CASE(no_segment_lies_across_two_mappings), CASE(destinations_can_be_provided_or_left_out),
      CASE(a_full_gpu_parks_with_what_room_it_has),
      CASE(a_resume_gives_up_its_workspace_for_the_last_destinations),
      CASE(a_host_that_lacks_the_memory_says_so_before_it_is_taken),
      CASE(nothing_is_lost_whichever_call_fails), CASE(bad_arguments_change_nothing),
      CASE(a_call_can_be_cancelled_and_shuts_out_others),
      CASE(a_forked_child_gets_an_error_and_none_of_the_memory))
