/* The pieces under the engine. */
#include <sys/stat.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/sort.h"
#include "base/thread_pool.h"
#include "kernels/copy.h"
#include "support/files.h"

TEST(sorting_is_right_and_stable)
{
    const size_t counts[] = {0, 1, 32, 33, 5000};
    const uint64_t masks[] = {UINT64_MAX, 0x7, 0xf000000000001000};
    for (size_t trial = 0; trial < FERRY_COUNT_OF(counts) * FERRY_COUNT_OF(masks); trial++) {
        const size_t count = counts[trial % FERRY_COUNT_OF(counts)];
        ferry_keyed *items = calloc(2 * count + 1, sizeof(*items));
        uint64_t checksum = 0;
        for (size_t i = 0; i < count; i++) {
            items[i] =
                (ferry_keyed){random_below(UINT64_MAX) & masks[trial / FERRY_COUNT_OF(counts)], i};
            checksum += items[i].key * (i + 1);
        }
        ferry_sort(items, items + count, count);
        for (size_t i = 0; i < count; i++) {
            checksum -= items[i].key * (items[i].index + 1);
            assert_true(i == 0 || items[i - 1].key < items[i].key ||
                        (items[i - 1].key == items[i].key && items[i - 1].index < items[i].index));
        }
        assert_int_equal(checksum, 0);
        free(items);
    }
}

TEST(every_instruction_set_copies_at_every_alignment)
{
    enum {
        BYTES = 8192
    };
    unsigned char *src = random_bytes(BYTES);
    for (int isa = 0; isa <= (int)ferry_isa_best(); isa++) {
        for (int trial = 0; trial < 2000; trial++) {
            unsigned char dst[BYTES] = {0};
            unsigned char expected[BYTES] = {0};
            const size_t to = random_below(128);
            const size_t from = random_below(128);
            const size_t bytes = random_below(BYTES - 128);
            memcpy(expected + to, src + from, bytes);
            ferry_host_copy((ferry_isa)isa, (ferry_store)(trial % FERRY_STORE_COUNT), dst + to,
                            src + from, bytes);
            ferry_copy_fence();
            assert_true(memcmp(dst, expected, BYTES) == 0);
        }
    }
    free(src);
}

TEST(messages_are_safe_to_print)
{
    ferry_error_set(&error, FERRY_E_IO, "a%sb", "\033[2J\n\xc2\x9b\xc3\xa9");
    assert_string_equal(error.message, "a\\x1b[2J\\x0a\\x9b\xc3\xa9"
                                       "b");
    ferry_error_set(&error, FERRY_E_IO, "%c%c%c\xe2\x82\xac", 0xe2, 0x80, 0xae);
    assert_string_equal(error.message, "\\u202e\xe2\x82\xac");
}

TEST(a_long_message_keeps_its_subject_and_its_cause)
{
    char path[5000] = "start";
    memset(path + 5, 'x', sizeof(path) - 6);
    FAILS(ferry_file_open(path, NULL, &(ferry_file *){NULL}, &error), FERRY_E_IO, "name too long");
    assert_non_null(strstr(error.message, "cannot open start"));
    REFUSES(path + 4000, FERRY_E_IO, "name too long");

    for (size_t at = 0; at + 2 < sizeof(path); at += 2)
        memcpy(path + at, "\xc3\xa9", 3);
    FAILS(ferry_file_open(path, NULL, &(ferry_file *){NULL}, &error), FERRY_E_IO, "\xc3\xa9: File");
}

