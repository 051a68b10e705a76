/* Casts, strides and layouts. Rates count the bytes of the source's elements. */
#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>

#include "bench/random.h"

typedef enum direction {
    UP,
    DOWN,
    WITHIN,
    DIRECTIONS,
} direction;

/* Random bytes on the host and on the device, and somewhere for each to go. */
typedef struct arena {
    bench *b;
    char *sources[2]; /* by whether it is on the device */
    char *targets[2];
} arena;

typedef struct work {
    const char *name;
    ferry_pair pair;            /* with no memory yet */
    double targets[DIRECTIONS]; /* of L; within the device, of a plain copy. 0 for none */
    unsigned directions;        /* a bit for each */
} work;

typedef struct trial {
    bench *b;
    ferry_pair pair;
} trial;

enum {
    ALL_WAYS = (1 << DIRECTIONS) - 1
};

static arena open_arena(bench *b, size_t bytes)
{
    const arena a = {b,
                     {bench_malloc(bytes), b->peer->alloc(bytes)},
                     {bench_malloc(bytes), b->peer->alloc(bytes)}};
    bench_randomise(a.sources[0], bytes, 4);
    memset(a.targets[0], 1, bytes);
    b->peer->fill(a.targets[1], 1, bytes);
    bench_peer_copy(&(bench_copy){b->peer, a.sources[1], a.sources[0], bytes});
    return a;
}

static void close_arena(const arena *a)
{
    free(a->sources[0]);
    free(a->targets[0]);
    a->b->peer->free(a->sources[1]);
    a->b->peer->free(a->targets[1]);
}

static size_t bytes_of(bench *b, const ferry_view *view)
{
    uint64_t bytes = 0;
    bench_check(b, ferry_view_bytes(view, &bytes, &b->error));
    return bytes;
}

static void run_ours(void *context)
{
    trial *t = context;
    bench_check(t->b, ferry_copy_many(&t->pair, 1, &t->b->options, &t->b->error));
}

/* The destination is dense. The tests hold the host's conversions to a model. */
static void check(const arena *a, trial t, bool is_on_device)
{
    const size_t bytes = bytes_of(a->b, &t.pair.dst);
    void *result = t.pair.dst.data;
    if (is_on_device)
        a->b->peer->fill(result, 0xa5, bytes);
    else
        memset(result, 0xa5, bytes);
    a->b->peer->sync();
    run_ours(&t);

    t.pair.src.data = a->sources[0];
    t.pair.dst.data = is_on_device ? a->targets[0] : bench_malloc(bytes);
    run_ours(&t);
    bench_expect(a->b, result, t.pair.dst.data, bytes);
    if (!is_on_device)
        free(t.pair.dst.data);
}

static void measure(const arena *a, const work *w, direction way)
{
    static const char *const suffixes[] = {", up", ", down", ", on the GPU"};
    bench *b = a->b;
    trial t = {b, w->pair};
    t.pair.src.data = a->sources[way != UP];
    t.pair.dst.data = a->targets[way != DOWN];
    const size_t bytes = bytes_of(b, &t.pair.src);

    bench_copy plain = {b->peer, t.pair.dst.data, t.pair.src.data, bytes};
    const bool crosses = way != WITHIN && b->has_link;
    bench_entrant entrants[] = {
        {.run = run_ours, .context = &t},
        {.run = crosses ? NULL : bench_peer_copy, .context = &plain},
        crosses ? bench_link_open(b, bytes, way == UP) : (bench_entrant){0},
    };
    const bool is_quick = b->has_link && (way == WITHIN || bytes < 64 * MIB);
    bench_race(entrants, 3, (bench_schedule){3, is_quick ? 9 : 3, false});
    bench_link_close(&entrants[2]);
    check(a, t, way != DOWN);

    char name[80];
    snprintf(name, sizeof(name), "%s%s", w->name, b->has_link ? suffixes[way] : "");
    bench_report_row(b, &(bench_row){name, bytes, entrants[0].seconds,
                                     crosses ? "none" : "a plain copy", entrants[1].seconds,
                                     entrants[2].seconds, crosses ? BENCH_OF_LINK : BENCH_SPEEDUP,
                                     w->targets[way]});
}

/* On the CPU device all directions are one. */
static void measure_all(const arena *a, const work *works, size_t count)
{
    for (const work *w = works; w < works + count; w++) {
        for (direction way = UP; way < DIRECTIONS; way++) {
            if (a->b->has_link ? (w->directions >> way & 1) != 0 : way == WITHIN)
                measure(a, w, way);
        }
    }
}

static ferry_pair pair_of(ferry_dtype to, ferry_dtype from, int rank, const int64_t *shape,
                          const int64_t *src_strides)
{
    return (ferry_pair){
        .dst = {.shape = shape, .rank = rank, .dtype = to},
        .src = {.shape = shape, .strides = src_strides, .rank = rank, .dtype = from}};
}

