/* Strided views that are special by their size or their neighbours; see also convert.c. */
#include "support/buffer.h"

TEST(columns_beside_a_destination_view_are_untouched)
{
    const size_t rows = 7168;
    const size_t row_bytes = 576 * sizeof(uint16_t);
    const size_t pitch = 1024 * sizeof(uint16_t);
    const int64_t shape[] = {7168, 576};
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, rows * pitch);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, rows * row_bytes);
    for (size_t row = 0; row < rows; row++)
        memcpy(dst.model + row * pitch, src.model + row * row_bytes, row_bytes);
    OK(ferry_copy(
        &(ferry_view){dst.memory, NULL, 0, shape, (int64_t[]){2048, 2}, 2, FERRY_BF16, NULL},
        &(ferry_view){src.memory, NULL, 0, shape, NULL, 2, FERRY_BF16, NULL}, NULL, &error));
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

TEST(rows_a_gibibyte_apart)
{
    enum {
        ROW = 16,
        GUARDED = 3 * ROW
    };
    const size_t pitch = (size_t)1 << 30;
    ferry_tensor *wide = NULL;
    OK(ferry_tensor_create(device, FERRY_U8, 1, (int64_t[]){(int64_t)(2 * pitch + GUARDED)}, &wide,
                           &error));
    unsigned char *memory = ferry_tensor_view(wide)->data;
    unsigned char *expected = random_bytes(GUARDED);
    unsigned char *rows = random_bytes((size_t)3 * ROW);
    for (size_t row = 0; row < 3; row++)
        rig->copy(memory + row * pitch, expected, GUARDED);

    const int64_t shape[] = {3, ROW};
    const ferry_view spread = {memory, NULL,     ROW, shape, (int64_t[]){(int64_t)pitch, 1},
                               2,      FERRY_U8, NULL};
    OK(ferry_copy(&spread, &(ferry_view){.data = rows, .shape = shape, .rank = 2}, NULL, &error));
    for (size_t row = 0; row < 3; row++) {
        memcpy(expected + ROW, rows + row * ROW, ROW);
        expect_bytes(memory + row * pitch, expected, GUARDED);
    }
    unsigned char back[3 * ROW];
    OK(ferry_copy(&(ferry_view){.data = back, .shape = shape, .rank = 2}, &spread, NULL, &error));
    assert_memory_equal(back, rows, sizeof(back));
    free(rows);
    free(expected);
    ferry_tensor_release(wide);
}

TEST(interleaved_views_of_one_buffer_do_not_overlap)
{
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 2000);
    for (size_t i = 0; i < b.bytes; i += 2)
        b.model[i] = b.model[i + 1];
    const ferry_view evens = {b.memory,       NULL, 0,        (int64_t[]){1000},
                              (int64_t[]){2}, 1,    FERRY_U8, NULL};
    ferry_view odds = evens;
    odds.offset = 1;
    OK(ferry_copy(&evens, &odds, NULL, &error));
    buffer_destroy(&b);
}

TEST(a_transposition_whose_rows_are_a_gibibyte_apart)
{
    enum {
        ROWS = 4,
        COLUMNS = 300
    };
    const int64_t pitch = (INT64_C(1) << 30) + (INT64_C(1) << 29);
    ferry_tensor *wide = NULL;
    OK(ferry_tensor_create(device, FERRY_U8, 1, (int64_t[]){(ROWS - 1) * pitch + COLUMNS}, &wide,
                           &error));
    unsigned char *memory = ferry_tensor_view(wide)->data;
    buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)ROWS * COLUMNS);
    const int64_t shape[] = {COLUMNS, ROWS};
    const ferry_view spread = {
        .data = memory, .shape = shape, .strides = (int64_t[]){1, pitch}, .rank = 2};
    OK(ferry_copy(&spread, &(ferry_view){.data = src.memory, .shape = shape, .rank = 2}, NULL,
                  &error));
    for (size_t i = 0; i < src.bytes; i += 7)
        expect_bytes(memory + i % ROWS * (size_t)pitch + i / ROWS, src.model + i, 1);

    uint16_t back[ROWS * COLUMNS];
    OK(ferry_copy(&(ferry_view){.data = back, .shape = shape, .rank = 2, .dtype = FERRY_U16},
                  &spread, NULL, &error));
    for (size_t i = 0; i < src.bytes; i++)
        assert_int_equal(back[i], src.model[i]);
    buffer_destroy(&src);
    ferry_tensor_release(wide);
}

TEST(a_broadcast_to_more_than_two_billion_elements)
{
    skip_unless(!UNDER_SANITIZER);
    enum {
        ROW = 4099
    };
    const int64_t shape[] = {(INT64_C(1) << 31) / ROW + 2, ROW};
    ferry_tensor *large = NULL;
    OK(ferry_tensor_create(device, FERRY_I8, 2, shape, &large, &error));
    buffer row = buffer_create(FERRY_PLACE_DEVICE, ROW);
    OK(ferry_copy(
        ferry_tensor_view(large),
        &(ferry_view){.data = row.memory, .shape = shape, .strides = (int64_t[]){0, 1}, .rank = 2},
        NULL, &error));
    for (int64_t i = shape[0] - 1; i >= 0; i -= 9973)
        expect_bytes((char *)ferry_tensor_view(large)->data + i * ROW, row.model, ROW);
    buffer_destroy(&row);
    ferry_tensor_release(large);
}

TEST(column_blocks_of_one_matrix_are_filled_by_one_list)
{
    enum {
        ROWS = 500,
        BLOCK = 24,
        BLOCKS = 3
    };
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)ROWS * BLOCKS * BLOCK);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, dst.bytes);
    const int64_t shape[] = {ROWS, BLOCK};
    const int64_t strides[] = {BLOCKS * BLOCK, 1};
    ferry_pair pairs[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        pairs[i] = (ferry_pair){
            .dst = {dst.memory, NULL, i * BLOCK, shape, strides, 2, FERRY_U8, NULL},
            .src = {src.memory, NULL, i * ROWS * BLOCK, shape, NULL, 2, FERRY_U8, NULL}};
        for (size_t row = 0; row < ROWS; row++)
            memcpy(dst.model + (row * BLOCKS + i) * BLOCK, src.model + (i * ROWS + row) * BLOCK,
                   BLOCK);
    }
    OK(ferry_copy_many(pairs, BLOCKS, NULL, &error));
    OK(ferry_copy(&pairs[1].dst, &pairs[1].dst, NULL, &error));
    pairs[1].dst.offset++;
    FAILS(ferry_copy_many(pairs, BLOCKS, NULL, &error), FERRY_E_INVALID,
          "tensor 2: the destination overlaps the destination of tensor 1");
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

SUITE(strided, CASE(a_transposition_whose_rows_are_a_gibibyte_apart),
      CASE(a_broadcast_to_more_than_two_billion_elements),
      CASE(column_blocks_of_one_matrix_are_filled_by_one_list),
      CASE(columns_beside_a_destination_view_are_untouched), CASE(rows_a_gibibyte_apart),
      CASE(interleaved_views_of_one_buffer_do_not_overlap))
