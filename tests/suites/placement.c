/* Aliases and copies. */
#include "support/lanes.h"

static ferry_placement_options placed(ferry_stream stream, bool is_temporary, bool is_output)
{
    const unsigned flags =
        (is_temporary ? FERRY_PLACEMENT_TEMPORARY : 0U) | (is_output ? FERRY_PLACEMENT_OUTPUT : 0U);
    return (ferry_placement_options){sizeof(ferry_placement_options), stream, flags, 0};
}

static uint64_t bytes_moved(void)
{
    const ferry_stats stats = engine_stats();
    return stats.staged_bytes + stats.unstaged_bytes + stats.host_bytes;
}

static uint64_t scratch_used(ferry_device *on)
{
    ferry_scratch_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_scratch_get_stats(on, &stats, &error));
    return stats.used_bytes;
}

static void place_once(ferry_device *to, const buffer *b, bool is_temporary)
{
    const int64_t bytes = (int64_t)b->bytes - 3;
    const ferry_view src = buffer_view(b, 3, &bytes);
    const ferry_placement_options options = placed(NULL, is_temporary, false);
    ferry_tensor *tensor = NULL;
    const uint64_t moved = bytes_moved();
    OK(to == cpu ? ferry_ensure_on_host(&src, &options, &tensor, &error)
                 : ferry_ensure_on_device(to, &src, &options, &tensor, &error));

    ferry_device *home = NULL;
    OK(ferry_locate(b->memory, NULL, &home, &error));
    const bool is_alias = b->file == NULL && home == to;
    const ferry_view *view = ferry_tensor_view(tensor);
    assert_int_equal(b->file == NULL && view->data == b->memory + 3, is_alias);
    assert_int_equal(bytes_moved() - moved, is_alias ? 0 : bytes);
    assert_int_equal(scratch_used(to) > 0, is_temporary && !is_alias);
    OK(ferry_locate(view->data, NULL, &home, &error));
    assert_true(home == to && ferry_tensor_device(tensor) == to && view->shape[0] == bytes);
    expect_bytes(view->data, b->model + 3, (size_t)bytes);
    ferry_tensor_release(tensor);
    assert_int_equal(scratch_used(to), 0);
}

static void place_everywhere(ferry_place place, const int64_t *bytes)
{
    buffer b = buffer_create(place, (size_t)*bytes);
    for (int is_temporary = 0; is_temporary < 2; is_temporary++) {
        place_once(device, &b, is_temporary);
        place_once(cpu, &b, is_temporary);
    }
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    buffer_destroy(&b);
}

TEST(data_in_place_is_aliased_and_other_data_is_copied)
{
    for_each_schedule(place_everywhere);
}

TEST(data_on_another_gpu_is_copied)
{
    skip_unless(rig == &strict_rig);
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 500000);
    for (int trial = 0; trial < 4; trial++) {
        ferry_device *far = NULL;
        OK(ferry_device_get(trial < 2 ? "cuda:1" : "cuda:2", &far, &error));
        place_once(far, &b, trial % 2);
        ferry_ticket *freed = NULL;
        OK(ferry_stream_mark(far, NULL, &freed, &error));
        finish(freed);
        ferry_scratch_trim(far);
    }
    buffer_destroy(&b);
}

TEST(only_a_dense_view_is_aliased)
{
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 24);
    ferry_view src = {.data = b.memory,
                      .shape = (int64_t[]){3, 1, 2},
                      .strides = (int64_t[]){4, 999, 2},
                      .rank = 3,
                      .dtype = FERRY_F16};
    ferry_tensor *tensor = NULL;
    OK(ferry_ensure_on_device(device, &src, NULL, &tensor, &error));
    assert_true(ferry_tensor_view(tensor)->data == b.memory && !ferry_tensor_view(tensor)->strides);
    ferry_tensor_release(tensor);

    src.strides = (int64_t[]){8, 0, 2};
    OK(ferry_ensure_on_device(device, &src, NULL, &tensor, &error));
    for (size_t row = 0; row < 3; row++)
        expect_bytes((char *)ferry_tensor_view(tensor)->data + 4 * row, b.model + 8 * row, 4);
    ferry_tensor_release(tensor);
    buffer_destroy(&b);
}

TEST(empty_views_need_no_memory_and_bad_ones_are_refused)
{
    ferry_tensor *tensor = NULL;
    ferry_view src = {.shape = (int64_t[]){2, 0}, .rank = 2, .dtype = FERRY_F32};
    OK(ferry_ensure_on_device(device, &src, NULL, &tensor, &error));
    assert_true(ferry_tensor_is_bound(tensor) && ferry_tensor_view(tensor)->data == NULL);
    OK(ferry_copy_out(&src, tensor, NULL, &error));
    src.shape = (int64_t[]){2, 1};
    FAILS(ferry_copy_out(&src, tensor, NULL, &error), FERRY_E_INVALID, "[2, 1]");
    ferry_tensor_release(tensor);

    FAILS(ferry_ensure_on_device(device, &src, NULL, &tensor, &error), FERRY_E_INVALID, "NULL");
    if (rig->is_gpu) {
        src.data = rig->alloc(7);
        FAILS(ferry_ensure_on_device(device, &src, NULL, &tensor, &error), FERRY_E_INVALID,
              "1 bytes past the end");
        rig->free(src.data);
    }
}

