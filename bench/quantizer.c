/* The quantizer, on 1 GiB of float32. Rates count the bytes of the values. */
#include "bench/suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/random.h"
#include "bench/scalar_quantizer.h"

enum {
    VALUES = GIB / sizeof(float),
    CHECKED_VALUES = 1 << 24,
    MOST_PACKED_BYTES = GIB / 3,
    /* On a GPU this many passes are queued for one wait, so that the wait's own time is small. */
    QUEUED_PASSES = 4,
};

typedef struct arena {
    bench *b;
    bool is_gpu;
    void *memory[4];
    float *values;
    float *residual;
    float *decoded;
    void *packed;
    float *sample; /* on the host: the first CHECKED_VALUES, which all the others repeat */
} arena;

typedef struct trial {
    const arena *a;
    int bits;
    int64_t rows;
    bool is_decoding;
    bool adds;
    int64_t columns; /* in each call; 0 for all in one */
    void *packed;    /* NULL for the arena's */
    int passes;
} trial;

static arena open_arena(bench *b, bool is_gpu)
{
    const bench_peer *peer = is_gpu ? b->peer : &bench_host_peer;
    arena a = {b, is_gpu, .sample = bench_malloc(CHECKED_VALUES * sizeof(float))};
    a.values = a.memory[0] = peer->alloc(GIB);
    a.residual = a.memory[1] = peer->alloc(GIB);
    a.decoded = a.memory[2] = peer->alloc(GIB);
    a.packed = a.memory[3] = peer->alloc(MOST_PACKED_BYTES);
    bench_randomise_floats(a.sample, CHECKED_VALUES, 6);
    for (size_t at = 0; at < VALUES; at += CHECKED_VALUES)
        bench_peer_copy(&(bench_copy){peer, (char *)(a.values + at), (char *)a.sample,
                                      CHECKED_VALUES * sizeof(float)});
    peer->fill(a.residual, 0, GIB);
    peer->fill(a.decoded, 0, GIB);
    peer->fill(a.packed, 0, MOST_PACKED_BYTES);
    return a;
}

static void close_arena(const arena *a)
{
    for (size_t i = 0; i < 4; i++)
        (a->is_gpu ? a->b->peer : &bench_host_peer)->free(a->memory[i]);
    free(a->sample);
}

static int64_t column_bytes(const trial *t)
{
    return 4 * (2 + (t->rows * t->bits + 31) / 32);
}

static size_t packed_bytes(const trial *t)
{
    return (size_t)(VALUES / t->rows * column_bytes(t));
}

static void call(const trial *t, int64_t first, int64_t columns, bool is_last)
{
    bench *b = t->a->b;
    const int64_t shape[] = {columns, t->rows};
    const int64_t bytes = columns * column_bytes(t);
    const ferry_view residual = {t->a->residual + first * t->rows, .shape = shape, .rank = 2,
                                 .dtype = FERRY_F32};
    char *packed = t->packed != NULL ? t->packed : t->a->packed;
    ferry_matrix matrix = {residual,
                           {packed + first * column_bytes(t), .shape = &bytes, .rank = 1},
                           &residual,
                           .new_residual = &residual};
    matrix.values.data = (t->is_decoding ? t->a->decoded : t->a->values) + first * t->rows;
    const ferry_quantize_options options = {sizeof(options), t->bits, FERRY_RANGE_RMS,
                                            .stream = t->a->is_gpu ? b->options.stream : NULL,
                                            .flags = t->adds ? FERRY_QUANTIZE_ADD : 0};
    ferry_ticket *ticket = NULL;
    if (is_last)
        bench_check(b, (t->is_decoding ? ferry_unquantize : ferry_quantize)(&matrix, 1, &options,
                                                                            &b->error));
    else
        bench_check(b, (t->is_decoding ? ferry_unquantize_async : ferry_quantize_async)(
                           &matrix, 1, &options, &ticket, &b->error));
    ferry_ticket_release(ticket);
}

