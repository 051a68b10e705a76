/* Many small tensors, each in a malloc() of its own. */
#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>

#include "bench/random.h"

enum {
    COUNT = 10000,
    BYTES = 4096,
};

static const int64_t shape[] = {BYTES / sizeof(float)};

typedef struct crowd {
    bench *b;
    void *originals[COUNT];
    void *in_block[COUNT];
    void *separate[COUNT];
    void *returned[COUNT];
    size_t sizes[COUNT];

    /* The work under way: */
    void **dsts;
    void **srcs;
    ferry_pair pairs[COUNT];
    ferry_tensor *tensors[COUNT];
} crowd;

static ferry_view view_of(void *data)
{
    return (ferry_view){.data = data, .shape = shape, .rank = 1, .dtype = FERRY_F32};
}

static void run_loop(void *context)
{
    const crowd *c = context;
    for (size_t i = 0; i < COUNT; i++)
        c->b->peer->copy(c->dsts[i], c->srcs[i], BYTES);
    c->b->peer->sync();
}

static void run_peer_batch(void *context)
{
    crowd *c = context;
    c->b->peer->copy_batch(c->dsts, c->srcs, c->sizes, COUNT);
    c->b->peer->sync();
}

/* Unlike the baselines, this also allocates the block and makes a handle for each tensor. */
static void run_batch(void *context)
{
    crowd *c = context;
    bench *b = c->b;
    ferry_batch *batch = NULL;
    bench_check(b, ferry_batch_create(NULL, &batch, &b->error));
    for (size_t i = 0; i < COUNT; i++) {
        const ferry_view src = view_of(c->srcs[i]);
        bench_check(b, ferry_batch_add(batch, b->device, &src, NULL, &c->tensors[i], &b->error));
    }
    bench_check(b, ferry_batch_apply(batch, &b->options, &b->error));
    ferry_batch_destroy(batch);
}

static void release_tensors(void *context)
{
    crowd *c = context;
    for (size_t i = 0; i < COUNT; i++)
        ferry_tensor_release(c->tensors[i]);
}

static void run_list(void *context)
{
    crowd *c = context;
    bench_check(c->b, ferry_copy_many(c->pairs, COUNT, &c->b->options, &c->b->error));
}

/* New data, so that nothing left by an earlier run can pass for the result. */
static void check(crowd *c, const bench_entrant *ours, uint64_t seed)
{
    for (size_t i = 0; i < COUNT; i++) {
        bench_randomise(c->originals[i], BYTES, seed * COUNT + i);
        if (c->srcs != c->originals)
            c->b->peer->copy(c->srcs[i], c->originals[i], BYTES);
    }
    c->b->peer->sync();
    ours->run(c);
    for (size_t i = 0; i < COUNT; i++)
        bench_expect(c->b,
                     ours->run == run_batch ? ferry_tensor_view(c->tensors[i])->data : c->dsts[i],
                     c->originals[i], BYTES);
    if (ours->after != NULL)
        ours->after(c);
}

static void compare(crowd *c, const char *work, bench_entrant ours, void **dsts, void **srcs,
                    double target)
{
    static uint64_t seed;
    bench *b = c->b;
    c->dsts = dsts;
    c->srcs = srcs;
    for (size_t i = 0; i < COUNT; i++)
        c->pairs[i] = (ferry_pair){.dst = view_of(dsts[i]), .src = view_of(srcs[i])};

    bench_entrant entrants[] = {
        ours,
        {.run = run_loop, .context = c},
        {.run = b->peer->copy_batch != NULL ? run_peer_batch : NULL, .context = c},
        bench_link_open(b, (size_t)COUNT * BYTES, srcs == c->originals),
    };
    bench_race(entrants, 4, (bench_schedule){3, 5, false});
    bench_link_close(&entrants[3]);
    check(c, &entrants[0], ++seed);

    const bool batch_wins = entrants[2].run != NULL && entrants[2].seconds < entrants[1].seconds;
    bench_report_row(b, &(bench_row){
                            .work = work,
                            .bytes = (uint64_t)COUNT * BYTES,
                            .seconds = entrants[0].seconds,
                            .baseline = batch_wins ? "cudaMemcpyBatchAsync" : "a copy loop",
                            .baseline_seconds = entrants[batch_wins ? 2 : 1].seconds,
                            .link_seconds = entrants[3].seconds,
                            .metric = BENCH_SPEEDUP,
                            .target = target,
                        });
}

void bench_many(bench *b)
{
    crowd *c = bench_malloc(sizeof(*c));
    c->b = b;
    char *block = b->peer->alloc((size_t)COUNT * BYTES);
    for (size_t i = 0; i < COUNT; i++) {
        c->originals[i] = bench_malloc(BYTES);
        c->returned[i] = memset(bench_malloc(BYTES), 1, BYTES);
        c->separate[i] = b->peer->alloc(BYTES);
        c->in_block[i] = block + i * BYTES;
        c->sizes[i] = BYTES;
        bench_randomise(c->originals[i], BYTES, i);
    }

    const bench_entrant list = {.run = run_list, .context = c};
    const bench_entrant batch = {.run = run_batch, .context = c, .after = release_tensors};
    compare(c, "10,000 x 4 KiB into one block", list, c->in_block, c->originals, 10);
    compare(c, "10,000 x 4 KiB into a new block (a batch)", batch, c->in_block, c->originals, 10);
    compare(c, "10,000 x 4 KiB into separate allocations", list, c->separate, c->originals, 8);
    compare(c, "10,000 x 4 KiB back down", list, c->returned, c->separate, 8);

    for (size_t i = 0; i < COUNT; i++) {
        free(c->originals[i]);
        free(c->returned[i]);
        b->peer->free(c->separate[i]);
    }
    b->peer->free(block);
    free(c);
}
