/* Dense copies between all places. */
#include <sys/mman.h>

#include "support/buffer.h"
#include "support/files.h"

static void copy_pairs(const ferry_pair *pairs, size_t count, bool is_async)
{
    if (!is_async) {
        OK(ferry_copy_many(pairs, count, NULL, &error));
        return;
    }
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(pairs, count, NULL, &ticket, &error));
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
}

static void copy_between_all_places(const int64_t *sizes, size_t count)
{
    for (size_t i = 0; i < count * PLACES * PLACES; i++) {
        const int64_t *bytes = &sizes[i / PLACES / PLACES];
        buffer dst = buffer_create((ferry_place)(i % PLACES), (size_t)*bytes + 200);
        buffer src = buffer_create((ferry_place)(i / PLACES % PLACES), (size_t)*bytes + 200);
        for (int is_async = 0; is_async < 2; is_async++) {
            const ferry_pair pair =
                buffer_pair(&dst, random_below(200), &src, random_below(200), bytes);
            copy_pairs(&pair, 1, is_async);
            buffer_check(&dst);
        }
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
}

TEST(every_place_to_every_place_through_small_staging)
{
    use_small_staging();
    const int64_t sizes[] = {0, 1, 4097, 65537, 262144, 262145, 1048577, 5000003};
    copy_between_all_places(sizes, FERRY_COUNT_OF(sizes));
    assert_in_range(engine_stats().staging_bytes, 1, 4 * MIB);
}

TEST(every_place_to_every_place_at_default_settings)
{
    copy_between_all_places((int64_t[]){UNDER_TSAN ? 9000001 : 20000001}, 1);
    assert_in_range(engine_stats().staging_bytes, 1, 128 * MIB);
}

/* Pairs of random sizes between random places, in random order, as one transfer. */
static void copy_a_random_list(size_t count, uint64_t largest, bool is_async)
{
    const size_t room = count * (largest + 64);
    buffer dsts[PLACES];
    buffer srcs[PLACES];
    size_t filled[PLACES] = {0};
    for (int place = 0; place < PLACES; place++) {
        dsts[place] = buffer_create((ferry_place)place, room);
        srcs[place] = buffer_create((ferry_place)place, room);
    }
    ferry_pair *pairs = calloc(count, sizeof(*pairs));
    int64_t *sizes = calloc(count, sizeof(*sizes));
    for (size_t i = 0; i < count; i++) {
        const size_t to = random_below(PLACES);
        sizes[i] = (int64_t)random_below(1 + random_below(largest));
        filled[to] += random_below(2) * random_below(64);
        const size_t slot = random_below(i + 1);
        pairs[i] = pairs[slot];
        pairs[slot] = buffer_pair(&dsts[to], filled[to], &srcs[random_below(PLACES)],
                                  random_below(room - largest), &sizes[i]);
        filled[to] += (size_t)sizes[i];
    }
    copy_pairs(pairs, count, is_async);
    for (int place = 0; place < PLACES; place++) {
        buffer_destroy(&dsts[place]);
        buffer_destroy(&srcs[place]);
    }
    free(pairs);
    free(sizes);
}

TEST(lists_that_mix_all_places_and_sizes)
{
    for (int is_async = 0; is_async < 2; is_async++) {
        copy_a_random_list(5, 100000, is_async);
        copy_a_random_list(12, 700000, is_async);
        copy_a_random_list(300, 40000, is_async);
        copy_a_random_list(50000, 40, is_async);
        use_small_staging();
    }
}

/* Such allocations lie side by side on a GPU, where one DMA must still not span two. */
TEST(scatter_into_and_gather_from_separate_allocations)
{
    enum {
        COUNT = 3000,
        BYTES = 4096
    };
    static const int64_t bytes = BYTES;
    static void *parts[COUNT];
    static ferry_pair pairs[COUNT];
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)COUNT * BYTES);
    for (size_t i = 0; i < COUNT; i++)
        parts[i] = rig->alloc(BYTES);

    const size_t counts[] = {3, 9, COUNT};
    for (size_t trial = 0; trial < 3 * FERRY_COUNT_OF(counts); trial++) {
        const size_t count = counts[trial / 3];
        buffer back = buffer_create((ferry_place)(trial % 3), count * BYTES);
        for (size_t i = 0; i < count; i++)
            pairs[i] = (ferry_pair){.dst = {.data = parts[i], .shape = &bytes, .rank = 1},
                                    .src = buffer_view(&src, (count - 1 - i) * BYTES, &bytes)};
        OK(ferry_copy_many(pairs, count, NULL, &error));
        expect_bytes(parts[count - 1], src.model, BYTES);
        for (size_t i = 0; i < count; i++) {
            const ferry_view part = pairs[i].dst;
            pairs[i] = buffer_pair(&back, i * BYTES, &src, (count - 1 - i) * BYTES, &bytes);
            pairs[i].src = part;
        }
        OK(ferry_copy_many(pairs, count, NULL, &error));
        buffer_destroy(&back);
    }
    for (size_t i = 0; i < COUNT; i++)
        rig->free(parts[i]);
    buffer_destroy(&src);
}

