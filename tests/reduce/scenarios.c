/* Each rank plays all ranks in a model of its own, so equal results show that the ranks agree. */
#include "reduce/scenarios.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    TENSORS = 5,
    MOST_VALUES = 7 * 33,
    MOST_RANKS = 8,
};

static const ferry_view kinds[TENSORS] = {
    {.shape = (const int64_t[]){7, 33}, .rank = 2, .dtype = FERRY_F32},
    {.shape = (const int64_t[]){0, 4}, .rank = 2, .dtype = FERRY_F32},
    {.shape = (const int64_t[]){2, 50}, .rank = 2, .dtype = FERRY_F64},
    {.shape = (const int64_t[]){5, 1, 39}, .rank = 3, .dtype = FERRY_BF16},
    {.dtype = FERRY_F32},
};
static const int64_t counts[TENSORS] = {7 * 33, 0, 2 * 50, 5 * 39, 1};

static _Thread_local ferry_error error;

static void expect(bool condition, const char *text, int line)
{
    if (!condition) {
        fprintf(stderr, "%s:%d: %s is false; the last error was \"%s\"\n", __FILE__, line, text,
                error.message);
        _exit(1);
    }
}

#define EXPECT(condition) expect((condition), #condition, __LINE__)
#define OK(call) EXPECT((call) == FERRY_OK)
#define FAILS(call, wanted, words) EXPECT((call) == (wanted) && strstr(error.message, (words)))

/* ---- Tensors, which the tests read and write as doubles ---- */

static ferry_tensor *create(const world *w, ferry_dtype dtype, int rank, const int64_t *shape)
{
    ferry_tensor *tensor = NULL;
    OK(ferry_tensor_create(w->device, dtype, rank, shape, &tensor, &error));
    return tensor;
}

static void move(const ferry_view *tensor, double *numbers, bool is_written)
{
    const ferry_view host = {numbers, .shape = tensor->shape, .rank = tensor->rank,
                             .dtype = FERRY_F64};
    OK(ferry_copy(is_written ? tensor : &host, is_written ? &host : tensor, NULL, &error));
}

