/* Calls that should cost next to nothing, made while the stream is busy. */
#include "bench/suite.h"

enum {
    CALLS = 100,
    BYTES = 1 << 20,
};

#define KERNEL_SECONDS 0.02

typedef struct subject {
    bench *b;
    char *resident;
    uint64_t *sum;
    ferry_ticket *kernel_end;
} subject;

static void start_kernel(void *context)
{
    subject *s = context;
    bench *b = s->b;
    b->peer->compute(s->resident, BYTES, KERNEL_SECONDS, s->sum);
    bench_check(b, ferry_stream_mark(b->device, b->options.stream, &s->kernel_end, &b->error));
}

static void expect_kernel_running(void *context)
{
    const subject *s = context;
    if (ferry_ticket_wait(s->kernel_end, FERRY_DONE, 0, NULL) != FERRY_E_TIMEOUT)
        fprintf(stderr, "one sample outlasted the kernel, so it may have waited for it\n");
    ferry_ticket_release(s->kernel_end);
    s->b->peer->sync();
}

static void take_and_free_by(bench *b, size_t growth)
{
    for (size_t i = 0; i < CALLS; i++) {
        void *memory = NULL;
        bench_check(b, ferry_scratch_alloc(b->device, BYTES + i * growth, b->options.stream,
                                           &memory, &b->error));
        bench_check(b, ferry_scratch_free(b->device, memory, b->options.stream, &b->error));
    }
}

static void take_and_free(void *context)
{
    take_and_free_by(((subject *)context)->b, 0);
}

static void take_and_free_many_sizes(void *context)
{
    take_and_free_by(((subject *)context)->b, 4 * KIB);
}

static void ensure_and_release(void *context)
{
    static const int64_t size = BYTES;
    const subject *s = context;
    bench *b = s->b;
    const ferry_view src = {.data = s->resident, .shape = &size, .rank = 1};
    const ferry_placement_options options = {.struct_size = sizeof(options),
                                             .flags = FERRY_PLACEMENT_TEMPORARY,
                                             .stream = b->options.stream};
    for (int i = 0; i < CALLS; i++) {
        ferry_tensor *tensor = NULL;
        bench_check(b, ferry_ensure_on_device(b->device, &src, &options, &tensor, &b->error));
        if (ferry_tensor_view(tensor)->data != s->resident)
            bench_die("wrong result: resident data was not aliased");
        ferry_tensor_release(tensor);
    }
}

void bench_scratch(bench *b)
{
    subject s = {b, b->peer->alloc(BYTES), b->peer->alloc(sizeof(uint64_t)), NULL};
    b->peer->fill(s.resident, 1, BYTES);
    b->peer->fill(s.sum, 0, sizeof(uint64_t));
    take_and_free(&s);
    bench_entrant entrants[] = {
        {take_and_free, &s, start_kernel, expect_kernel_running, 0},
        {ensure_and_release, &s, start_kernel, expect_kernel_running, 0},
        {take_and_free_many_sizes, &s, start_kernel, expect_kernel_running, 0}};
    bench_race(entrants, 3, (bench_schedule){.rounds = 21, .burst = 1});
    bench_report_amount(b, "scratch allocation and free, together",
                        entrants[0].seconds / CALLS * 1e6, "us", 2);
    bench_report_amount(b, "the same, of a new size each time", entrants[2].seconds / CALLS * 1e6,
                        "us", 0);
    bench_report_amount(b, "ensure resident data, and release", entrants[1].seconds / CALLS * 1e6,
                        "us", 2);
    ferry_scratch_trim(b->device);
    b->peer->free(s.sum);
    b->peer->free(s.resident);
}
