#include "support/gradient.h"

#include <float.h>
#include <math.h>

#include "support/arithmetic.h"

enum {
    GUARD_BYTES = 16
};

/* ---- Memory ---- */

static size_t size_of(ferry_dtype dtype)
{
    return (size_t)ferry_dtype_bits(dtype) / 8;
}

static numbers numbers_create(ferry_place place, ferry_dtype dtype, int rank, const int64_t *shape,
                              bool is_skewed)
{
    const size_t lead = GUARD_BYTES + (is_skewed ? size_of(dtype) : 0);
    const size_t bytes = (size_t)(shape[0] * (rank == 2 ? shape[1] : 1)) * size_of(dtype);
    numbers n = {.b = buffer_create(place, lead + bytes + GUARD_BYTES)};
    n.view = (ferry_view){
        .data = n.b.memory, .offset = lead, .shape = shape, .rank = rank, .dtype = dtype};
    return n;
}

static unsigned char *model_at(const numbers *n, int64_t index)
{
    return n->b.model + n->view.offset + (size_t)index * size_of(n->view.dtype);
}

static double decode_bits(ferry_dtype dtype, uint64_t bits)
{
    double wide = 0;
    float narrow = 0;
    memcpy(&wide, &bits, sizeof(wide));
    if (dtype == FERRY_F64)
        return wide;
    bits = dtype == FERRY_F32 ? bits : model_cast(FERRY_F32, dtype, bits, NULL);
    memcpy(&narrow, &bits, sizeof(narrow));
    return narrow;
}

static uint64_t encode_bits(ferry_dtype dtype, double value)
{
    const float narrow = (float)value;
    uint64_t bits = 0;
    if (dtype == FERRY_F64)
        memcpy(&bits, &value, sizeof(value));
    else
        memcpy(&bits, &narrow, sizeof(narrow));
    return size_of(dtype) > 2 ? bits : model_cast(dtype, FERRY_F32, bits, NULL);
}

double number_at(const numbers *n, int64_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, model_at(n, index), size_of(n->view.dtype));
    return decode_bits(n->view.dtype, bits);
}

void set_number(numbers *n, int64_t index, double value)
{
    const uint64_t bits = encode_bits(n->view.dtype, value);
    memcpy(model_at(n, index), &bits, size_of(n->view.dtype));
}

void publish(numbers *n)
{
    rig->copy(n->b.memory, n->b.model, n->b.bytes);
}

void adopt(numbers *n)
{
    const size_t lead = n->view.offset;
    rig->copy(n->b.model + lead, n->b.memory + lead, n->b.bytes - lead - GUARD_BYTES);
}

double random_number(void)
{
    const uint64_t bits = random_below(UINT64_MAX);
    return (double)((bits & 0x1fffff) + (bits >> 21 & 0x1fffff) + (bits >> 43)) * 0x1p-20 - 3;
}

void gradient_fill(gradient *g, double mean, double spread)
{
    for (int64_t i = 0; i < g->kind.count; i++)
        set_number(&g->values, i, mean + spread * random_number());
    publish(&g->values);
}

gradient *gradient_create(gradient_kind kind)
{
    const bool is_flat = kind.count % kind.rows != 0;
    const int rank = is_flat ? 1 : 2;
    const ferry_dtype real = kind.dtype == FERRY_F64 ? FERRY_F64 : FERRY_F32;
    const ferry_quantize_options options = {sizeof(options), kind.bits, .range = kind.range};
    if (kind.range == FERRY_RANGE_AUTO)
        kind.range = kind.bits == 1 ? FERRY_RANGE_RMS : FERRY_RANGE_MINMAX;
    gradient *g = malloc(sizeof(*g));
    *g = (gradient){kind, .shape = {is_flat ? kind.count : kind.count / kind.rows, kind.rows},
                    .options = options};
    g->values = numbers_create(FERRY_PLACE_DEVICE, kind.dtype, rank, g->shape, kind.is_skewed);
    g->residual = numbers_create(FERRY_PLACE_DEVICE, real, rank, g->shape, kind.is_skewed);
    if (kind.residual == RESIDUAL_APART)
        g->new_residual = numbers_create(FERRY_PLACE_DEVICE, real, rank, g->shape, false);
    const int64_t block_size = is_flat ? kind.rows : 0;
    OK(ferry_packed_shape(&g->values.view, kind.bits, block_size, g->packed_shape, &error));
    g->packed = numbers_create(kind.packed_in, FERRY_U8, 2, g->packed_shape, kind.is_skewed);

    const ferry_view *written[] = {&g->residual.view, &g->new_residual.view, NULL, NULL};
    g->matrix = (ferry_matrix){g->values.view, g->packed.view,
                               kind.residual != RESIDUAL_NONE ? &g->residual.view : NULL,
                               written[kind.residual], .block_size = block_size};
    gradient_fill(g, 0.1, 1);
    for (int64_t i = 0; i < kind.count; i++)
        set_number(&g->residual, i, 0.3 * random_number());
    publish(&g->residual);
    return g;
}

