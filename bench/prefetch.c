/* Pageable batches beside a kernel: a step should take as long as the slower of the two alone. */
#include "bench/suite.h"

#include <semaphore.h>
#include <stdlib.h>

#include "bench/random.h"

enum {
    BATCHES = 16, /* read in turn, so that no cache holds the next one */
    STEPS = 128,
};

#define BATCH_BYTES (64 * MIB)

typedef struct feed {
    bench *b;
    char *batches;
    uint64_t checksum; /* of a whole run */
    char *on_device;
    uint64_t *sum;
    double kernel_seconds; /* 0 for no kernel */

    ferry_prefetcher *prefetcher;
    sem_t starting_gun; /* so that the producer gets no head start */
    size_t produced;
} feed;

static char *batch_at(const feed *f, size_t step)
{
    return f->batches + step % BATCHES * BATCH_BYTES;
}

static ferry_status produce(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    static const int64_t size = BATCH_BYTES;
    feed *f = context;
    if (f->produced == 0)
        sem_wait(&f->starting_gun);
    if (f->produced == STEPS)
        return FERRY_END;
    const ferry_view src = {.data = batch_at(f, f->produced++), .shape = &size, .rank = 1};
    return ferry_minibatch_add(minibatch, "input", &src, NULL, err);
}

static void open_prefetcher(void *context)
{
    feed *f = context;
    bench *b = f->b;
    b->peer->fill(f->sum, 0, sizeof(*f->sum));
    b->peer->sync();
    f->produced = 0;
    sem_init(&f->starting_gun, 0, 0);
    const ferry_prefetch_options options = {.struct_size = sizeof(options),
                                            .max_minibatch_bytes = BATCH_BYTES};
    bench_check(
        b, ferry_prefetcher_create(b->device, produce, f, &options, &f->prefetcher, &b->error));
}

static void consume(void *context)
{
    feed *f = context;
    bench *b = f->b;
    sem_post(&f->starting_gun);
    for (int step = 0; step < STEPS; step++) {
        ferry_minibatch *minibatch = NULL;
        bench_check(b, ferry_prefetcher_next(f->prefetcher, b->options.stream, FERRY_FOREVER,
                                             &minibatch, &b->error));
        if (f->kernel_seconds > 0)
            b->peer->compute(ferry_minibatch_view(minibatch, 0)->data, BATCH_BYTES,
                             f->kernel_seconds, f->sum);
        bench_check(b, ferry_prefetcher_give_back(f->prefetcher, minibatch, &b->error));
    }
    b->peer->sync();
}

static void close_prefetcher(void *context)
{
    feed *f = context;
    ferry_prefetcher_destroy(f->prefetcher);
    sem_destroy(&f->starting_gun);
    if (f->kernel_seconds > 0)
        bench_expect(f->b, f->sum, &f->checksum, sizeof(f->checksum));
}

static void copy_alone(void *context)
{
    const feed *f = context;
    for (size_t step = 0; step < STEPS; step++)
        bench_check(f->b, ferry_copy_bytes(f->on_device, batch_at(f, step), BATCH_BYTES,
                                           &f->b->options, &f->b->error));
}

static void compute_alone(void *context)
{
    const feed *f = context;
    for (int step = 0; step < STEPS; step++)
        f->b->peer->compute(f->on_device, BATCH_BYTES, f->kernel_seconds, f->sum);
    f->b->peer->sync();
}

/* The transfer alone is the faster of blocking copies and a prefetcher with no kernel. */
static double race(feed *f, bench_entrant *overlapped, bench_entrant *kernel, int rounds)
{
    feed no_kernel = *f;
    no_kernel.kernel_seconds = 0;
    bench_entrant entrants[] = {
        {.run = copy_alone, .context = f},
        {consume, &no_kernel, open_prefetcher, close_prefetcher, 0},
        *overlapped,
        *kernel,
    };
    bench_race(entrants, 4, (bench_schedule){.rounds = rounds, .burst = 1});
    *overlapped = entrants[2];
    *kernel = entrants[3];
    return entrants[0].seconds < entrants[1].seconds ? entrants[0].seconds : entrants[1].seconds;
}

void bench_prefetch(bench *b)
{
    feed f = {
        .b = b,
        .batches = bench_malloc(BATCHES * BATCH_BYTES),
        .on_device = b->peer->alloc(BATCH_BYTES),
        .sum = b->peer->alloc(sizeof(uint64_t)),
    };
    bench_randomise(f.batches, BATCHES * BATCH_BYTES, 5);
    for (size_t i = 0; i < BATCHES * BATCH_BYTES / sizeof(uint64_t); i++)
        f.checksum += ((const uint64_t *)(void *)f.batches)[i] * (STEPS / BATCHES);

    for (int halves = 1; halves <= 4; halves *= 2) {
        bench_entrant overlapped = {0};
        bench_entrant kernel = {0};
        f.kernel_seconds = race(&f, &overlapped, &kernel, 3) / STEPS * halves / 2;
        overlapped = (bench_entrant){consume, &f, open_prefetcher, close_prefetcher, 0};
        kernel = (bench_entrant){.run = compute_alone, .context = &f};
        const double transfer = race(&f, &overlapped, &kernel, 5);

        char work[64];
        snprintf(work, sizeof(work), "64 MiB prefetched beside a %.2fx kernel",
                 kernel.seconds / transfer);
        const bool is_kernel_slower = kernel.seconds > transfer;
        bench_report_row(
            b, &(bench_row){
                   .work = work,
                   .bytes = BATCH_BYTES,
                   .seconds = overlapped.seconds / STEPS,
                   .baseline = is_kernel_slower ? "the kernel alone" : "the transfer alone",
                   .baseline_seconds = (is_kernel_slower ? kernel.seconds : transfer) / STEPS,
                   .metric = BENCH_TIME,
                   .target = 1.1,
               });
    }
    b->peer->free(f.sum);
    b->peer->free(f.on_device);
    free(f.batches);
}