static void run_ours(void *context)
{
    const trial *t = context;
    const int64_t all = VALUES / t->rows;
    const int64_t columns = t->columns != 0 ? t->columns : all;
    for (int left = t->passes; left-- > 0;) {
        for (int64_t first = 0; first < all; first += columns)
            call(t, first, columns, left == 0 && first + columns == all);
    }
}

static void run_scalar(void *context)
{
    const trial *t = context;
    bench_scalar_quantize(t->a->values, t->a->residual, t->a->packed, (size_t)t->rows,
                          (size_t)(VALUES / t->rows), (unsigned)t->bits);
}

static void run_copy(void *context)
{
    const trial *t = context;
    const bench_peer *peer = t->a->is_gpu ? t->a->b->peer : &bench_host_peer;
    for (int pass = 0; pass < t->passes; pass++)
        peer->copy(t->a->decoded, t->a->values, GIB);
    peer->sync();
}

static float *fetch_last(const trial *t, const float *all, size_t count)
{
    float *last = bench_malloc(count * sizeof(float));
    bench_peer_copy(&(bench_copy){t->a->b->peer, (char *)last,
                                  (const char *)(all + VALUES / t->rows * t->rows - count),
                                  count * sizeof(float)});
    return last;
}

/*
 * One step from a zero residual. In the last columns, what was sent and what is left must add up to
 * the values, and what is left must be about what the scalar model leaves.
 */
static void check(trial t)
{
    const size_t columns = (size_t)(CHECKED_VALUES / t.rows);
    const size_t count = columns * (size_t)t.rows;
    (t.a->is_gpu ? t.a->b->peer : &bench_host_peer)->fill(t.a->residual, 0, GIB);
    t.passes = 1;
    t.is_decoding = t.adds = false;
    run_ours(&t);
    t.is_decoding = true;
    run_ours(&t);
    float *parts[] = {fetch_last(&t, t.a->values, count), fetch_last(&t, t.a->decoded, count),
                      fetch_last(&t, t.a->residual, count), bench_malloc(count * sizeof(float)),
                      bench_malloc(count * sizeof(float))};
    memset(parts[3], 0, count * sizeof(float));
    bench_scalar_quantize(parts[0], parts[3], parts[4], (size_t)t.rows, columns, (unsigned)t.bits);
    double ours = 0;
    double models = 0;
    for (size_t i = 0; i < count; i++) {
        if (!(fabsf(parts[1][i] + parts[2][i] - parts[0][i]) < 1e-5F))
            bench_die("wrong result: a value is not its code plus its residual");
        ours += fabsf(parts[2][i]);
        models += fabsf(parts[3][i]);
    }
    if (!(fabs(ours / models - 1) < (columns > 1 ? 1e-3 : 0.1)))
        bench_die("wrong result: the residual is %g times the scalar model's", ours / models);
    for (size_t i = 0; i < 5; i++)
        free(parts[i]);
}

static const char *title(const trial *t, const char *note)
{
    static char text[96];
    snprintf(text, sizeof(text), "%s, %d bit%s, columns of %d%s",
             t->adds          ? "add"
             : t->is_decoding ? "unquantize"
                              : "quantize",
             t->bits, t->bits > 1 ? "s" : "", (int)t->rows, note);
    return text;
}

/* ---- On a GPU ---- */

static void against_roofline(trial t, double target)
{
    t.passes = QUEUED_PASSES;
    if (!t.is_decoding)
        check(t);
    bench_entrant entrants[] = {{.run = run_ours, .context = &t}, {.run = run_copy, .context = &t}};
    bench_race(entrants, 2, (bench_schedule){3, 3, false});
    const size_t bytes = (size_t)(VALUES / t.rows * t.rows) * sizeof(float);
    const size_t moved = bytes * (t.adds ? 2 : t.is_decoding ? 1 : 3) + packed_bytes(&t);
    const double roofline = entrants[1].seconds * (double)moved / (2.0 * GIB);
    bench_report_row(t.a->b, &(bench_row){title(&t, ""), bytes, entrants[0].seconds / t.passes,
                                          "the roofline", roofline / t.passes,
                                          .metric = BENCH_SPEEDUP, .target = target});
}