void gradient_destroy(gradient *g)
{
    buffer_destroy(&g->values.b);
    buffer_destroy(&g->packed.b);
    buffer_destroy(&g->residual.b);
    if (g->kind.residual == RESIDUAL_APART)
        buffer_destroy(&g->new_residual.b);
    free(g);
}

/* ---- The format. One operation on floats gives the same when it is done in double first. ---- */

static ferry_dtype real_of(const gradient *g)
{
    return g->residual.view.dtype;
}

static double rounded(const gradient *g, double value)
{
    return real_of(g) == FERRY_F64 ? value : (float)value;
}

static double greatest(const gradient *g)
{
    return real_of(g) == FERRY_F64 ? DBL_MAX : FLT_MAX;
}

static bool is_raw(const gradient *g)
{
    return g->kind.bits == ferry_dtype_bits(real_of(g));
}

static unsigned char *word_at(const gradient *g, int64_t column, int64_t index)
{
    return model_at(&g->packed, column * g->packed_shape[1] + index * (int64_t)size_of(real_of(g)));
}

static uint64_t read_word(const gradient *g, const unsigned char *at)
{
    uint64_t word = 0;
    memcpy(&word, at, size_of(real_of(g)));
    return word;
}

double gradient_range(const gradient *g, int64_t column, bool is_upper)
{
    return decode_bits(real_of(g), read_word(g, word_at(g, column, is_upper)));
}

static unsigned char *find_code(const gradient *g, int64_t index, int64_t *shift)
{
    const int64_t words =
        ferry_divide_up(g->kind.rows * g->kind.bits, ferry_dtype_bits(real_of(g)));
    const int64_t row = index % g->kind.rows;
    *shift = row / words * g->kind.bits;
    return word_at(g, index / g->kind.rows, 2 + row % words);
}

uint64_t gradient_code(const gradient *g, int64_t index)
{
    int64_t shift = 0;
    const uint64_t word = read_word(g, find_code(g, index, &shift));
    return word >> shift & UINT64_MAX >> (64 - g->kind.bits);
}

static void add_code(gradient *g, int64_t index, uint64_t code)
{
    int64_t shift = 0;
    unsigned char *at = find_code(g, index, &shift);
    const uint64_t word = read_word(g, at) | code << shift;
    memcpy(at, &word, size_of(real_of(g)));
}

typedef struct ladder {
    double lower, upper, top, scale, step;
} ladder;

static ladder ladder_of(const gradient *g, int64_t column)
{
    ladder l = {gradient_range(g, column, false), gradient_range(g, column, true),
                .top = ldexp(1, g->kind.bits) - 1};
    const double steps = g->kind.bits == 1 ? 2 : l.top;
    const double width = rounded(g, l.upper - l.lower);
    l.scale = width < 1e-36F ? 0 : rounded(g, steps / width);
    l.step = width < 1e-36F ? 0 : rounded(g, width / steps);
    return l;
}

static double decode(const gradient *g, const ladder *l, uint64_t code)
{
    return is_raw(g) ? decode_bits(real_of(g), code)
                     : rounded(g, rounded(g, ((double)code + 0.5) * l->step) + l->lower);
}

static uint64_t encode(const gradient *g, const ladder *l, double value)
{
    if (is_raw(g))
        return encode_bits(real_of(g), value);
    if (g->kind.bits == 1 && g->kind.range == FERRY_RANGE_RMS)
        return value >= 0;
    if (g->kind.bits == 1)
        return value >= rounded(g, 0.5 * rounded(g, l->upper + l->lower));
    if (value <= l->lower || value >= l->upper)
        return value <= l->lower ? 0 : (uint64_t)l->top;
    return (uint64_t)rounded(g, rounded(g, value - l->lower) * l->scale);
}

static double incoming(const gradient *g, int64_t index)
{
    return g->kind.residual != RESIDUAL_NONE ? number_at(&g->residual, index) : 0;
}

static double coded_value(const gradient *g, int64_t index)
{
    return rounded(g, number_at(&g->values, index) + incoming(g, index));
}

