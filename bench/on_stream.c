/* The host's time for queueing small copies on a stream. */
#include "bench/suite.h"

#include <stdio.h>
#include <stdlib.h>

#include "bench/random.h"

enum {
    TENSOR_BYTES = 4 << 10,
    SPACING = 2 * TENSOR_BYTES, /* so that neighbours cannot share a DMA */
    MOST_TENSORS = 8,
    /* Timed together, since one is too short for the clock. They do not fill the driver's queue. */
    CALLS = 32,
    BUFFER_BYTES = CALLS * MOST_TENSORS * SPACING,
};

typedef struct uploads {
    bench *b;
    char *on_device;
    char *on_host;
    size_t count; /* of tensors in each call */
} uploads;

static void queue_lists(void *context)
{
    static const int64_t size = TENSOR_BYTES;
    const uploads *u = context;
    ferry_pair pairs[MOST_TENSORS];
    for (size_t call = 0, at = 0; call < CALLS; call++) {
        for (size_t i = 0; i < u->count; i++, at += SPACING)
            pairs[i] = (ferry_pair){.dst = {.data = u->on_device + at, .shape = &size, .rank = 1},
                                    .src = {.data = u->on_host + at, .shape = &size, .rank = 1}};
        bench_check(u->b,
                    ferry_copy_many_on_stream(pairs, u->count, u->b->options.stream, &u->b->error));
    }
}

static void queue_with_peer(void *context)
{
    const uploads *u = context;
    for (size_t at = 0; at < CALLS * u->count * SPACING; at += SPACING)
        u->b->peer->copy(u->on_device + at, u->on_host + at, TENSOR_BYTES);
}

static void await_stream(void *context)
{
    ((const uploads *)context)->b->peer->sync();
}

static void race(uploads *u, const char *kind, double target)
{
    bench *b = u->b;
    bench_randomise(u->on_host, BUFFER_BYTES, 9);
    b->peer->fill(u->on_device, 0, BUFFER_BYTES);
    queue_lists(u);
    await_stream(u);
    for (size_t at = 0; at < CALLS * u->count * SPACING; at += SPACING)
        bench_expect(b, u->on_device + at, u->on_host + at, TENSOR_BYTES);

    bench_entrant entrants[] = {{.run = queue_lists, .context = u, .after = await_stream},
                                {.run = queue_with_peer, .context = u, .after = await_stream}};
    bench_race(entrants, 2, (bench_schedule){.rounds = 15, .burst = 20});
    char work[64];
    snprintf(work, sizeof(work), "queueing %zu x 4 KiB, %s, up", u->count, kind);
    bench_report_row(b, &(bench_row){.work = work,
                                     .bytes = u->count * TENSOR_BYTES,
                                     .seconds = entrants[0].seconds / CALLS,
                                     .baseline = b->peer->copy_name,
                                     .baseline_seconds = entrants[1].seconds / CALLS,
                                     .metric = BENCH_TIME,
                                     .target = target});
}

void bench_on_stream(bench *b)
{
    char *on_device = b->peer->alloc(BUFFER_BYTES);
    char *pinned = b->peer->alloc_pinned(BUFFER_BYTES);
    char *pageable = bench_malloc(BUFFER_BYTES);
    race(&(uploads){b, on_device, pinned, 1}, "pinned", 1.3);
    race(&(uploads){b, on_device, pageable, 1}, "pageable", 1.0);
    race(&(uploads){b, on_device, pinned, MOST_TENSORS}, "pinned", 0);
    race(&(uploads){b, on_device, pageable, MOST_TENSORS}, "pageable", 0);
    free(pageable);
    b->peer->free_pinned(pinned);
    b->peer->free(on_device);
}