void bench_quantizer(bench *b)
{
    static const struct {
        int64_t rows;
        double targets[2]; /* by whether it decodes */
    } shapes[] = {{4096, {0.85, 0.85}}, {32, {0.6}}, {1000, {0.7}}, {32768, {0}}, {1 << 24, {0.5}}};
    const arena a = open_arena(b, true);
    for (size_t i = 0; i < sizeof(shapes) / sizeof(shapes[0]); i++) {
        const int64_t rows = shapes[i].rows;
        for (int bits = 1; bits <= 8; bits = bits == 1 ? 4 : 2 * bits) {
            for (int way = 0; way < 3; way++)
                against_roofline((trial){&a, bits, rows, way > 0, way > 1, .columns = rows >> 24},
                                 shapes[i].targets[way > 0]);
        }
    }
    close_arena(&a);
}

static void across_link(trial t, const char *note, double target)
{
    bench *b = t.a->b;
    trial kernel = t;
    kernel.packed = NULL;
    check(kernel);
    check(t);
    bench_entrant entrants[] = {{.run = run_ours, .context = &t},
                                {.run = run_ours, .context = &kernel},
                                bench_link_open(b, packed_bytes(&t), t.is_decoding),
                                bench_link_open(b, GIB, t.is_decoding)};
    bench_race(entrants, 4, (bench_schedule){3, 5, false});
    const bool is_link_slower = entrants[2].seconds > entrants[1].seconds;
    bench_report_row(b, &(bench_row){title(&t, note), GIB, entrants[0].seconds,
                                     is_link_slower ? "the packed copy" : "the kernel",
                                     entrants[1 + is_link_slower].seconds, entrants[3].seconds,
                                     BENCH_TIME, target});
    bench_link_close(&entrants[2]);
    bench_link_close(&entrants[3]);
}

void bench_quantized_link(bench *b)
{
    const arena a = open_arena(b, true);
    void *pinned = b->peer->alloc_pinned(MOST_PACKED_BYTES);
    void *pageable = bench_malloc(MOST_PACKED_BYTES);
    for (int is_up = 0; is_up < 2; is_up++) {
        const char *way = is_up ? ", up" : ", down";
        across_link((trial){&a, 1, 4096, is_up, .packed = pinned, .passes = 1}, way, 1.25);
        across_link((trial){&a, 8, 4096, is_up, .packed = pinned, .passes = 1}, way, 0);
        across_link((trial){&a, 1, 4096, is_up, .packed = pageable, .passes = 1}, ", pageable", 0);
    }
    free(pageable);
    b->peer->free_pinned(pinned);
    close_arena(&a);
}

/* ---- On the CPU ---- */

void bench_host_quantizer(bench *b)
{
    const arena a = open_arena(b, false);
    for (int bits = 1; bits <= 8; bits = bits == 1 ? 4 : 2 * bits) {
        trial t = {&a, bits, 4096, .passes = 1};
        check(t);
        bench_entrant entrants[] = {{.run = run_ours, .context = &t},
                                    {.run = run_scalar, .context = &t}};
        bench_confine(b, 1);
        bench_race(entrants, 2, (bench_schedule){3, 1, false});
        bench_confine(b, bench_core_count());
        bench_report_row(b, &(bench_row){title(&t, ", 1 core"), GIB, entrants[0].seconds,
                                         "the scalar model", entrants[1].seconds,
                                         .metric = BENCH_SPEEDUP, .target = 5});
        entrants[1].run = run_copy;
        for (int way = 0; way < 2; way++, t.is_decoding = true) {
            bench_race(entrants, 2, (bench_schedule){3, 1, false});
            bench_report_row(b,
                             &(bench_row){title(&t, ", threads"), GIB, entrants[0].seconds,
                                          "memcpy", entrants[1].seconds, .metric = BENCH_SPEEDUP});
        }
    }
    close_arena(&a);
}
