/* The quantizer's numbers. */
#include <fenv.h>
#include <float.h>
#include <math.h>

#include "base/isa.h"
#include "support/gradient.h"

static const ferry_dtype dtypes[] = {FERRY_F32, FERRY_F64, FERRY_F16, FERRY_BF16};

static gradient_kind plain(ferry_dtype dtype, int bits, int range, int64_t rows, int64_t columns)
{
    return (gradient_kind){dtype, bits,           (ferry_range_rule)range,
                           rows,  rows * columns, .packed_in = FERRY_PLACE_DEVICE};
}

static int widest(ferry_dtype dtype)
{
    return dtype == FERRY_F64 ? 64 : 32;
}

static void there_and_back(gradient_kind kind)
{
    gradient *g = gradient_create(kind);
    gradient_quantize(g);
    gradient_unquantize(g, true, random_below(2) ? 1 : 1.0 / 3);
    gradient_unquantize(g, false, 1);
    gradient_destroy(g);
}

static gradient_kind random_kind(int64_t rows, int64_t most_values)
{
    const ferry_dtype dtype = dtypes[random_below(4)];
    const int bits = random_below(3) ? 1 << random_below(dtype == FERRY_F64 ? 7 : 6) : 1;
    gradient_kind kind = plain(dtype, bits, (int)random_below(4), rows,
                               1 + (int64_t)random_below((uint64_t)(most_values / rows)));
    kind.count -= random_below(3) == 0 ? (int64_t)random_below((uint64_t)rows) : 0;
    kind.packed_in = (ferry_place)random_below(3);
    kind.residual = random_below(2) ? RESIDUAL_IN_PLACE : (unsigned)random_below(4);
    kind.is_skewed = random_below(4) == 0;
    return kind;
}

/* A real GPU has kernels of its own for each kind, so it gets the most. */
static int rounds(int usual)
{
    return UNDER_SANITIZER                     ? (usual + 7) / 8
           : rig->is_gpu && rig != &strict_rig ? 4 * usual
                                               : usual;
}

TEST(the_bytes_of_a_small_column)
{
    float values[33];
    for (int i = 0; i < 33; i++)
        values[i] = i == 1 || i == 2 || i == 32 ? 3.0F : -1.0F;
    uint32_t packed[4];
    const ferry_matrix matrix = {
        .values = {values, .shape = (int64_t[]){33}, .rank = 1, .dtype = FERRY_F32},
        .packed = {packed, .shape = (int64_t[]){16}, .rank = 1}};
    OK(ferry_quantize(&matrix, 1, NULL, &error));
    const uint32_t minus_3 = 0xc0400000;
    const uint32_t plus_5 = 0x40a00000;
    const uint32_t expected[4] = {minus_3, plus_5, 1U << 1 | 1U << 16, 1U << 0};
    assert_memory_equal(packed, expected, sizeof(expected));
}

TEST(short_columns_of_every_kind)
{
    static const int64_t heights[] = {1,   2,   3,   4,   31,  32,   33,   63,   64,  65,
                                      100, 128, 256, 489, 512, 1000, 1024, 1025, 2048};
    for (int round = 0; round < rounds(16); round++) {
        for (size_t i = 0; i < FERRY_COUNT_OF(heights); i++)
            there_and_back(random_kind(heights[i], round % 4 ? 2500 : 10000));
    }
}

TEST(tall_columns_of_every_kind)
{
    static const int64_t heights[] = {4096, 4097, 8193, 20000, 32768, 55000, 65536, 65537, 140032};
    for (int round = 0; round < rounds(3); round++) {
        for (size_t i = 0; i < FERRY_COUNT_OF(heights); i++)
            there_and_back(random_kind(heights[i], 2 * heights[i]));
    }
}

TEST(all_instruction_sets_and_thread_counts_agree)
{
    skip_unless(!rig->is_gpu);
    for (int round = 0; round < rounds(16); round++) {
        gradient_kind kind =
            random_kind(round % 8 ? 1 + (int64_t)random_below(3000) : 70001, 70001);
        kind.residual = RESIDUAL_APART;
        gradient *g = gradient_create(kind);
        gradient_quantize(g);
        for (ferry_isa isa = FERRY_ISA_PORTABLE; isa < FERRY_ISA_COUNT; isa++) {
            ferry_isa_set_limit(isa);
            OK(ferry_configure(&(ferry_config){sizeof(ferry_config), .threads = 1 + 2 * isa},
                               &error));
            OK(ferry_quantize(&g->matrix, 1, &g->options, &error));
            buffer_check(&g->packed.b);
            buffer_check(&g->new_residual.b);
        }
        for (ferry_isa isa = FERRY_ISA_PORTABLE; isa + 1 < FERRY_ISA_COUNT; isa++) {
            ferry_isa_set_limit(isa);
            gradient_unquantize(g, isa == FERRY_ISA_PORTABLE, 1);
        }
        ferry_isa_set_limit(FERRY_ISA_COUNT);
        gradient_destroy(g);
    }
}

