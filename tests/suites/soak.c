/*
 * Mixed operations from many threads, in rounds. FERRY_SOAK_SECONDS makes it go on for that long,
 * and check that memory stays flat. FERRY_SOAK_SEED chooses other operations.
 */
#include <dirent.h>
#include <malloc.h>
#include <sched.h>

#include "base/clock.h"
#include "base/pages.h"
#include "soak/worker.h"

enum {
    WORKERS = 16,
    QUARTERS = 4,
};

static int steps_in_round;

static void *run_round(void *context)
{
    worker *w = context;
    ferry_status status = FERRY_OK;
    for (int step = 0; step < steps_in_round && status == FERRY_OK; step++)
        status = worker_step(w);
    w->error.status = status;
    return NULL;
}

typedef enum gauge {
    HEAP,
    RESIDENT,
    PINNED,
    SCRATCH,
    DESCRIPTORS,
    THREADS,
    GAUGES
} gauge;

static const struct {
    const char *name;
    uint64_t slack; /* for caches that are still filling, and for threads that are still ending */
} gauges[GAUGES] = {
    {"heap bytes", 256 * KIB},   {"resident bytes", 64 * MIB}, {"pinned bytes in use", 0},
    {"scratch bytes in use", 0}, {"descriptors", 0},           {"threads", 1},
};

static uint64_t count_entries(const char *path)
{
    uint64_t count = 0;
    DIR *listing = opendir(path);
    while (readdir(listing) != NULL)
        count++;
    closedir(listing);
    return count - 2;
}

static uint64_t resident_bytes(void)
{
    char line[128] = "";
    FILE *in = fopen("/proc/self/statm", "r");
    assert_non_null(fgets(line, sizeof(line), in));
    fclose(in);
    return strtoull(strchr(line, ' '), NULL, 10) * ferry_page_size();
}

/* The least between any two rounds, since a leak raises that too, and work winding down does not.
 */
static void read_gauges(uint64_t least[GAUGES])
{
    const struct mallinfo2 heap = mallinfo2();
    ferry_scratch_stats scratch = {.struct_size = sizeof(scratch)};
    OK(ferry_scratch_get_stats(device, &scratch, &error));
    const uint64_t now[GAUGES] = {
        heap.uordblks + heap.hblkhd,    resident_bytes(),
        pool_stats().used_bytes,        scratch.used_bytes,
        count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
    };
    for (int g = 0; g < GAUGES; g++)
        least[g] = ferry_min(least[g], now[g]);
}

/* The first quarter is for warming up. */
static void expect_flat(uint64_t least[QUARTERS][GAUGES])
{
    for (int g = 0; g < GAUGES; g++) {
        print_message("%-21s", gauges[g].name);
        for (int quarter = 0; quarter < QUARTERS; quarter++)
            print_message(" %11" PRIu64, least[quarter][g]);
        print_message("\n");
    }
    for (int g = 0; g < GAUGES; g++)
        assert_in_range(least[QUARTERS - 1][g], 0, least[1][g] + gauges[g].slack);
}

static uint64_t setting(const char *name)
{
    const char *text = getenv(name);
    return text != NULL ? strtoull(text, NULL, 10) : 0;
}

static void play_round(worker *workers, int count)
{
    for (worker *w = workers; w < workers + count; w++)
        assert_int_equal(pthread_create(&w->thread, NULL, run_round, w), 0);
    for (worker *w = workers; w < workers + count; w++)
        pthread_join(w->thread, NULL);
    for (const worker *w = workers; w < workers + count; w++) {
        if (w->error.status != FERRY_OK)
            fail_msg("%s", w->error.message);
    }
}

static void soak(int count, uint64_t seconds)
{
    static worker workers[WORKERS];
    static float numbers[2 * SOAK_VALUES];
    for (size_t i = 0; i < FERRY_COUNT_OF(numbers); i++)
        numbers[i] = ((float)random_below(255) - 127) / 16;
    for (int i = 0; i < count; i++)
        worker_open(&workers[i], i, (unsigned)setting("FERRY_SOAK_SEED") * WORKERS + (unsigned)i,
                    numbers);

    steps_in_round = UNDER_TSAN ? 15 : 50;
    uint64_t least[QUARTERS][GAUGES];
    memset(least, 0xff, sizeof(least));
    uint64_t rounds = 0;
    for (int quarter = 0; quarter < (seconds > 0 ? QUARTERS : 1); quarter++) {
        const uint64_t until = ferry_deadline(seconds * FERRY_SECOND / QUARTERS);
        do {
            play_round(workers, count);
            read_gauges(least[quarter]);
            rounds++;
        } while (ferry_now_ns() < until);
    }
    uint64_t checked = 0;
    for (int i = 0; i < count; i++) {
        checked += workers[i].bytes_checked;
        worker_close(&workers[i]);
    }
    print_message("%" PRIu64 " operations, %.2f GB checked\n",
                  rounds * (uint64_t)(count * steps_in_round), (double)checked / 1e9);
    if (seconds > 0 && !UNDER_SANITIZER) /* whose own heap is no measure */
        expect_flat(least);
}

TEST(sixteen_threads)
{
    soak(WORKERS, setting("FERRY_SOAK_SECONDS"));
}

TEST(on_one_core)
{
    cpu_set_t before;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_getaffinity(0, sizeof(before), &before), 0);
    assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
    unsetenv("TENSORFERRY_THREADS");
    assert_int_equal(engine_stats().threads, 1);
    soak(3, 0);
    assert_int_equal(sched_setaffinity(0, sizeof(before), &before), 0);
}

SUITE(soak, CASE(sixteen_threads), CASE(on_one_core))