TEST(cgroup_limits_of_any_ancestor_count)
{
    cpu_set_t allowed;
    ferry_allowed_cpus(&allowed);
    ferry_machine_set_root(".");
    write_under("proc/self/cgroup", "0::/pod/app\n");
    write_under("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
    assert_int_equal(ferry_usable_cpu_count(), CPU_COUNT(&allowed));
    write_under("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
    write_under("sys/fs/cgroup/memory.max", "1048576\n");
    assert_int_equal(ferry_usable_cpu_count(), 1);
    assert_int_equal(engine_stats().threads, 1);
    assert_int_equal(ferry_usable_memory_bytes(), MIB);

    write_under("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n3:memory:/job\n");
    write_under("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    write_under("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(ferry_usable_cpu_count(), CPU_COUNT(&allowed));
    write_under("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "20000\n");
    write_under("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "4096\n");
    assert_int_equal(ferry_usable_cpu_count(), 1);
    assert_int_equal(ferry_usable_memory_bytes(), 4096);
    ferry_machine_set_root("");
}

TEST(free_memory_is_the_least_that_the_machine_and_any_cgroup_have_left)
{
    ferry_machine_set_root(".");
    assert_int_equal(ferry_free_memory_bytes(), 0);
    write_under("proc/meminfo", "MemFree:  1 kB\nMemAvailable:    2048 kB\n");
    assert_int_equal(ferry_free_memory_bytes(), 2 * MIB);

    write_under("proc/self/cgroup", "0::/pod/app\n");
    write_under("sys/fs/cgroup/pod/memory.max", "9000\n");
    write_under("sys/fs/cgroup/pod/memory.current", "8000\n");
    write_under("sys/fs/cgroup/pod/memory.stat", "anon 7\ninactive_file 300\nactive_file 20\n");
    assert_int_equal(ferry_free_memory_bytes(), 1320);
    write_under("sys/fs/cgroup/pod/memory.current", "9999\n");
    assert_int_equal(ferry_free_memory_bytes(), 0);

    write_under("proc/self/cgroup", "3:memory:/job\n");
    write_under("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
    write_under("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4000\n");
    write_under("sys/fs/cgroup/memory/job/memory.stat", "cache 9\ntotal_inactive_file 50\n");
    assert_int_equal(ferry_free_memory_bytes(), 1050);
    ferry_machine_set_root("");
}

TEST(a_gpu_is_traced_to_its_node_and_cpus)
{
    ferry_machine_set_root(".");
    write_under("sys/bus/pci/devices/0000:3b:00.0/numa_node", "1\n");
    write_under("sys/bus/pci/devices/0000:01:00.0/numa_node", "-1\n");
    write_under("sys/devices/system/node/node1/cpulist", "2-4,9,20-21\n");
    assert_int_equal(ferry_pci_node("0000:3B:00.0"), 1);
    assert_int_equal(ferry_pci_node("0000:01:00.0"), -1);
    assert_int_equal(ferry_pci_node("0000:02:00.0"), -1);
    cpu_set_t cpus;
    assert_false(ferry_node_cpus(-1, &cpus));
    assert_true(ferry_node_cpus(1, &cpus));
    assert_int_equal(CPU_COUNT(&cpus), 6);
    assert_true(CPU_ISSET(4, &cpus) && CPU_ISSET(9, &cpus) && CPU_ISSET(21, &cpus));
    ferry_machine_set_root("");
}

static void count_visit(void *visits, size_t piece)
{
    ((unsigned char *)visits)[piece]++;
}

TEST(the_thread_pool_runs_each_piece_once_even_past_its_ring)
{
    enum {
        PIECES = 10000
    };
    use_small_staging();
    unsigned char *visits = calloc(PIECES, 1);
    for (int round = 1; round <= 3; round++) {
        ferry_threads_for_each(PIECES, count_visit, visits);
        for (size_t i = 0; i < PIECES; i++)
            assert_int_equal(visits[i], round);
    }
    free(visits);
}

TEST(options_may_be_zero_older_or_newer)
{
    OK(ferry_configure(&(ferry_config){0}, &error));
    FAILS(ferry_configure(&(ferry_config){.threads = 3}, &error), FERRY_E_INVALID,
          "set it to sizeof(ferry_config)");

    const ferry_config older = {
        .struct_size = 2 * sizeof(size_t), .threads = 3, .staging_bytes = 1};
    OK(ferry_configure(&older, &error));
    assert_int_equal(engine_stats().threads, 3);

    struct {
        ferry_config known;
        size_t unknown;
    } newer = {{.struct_size = sizeof(newer), .threads = 5}, 0};
    OK(ferry_configure(&newer.known, &error));
    assert_int_equal(engine_stats().threads, 5);
    newer.unknown = 1;
    FAILS(ferry_configure(&newer.known, &error), FERRY_E_UNSUPPORTED, "does not have");

    ferry_stats short_stats = {.struct_size = 2 * sizeof(size_t), .staging_bytes = 77};
    OK(ferry_get_stats(&short_stats, &error));
    assert_true(short_stats.threads == 5 && short_stats.staging_bytes == 77);
}

TEST(settings_are_checked)
{
    ferry_config config = {.struct_size = sizeof(config), .staging_bytes = MIB};
    FAILS(ferry_configure(&config, &error), FERRY_E_INVALID, "the least is 2097152");
    config = (ferry_config){.struct_size = sizeof(config), .threads = 257};
    FAILS(ferry_configure(&config, &error), FERRY_E_INVALID, "the most is 256");

    setenv("TENSORFERRY_THREADS", "7", 1);
    assert_int_equal(engine_stats().threads, 7);
    setenv("TENSORFERRY_THREADS", "many", 1);
    FAILS(ferry_warm_up(cpu, &error), FERRY_E_INVALID, "TENSORFERRY_THREADS is \"many\"");
    unsetenv("TENSORFERRY_THREADS");
}

SUITE(base, CASE(sorting_is_right_and_stable),
      CASE(every_instruction_set_copies_at_every_alignment), CASE(messages_are_safe_to_print),
      CASE(a_long_message_keeps_its_subject_and_its_cause),
      CASE(cgroup_limits_of_any_ancestor_count),
      CASE(free_memory_is_the_least_that_the_machine_and_any_cgroup_have_left),
      CASE(a_gpu_is_traced_to_its_node_and_cpus),
      CASE(the_thread_pool_runs_each_piece_once_even_past_its_ring),
      CASE(options_may_be_zero_older_or_newer), CASE(settings_are_checked))