TEST(the_callers_rounding_mode_does_not_matter)
{
    gradient *g = gradient_create(plain(FERRY_F32, 8, FERRY_RANGE_RMS, 100, 5));
    fesetround(FE_UPWARD);
    const ferry_status status = ferry_quantize(&g->matrix, 1, &g->options, &error);
    const int mode = fegetround();
    fesetround(FE_TONEAREST);
    OK(status);
    assert_int_equal(mode, FE_UPWARD);
    gradient_model_quantizing(g);
    gradient_destroy(g);
}

/* The sum of what is sent, plus what is held back, is the sum of what was given. */
TEST(nothing_is_lost_in_a_thousand_steps)
{
    enum {
        ROWS = 50,
        COUNT = 3 * ROWS
    };
    static const int widths[] = {1, 1, 1, 2, 4, 8};
    for (size_t i = 0; i < (UNDER_SANITIZER ? 1 : 2 * FERRY_COUNT_OF(widths)); i++) {
        gradient *g =
            gradient_create(plain(dtypes[i % 2], widths[i / 2], 1 + (int)i / 2 % 3, ROWS, 3));
        double balance[COUNT];
        for (int at = 0; at < COUNT; at++)
            balance[at] = number_at(&g->residual, at);
        for (int step = 0; step < 1000; step++) {
            gradient_fill(g, 0.1, 1);
            for (int at = 0; at < COUNT; at++)
                balance[at] += number_at(&g->values, at);
            gradient_quantize(g);
            gradient_unquantize(g, false, 1);
            for (int at = 0; at < COUNT; at++)
                balance[at] -= number_at(&g->values, at);
        }
        for (int at = 0; at < COUNT; at++) {
            assert_true(fabs(balance[at] - number_at(&g->residual, at)) < (i % 2 ? 1e-11 : 2e-4));
            assert_true(fabs(balance[at]) < 100);
        }
        gradient_destroy(g);
    }
}

/* A running sum of floats is off by a hundredth here. */
TEST(sums_stay_accurate_on_a_very_tall_column)
{
    skip_unless(!UNDER_SANITIZER && rig != &strict_rig);
    for (int i = 0; i < 3; i++) {
        gradient_kind kind = plain(FERRY_F32, i < 2 ? 1 : 4,
                                   i == 1 ? FERRY_RANGE_RMS_MEAN_THRESHOLD : FERRY_RANGE_RMS,
                                   1 << (i < 2 ? 22 : 24), 1);
        kind.residual = RESIDUAL_NONE;
        gradient *g = gradient_create(kind);
        gradient_quantize(g);
        gradient_destroy(g);
    }
}

/* Each rule, both word sizes, and columns that fit on a chip and do not. */
static void for_each_rule(void (*check)(gradient *g))
{
    static const int widths[] = {1, 2, 8, 0};
    for (int i = 0; i < 2 * 3 * 4; i++) {
        const ferry_dtype dtype = dtypes[i % 2];
        const int bits = widths[i / 6] != 0 ? widths[i / 6] : widest(dtype);
        const bool tries_tall = rounds(1) > 1 || (i < 6 && !UNDER_SANITIZER);
        for (int64_t rows = 70; rows <= (tries_tall ? 70000 : 70); rows *= 1000) {
            gradient *g = gradient_create(plain(dtype, bits, 1 + i / 2 % 3, rows, 3));
            check(g);
            gradient_destroy(g);
        }
    }
}

static void expect_finite(const gradient *g, const numbers *n)
{
    for (int64_t i = 0; i < g->kind.count; i++)
        assert_true(isfinite(number_at(n, i)));
}

static void check_huge_values(gradient *g)
{
    const double most = g->kind.dtype == FERRY_F64 ? DBL_MAX : FLT_MAX;
    const int64_t rows = g->kind.rows;
    for (int64_t i = 0; i < rows; i++) {
        set_number(&g->values, i, most / 40 * random_number());
        set_number(&g->values, rows + i, i == 5 ? -most : most);
    }
    set_number(&g->values, 2 * rows + 9, 4 * sqrt(most)); /* only its square overflows */
    publish(&g->values);
    gradient_quantize(g);
    gradient_unquantize(g, false, 1);
    expect_finite(g, &g->values);
    expect_finite(g, &g->residual);
}

TEST(huge_values_overflow_nothing)
{
    for_each_rule(check_huge_values);
}

