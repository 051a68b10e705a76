/* Swapping in the pages of a key-value cache, with and without a reusable plan. */
#include "bench/suite.h"

#include <stdlib.h>

#include "bench/random.h"

enum {
    TENSORS = 160, /* a key and a value for each of 80 layers */
    PAGES = 64,
    PAGE_BYTES = 32 << 10,
    TENSOR_BYTES = PAGES * PAGE_BYTES,
};

typedef struct cache {
    bench *b;
    char *on_host;
    char *on_device[TENSORS];
    ferry_copy_plan *plan;
    size_t page;
} cache;

static void list_page(const cache *c, size_t page, ferry_pair pairs[TENSORS])
{
    static const int64_t size = PAGE_BYTES;
    for (size_t i = 0; i < TENSORS; i++) {
        const ferry_view like = {.offset = page * PAGE_BYTES, .shape = &size, .rank = 1};
        pairs[i] = (ferry_pair){like, like, NULL, NULL};
        pairs[i].dst.data = c->on_device[i];
        pairs[i].src.data = c->on_host + i * TENSOR_BYTES;
    }
}

static void turn_page(void *context)
{
    cache *c = context;
    c->page = (c->page + 1) % PAGES;
}

static void run_plan(void *context)
{
    const cache *c = context;
    const uint64_t offset = c->page * PAGE_BYTES;
    bench_check(c->b, ferry_copy_plan_run(c->plan, offset, offset, &c->b->options, &c->b->error));
}

static void run_list(void *context)
{
    const cache *c = context;
    ferry_pair pairs[TENSORS];
    list_page(c, c->page, pairs);
    bench_check(c->b, ferry_copy_many(pairs, TENSORS, &c->b->options, &c->b->error));
}

static void run_loop(void *context)
{
    const cache *c = context;
    const size_t offset = c->page * PAGE_BYTES;
    for (size_t i = 0; i < TENSORS; i++)
        c->b->peer->copy(c->on_device[i] + offset, c->on_host + i * TENSOR_BYTES + offset,
                         PAGE_BYTES);
    c->b->peer->sync();
}

void bench_plans(bench *b)
{
    cache c = {.b = b, .on_host = b->peer->alloc_pinned((size_t)TENSORS * TENSOR_BYTES)};
    bench_randomise(c.on_host, (size_t)TENSORS * TENSOR_BYTES, 6);
    for (size_t i = 0; i < TENSORS; i++)
        c.on_device[i] = b->peer->alloc(TENSOR_BYTES);
    ferry_pair pairs[TENSORS];
    list_page(&c, 0, pairs);
    const ferry_copy_plan_options options = {sizeof(options), TENSOR_BYTES - PAGE_BYTES,
                                             TENSOR_BYTES - PAGE_BYTES};
    bench_check(b, ferry_copy_plan_create(pairs, TENSORS, &options, &c.plan, &b->error));
    for (int page = 0; page < PAGES; page++, turn_page(&c))
        run_plan(&c);
    for (size_t i = 0; i < TENSORS; i++)
        bench_expect(b, c.on_device[i], c.on_host + i * TENSOR_BYTES, TENSOR_BYTES);

    bench_entrant entrants[] = {{.run = run_plan, .context = &c, .before = turn_page},
                                {.run = run_list, .context = &c, .before = turn_page},
                                {.run = run_loop, .context = &c, .before = turn_page}};
    bench_race(entrants, 3, (bench_schedule){.rounds = 9, .burst = 32});
    for (int peer = 1; peer < 3; peer++)
        bench_report_row(b, &(bench_row){"a plan of 160 x 32 KiB, pinned, up",
                                         (uint64_t)TENSORS * PAGE_BYTES, entrants[0].seconds,
                                         peer == 1 ? "ferry_copy_many" : "a copy loop",
                                         entrants[peer].seconds, .metric = BENCH_SPEEDUP});
    ferry_copy_plan_release(c.plan);
    for (size_t i = 0; i < TENSORS; i++)
        b->peer->free(c.on_device[i]);
    b->peer->free_pinned(c.on_host);
}