TEST(between_gpus_with_and_without_peer_access)
{
    int gpus = 0;
    skip_unless(rig->is_gpu && ferry_gpu_count(&gpus, NULL) == FERRY_OK && gpus > 1);
    use_small_staging();
    enum {
        PARTS = 200,
        PART = 25001
    };
    static const int64_t whole = (int64_t)PARTS * PART;
    static const int64_t most_of_part = PART - 10;
    for (int index = 1; index < gpus; index++) {
        char name[32];
        snprintf(name, sizeof(name), "cuda:%d", index);
        ferry_device *other = NULL;
        ferry_tensor *there = NULL;
        OK(ferry_device_get(name, &other, &error));
        OK(ferry_tensor_create(other, FERRY_U8, 1, &whole, &there, &error));
        buffer here = buffer_create(FERRY_PLACE_DEVICE, (size_t)whole);
        const ferry_view all = buffer_view(&here, 0, &whole);

        const uint64_t staged = engine_stats().staged_bytes;
        OK(ferry_copy(ferry_tensor_view(there), &all, NULL, &error));
        expect_bytes(ferry_tensor_view(there)->data, here.model, here.bytes);
        if (rig == &strict_rig)
            assert_int_equal(engine_stats().staged_bytes - staged, index == 2 ? whole : 0);

        for (int place = 0; place < PLACES; place++) {
            buffer back = buffer_create((ferry_place)place, here.bytes);
            ferry_pair pairs[PARTS];
            for (size_t i = 0; i < PARTS; i++) {
                pairs[i] = buffer_pair(&back, i * PART + 3, &here, i * PART, &most_of_part);
                pairs[i].src.data = ferry_tensor_view(there)->data;
            }
            OK(ferry_copy_many(pairs, PARTS, NULL, &error));
            buffer_destroy(&back);
        }
        buffer_destroy(&here);
        ferry_tensor_release(there);
    }
}

/* Peer access covers only what cudaMalloc gave. */
TEST(between_gpus_to_and_from_pool_memory)
{
    ferry_device *other = NULL;
    skip_unless(rig->is_gpu && ferry_device_get("cuda:1", &other, NULL) == FERRY_OK);
    for (size_t bytes = 100; bytes < 20 * MIB; bytes *= 300) {
        buffer here = buffer_create(FERRY_PLACE_DEVICE, bytes);
        void *scratch[2] = {NULL, NULL};
        OK(ferry_scratch_alloc(other, bytes, NULL, &scratch[0], &error));
        OK(ferry_scratch_alloc(device, bytes, NULL, &scratch[1], &error));
        OK(ferry_copy_bytes(scratch[0], here.memory, bytes, NULL, &error));
        OK(ferry_copy_bytes(scratch[1], scratch[0], bytes, NULL, &error));
        expect_bytes(scratch[1], here.model, bytes);
        OK(ferry_scratch_free(other, scratch[0], NULL, &error));
        OK(ferry_scratch_free(device, scratch[1], NULL, &error));
        buffer_destroy(&here);
    }
    ferry_scratch_trim(other);
}

