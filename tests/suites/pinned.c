/* The pinned pool, and registering the caller's memory. */
#include <sys/mman.h>

#include "base/pages.h"
#include "support/buffer.h"

static void *take(size_t bytes)
{
    void *memory = NULL;
    OK(ferry_pinned_alloc(device, bytes, &memory, &error));
    return memory;
}

static ferry_place place_of(const void *memory)
{
    ferry_place place = FERRY_PLACE_FILE;
    OK(ferry_locate(memory, &place, NULL, &error));
    return place;
}

static void set_cap(uint64_t bytes)
{
    OK(ferry_configure(
        &(ferry_config){.struct_size = sizeof(ferry_config), .pinned_cap_bytes = bytes}, &error));
}

TEST(sizes_are_exact_and_a_trim_gives_them_back)
{
    const size_t bytes = 129 * MIB + 512 * KIB;
    char *memory = take(bytes);
    memory[bytes - 1] = 1;
    assert_in_range(pool_stats().used_bytes, bytes, bytes + 2 * MIB);
    assert_int_equal(place_of(memory + bytes - 1),
                     rig->is_gpu ? FERRY_PLACE_PINNED : FERRY_PLACE_PAGEABLE);

    OK(ferry_pinned_free(memory, &error));
    assert_true(pool_stats().used_bytes == 0 && pool_stats().cached_bytes >= bytes &&
                pool_stats().peak_bytes >= bytes);
    ferry_pinned_trim(0);
    assert_int_equal(pool_stats().cached_bytes, 0);
    assert_int_equal(place_of(memory), FERRY_PLACE_PAGEABLE);
}

TEST(freed_memory_is_reused_only_where_it_fits_snugly)
{
    void *first = take(8 * MIB);
    OK(ferry_pinned_free(first, &error));
    const ferry_pinned_stats before = pool_stats();
    void *small = take(5 * MIB);
    assert_ptr_not_equal(small, first);
    assert_ptr_equal(take(8 * MIB - 1000), first);
    assert_int_equal(pool_stats().reuses - before.reuses, 1);
    assert_int_equal(pool_stats().allocations - before.allocations, 2);

    OK(ferry_pinned_free(first, &error));
    OK(ferry_pinned_free(small, &error));
    ferry_pinned_trim(7 * MIB);
    assert_int_equal(pool_stats().cached_bytes, 6 * MIB); /* the older one went */
}

TEST(the_cap_evicts_cached_memory_and_then_refuses)
{
    set_cap(10 * MIB);
    void *kept = take(4 * MIB);
    OK(ferry_pinned_free(take(2 * MIB), &error));
    void *more = NULL;
    FAILS(ferry_pinned_alloc(device, 8 * MIB, &more, &error), FERRY_E_NOMEM,
          "4194304 are in use, and its cap is 10485760");
    FAILS(ferry_pinned_alloc(device, SIZE_MAX, &more, &error), FERRY_E_NOMEM, "its cap");
    assert_int_equal(pool_stats().cached_bytes, 2 * MIB);
    more = take(6 * MIB);
    assert_int_equal(pool_stats().cached_bytes, 0);

    set_cap(5 * MIB);
    OK(ferry_pinned_free(more, &error));
    assert_int_equal(pool_stats().cached_bytes, 0);
    OK(ferry_pinned_free(kept, &error));
}

TEST(bad_frees_are_refused)
{
    char *memory = take(100);
    FAILS(ferry_pinned_free(memory + 1, &error), FERRY_E_INVALID, "not from the pinned pool");
    OK(ferry_pinned_free(memory, &error));
    FAILS(ferry_pinned_free(memory, &error), FERRY_E_INVALID, "freed before");
    assert_null(take(0));
    OK(ferry_pinned_free(NULL, &error));
}