/* Few enough digits for every dtype. */
static double input(int step, int rank, int tensor, int64_t index)
{
    const uint64_t seed =
        (uint64_t)(((step * MOST_RANKS + rank) * TENSORS + tensor) * 1000 + index);
    const uint64_t mixed = seed * UINT64_C(0x9e3779b97f4a7c15);
    return (double)((mixed ^ mixed >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> 56) / 64 - 1.75;
}

/* ---- The model ---- */

typedef struct trial {
    const world *w;
    ferry_reducer_options options;
    ferry_reducer *reducer;
    ferry_tensor *tensors[TENSORS];
    ferry_view views[TENSORS];
    double residuals[TENSORS][MOST_RANKS + 1][MOST_VALUES]; /* the last is that of the sums */
} trial;

/* No tensor here is larger than a default block. */
static int64_t rows_of(const trial *t, int tensor)
{
    const ferry_view *kind = &kinds[tensor];
    if (t->options.block_size != 0)
        return t->options.block_size;
    if ((t->options.flags & FERRY_REDUCE_LAST_AXIS) == 0)
        return counts[tensor];
    return kind->rank ? kind->shape[kind->rank - 1] : 1;
}

/* Only the scalar is too small to pack. */
static bool is_plain(const trial *t, int tensor)
{
    return counts[tensor] == 1 && t->options.block_size == 0 &&
           (t->options.flags & FERRY_REDUCE_LAST_AXIS) == 0;
}

/* The values become what their codes stand for, and if `is_last` as the tensor would hold it. */
static void send(const trial *t, int tensor, double *values, double *residual, bool is_last)
{
    const ferry_dtype real = kinds[tensor].dtype == FERRY_F64 ? FERRY_F64 : FERRY_F32;
    ferry_tensor *made[] = {create(t->w, real, 1, &counts[tensor]),
                            create(t->w, real, 1, &counts[tensor]),
                            create(t->w, is_last ? kinds[tensor].dtype : real, 1, &counts[tensor])};
    char packed[MOST_VALUES * 24];
    int64_t shape[2];
    ferry_matrix m = {*ferry_tensor_view(made[0]),
                      {packed, .shape = shape, .rank = 2},
                      ferry_tensor_view(made[1]),
                      ferry_tensor_view(made[1]),
                      .block_size = rows_of(t, tensor)};
    ferry_quantize_options coding = {sizeof(coding), t->options.bits, .range = t->options.range};
    OK(ferry_packed_shape(&m.values, coding.bits, m.block_size, shape, &error));
    move(&m.values, values, true);
    move(m.residual, residual, true);
    OK(ferry_quantize(&m, 1, &coding, &error));
    if ((t->options.flags & FERRY_REDUCE_NO_FEEDBACK) == 0)
        move(m.residual, residual, false);
    m.values = *ferry_tensor_view(made[2]);
    coding.scale = is_last && (t->options.flags & FERRY_REDUCE_MEAN) ? 1.0 / t->w->ranks : 1;
    OK(ferry_unquantize(&m, 1, &coding, &error));
    move(&m.values, values, false);
    for (int i = 0; i < 3; i++)
        ferry_tensor_release(made[i]);
}

static int owner_of(const trial *t, int tensor, int64_t index)
{
    const int64_t rows = rows_of(t, tensor);
    const int64_t columns = (counts[tensor] + rows - 1) / rows;
    int owner = 0;
    for (int64_t end = 0;; owner++) {
        end += columns / t->w->ranks + (owner < columns % t->w->ranks);
        if (index / rows < end)
            return owner;
    }
}

static void model_step(trial *t, int step, int tensor, double *result)
{
    const int ranks = t->w->ranks;
    if (is_plain(t, tensor)) {
        double sum = 0;
        for (int rank = 0; rank < ranks; rank++)
            sum += input(step, rank, tensor, 0);
        result[0] = (float)(t->options.flags & FERRY_REDUCE_MEAN ? sum / ranks : sum);
        return;
    }
    double sent[MOST_RANKS][MOST_VALUES] = {0};
    for (int rank = 0; rank < ranks; rank++) {
        for (int64_t i = 0; i < counts[tensor]; i++)
            sent[rank][i] = input(step, rank, tensor, i);
        send(t, tensor, sent[rank], t->residuals[tensor][rank], ranks == 1);
    }
    for (int64_t i = 0; i < counts[tensor]; i++) {
        const int owner = owner_of(t, tensor, i);
        result[i] = sent[owner][i];
        for (int rank = 0; rank < ranks; rank++) {
            const double sum = rank != owner ? sent[rank][i] + result[i] : result[i];
            result[i] = kinds[tensor].dtype == FERRY_F64 ? sum : (float)sum;
        }
    }
    if (ranks > 1)
        send(t, tensor, result, t->residuals[tensor][MOST_RANKS], true);
}

/* ---- Steps ---- */

static void begin(trial *t, const world *w, ferry_reducer_options options)
{
    memset(t, 0, sizeof(*t));
    t->w = w;
    t->options = options;
    t->options.struct_size = sizeof(options);
    for (int i = 0; i < TENSORS; i++) {
        t->tensors[i] = create(w, kinds[i].dtype, kinds[i].rank, kinds[i].shape);
        t->views[i] = *ferry_tensor_view(t->tensors[i]);
    }
    OK(w->create(w, kinds, TENSORS, &t->options, &t->reducer, &error));
}

static void end(trial *t)
{
    ferry_reducer_destroy(t->reducer);
    for (int i = 0; i < TENSORS; i++)
        ferry_tensor_release(t->tensors[i]);
}

static void write_inputs(const trial *t, int step)
{
    double values[MOST_VALUES];
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        for (int64_t i = 0; i < counts[tensor]; i++)
            values[i] = input(step, t->w->rank, tensor, i);
        move(&t->views[tensor], values, true);
    }
}

