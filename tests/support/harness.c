#include "support/harness.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <unistd.h>

#include "base/isa.h"
#include "engine/gpu_streams.h"

const test_rig *rig;
ferry_device *device;
ferry_device *cpu;
ferry_error error;

static uint64_t random_state;
static char folder[PATH_MAX];
static int descriptors_before;

/* Only those of our own files, since the CUDA driver opens more as it goes. */
static int count_descriptors(void)
{
    int count = 0;
    DIR *listing = opendir("/proc/self/fd");
    for (const struct dirent *entry; (entry = readdir(listing)) != NULL;) {
        char target[PATH_MAX] = "";
        count += readlinkat(dirfd(listing), entry->d_name, target, sizeof(target) - 1) > 0 &&
                 strstr(target, "ferry-test-") != NULL;
    }
    closedir(listing);
    return count;
}

int set_up_test(void **state)
{
    (void)state;
    random_state = 1;
    ferry_isa_set_limit(FERRY_ISA_COUNT);
    /* Not /tmp, which is often in memory and has no cold files. */
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof(folder), "%s/ferry-test-XXXXXX", parent != NULL ? parent : "/var/tmp");
    if (getenv("FERRY_TEST_ALONE") == NULL) { /* see child.h */
        assert_non_null(mkdtemp(folder));
        assert_int_equal(chdir(folder), 0);
    }
    descriptors_before = count_descriptors();
    OK(ferry_device_get("cpu", &cpu, &error));
    OK(ferry_device_get(rig->is_gpu ? "cuda" : "cpu", &device, &error));
    return 0;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk)
{
    (void)facts;
    (void)kind;
    (void)walk;
    return remove(path);
}

int tear_down_test(void **state)
{
    (void)state;
    if (rig->resume != NULL)
        rig->resume();
    assert_int_equal(chdir("/"), 0);
    assert_int_equal(nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);

    OK(ferry_configure(NULL, &error));
    ferry_scratch_trim(device);
    ferry_dedicated_streams_close();
    ferry_pinned_trim(0);
    const ferry_pinned_stats pool = pool_stats();
    assert_int_equal(pool.used_bytes + pool.cached_bytes, 0);
    assert_int_equal(count_descriptors(), descriptors_before);
    const char *fault = rig->audit();
    if (fault != NULL)
        fail_msg("%s", fault);
    return 0;
}

void check_status(ferry_status got, ferry_status wanted, const char *words, const char *file,
                  int line)
{
    const bool is_right =
        got == wanted && (got == FERRY_OK || (error.status == got && strstr(error.message, words)));
    if (!is_right) {
        print_error("wanted %s \"%s\", got %s \"%s\"\n", ferry_status_name(wanted),
                    words != NULL ? words : "", ferry_status_name(got),
                    got != FERRY_OK ? error.message : "");
        _fail(file, line);
    }
}

void skip_unless(bool condition)
{
    if (!condition)
        skip();
}

static uint64_t next_random(void)
{
    uint64_t value = random_state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
    return value ^ value >> 29;
}

uint64_t random_below(uint64_t bound)
{
    return next_random() % bound;
}

unsigned char *random_bytes(size_t bytes)
{
    const size_t words = bytes / sizeof(uint64_t) + 1;
    uint64_t *memory = malloc(words * sizeof(*memory));
    for (size_t i = 0; i < words; i++)
        memory[i] = next_random();
    return (unsigned char *)memory;
}

void use_small_staging(void)
{
    const ferry_config config = {
        .struct_size = sizeof(config), .threads = 4, .staging_bytes = 4 * MIB};
    OK(ferry_configure(&config, &error));
}

ferry_stats engine_stats(void)
{
    ferry_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_get_stats(&stats, &error));
    return stats;
}

ferry_pinned_stats pool_stats(void)
{
    ferry_pinned_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_pinned_get_stats(&stats, &error));
    return stats;
}

ferry_copy_options on_stream(ferry_stream stream)
{
    return (ferry_copy_options){.struct_size = sizeof(ferry_copy_options), .stream = stream};
}
