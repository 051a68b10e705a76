/* Timing, and checking what was timed. */
#include "bench/suite.h"

#include <sched.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/random.h"

double bench_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void bench_die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("tensorferry: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1); // NOLINT(concurrency-mt-unsafe)
}

void bench_check(const bench *b, ferry_status status)
{
    if (status != FERRY_OK)
        bench_die("%s", b->error.message);
}

void *bench_malloc(size_t bytes)
{
    void *memory = malloc(bytes);
    if (memory == NULL)
        bench_die("out of memory: cannot allocate %zu bytes", bytes);
    return memory;
}

static const cpu_set_t *allowed_cores(void)
{
    static cpu_set_t allowed;
    if (CPU_COUNT(&allowed) == 0 && sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        bench_die("cannot tell which cores the process may use");
    return &allowed;
}

int bench_core_count(void)
{
    return CPU_COUNT(allowed_cores());
}

void bench_confine(bench *b, int cores)
{
    cpu_set_t chosen;
    CPU_ZERO(&chosen);
    for (size_t cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&chosen) < cores; cpu++) {
        if (CPU_ISSET(cpu, allowed_cores()))
            CPU_SET(cpu, &chosen);
    }
    if (sched_setaffinity(0, sizeof(chosen), &chosen) != 0)
        bench_die("cannot confine the process to %d cores", cores);
    bench_check(b, ferry_configure(NULL, &b->error));
}

static double time_once(const bench_entrant *entrant, bool is_rested)
{
    if (entrant->before != NULL)
        entrant->before(entrant->context);
    if (is_rested)
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    const double began = bench_now();
    entrant->run(entrant->context);
    const double seconds = bench_now() - began;
    if (entrant->after != NULL)
        entrant->after(entrant->context);
    return seconds;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double bench_quantile(double *values, size_t count, double share)
{
    qsort(values, count, sizeof(*values), compare_times);
    return values[(size_t)(share * (double)count)];
}

void bench_race(bench_entrant *entrants, size_t count, bench_schedule schedule)
{
    const size_t burst = (size_t)schedule.burst;
    const size_t samples = (size_t)schedule.rounds * burst;
    double *times = bench_malloc(count * samples * sizeof(*times));
    for (size_t taken = 0; taken < samples; taken += burst) {
        for (size_t e = 0; e < count; e++) {
            if (entrants[e].run != NULL && burst > 1)
                time_once(&entrants[e], false);
            for (size_t i = 0; i < burst; i++)
                times[e * samples + taken + i] =
                    entrants[e].run != NULL ? time_once(&entrants[e], schedule.is_rested) : 0;
        }
    }
    for (size_t e = 0; e < count; e++)
        entrants[e].seconds = bench_quantile(times + e * samples, samples, 0.5);
    free(times);
}

void bench_expect(const bench *b, const void *memory, const void *expected, size_t bytes)
{
    const size_t step = bytes < 16 * MIB ? bytes : 16 * MIB;
    char *seen = bench_malloc(step);
    for (size_t at = 0; at < bytes; at += step) {
        const size_t here = bytes - at < step ? bytes - at : step;
        bench_peer_copy(&(bench_copy){b->peer, seen, (const char *)memory + at, here});
        if (memcmp(seen, (const char *)expected + at, here) != 0)
            bench_die("wrong result: a copy of %zu bytes differs from its source", bytes);
    }
    free(seen);
}

void bench_peer_copy(void *copy)
{
    const bench_copy *c = copy;
    c->peer->copy(c->dst, c->src, c->bytes);
    c->peer->sync();
}

typedef struct link_copy {
    bench_copy copy;
    char *pinned;
    char *on_device;
} link_copy;

bench_entrant bench_link_open(const bench *b, size_t bytes, bool is_upload)
{
    if (!b->has_link)
        return (bench_entrant){0};
    link_copy *link = bench_malloc(sizeof(*link));
    link->pinned = b->peer->alloc_pinned(bytes);
    link->on_device = b->peer->alloc(bytes);
    bench_randomise(link->pinned, bytes, 0);
    link->copy = (bench_copy){b->peer, link->on_device, link->pinned, bytes};
    bench_peer_copy(&link->copy);
    if (!is_upload)
        link->copy = (bench_copy){b->peer, link->pinned, link->on_device, bytes};
    return (bench_entrant){.run = bench_peer_copy, .context = link};
}

void bench_link_close(const bench_entrant *link)
{
    link_copy *opened = link->context;
    if (opened == NULL)
        return;
    opened->copy.peer->free_pinned(opened->pinned);
    opened->copy.peer->free(opened->on_device);
    free(opened);
}