static void expect_numbers(const ferry_view *tensor, const double *wanted, int64_t count)
{
    double seen[MOST_VALUES];
    move(tensor, seen, false);
    for (int64_t i = 0; i < count; i++)
        EXPECT(seen[i] == wanted[i]);
}

/* Odd ranks and even ones take turns to overlap theirs. */
static void take_step(trial *t, int step)
{
    write_inputs(t, step);
    if ((step + t->w->rank) % 2 == 0) {
        OK(ferry_allreduce(t->reducer, t->views, TENSORS, NULL, &error));
    } else {
        OK(ferry_allreduce_async(t->reducer, t->views, TENSORS, NULL, &error));
        FAILS(ferry_reducer_reset(t->reducer, &error), FERRY_E_BUSY, "yet to be waited for");
    }
    double wanted[TENSORS][MOST_VALUES];
    for (int tensor = 0; tensor < TENSORS; tensor++)
        model_step(t, step, tensor, wanted[tensor]);
    OK(ferry_allreduce_wait(t->reducer, FERRY_FOREVER, &error));

    size_t count = 0;
    const ferry_entry *residuals = ferry_reducer_residuals(t->reducer, &count);
    EXPECT(count == (t->options.flags & FERRY_REDUCE_NO_FEEDBACK ? 0 : 2 * TENSORS));
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        expect_numbers(&t->views[tensor], wanted[tensor], counts[tensor]);
        if (count > 0)
            expect_numbers(&residuals[2 * tensor].view, t->residuals[tensor][t->w->rank],
                           counts[tensor]);
    }
}

void scenario_steps_equal_the_model(const world *w)
{
    const ferry_reducer_options choices[] = {
        {.flags = FERRY_REDUCE_LAST_AXIS},
        {.bits = 2, .flags = FERRY_REDUCE_MEAN},
        {.bits = 4, .range = FERRY_RANGE_MINMAX, .block_size = 32, .flags = FERRY_REDUCE_MEAN},
        {.range = FERRY_RANGE_RMS_MEAN_THRESHOLD, .flags = FERRY_REDUCE_NO_FEEDBACK},
    };
    for (int choice = 0; choice < 4; choice++) {
        trial t;
        begin(&t, w, choices[choice]);
        for (int step = 0; step < 3; step++)
            take_step(&t, step);
        ferry_reducer_stats stats = {.struct_size = sizeof(stats)};
        OK(ferry_reducer_get_stats(t.reducer, &stats, &error));
        EXPECT(stats.steps == 3 && (stats.bytes_sent > 0) == (w->ranks > 1));
        /* Two ranks send each other every column once: 7 of 16 bytes, 2 of 24, 5 of 16 and 12. */
        EXPECT(choice != 0 || w->ranks != 2 || stats.bytes_sent == 3 * 252);
        end(&t);
    }
}

void scenario_residuals_are_saved_restored_and_reset(const world *w)
{
    char path[64];
    trial first;
    trial second;
    snprintf(path, sizeof(path), "residuals-%d-%d", (int)getpid(), w->rank);
    begin(&first, w, (ferry_reducer_options){.bits = 2});
    take_step(&first, 0);
    OK(ferry_reducer_save(first.reducer, path, &error));

    begin(&second, w, (ferry_reducer_options){.bits = 2, .block_size = 10});
    FAILS(ferry_reducer_load(second.reducer, path, &error), FERRY_E_INVALID,
          "default blocks, not for rank");
    end(&second);
    begin(&second, w, first.options);
    OK(ferry_reducer_load(second.reducer, path, &error));
    memcpy(second.residuals, first.residuals, sizeof(first.residuals));
    take_step(&second, 1);
    end(&second);

    OK(ferry_reducer_reset(first.reducer, &error));
    memset(first.residuals, 0, sizeof(first.residuals));
    take_step(&first, 2);
    end(&first);
    unlink(path);
}