TEST(float16_overflows_only_where_the_values_did)
{
    for (int bits = 2; bits <= 16; bits *= 2) {
        gradient_kind kind = plain(FERRY_F16, bits, FERRY_RANGE_MINMAX, bits == 4 ? 4096 : 40, 2);
        kind.residual = RESIDUAL_NONE;
        gradient *g = gradient_create(kind);
        set_number(&g->values, 1, 65504);
        publish(&g->values);
        gradient_quantize(g);
        for (int scale = 1; scale <= 2; scale++) {
            g->options.scale = scale;
            OK(ferry_unquantize(&g->matrix, 1, &g->options, &error));
            adopt(&g->values);
            assert_true(number_at(&g->values, 1) == (scale == 1 ? 65504 : INFINITY));
        }
        gradient_destroy(g);
    }
}

TEST(saturating_keeps_finite_values_in_float16)
{
    for (int bits = 2; bits <= 32; bits *= 4) {
        gradient_kind kind = plain(FERRY_F16, bits, FERRY_RANGE_AUTO, bits == 8 ? 8192 : 40, 2);
        gradient *g = gradient_create(kind);
        set_number(&g->values, 1, 60000);
        set_number(&g->values, 2, -60000);
        set_number(&g->values, kind.rows, INFINITY);
        publish(&g->values);
        gradient_quantize(g);
        g->options.scale = 100;
        g->options.flags = FERRY_QUANTIZE_SATURATE;
        OK(ferry_unquantize(&g->matrix, 1, &g->options, &error));
        adopt(&g->values);
        assert_true(number_at(&g->values, 1) == 65504 && number_at(&g->values, 2) == -65504);
        assert_true(!isfinite(number_at(&g->values, kind.rows)));
        gradient_destroy(g);
    }
}

static void check_spoilt_columns(gradient *g)
{
    const int64_t rows = g->kind.rows;
    const int64_t bad[] = {rows - 1, 2 * rows + 3};
    const double before = number_at(&g->residual, 0);
    const bool is_raw = g->kind.bits == widest(g->kind.dtype);
    /* A whole word would show which NaN the addition gave, and that is up to the processor. */
    set_number(&g->values, bad[0], is_raw ? INFINITY : NAN);
    set_number(random_below(2) ? &g->values : &g->residual, bad[1], -INFINITY);
    publish(&g->values);
    publish(&g->residual);
    gradient_quantize(g);
    expect_finite(g, &g->residual);

    assert_true(number_at(&g->residual, 0) == (is_raw ? 0 : before));
    OK(ferry_unquantize(&g->matrix, 1, &g->options, &error));
    adopt(&g->values);
    for (int64_t i = 0; i < g->kind.count; i++)
        assert_int_equal(!isfinite(number_at(&g->values, i)),
                         is_raw ? i == bad[0] || i == bad[1] : i / rows != 1);

    gradient_fill(g, 0, 1);
    gradient_quantize(g);
    gradient_unquantize(g, false, 1);
    expect_finite(g, &g->values);
}

TEST(a_nan_or_infinity_shows_once_and_spares_the_residual)
{
    for_each_rule(check_spoilt_columns);
}

static void check_flat_columns(gradient *g)
{
    const int64_t rows = g->kind.rows;
    for (int64_t i = 0; i < g->kind.count; i++) {
        set_number(&g->values, i, i < rows ? 0 : i < 2 * rows ? -2.5 : 3e-36 * random_number());
        set_number(&g->residual, i, 0);
    }
    publish(&g->values);
    publish(&g->residual);
    gradient_quantize(g);
    gradient_unquantize(g, false, 1);
    expect_finite(g, &g->residual);
    for (int64_t i = 0; i < rows; i++)
        assert_true(number_at(&g->values, i) == 0 && number_at(&g->residual, i) == 0);
}

TEST(zeros_constants_and_tiny_values)
{
    for_each_rule(check_flat_columns);
}

TEST(minmax_misses_by_half_a_step_at_most)
{
    for (int bits = 1; bits <= 16; bits *= 2) {
        gradient *g = gradient_create(plain(FERRY_F32, bits, FERRY_RANGE_MINMAX, 64, 20));
        set_number(&g->values, 7, 1000);
        publish(&g->values);
        gradient_quantize(g);
        for (int64_t i = 0; i < g->kind.count; i++) {
            const double width = gradient_range(g, i / 64, true) - gradient_range(g, i / 64, false);
            const double step = width / (bits == 1 ? 2 : (1 << bits) - 1);
            assert_true(fabs(number_at(&g->residual, i)) <= step / 2 + 3e-7 * width);
        }
        gradient_destroy(g);
    }
}

