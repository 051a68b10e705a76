/* Views with strides, against a model that copies one element at a time. */
#include "support/buffer.h"

enum {
    MOST_AXES = 5
};

typedef struct layout {
    int64_t strides[MOST_AXES];
    int64_t first;
    int64_t bytes;
} layout;

/* The axes in a random order, some padded, some reversed and, for a source, some broadcast. */
static layout random_layout(const int64_t *shape, int rank, int64_t element, bool may_broadcast)
{
    layout l = {.first = (int64_t)random_below(8), .bytes = element};
    const int start = (int)random_below(2) * (int)random_below(MOST_AXES);
    for (int i = rank - 1; i >= 0; i--) {
        const int axis = (i + start) % rank;
        if (may_broadcast && random_below(8) == 0)
            continue;
        l.strides[axis] = l.bytes + (random_below(3) == 0 ? (int64_t)random_below(9) : 0);
        l.bytes = l.strides[axis] * shape[axis];
        if (random_below(5) == 0) {
            l.first += l.strides[axis] * (shape[axis] - 1);
            l.strides[axis] = -l.strides[axis];
        }
    }
    l.bytes += 16;
    return l;
}

static int64_t offset_of(const layout *l, const int64_t *shape, int rank, int64_t index)
{
    int64_t offset = l->first;
    for (int axis = rank - 1; axis >= 0; index /= shape[axis--])
        offset += index % shape[axis] * l->strides[axis];
    return offset;
}

TEST(random_views_between_random_places)
{
    const ferry_dtype dtypes[] = {FERRY_U8, FERRY_BF16, FERRY_F32, FERRY_C64};
    use_small_staging();
    for (int trial = 0; trial < 600; trial++) {
        const ferry_dtype dtype = dtypes[random_below(FERRY_COUNT_OF(dtypes))];
        const int64_t element = ferry_dtype_bits(dtype) / 8;
        const int rank = (int)random_below(MOST_AXES + 1);
        int64_t shape[MOST_AXES] = {0};
        int64_t elements = 1;
        for (int axis = 0; axis < rank; axis++)
            elements *= shape[axis] = 1 + (int64_t)random_below(axis == rank - 1 ? 40 : 5);

        const layout to = random_layout(shape, rank, element, false);
        const layout from = random_layout(shape, rank, element, true);
        buffer dst = buffer_create((ferry_place)random_below(PLACES), (size_t)to.bytes);
        buffer src = buffer_create((ferry_place)random_below(PLACES), (size_t)from.bytes);
        for (int64_t i = 0; i < elements; i++)
            memcpy(dst.model + offset_of(&to, shape, rank, i),
                   src.model + offset_of(&from, shape, rank, i), (size_t)element);
        OK(ferry_copy(
            &(ferry_view){dst.memory, dst.file, (uint64_t)to.first, shape, to.strides, rank, dtype},
            &(ferry_view){src.memory, src.file, (uint64_t)from.first, shape, from.strides, rank,
                          dtype},
            NULL, &error));
        buffer_destroy(&dst);
        buffer_destroy(&src);
    }
}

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
    OK(ferry_copy(&(ferry_view){dst.memory, NULL, 0, shape, (int64_t[]){2048, 2}, 2, FERRY_BF16},
                  &(ferry_view){src.memory, NULL, 0, shape, NULL, 2, FERRY_BF16}, NULL, &error));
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
    const ferry_view spread = {memory, NULL,    ROW, shape, (int64_t[]){(int64_t)pitch, 1},
                               2,      FERRY_U8};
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
    const ferry_view evens = {b.memory, NULL, 0, (int64_t[]){1000}, (int64_t[]){2}, 1, FERRY_U8};
    ferry_view odds = evens;
    odds.offset = 1;
    OK(ferry_copy(&evens, &odds, NULL, &error));
    buffer_destroy(&b);
}

SUITE(strided, CASE(random_views_between_random_places),
      CASE(columns_beside_a_destination_view_are_untouched), CASE(rows_a_gibibyte_apart),
      CASE(interleaved_views_of_one_buffer_do_not_overlap))