void scenario_a_nan_reaches_all_and_passes(const world *w)
{
    trial t;
    begin(&t, w, (ferry_reducer_options){.flags = FERRY_REDUCE_LAST_AXIS});
    for (int step = 0; step < 2; step++) {
        double values[MOST_VALUES];
        write_inputs(&t, step);
        move(&t.views[0], values, false);
        values[40] = step == 0 && w->rank == w->ranks - 1 ? INFINITY : 1;
        move(&t.views[0], values, true);
        OK(ferry_allreduce(t.reducer, t.views, TENSORS, NULL, &error));
        move(&t.views[0], values, false);
        for (int i = 0; i < counts[0]; i++)
            EXPECT(!isfinite(values[i]) == (step == 0 && i / 33 == 1));
    }
    end(&t);
}

/* The last rank asks for this, and the others for the defaults. */
static void expect_refusal(const world *w, ferry_view tensor, size_t count,
                           ferry_reducer_options options, const char *words)
{
    const bool is_odd = w->rank == w->ranks - 1;
    const ferry_view tensors[] = {kinds[2], is_odd ? tensor : kinds[0], kinds[3]};
    ferry_reducer *reducer = NULL;
    options.struct_size = sizeof(options);
    FAILS(w->create(w, tensors, is_odd ? count : 2, is_odd ? &options : NULL, &reducer, &error),
          FERRY_E_INVALID, words);
}

void scenario_mistakes_reach_all(const world *w)
{
    const ferry_reducer_options usual = {0};
    ferry_view odd = kinds[0];
    expect_refusal(w, odd, 2, (ferry_reducer_options){.bits = 3}, "bits is 3");
    expect_refusal(w, odd, 2, (ferry_reducer_options){.range = 7}, "7 is not a range rule");
    expect_refusal(w, odd, 2,
                   (ferry_reducer_options){.block_size = 8, .flags = FERRY_REDUCE_LAST_AXIS},
                   "not both");
    if (w->ranks > 1) {
        expect_refusal(w, odd, 2, (ferry_reducer_options){.bits = 4},
                       "the bits: they have from 1 to 4");
        expect_refusal(w, odd, 3, usual, "disagree on the number of tensors");
        odd.shape = (const int64_t[]){33, 7};
        expect_refusal(w, odd, 2, usual, "tensor 1: the ranks disagree on its shape");
        odd.dtype = FERRY_F16;
        expect_refusal(w, odd, 2, usual, "disagree on its dtype");
    }

    trial t;
    begin(&t, w, usual);
    static const char *const complaints[] = {"tensor 0: its dtype or shape", "must be dense",
                                             "overlap", "made for 5 tensors, not 4"};
    for (int mistake = 0; mistake < 4; mistake++) {
        ferry_view views[TENSORS];
        memcpy(views, t.views, sizeof(views));
        const int made = w->rank == w->ranks - 1 ? mistake : -1;
        views[0].rank -= made == 0;
        views[0].strides = made == 1 ? (const int64_t[]){4, 28} : NULL;
        views[4].data = made == 2 ? views[0].data : views[4].data;
        write_inputs(&t, 0);
        ferry_status status = (mistake % 2 ? ferry_allreduce : ferry_allreduce_async)(
            t.reducer, views, TENSORS - (made == 3), NULL, &error);
        if (status == FERRY_OK)
            status = ferry_allreduce_wait(t.reducer, FERRY_FOREVER, &error);
        FAILS(status, FERRY_E_INVALID, complaints[mistake]);
        EXPECT((strncmp(error.message, "rank ", 5) == 0) == (made < 0));
    }
    take_step(&t, 0);
    end(&t);
}

/* ---- Defaults, on one tensor at a time ---- */

typedef struct single {
    ferry_reducer *reducer;
    ferry_tensor *tensor;
    const ferry_view *view;
    int64_t count;
    double *numbers;
} single;

