/* What the engine costs when it is not copying. */
#include "bench/suite.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/random.h"

void bench_startup(bench *b)
{
    const double began = bench_now();
    bench_check(b, ferry_warm_up(b->device, &b->error));
    bench_report_amount(b, "start-up beyond the context", (bench_now() - began) * 1e3, "ms", 30);
}

enum {
    LINE_BYTES = 128
};

static char *read_line(char line[LINE_BYTES], const char *folder, const char *name)
{
    char path[128];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    FILE *in = fopen(path, "r");
    if (in == NULL || fgets(line, LINE_BYTES, in) == NULL)
        bench_die("cannot read %s", path);
    fclose(in);
    return line;
}

/* Of the engine's threads alone, since the CUDA driver has some of its own that tick. */
static double engine_cpu_seconds(void)
{
    double seconds = 0;
    glob_t threads;
    if (glob("/proc/self/task/*", 0, NULL, &threads) != 0) // NOLINT(concurrency-mt-unsafe)
        bench_die("cannot list the process's threads");
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[LINE_BYTES];
        if (strncmp(read_line(line, threads.gl_pathv[i], "comm"), "ferry-", strlen("ferry-")) == 0)
            seconds += strtod(read_line(line, threads.gl_pathv[i], "schedstat"), NULL) * 1e-9;
    }
    globfree(&threads);
    return seconds;
}

void bench_idle(bench *b)
{
    const size_t bytes = 256 * MIB;
    char *host = bench_malloc(bytes);
    char *device = b->peer->alloc(bytes);
    bench_randomise(host, bytes, 2);
    bench_check(b, ferry_copy_bytes(device, host, bytes, &b->options, &b->error));
    bench_check(b, ferry_copy_bytes(host, device, bytes, &b->options, &b->error));

    nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    const double before = engine_cpu_seconds();
    nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
    bench_report_amount(b, "CPU used in an idle second", (engine_cpu_seconds() - before) * 1e3,
                        "ms", 1);

    ferry_stats stats = {.struct_size = sizeof(stats)};
    bench_check(b, ferry_get_stats(&stats, &b->error));
    bench_report_amount(b, "staging memory", (double)stats.staging_bytes / MIB, "MiB", 128);
    b->peer->free(device);
    free(host);
}
