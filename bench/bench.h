/* The benchmarks, as the command sees them. */
#ifndef BENCH_BENCH_H
#define BENCH_BENCH_H

#include <stdio.h>

#include <tensorferry/ferry.h>

typedef struct bench_request {
    ferry_device *device;
    const char *folder; /* for a temporary checkpoint */
    bool as_json;
    char **names; /* none for all */
    int name_count;
} bench_request;

bool bench_exists(const char *name);

void bench_list(FILE *out);

/* Prints the report. On a failure or a wrong result it says so and exits with 1. */
void bench_run(const bench_request *request);

#endif
