/* Batches and their placeholders. */
#include "support/buffer.h"
#include "support/strict.h"

static ferry_batch *create(ferry_batch_options options)
{
    options.struct_size = sizeof(options);
    ferry_batch *batch = NULL;
    OK(ferry_batch_create(&options, &batch, &error));
    return batch;
}

static ferry_tensor *add(ferry_batch *batch, ferry_device *to, const buffer *src, size_t offset,
                         int64_t bytes)
{
    const ferry_view view = buffer_view(src, offset, &bytes);
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_add(batch, to, &view, NULL, &tensor, &error));
    return tensor;
}

static char *data_of(const ferry_tensor *tensor)
{
    return ferry_tensor_view(tensor)->data;
}

static void expect_and_release(ferry_tensor *tensor, const void *expected)
{
    uint64_t bytes = 0;
    OK(ferry_view_bytes(ferry_tensor_view(tensor), &bytes, &error));
    assert_true(ferry_tensor_is_bound(tensor));
    expect_bytes(data_of(tensor), expected, bytes);
    ferry_tensor_release(tensor);
}

static void expect_blocks(size_t count)
{
    if (rig == &strict_rig)
        assert_int_equal(strict_live_allocations(), count);
}

TEST(placeholders_have_a_form_but_no_memory_until_the_apply)
{
    float values[2][3] = {{1, 2, 3}, {4, 5, 6}};
    int64_t shape[] = {3, 2};
    int64_t strides[] = {4, 12};
    char name[] = "transposed";
    ferry_batch *batch = create((ferry_batch_options){0});
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_add(batch, device,
                       &(ferry_view){values, NULL, 0, shape, strides, 2, FERRY_F32, NULL}, name,
                       &tensor, &error));
    shape[0] = strides[0] = 0;
    name[0] = '\0';

    const ferry_view *view = ferry_tensor_view(tensor);
    assert_true(view->dtype == FERRY_F32 && view->rank == 2 && view->shape[0] == 3 &&
                view->shape[1] == 2);
    assert_string_equal(ferry_tensor_name(tensor), "transposed");
    assert_ptr_equal(ferry_tensor_device(tensor), device);
    assert_true(view->data == NULL && !ferry_tensor_is_bound(tensor));
    FAILS(ferry_copy(view, view, NULL, &error), FERRY_E_INVALID, "placeholder");

    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_batch_destroy(batch);
    expect_and_release(tensor, (float[]){1, 4, 2, 5, 3, 6});
}

TEST(each_device_gets_one_aligned_block_that_goes_with_its_last_tensor)
{
    enum {
        COUNT = 3000
    };
    const size_t alignments[] = {0, 1, 4096};
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, COUNT + 2000);
    for (size_t a = 0; a < FERRY_COUNT_OF(alignments); a++) {
        const size_t alignment = alignments[a] != 0 ? alignments[a] : 256;
        ferry_batch *batch = create((ferry_batch_options){.alignment = alignments[a]});
        static ferry_tensor *tensors[COUNT];
        for (size_t i = 0; i < COUNT; i++)
            tensors[i] =
                add(batch, i % 3 == 1 ? cpu : device, &src, i, 1 + (int64_t)random_below(2000));
        OK(ferry_batch_apply(batch, NULL, &error));
        ferry_batch_destroy(batch);

        uintptr_t next[2] = {0, 0};
        for (size_t i = 0; i < COUNT; i++) {
            uintptr_t *expected = &next[ferry_tensor_device(tensors[i]) == cpu];
            const uintptr_t address = (uintptr_t)data_of(tensors[i]);
            assert_true(address % alignment == 0 && (*expected == 0 || *expected == address));
            *expected = ferry_align_up(address + (uint64_t)ferry_tensor_view(tensors[i])->shape[0],
                                       alignment);
            expect_blocks(1);
            expect_and_release(tensors[i], src.model + i);
        }
        expect_blocks(0);
    }
    buffer_destroy(&src);
}

TEST(slabs_are_freed_one_by_one)
{
    const int64_t sizes[] = {600, 5000, 200, 600, 100};
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 5000);
    ferry_batch *batch = create((ferry_batch_options){.slab_bytes = 1024});
    ferry_tensor *tensors[FERRY_COUNT_OF(sizes)];
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++)
        tensors[i] = add(batch, device, &src, 0, sizes[i]);
    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_batch_destroy(batch);

    assert_ptr_equal(data_of(tensors[2]), data_of(tensors[0]) + 768);
    assert_ptr_equal(data_of(tensors[4]), data_of(tensors[3]) + 768);
    const size_t blocks_before[] = {3, 3, 2, 1, 1};
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++) {
        expect_blocks(blocks_before[i]);
        ferry_tensor_release(ferry_tensor_retain(tensors[i]));
        expect_and_release(tensors[i], src.model);
    }
    buffer_destroy(&src);
}