TEST(registered_memory_skips_staging_but_only_inside_its_range)
{
    skip_unless(rig->is_gpu);
    buffer host = buffer_create(FERRY_PLACE_PAGEABLE, 4 * MIB);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 4 * MIB);
    unsigned char *middle = host.memory + 5001;
    OK(ferry_pinned_register(device, middle, 2 * MIB, &error));
    const struct {
        size_t offset;
        int64_t bytes;
        bool is_staged;
    } cases[] = {{5001, 2 << 20, false},
                 {5001, (2 << 20) + 1, true},
                 {0, 3 << 20, true},
                 {0, 9000, true},
                 {(2 << 20) + 5000, 100, true}};
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(cases); i++) {
        const size_t offset = cases[i / 2].offset;
        const int64_t *bytes = &cases[i / 2].bytes;
        const ferry_pair pair = i % 2 ? buffer_pair(&host, offset, &there, i, bytes)
                                      : buffer_pair(&there, i, &host, offset, bytes);
        const uint64_t staged = engine_stats().staged_bytes;
        OK(ferry_copy_many(&pair, 1, NULL, &error));
        assert_int_equal(engine_stats().staged_bytes > staged, cases[i / 2].is_staged);
    }

    FAILS(ferry_pinned_register(device, middle + 10, 10, &error), FERRY_E_INVALID,
          "pinned already");
    FAILS(ferry_pinned_register(device, host.memory, MIB, &error), FERRY_E_INVALID,
          "pinned already");
    FAILS(ferry_pinned_register(device, there.memory, 10, &error), FERRY_E_INVALID, "GPU memory");
    OK(ferry_pinned_unregister(device, middle, &error));
    FAILS(ferry_pinned_unregister(device, middle, &error), FERRY_E_INVALID, "not the start");
    buffer_destroy(&host);
    buffer_destroy(&there);
}

TEST(prefaulting_keeps_the_contents_and_stays_inside_its_range)
{
    const size_t page = ferry_page_size();
    char *mapped = mmap(NULL, 12 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(mapped, MAP_FAILED);
    char *base = mapped + -(uintptr_t)mapped % (2 * MIB);
    base[2 * MIB] = 7;
    ferry_host_prefault(NULL, 4 * MIB);
    ferry_host_prefault(base + 1, 2 * MIB);
    ferry_host_prefault(base + 1, 7 * MIB);

    unsigned char resident[3];
    char *const samples[] = {base, base + 5 * MIB, base + 7 * MIB};
    for (size_t i = 0; i < FERRY_COUNT_OF(samples); i++)
        assert_int_equal(mincore(samples[i], page, &resident[i]), 0);
    const char kept = base[2 * MIB];
    ferry_pages_populate(base, page); /* which needs Linux 5.14 */
    unsigned char can_populate = 0;
    assert_int_equal(mincore(base, page, &can_populate), 0);
    munmap(mapped, 12 * MIB);
    assert_int_equal(kept, 7);
    assert_false((resident[0] | resident[2]) & 1);
    skip_unless(can_populate & 1);
    assert_true(resident[1] & 1);
}

TEST(the_pools_memory_cannot_be_registered_or_unregistered)
{
    skip_unless(rig->is_gpu);
    void *memory = take(100);
    FAILS(ferry_pinned_unregister(device, memory, &error), FERRY_E_INVALID,
          "belongs to the pinned pool");
    assert_int_equal(place_of(memory), FERRY_PLACE_PINNED);
    OK(ferry_pinned_free(memory, &error));

    OK(ferry_pinned_alloc(cpu, 10000, &memory, &error));
    FAILS(ferry_pinned_register(device, (char *)memory + 5000, 10, &error), FERRY_E_INVALID,
          "belongs to the pinned pool");
    OK(ferry_pinned_free(memory, &error));
}

TEST(sizes_that_never_come_again_do_not_pile_up)
{
    skip_unless(rig == &cpu_rig);
    OK(ferry_configure(&(ferry_config){sizeof(ferry_config), 0, 0, 65536 * MIB}, &error));
    for (size_t bytes = 200 * MIB; bytes < 230 * MIB; bytes += 4 * MIB) {
        void *memory = NULL;
        OK(ferry_pinned_alloc(cpu, bytes, &memory, &error));
        OK(ferry_pinned_free(memory, &error));
    }
    assert_in_range(pool_stats().cached_bytes, 1000 * MIB, (1024 + 230) * MIB);
}

SUITE(pinned, CASE(sizes_that_never_come_again_do_not_pile_up),
      CASE(sizes_are_exact_and_a_trim_gives_them_back),
      CASE(freed_memory_is_reused_only_where_it_fits_snugly),
      CASE(the_cap_evicts_cached_memory_and_then_refuses), CASE(bad_frees_are_refused),
      CASE(registered_memory_skips_staging_but_only_inside_its_range),
      CASE(prefaulting_keeps_the_contents_and_stays_inside_its_range),
      CASE(the_pools_memory_cannot_be_registered_or_unregistered))