static single single_begin(const world *w, ferry_view kind, ferry_reducer_options options)
{
    single s = {.tensor = create(w, kind.dtype, kind.rank, kind.shape), .count = 1};
    s.view = ferry_tensor_view(s.tensor);
    for (int axis = 0; axis < kind.rank; axis++)
        s.count *= kind.shape[axis];
    s.numbers = calloc((size_t)s.count, sizeof(double));
    options.struct_size = sizeof(options);
    OK(w->create(w, s.view, 1, &options, &s.reducer, &error));
    return s;
}

/* Reduces a tensor that is all `value`, and leaves the result in `numbers`. */
static void single_step(const single *s, double value)
{
    for (int64_t i = 0; i < s->count; i++)
        s->numbers[i] = value;
    move(s->view, s->numbers, true);
    OK(ferry_allreduce(s->reducer, s->view, 1, NULL, &error));
    move(s->view, s->numbers, false);
}

static void single_end(const single *s)
{
    ferry_reducer_destroy(s->reducer);
    ferry_tensor_release(s->tensor);
    free(s->numbers);
}

/* Two stages of coarse codes and residuals overshoot values that are this near 65504. */
static void expect_finite_means(const single *s)
{
    for (int step = 0; step < 4; step++) {
        for (int64_t i = 0; i < s->count; i++)
            s->numbers[i] = 28000 * input(0, 0, 0, i);
        move(s->view, s->numbers, true);
        OK(ferry_allreduce(s->reducer, s->view, 1, NULL, &error));
        move(s->view, s->numbers, false);
        for (int64_t i = 0; i < s->count; i++)
            EXPECT(isfinite(s->numbers[i]));
    }
}

void scenario_the_default_range_loses_no_column(const world *w)
{
    for (int bits = 1; bits <= 32; bits *= 2) {
        for (int64_t count = 3; count <= 3000; count *= 1000) {
            const ferry_view kind = {.shape = &count, .rank = 1, .dtype = FERRY_F16};
            const single s = single_begin(
                w, kind, (ferry_reducer_options){.bits = bits, .flags = FERRY_REDUCE_MEAN});
            for (int step = 0; step < 2; step++) {
                single_step(&s, 40000);
                for (int64_t i = 0; i < count; i++)
                    EXPECT(s.numbers[i] == 40000);
            }
            expect_finite_means(&s);
            single_end(&s);
        }
    }
}

/* Each of two ranks sends the whole tensor once, however it is striped. */
void scenario_default_blocks_suit_any_shape(const world *w)
{
    static const struct {
        int64_t shape[4];
        ferry_dtype dtype;
        int bits;
        uint64_t bytes;
    } cases[] = {
        {{256, 64, 1, 1}, FERRY_F32, 1, 8 * (8 + 256)}, /* 1/31 of the plain bytes */
        {{1, 1, 1, 16384}, FERRY_F32, 1, 8 * (8 + 256)},
        {{1, 683, 1, 3}, FERRY_F32, 1, 2 * (8 + 132)},
        {{64, 1, 1, 1}, FERRY_F32, 1, 8 + 8},
        {{1, 1, 1, 1}, FERRY_F32, 1, 4}, /* this and the rest are plain */
        {{5, 1, 1, 1}, FERRY_BF16, 1, 5 * 2},
        {{1, 1, 1, 2}, FERRY_F64, 1, 2 * 8},
        {{7, 500, 1, 1}, FERRY_F16, 16, 3500 * 2},
        {{7, 500, 1, 1}, FERRY_F32, 32, 3500 * 4},
    };
    for (size_t i = 0; w->ranks == 2 && i < sizeof(cases) / sizeof(cases[0]); i++) {
        const ferry_view kind = {.shape = cases[i].shape, .rank = 4, .dtype = cases[i].dtype};
        const single s = single_begin(w, kind, (ferry_reducer_options){.bits = cases[i].bits});
        single_step(&s, 1 + w->rank);
        ferry_reducer_stats stats = {.struct_size = sizeof(stats)};
        OK(ferry_reducer_get_stats(s.reducer, &stats, &error));
        EXPECT(stats.bytes_sent == cases[i].bytes);
        for (int64_t at = 0; at < s.count; at++)
            EXPECT(s.numbers[at] == 3);
        single_end(&s);
    }
}