/* In long double, where nothing overflows. False if a value is not finite. */
static bool exact_range(const gradient *g, int64_t begin, int64_t end, long double range[2])
{
    const long double rows = (long double)(end - begin);
    long double sides[2] = {0}, counts[2] = {0}, squares = 0, deviations = 0;
    range[0] = range[1] = coded_value(g, begin);
    for (int64_t i = begin; i < end; i++) {
        const long double value = coded_value(g, i);
        sides[value >= 0] += value;
        counts[value >= 0]++;
        squares += value * value;
        range[0] = value < range[0] ? value : range[0];
        range[1] = value > range[1] ? value : range[1];
    }
    long double centre = 0;
    long double reach = 4 * sqrtl(squares / rows);
    if (g->kind.bits == 1 && g->kind.range == FERRY_RANGE_RMS) {
        centre = (sides[0] / fmaxl(counts[0], 1) + sides[1] / fmaxl(counts[1], 1)) / 2;
        reach = 2 * (sides[1] / fmaxl(counts[1], 1) - centre);
    } else if (g->kind.bits == 1) {
        centre = (sides[0] + sides[1]) / rows;
        for (int64_t i = begin; i < end; i++)
            deviations += fabsl(coded_value(g, i) - centre);
        reach = 2 * deviations / rows;
    }
    const long double step = (range[1] - range[0]) / (ldexpl(1, g->kind.bits) - 1);
    const bool keeps_extremes = g->kind.range == FERRY_RANGE_MINMAX && g->kind.bits > 1 &&
                                fmaxl(range[1] - range[0], range[1]) + step <= greatest(g);
    const long double limit = greatest(g) * (keeps_extremes ? 1 : g->kind.bits == 1 ? 0.5 : 0.375);
    for (int side = 0; side < 2; side++) {
        if (g->kind.range != FERRY_RANGE_MINMAX)
            range[side] = side ? centre + reach : centre - reach;
        range[side] = fminl(fmaxl(range[side], -limit), limit);
    }
    return isfinite(squares);
}

/* Gives whether all the values are finite. */
static bool check_range(const gradient *g, const ladder *l, int64_t begin, int64_t end)
{
    long double exact[2];
    if (!exact_range(g, begin, end, exact)) {
        assert_true(isnan(l->lower) && isnan(l->upper));
        return false;
    }
    /* No sum in the values' own type has more than 256 terms. */
    const long double precision = 128 * (real_of(g) == FERRY_F64 ? DBL_EPSILON : FLT_EPSILON);
    const long double slack = g->kind.range == FERRY_RANGE_MINMAX ? 1e-30 : 1e-21;
    const long double allowed = precision * fmaxl(fabsl(exact[0]), fabsl(exact[1])) + slack;
    if (!(fabsl(l->lower - exact[0]) <= allowed && fabsl(l->upper - exact[1]) <= allowed))
        fail_msg("the range of rows %d to %d is (%.17g, %.17g), not (%.17Lg, %.17Lg)", (int)begin,
                 (int)end, l->lower, l->upper, exact[0], exact[1]);
    return true;
}

void gradient_model_quantizing(gradient *g)
{
    numbers *kept = g->kind.residual == RESIDUAL_APART ? &g->new_residual : &g->residual;
    adopt(&g->packed);
    for (int64_t column = 0; column < g->packed_shape[0]; column++) {
        const int64_t begin = column * g->kind.rows;
        const int64_t end = ferry_least(begin + g->kind.rows, g->kind.count);
        const ladder l = ladder_of(g, column);
        const bool is_spoilt = !check_range(g, &l, begin, end) && !is_raw(g);
        memset(word_at(g, column, 2), 0, (size_t)g->packed_shape[1] - 2 * size_of(real_of(g)));
        for (int64_t i = begin; i < end; i++) {
            const double value = coded_value(g, i);
            const uint64_t code = is_spoilt ? 0 : encode(g, &l, value);
            double rest = is_raw(g) ? 0 : rounded(g, value - decode(g, &l, code));
            rest = fmin(fmax(rest, -greatest(g)), greatest(g));
            if (is_spoilt)
                rest = isfinite(incoming(g, i)) ? incoming(g, i) : 0;
            add_code(g, i, code);
            if (g->kind.residual != RESIDUAL_NONE)
                set_number(kept, i, rest);
        }
    }
}

void gradient_model_unquantizing(gradient *g, bool adds, double scale)
{
    ladder l = {0};
    for (int64_t i = 0; i < g->kind.count; i++) {
        l = i % g->kind.rows == 0 ? ladder_of(g, i / g->kind.rows) : l;
        const double value = rounded(g, decode(g, &l, gradient_code(g, i)) * rounded(g, scale));
        set_number(&g->values, i, adds ? value + number_at(&g->values, i) : value);
    }
}

void gradient_quantize(gradient *g)
{
    OK(ferry_quantize(&g->matrix, 1, &g->options, &error));
    gradient_model_quantizing(g);
    buffer_check(&g->packed.b);
    buffer_check(g->kind.residual == RESIDUAL_APART ? &g->new_residual.b : &g->residual.b);
}

void gradient_unquantize(gradient *g, bool adds, double scale)
{
    ferry_quantize_options options = g->options;
    options.flags |= adds ? FERRY_QUANTIZE_ADD : 0;
    options.scale = scale != 1 ? scale : 0;
    OK(ferry_unquantize(&g->matrix, 1, &options, &error));
    gradient_model_unquantizing(g, adds, scale);
    buffer_check(&g->values.b);
}