TEST(pointers_are_located)
{
    for (ferry_place place = FERRY_PLACE_PAGEABLE; place < FERRY_PLACE_FILE; place++) {
        buffer b = buffer_create(place, 1000);
        ferry_place found = FERRY_PLACE_FILE;
        ferry_device *owner = NULL;
        OK(ferry_locate(b.memory + 999, &found, &owner, &error));
        assert_int_equal(found, rig->is_gpu ? place : FERRY_PLACE_PAGEABLE);
        assert_ptr_equal(owner, place == FERRY_PLACE_DEVICE ? device : cpu);
        buffer_destroy(&b);
    }
}

TEST(nothing_to_copy_is_no_error)
{
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 64);
    OK(ferry_copy_bytes(NULL, NULL, 0, NULL, &error));
    OK(ferry_copy_bytes(b.memory, b.memory, 64, NULL, &error));
    copy_pairs(NULL, 0, false);
    copy_pairs(NULL, 0, true);
    buffer_destroy(&b);
}

TEST(a_file_grows_to_take_a_copy)
{
    static const int64_t bytes = 3000000;
    buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    buffer back = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    ferry_view stored = {.offset = 5, .shape = &bytes, .rank = 1};
    const ferry_file_options options = {.struct_size = sizeof(options),
                                        .flags = FERRY_FILE_WRITABLE};
    OK(ferry_file_open("new", &options, &stored.file, &error));
    const ferry_pair pair = buffer_pair(&back, 0, &src, 0, &bytes);
    OK(ferry_copy(&stored, &pair.src, NULL, &error));

    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&(ferry_pair){.dst = pair.dst, .src = stored}, 1, NULL, &ticket,
                             &error));
    ferry_file_close(stored.file); /* the transfer keeps it open */
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
    buffer_destroy(&src);
    buffer_destroy(&back);
}

TEST(a_tensor_past_two_gibibytes)
{
    skip_unless(!UNDER_TSAN && !UNDER_EMULATOR); /* TSan's shadow memory would be five times that */
    const size_t bytes = ((size_t)1 << 31) + 1;
    const size_t marks[] = {0, 12345, (size_t)1 << 30, bytes - 2, bytes - 1};
    unsigned char *host =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(host, bytes, MADV_HUGEPAGE);
    for (size_t i = 0; i < FERRY_COUNT_OF(marks); i++)
        host[marks[i]] = (unsigned char)(i + 1);
    ferry_tensor *tensor = NULL;
    OK(ferry_tensor_create(device, FERRY_U8, 1, (int64_t[]){(int64_t)bytes}, &tensor, &error));
    unsigned char *there = ferry_tensor_view(tensor)->data;

    OK(ferry_copy_bytes(there, host, bytes, NULL, &error));
    for (size_t i = 0; i < FERRY_COUNT_OF(marks); i++) {
        expect_bytes(there + marks[i], host + marks[i], 1);
        host[marks[i]] = 0;
    }
    OK(ferry_copy_bytes(host, there, bytes, NULL, &error));
    for (size_t i = 0; i < FERRY_COUNT_OF(marks); i++)
        assert_int_equal(host[marks[i]], i + 1);
    ferry_tensor_release(tensor);
    munmap(host, bytes);
}

SUITE(copy, CASE(every_place_to_every_place_through_small_staging),
      CASE(every_place_to_every_place_at_default_settings),
      CASE(lists_that_mix_all_places_and_sizes),
      CASE(scatter_into_and_gather_from_separate_allocations),
      CASE(between_gpus_with_and_without_peer_access), CASE(between_gpus_to_and_from_pool_memory),
      CASE(pointers_are_located), CASE(nothing_to_copy_is_no_error),
      CASE(a_file_grows_to_take_a_copy), CASE(a_tensor_past_two_gibibytes))