/* As version 1.0 wrote it by default: stripes of whole rows. Value i is owed i + 1 by each rank. */
static void save_as_version_1_0(const world *w, const char *path, const int64_t shape[2],
                                ferry_dtype dtype)
{
    const int64_t share = shape[0] / w->ranks;
    const int64_t extra = shape[0] % w->ranks;
    const int64_t first = (w->rank * share + (w->rank < extra ? w->rank : extra)) * shape[1];
    const int64_t own = (share + (w->rank < extra)) * shape[1];
    ferry_tensor *tensors[] = {create(w, dtype, 2, shape), create(w, dtype, 1, &own)};
    const ferry_entry entries[] = {{"residual.0", .view = *ferry_tensor_view(tensors[0])},
                                   {"stripe_residual.0", .view = *ferry_tensor_view(tensors[1])}};
    double numbers[MOST_VALUES];
    for (int64_t i = 0; i < MOST_VALUES; i++)
        numbers[i] = (double)i + 1;
    move(&entries[0].view, numbers, true);
    move(&entries[1].view, numbers + first, true);

    char owner[64];
    snprintf(owner, sizeof(owner), "rank %d of %d, block size 0", w->rank, w->ranks);
    const ferry_metadata_item item = {"tensorferry_residuals", owner};
    const ferry_save_options options = {sizeof(options), .metadata = &item, .metadata_count = 1,
                                        .flags = FERRY_SAVE_ONE_FILE};
    OK(ferry_checkpoint_save(path, entries, 2, &options, &error));
    ferry_tensor_release(tensors[0]);
    ferry_tensor_release(tensors[1]);
}

/* Steps on zeros send what is owed, and at 16 bits two of them leave next to nothing. */
static void expect_all_sent(const world *w, const single *s)
{
    double totals[MOST_VALUES] = {0};
    for (int step = 0; step < 2; step++) {
        single_step(s, 0);
        for (int64_t i = 0; i < s->count; i++)
            totals[i] += s->numbers[i];
    }
    for (int64_t i = 0; i < s->count; i++)
        EXPECT(fabs(totals[i] - (double)((w->ranks + 1) * (i + 1))) < 1e-3);
}

void scenario_residuals_of_version_1_0_are_all_sent(const world *w)
{
    static const int64_t shapes[][2] = {{7, 33}, {2, 1}};
    static const ferry_reducer_options choices[] = {
        {.bits = 16}, {.bits = 32}, {.bits = 16, .flags = FERRY_REDUCE_LAST_AXIS}};
    char path[64];
    snprintf(path, sizeof(path), "residuals-%d-%d", (int)getpid(), w->rank);
    for (int i = 0; w->ranks > 1 && i < 2 * 3; i++) {
        const ferry_view kind = {
            .shape = shapes[i % 2], .rank = 2, .dtype = i < 2 ? FERRY_F64 : FERRY_F32};
        save_as_version_1_0(w, path, kind.shape, kind.dtype);
        const single first = single_begin(w, kind, choices[i / 2]);
        const single second = single_begin(w, kind, choices[(i / 2 + 1) % 3]);
        OK(ferry_reducer_load(first.reducer, path, &error));
        OK(ferry_reducer_load(second.reducer, path, &error)); /* which the next load replaces */
        OK(ferry_reducer_save(first.reducer, path, &error));
        OK(ferry_reducer_load(second.reducer, path, &error));
        expect_all_sent(w, &first);
        expect_all_sent(w, &second);
        single_end(&first);
        single_end(&second);
    }
    unlink(path);
}
