/* Sizes of views. */
#include "support/harness.h"

static ferry_status measure(ferry_dtype dtype, int rank, const int64_t *shape, uint64_t *bytes)
{
    const ferry_view view = ferry_view_of(NULL, dtype, rank, shape);
    return ferry_view_bytes(&view, bytes, &error);
}

TEST(sizes_count_whole_bytes)
{
    const struct {
        ferry_dtype dtype;
        int rank;
        int64_t shape[3];
        uint64_t bytes;
    } cases[] = {
        {FERRY_F64, 0, {0}, 8},
        {FERRY_BF16, 3, {2, 3, 5}, 60},
        {FERRY_F32, 2, {2, 0}, 0},
        {FERRY_F4_E2M1, 2, {2, 4}, 4},
        {FERRY_F6_E3M2, 1, {4}, 3},
        {FERRY_F4_E2M1, 2, {3, 0}, 0},
        {FERRY_C64, 1, {1L << 40}, 8UL << 40},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        uint64_t bytes = 1;
        OK(measure(cases[i].dtype, cases[i].rank, cases[i].shape, &bytes));
        assert_int_equal(bytes, cases[i].bytes);
    }
}

TEST(bad_shapes_are_named)
{
    uint64_t bytes = 0;
    FAILS(measure(FERRY_F32, 2, (int64_t[]){2, -1}, &bytes), FERRY_E_INVALID,
          "float32 [2, -1] has a negative size");
    FAILS(measure(FERRY_F32, 2, (int64_t[]){1L << 32, 1L << 32}, &bytes), FERRY_E_INVALID,
          "overflows");
    FAILS(measure(FERRY_U8, 3, (int64_t[]){0, 1L << 62, 4}, &bytes), FERRY_E_INVALID, "overflows");
    FAILS(measure(FERRY_F4_E2M1, 2, (int64_t[]){1, 3}, &bytes), FERRY_E_INVALID,
          "whole number of bytes");
    FAILS(measure(FERRY_U8, 1, NULL, &bytes), FERRY_E_INVALID, "the shape is NULL");
    FAILS(measure(FERRY_U8, -1, NULL, &bytes), FERRY_E_INVALID, "the rank is -1");
    FAILS(measure(FERRY_U8, FERRY_MAX_RANK + 1, (int64_t[]){1}, &bytes), FERRY_E_INVALID,
          "from 0 to 32");
    FAILS(measure((ferry_dtype)99, 0, NULL, &bytes), FERRY_E_INVALID, "99 is not a dtype");
    assert_null(ferry_dtype_name((ferry_dtype)-1));
}

TEST(a_view_of_const_data_is_a_source)
{
    static const int16_t read_only[] = {1, -2, 3};
    const int64_t shape[] = {3};
    int32_t wider[3] = {0};
    const ferry_view src = ferry_view_of(read_only, FERRY_I16, 1, shape);
    const ferry_view dst = ferry_view_of(wider, FERRY_I32, 1, shape);
    OK(ferry_copy(&dst, &src, NULL, &error));
    assert_memory_equal(wider, ((int32_t[]){1, -2, 3}), sizeof(wider));
}

SUITE(view, CASE(sizes_count_whole_bytes), CASE(bad_shapes_are_named),
      CASE(a_view_of_const_data_is_a_source))