void bench_casts(bench *b)
{
    const int64_t floats = GIB / sizeof(float);
    const int64_t images[] = {256, 3, 224, 224};
    const int64_t interleaved[] = {224 * 224 * 3, 1, 224 * 3, 3};
    const double scales[] = {1 / (255 * 0.229), 1 / (255 * 0.224), 1 / (255 * 0.225)};
    const double biases[] = {-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225};
    work works[] = {
        {"1 GiB f32 to bf16", pair_of(FERRY_BF16, FERRY_F32, 1, &floats, NULL), {1.15}, ALL_WAYS},
        {"512 MiB bf16 to f32", pair_of(FERRY_F32, FERRY_BF16, 1, &floats, NULL), {0}, ALL_WAYS},
        {"256 u8 images to f16 NCHW",
         pair_of(FERRY_F16, FERRY_U8, 4, images, interleaved),
         {0.75},
         1 << UP | 1 << WITHIN},
    };
    works[2].pair.scaling =
        &(ferry_scaling){sizeof(ferry_scaling), scales, 3, biases, 3, .channel_axis = 1};
    const arena a = open_arena(b, GIB);
    measure_all(&a, works, sizeof(works) / sizeof(*works));
    close_arena(&a);
}

void bench_strides(bench *b)
{
    const int64_t side = 16384;
    const int64_t square[] = {side, side};
    const int64_t half[] = {side, side / 2};
    const int64_t flipped_half[] = {side / 2, side};
    const int64_t by_rows[] = {4 * side, 4};
    const int64_t by_columns[] = {4, 4 * side};
    const int64_t pixels[] = {32 << 20, 3};
    const int64_t alternate = 32 << 20;
    /* Axes 3, 0, 5, 1, 4 and 2 of [10, 12, 14, 18, 30, 34]. */
    const int64_t six[] = {18, 10, 34, 12, 30, 14};
    const int64_t six_strides[] = {4080, 12337920, 4, 1028160, 136, 73440};
    const work works[] = {
        {"half of 16384^2 f32",
         pair_of(FERRY_F32, FERRY_F32, 2, half, by_rows),
         {0.85, 0.85},
         ALL_WAYS},
        {"that half transposed",
         pair_of(FERRY_F32, FERRY_F32, 2, flipped_half, by_columns),
         {0.85, 0.85},
         ALL_WAYS},
        {"the whole transposed",
         pair_of(FERRY_F32, FERRY_F32, 2, square, by_columns),
         {0.85, 0.85},
         ALL_WAYS},
        {"rows of 3 bytes in 4",
         pair_of(FERRY_U8, FERRY_U8, 2, pixels, (int64_t[]){4, 1}),
         {0},
         ALL_WAYS},
        {"every other f32",
         pair_of(FERRY_F32, FERRY_F32, 1, &alternate, (int64_t[]){8}),
         {0},
         ALL_WAYS},
        {"rank 6 permuted", pair_of(FERRY_F32, FERRY_F32, 6, six, six_strides), {0}, ALL_WAYS},
    };
    const arena a = open_arena(b, GIB);
    measure_all(&a, works, sizeof(works) / sizeof(*works));
    close_arena(&a);
}

void bench_layouts(bench *b)
{
    static const struct {
        const char *name;
        int rank;
        int64_t shape[4];
    } cases[] = {
        {"NHWC", 4, {128, 256, 64, 64}},      {"NC1HWC0", 4, {128, 256, 64, 64}},
        {"FRACTAL_Z", 4, {4096, 3648, 3, 3}}, {"FRACTAL_NZ", 2, {16384, 8192}},
        {"NCHW4", 4, {128, 256, 64, 64}},     {"CHWN4", 4, {128, 256, 64, 64}},
    };
    const arena a = open_arena(b, 257 * MIB);
    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        const ferry_pair pair = pair_of(FERRY_F16, FERRY_F16, cases[i].rank, cases[i].shape, NULL);
        ferry_layout layout = {.struct_size = sizeof(layout)};
        bench_check(b, ferry_layout_get(cases[i].name, &pair.src, NULL, &layout, &b->error));
        char names[2][40];
        snprintf(names[0], sizeof(names[0]), "256 MiB f16 to %s", cases[i].name);
        snprintf(names[1], sizeof(names[1]), "256 MiB f16 from %s", cases[i].name);
        work works[] = {{names[0], pair, {0.85, 0.85, 0.75}, ALL_WAYS},
                        {names[1], pair, {0.85, 0.85, 0.75}, 1 << DOWN | 1 << WITHIN}};
        works[0].pair.dst.layout = works[1].pair.src.layout = &layout;
        measure_all(&a, works, 2);
    }
    close_arena(&a);
}
