/* What the benchmarks share. */
#ifndef BENCH_SUITE_H
#define BENCH_SUITE_H

#include "bench/bench.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* What a program would call without TensorFerry: the CUDA runtime, or on the CPU device libc. */
typedef struct bench_peer {
    const char *copy_name;
    void (*start)(int gpu);
    void *(*alloc)(size_t bytes);
    void (*free)(void *memory);
    void *(*alloc_pinned)(size_t bytes);
    void (*free_pinned)(void *memory);
    void (*fill)(void *memory, int value, size_t bytes);
    void (*copy)(void *dst, const void *src, size_t bytes);
    /* NULL where there is no such call. */
    void (*copy_batch)(void **dsts, void **srcs, size_t *sizes, size_t count);
    void (*sync)(void);
    ferry_stream (*stream)(void);
    /* GPUs only. The first is on a second stream, and `sync_both` waits for the two. */
    void (*copy_beside)(void *dst, const void *src, size_t bytes);
    void (*sync_both)(void);
    /* Adds the words of `data` to `*sum`, then keeps the whole GPU busy reading them. */
    void (*compute)(const void *data, size_t bytes, double seconds, uint64_t *sum);
} bench_peer;

extern const bench_peer bench_host_peer;
extern const bench_peer bench_cuda_peer;

typedef struct bench {
    const bench_request *request;
    const char *name; /* of the benchmark that is running */
    const bench_peer *peer;
    ferry_device *device;
    bool has_link;
    ferry_copy_options options; /* on the peer's stream */
    ferry_error error;
} bench;

/* ---- measure.c ---- */

/* One way of doing the work. Only `run` is timed; the other two may be NULL. */
typedef struct bench_entrant {
    void (*run)(void *context);
    void *context;
    void (*before)(void *context);
    void (*after)(void *context);
    double seconds; /* the median */
} bench_entrant;

typedef struct bench_schedule {
    int rounds;     /* the entrants take turns, so that drift hits them alike */
    int burst;      /* runs in each turn; if more than one, a warm-up run comes first */
    bool is_rested; /* sleep before each run until the engine's threads have gone to sleep too */
} bench_schedule;

/* Entrants with no `run` are left out. */
void bench_race(bench_entrant *entrants, size_t count, bench_schedule schedule);

double bench_now(void);

/* Restarts the library's threads on that many of the cores that the process began with. */
void bench_confine(bench *b, int cores);

int bench_core_count(void);

/* Sorts the values, and gives the one that `share` of them are below. */
double bench_quantile(double *values, size_t count, double share);

__attribute__((format(printf, 1, 2))) _Noreturn void bench_die(const char *format, ...);

void bench_check(const bench *b, ferry_status status);

void *bench_malloc(size_t bytes);

/* Dies unless the memory, wherever it lives, holds `expected`. It is read by the peer. */
void bench_expect(const bench *b, const void *memory, const void *expected, size_t bytes);

/* One copy by the peer, as an entrant's context. */
typedef struct bench_copy {
    const bench_peer *peer;
    char *dst;
    const char *src;
    size_t bytes;
} bench_copy;

void bench_peer_copy(void *copy);

/* The entrant that measures L. On the CPU device it does not run. */
bench_entrant bench_link_open(const bench *b, size_t bytes, bool is_upload);
void bench_link_close(const bench_entrant *link);

/* ---- report.c ---- */

typedef enum bench_metric {
    BENCH_OF_LINK,  /* our rate over L */
    BENCH_SPEEDUP,  /* our rate over the baseline's */
    BENCH_OVERHEAD, /* our time over 1.1 x the baseline's plus 2 us */
    BENCH_TIME,     /* our time over the baseline's */
} bench_metric;

typedef struct bench_row {
    const char *work;
    uint64_t bytes;
    double seconds;
    const char *baseline;
    double baseline_seconds;
    double link_seconds;
    bench_metric metric;
    double target; /* 0 if there is none */
} bench_row;

void bench_report_begin(const bench *b);
void bench_report_row(const bench *b, const bench_row *row);
/* A figure that is not a rate, and should not pass `limit` unless that is 0. */
void bench_report_amount(const bench *b, const char *work, double value, const char *unit,
                         double limit);
void bench_report_end(const bench *b);

/* ---- The benchmarks ---- */

void bench_startup(bench *b);
void bench_large(bench *b);
void bench_medium(bench *b);
void bench_pinned(bench *b);
void bench_sizes(bench *b);
void bench_cores(bench *b);
void bench_many(bench *b);
void bench_casts(bench *b);
void bench_strides(bench *b);
void bench_layouts(bench *b);
void bench_cached(bench *b);
void bench_selections(bench *b);
void bench_cold(bench *b);
void bench_prefetch(bench *b);
void bench_lanes(bench *b);
void bench_latency(bench *b);
void bench_on_stream(bench *b);
void bench_plans(bench *b);
void bench_scratch(bench *b);
void bench_quantizer(bench *b);
void bench_quantized_link(bench *b);
void bench_host_quantizer(bench *b);
void bench_idle(bench *b);

#endif