TEST(downloads_go_to_pageable_or_pinned_blocks)
{
    buffer src = buffer_create(FERRY_PLACE_DEVICE, 4 * MIB);
    for (int is_pinned = 0; is_pinned < 2; is_pinned++) {
        ferry_batch *batch = create((ferry_batch_options){.pin_for = is_pinned ? device : NULL});
        ferry_tensor *tensors[40];
        for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++)
            tensors[i] = add(batch, cpu, &src, 77 * i, i % 10 == 0 ? 1000001 : 333);
        OK(ferry_batch_apply(batch, NULL, &error));
        ferry_batch_destroy(batch);
        ferry_place place = FERRY_PLACE_FILE;
        OK(ferry_locate(data_of(tensors[1]), &place, NULL, &error));
        assert_int_equal(place,
                         is_pinned && rig->is_gpu ? FERRY_PLACE_PINNED : FERRY_PLACE_PAGEABLE);
        for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++)
            expect_and_release(tensors[i], src.model + 77 * i);
    }
    buffer_destroy(&src);
}

TEST(an_apply_empties_the_batch)
{
    buffer src = buffer_create(FERRY_PLACE_FILE, 100);
    ferry_batch *batch = create((ferry_batch_options){0});
    ferry_tensor *first = add(batch, device, &src, 0, 50);
    ferry_tensor_release(add(batch, device, &src, 0, 100)); /* dropped before it was bound */
    OK(ferry_batch_apply(batch, NULL, &error));
    const char *address = data_of(first);
    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_tensor *second = add(batch, device, &src, 50, 50);
    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_tensor *never = add(batch, device, &src, 0, 1);
    ferry_batch_destroy(batch);

    assert_ptr_equal(data_of(first), address);
    assert_false(ferry_tensor_is_bound(never));
    ferry_tensor_release(never);
    expect_and_release(first, src.model);
    expect_and_release(second, src.model + 50);
    buffer_destroy(&src);
}

TEST(a_failed_apply_binds_nothing_and_can_be_repeated)
{
    buffer src = buffer_create(FERRY_PLACE_FILE, 100);
    ferry_batch *batch = create((ferry_batch_options){0});
    ferry_tensor *tensors[] = {add(batch, cpu, &src, 0, 100), add(batch, device, &src, 0, 0),
                               add(batch, device, &src, 0, 104)};
    FAILS(ferry_batch_apply(batch, NULL, &error), FERRY_E_INVALID,
          "tensor 2: source: it ends at byte 104");
    for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++)
        assert_true(!ferry_tensor_is_bound(tensors[i]) && data_of(tensors[i]) == NULL);
    expect_blocks(0);

    src.model = reallocarray(src.model, src.bytes = 104, 1);
    memset(src.model + 100, 9, 4);
    FILE *out = fopen(ferry_file_path(src.file), "ab");
    fwrite(src.model + 100, 4, 1, out);
    fclose(out);
    OK(ferry_batch_apply(batch, NULL, &error));
    ferry_batch_destroy(batch);
    for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++)
        expect_and_release(tensors[i], src.model);
    buffer_destroy(&src);
}

TEST(a_long_batch_that_fails_at_its_end_binds_nothing)
{
    enum {
        COUNT = 4000
    };
    static ferry_tensor *tensors[COUNT + 1];
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 5000);
    ferry_batch *batch = create((ferry_batch_options){0});
    for (size_t i = 0; i < COUNT; i++)
        tensors[i] = add(batch, device, &src, 0, 5000);
    OK(ferry_batch_add(batch, device, &(ferry_view){0}, NULL, &tensors[COUNT], &error));
    FAILS(ferry_batch_apply(batch, NULL, &error), FERRY_E_INVALID,
          "tensor 4000: source: its data is NULL");
    expect_blocks(0);
    for (size_t i = 0; i <= COUNT; i++) {
        assert_false(ferry_tensor_is_bound(tensors[i]));
        ferry_tensor_release(tensors[i]);
    }
    ferry_batch_destroy(batch);
    buffer_destroy(&src);
}

TEST(bad_requests_and_lack_of_memory)
{
    ferry_batch *batch = NULL;
    FAILS(ferry_batch_create(&(ferry_batch_options){sizeof(ferry_batch_options), 24, 0, NULL},
                             &batch, &error),
          FERRY_E_INVALID, "power of two");
    batch = create((ferry_batch_options){0});
    ferry_tensor *tensor = NULL;
    ferry_view src = {.data = &batch, .shape = (int64_t[]){-3}, .rank = 1};
    FAILS(ferry_batch_add(batch, device, &src, "w", &tensor, &error), FERRY_E_INVALID,
          "tensor \"w\": uint8 [-3] has a negative size");

    src.shape = (int64_t[]){1L << 50};
    OK(ferry_batch_add(batch, device, &src, "w", &tensor, &error));
    FAILS(ferry_batch_apply(batch, NULL, &error), FERRY_E_NOMEM, "1125899906842624 bytes");
    assert_false(ferry_tensor_is_bound(tensor));
    ferry_tensor_release(tensor);
    ferry_batch_destroy(batch);
}

SUITE(batch, CASE(placeholders_have_a_form_but_no_memory_until_the_apply),
      CASE(each_device_gets_one_aligned_block_that_goes_with_its_last_tensor),
      CASE(slabs_are_freed_one_by_one), CASE(downloads_go_to_pageable_or_pinned_blocks),
      CASE(an_apply_empties_the_batch), CASE(a_failed_apply_binds_nothing_and_can_be_repeated),
      CASE(a_long_batch_that_fails_at_its_end_binds_nothing), CASE(bad_requests_and_lack_of_memory))