TEST(the_default_range_clips_no_value)
{
    for (int i = 0; i < 8; i++) {
        const int bits = 2 << i / 2;
        const double most = i % 2 ? DBL_MAX : FLT_MAX;
        gradient_kind kind = plain(dtypes[i % 2], bits, FERRY_RANGE_AUTO, 1000, 4);
        kind.residual = RESIDUAL_NONE;
        gradient *g = gradient_create(kind);
        double given[4][1000];
        for (int row = 0; row < 1000; row++) {
            set_number(&g->values, row, row == 7 ? 6.06 : 0.5 * random_number());
            set_number(&g->values, 1000 + row, 40000);
            set_number(&g->values, 2000 + row, row == 7 ? 0.7 * most : random_number());
            set_number(&g->values, 3000 + row, -most);
            for (int column = 0; column < 4; column++)
                given[column][row] = number_at(&g->values, 1000 * column + row);
        }
        publish(&g->values);
        gradient_quantize(g);
        gradient_unquantize(g, false, 1);
        for (int column = 0; column < 4; column++) {
            const double width = gradient_range(g, column, true) - gradient_range(g, column, false);
            for (int row = 0; row < 1000; row++) {
                const double miss = number_at(&g->values, 1000 * column + row) - given[column][row];
                assert_true(fabs(miss) <= width / ((1 << bits) - 1) / 2 + 3e-7 * width);
            }
        }
        gradient_destroy(g);
    }
}

TEST(a_residual_alone_is_updated_in_place)
{
    float values[] = {1, 3, -1, -5};
    float residual[4] = {0};
    char packed[12];
    const int64_t count = 4;
    const ferry_view kept = {residual, .shape = &count, .rank = 1, .dtype = FERRY_F32};
    const ferry_matrix matrix = {
        .values = {values, .shape = &count, .rank = 1, .dtype = FERRY_F32},
        .packed = {packed, .shape = (int64_t[]){12}, .rank = 1, .dtype = FERRY_U8},
        .residual = &kept};
    OK(ferry_quantize(&matrix, 1, NULL, &error));
    const float missed[] = {-1, 1, 2, -2};
    assert_memory_equal(residual, missed, sizeof(missed));
}

TEST(many_matrices_in_one_call_some_of_them_empty)
{
    enum {
        COUNT = 80
    };
    gradient *gradients[COUNT];
    ferry_matrix matrices[COUNT];
    for (int i = 0; i < COUNT; i++) {
        gradient_kind kind = random_kind(i == 40 ? 70000 : 1 + (int64_t)random_below(300),
                                         i % 40 == 0 ? 200000 : 600);
        kind.bits = 16;
        kind.range = FERRY_RANGE_RMS;
        kind.count = i % 9 == 0 ? 0 : kind.count;
        gradients[i] = gradient_create(kind);
        matrices[i] = gradients[i]->matrix;
    }
    OK(ferry_quantize(matrices, COUNT, &gradients[0]->options, &error));
    OK(ferry_unquantize(matrices, COUNT, &gradients[0]->options, &error));
    for (int i = 0; i < COUNT; i++) {
        gradient_model_quantizing(gradients[i]);
        gradient_model_unquantizing(gradients[i], false, 1);
        gradient_destroy(gradients[i]);
    }

    int64_t shape[2];
    const ferry_matrix no_rows = {
        .values = {.shape = (int64_t[]){5, 0}, .rank = 2, .dtype = FERRY_F32},
        .packed = {.shape = shape, .rank = 2}};
    OK(ferry_packed_shape(&no_rows.values, 1, 0, shape, &error));
    assert_int_equal(shape[0], 0);
    OK(ferry_quantize(&no_rows, 1, NULL, &error));
    OK(ferry_unquantize(NULL, 0, NULL, &error));
}

SUITE(quantize, CASE(the_bytes_of_a_small_column), CASE(short_columns_of_every_kind),
      CASE(tall_columns_of_every_kind), CASE(all_instruction_sets_and_thread_counts_agree),
      CASE(the_callers_rounding_mode_does_not_matter), CASE(nothing_is_lost_in_a_thousand_steps),
      CASE(sums_stay_accurate_on_a_very_tall_column), CASE(huge_values_overflow_nothing),
      CASE(float16_overflows_only_where_the_values_did),
      CASE(saturating_keeps_finite_values_in_float16),
      CASE(a_nan_or_infinity_shows_once_and_spares_the_residual),
      CASE(zeros_constants_and_tiny_values), CASE(minmax_misses_by_half_a_step_at_most),
      CASE(the_default_range_clips_no_value), CASE(a_residual_alone_is_updated_in_place),
      CASE(many_matrices_in_one_call_some_of_them_empty))
