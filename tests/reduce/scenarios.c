/* Each rank plays all ranks in a model of its own, so equal results show that the ranks agree. */
#include "reduce/scenarios.h"

#include <math.h>
#include <stdio.h>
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

static int64_t rows_of(const trial *t, int tensor)
{
    const ferry_view *kind = &kinds[tensor];
    return t->options.block_size ? t->options.block_size
           : kind->rank          ? kind->shape[kind->rank - 1]
                                 : 1;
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
        {0},
        {.bits = 4, .range = FERRY_RANGE_MINMAX, .block_size = 32, .flags = FERRY_REDUCE_MEAN},
        {.range = FERRY_RANGE_RMS_MEAN_THRESHOLD, .flags = FERRY_REDUCE_NO_FEEDBACK},
    };
    for (int choice = 0; choice < 3; choice++) {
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
          "block size 0, not for rank");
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
    begin(&t, w, (ferry_reducer_options){0});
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