static void write_a_result(ferry_place place, const int64_t *bytes)
{
    ferry_stream stream = rig->stream_create();
    buffer result = buffer_create(place, (size_t)*bytes);
    const ferry_view dst = buffer_view(&result, 0, bytes);
    const ferry_placement_options options = placed(stream, true, true);
    const ferry_copy_options after = on_stream(stream);
    const uint64_t moved = bytes_moved();
    ferry_tensor *tensor = NULL;
    OK(ferry_ensure_on_device(device, &dst, &options, &tensor, &error));
    assert_int_equal(bytes_moved(), moved);

    rig->stall(stream);
    rig->queue_fill(stream, ferry_tensor_view(tensor)->data, 3, result.bytes);
    memset(result.model, 3, result.bytes);
    if (place == FERRY_PLACE_DEVICE) /* it must not wait */
        OK(ferry_copy_out(&dst, tensor, &after, &error));
    const pthread_t resumer = resume_soon();
    OK(ferry_copy_out(&dst, tensor, &after, &error));
    pthread_join(resumer, NULL);
    assert_int_equal(bytes_moved() - moved, place == FERRY_PLACE_DEVICE ? 0 : *bytes);
    ferry_tensor_release(tensor);
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
    buffer_destroy(&result);
}

TEST(an_output_is_not_uploaded_and_is_copied_out_after_the_stream)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(write_a_result);
}

static void use_a_temporary(void)
{
    ferry_stream stream = rig->stream_create();
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, 400000);
    buffer seen = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    const int64_t bytes = (int64_t)src.bytes;
    const ferry_view view = buffer_view(&src, 0, &bytes);
    const ferry_placement_options options = placed(stream, true, false);
    ferry_tensor *tensor = NULL;
    rig->stall(stream);
    const pthread_t resumer = resume_soon();
    OK(ferry_ensure_on_device(device, &view, &options, &tensor, &error));
    pthread_join(resumer, NULL);

    rig->stall(stream);
    rig->queue_copy(stream, seen.memory, ferry_tensor_view(tensor)->data, seen.bytes);
    memcpy(seen.model, src.model, seen.bytes);
    ferry_tensor_release(tensor);
    rig->resume();
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
    buffer_destroy(&seen);
    buffer_destroy(&src);
}

TEST(a_temporary_is_filled_and_released_in_stream_order)
{
    skip_unless(rig->is_gpu);
    for_each_seed(use_a_temporary);
}

static void read_what_a_stream_writes(ferry_place place, const int64_t *bytes)
{
    if (place != FERRY_PLACE_PINNED && place != FERRY_PLACE_DEVICE)
        return;
    ferry_stream stream = rig->stream_create();
    buffer made = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer written = buffer_create(place, (size_t)*bytes);
    const ferry_view view = buffer_view(&written, 0, bytes);
    const ferry_placement_options options = placed(stream, false, false);
    ferry_tensor *tensor = NULL;
    rig->stall(stream);
    queue_snapshot(stream, &written, &made);
    if (place == FERRY_PLACE_DEVICE) { /* an alias there must not wait */
        OK(ferry_ensure_on_device(device, &view, &options, &tensor, &error));
        ferry_tensor_release(tensor);
    }
    const pthread_t resumer = resume_soon();
    OK(ferry_ensure_on_host(&view, &options, &tensor, &error));
    const bool is_fresh = memcmp(ferry_tensor_view(tensor)->data, made.model, made.bytes) == 0;
    pthread_join(resumer, NULL);
    assert_true(is_fresh);
    ferry_tensor_release(tensor);
    rig->stream_destroy(stream);
    buffer_destroy(&written);
    buffer_destroy(&made);
}

TEST(a_result_on_the_host_is_ready_to_read)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(read_what_a_stream_writes);
}

SUITE(placement, CASE(data_in_place_is_aliased_and_other_data_is_copied),
      CASE(data_on_another_gpu_is_copied), CASE(only_a_dense_view_is_aliased),
      CASE(empty_views_need_no_memory_and_bad_ones_are_refused),
      CASE(an_output_is_not_uploaded_and_is_copied_out_after_the_stream),
      CASE(a_temporary_is_filled_and_released_in_stream_order),
      CASE(a_result_on_the_host_is_ready_to_read))
