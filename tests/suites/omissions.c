/* A call with a forgotten field is an error, and writes nothing. */
#include <unistd.h>

#include "support/buffer.h"
#include "support/files.h"

static const int64_t shape[] = {2};

TEST(a_target_with_no_dtype)
{
    const float stored[] = {0.25F, 7.5F};
    write_safetensors("m.safetensors", "{'w':{'dtype':'F32','shape':[2],'data_offsets':[0,8]}}",
                      stored, sizeof(stored));
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open("m.safetensors", NULL, &checkpoint, &error));
    buffer b = buffer_create(FERRY_PLACE_DEVICE, sizeof(stored));
    const ferry_target target = {.name = "w",
                                 .view = {.data = b.memory, .shape = shape, .rank = 1}};
    FAILS(ferry_checkpoint_load_into(checkpoint, &target, 1, NULL, &error), FERRY_E_INVALID,
          "\"w\" is float32, but its target's dtype is uint8 or was not set");
    buffer_check(&b);

    OK(ferry_copy(&target.view, &ferry_checkpoint_find(checkpoint, "w")->view, NULL, &error));
    memcpy(b.model, (uint8_t[]){0, 7}, 2);
    buffer_destroy(&b);
    ferry_checkpoint_close(checkpoint);
}

TEST(a_shape_with_no_rank)
{
    float values[] = {1, 2, 3, 4};
    const ferry_view src = {.data = values, .shape = shape, .dtype = FERRY_F32};
    const ferry_view dst = {.data = values + 2, .shape = shape, .dtype = FERRY_F32};
    const ferry_view scalar = {.data = values, .dtype = FERRY_F32};
    const ferry_entry entry = {.name = "w", .view = src};
    const char *words = "it has a shape but its rank is 0";
    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_create(NULL, &batch, &error));
    FAILS(ferry_copy(&dst, &src, NULL, &error), FERRY_E_INVALID, words);
    FAILS(ferry_copy(&dst, &scalar, NULL, &error), FERRY_E_INVALID, words);
    FAILS(ferry_batch_add(batch, device, &src, NULL, &tensor, &error), FERRY_E_INVALID, words);
    FAILS(ferry_ensure_on_device(device, &src, NULL, &tensor, &error), FERRY_E_INVALID, words);
    FAILS(ferry_checkpoint_save("m.safetensors", &entry, 1, NULL, &error), FERRY_E_INVALID, words);
    FAILS(ferry_offload(&entry, 1, NULL, &(ferry_stash *){NULL}, &error), FERRY_E_INVALID, words);
    FAILS(ferry_packed_shape(&src, 1, 0, (int64_t[2]){0}, &error), FERRY_E_INVALID, words);
    assert_true(values[2] == 3);
    ferry_batch_destroy(batch);
}

TEST(scalars_that_the_library_gives_can_be_passed_back)
{
    const float value = 5;
    const ferry_view scalar = {.data = (void *)&value, .dtype = FERRY_F32};
    ferry_tensor *tensor = NULL;
    OK(ferry_tensor_create(device, FERRY_F32, 0, shape, &tensor, &error));
    OK(ferry_copy(ferry_tensor_view(tensor), &scalar, NULL, &error));
    const ferry_entry entry = {.name = "s", .view = *ferry_tensor_view(tensor)};
    OK(ferry_checkpoint_save("m.safetensors", &entry, 1, NULL, &error));
    ferry_tensor_release(tensor);

    ferry_checkpoint *checkpoint = NULL;
    ferry_stash *stash = NULL;
    const ferry_offload_options near = {.struct_size = sizeof(near), .pin_for = device};
    OK(ferry_checkpoint_open("m.safetensors", NULL, &checkpoint, &error));
    OK(ferry_offload(ferry_checkpoint_entry(checkpoint, 0), 1, &near, &stash, &error));
    assert_null(ferry_stash_entry(stash, 0)->view.shape);
    OK(ferry_restore_new(stash, device, 1, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, &value, sizeof(value));
    ferry_tensor_release(tensor);
    ferry_stash_release(stash);
    ferry_checkpoint_close(checkpoint);
}

TEST(an_array_with_no_count)
{
    float values[] = {1, 2, 3, 4};
    const double two = 2;
    ferry_scaling scaling = {.struct_size = sizeof(scaling), .scale = &two};
    const ferry_pair pair = {
        .dst = {.data = values + 2, .shape = shape, .rank = 1, .dtype = FERRY_F32},
        .src = {.data = values, .shape = shape, .rank = 1, .dtype = FERRY_F32},
        .scaling = &scaling,
    };
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "scale_count is 0");
    scaling.scale_count = 1;
    scaling.bias = &two;
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "bias_count is 0");
    assert_true(values[2] == 3);

    const ferry_entry entry = {.name = "w", .view = pair.src};
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .metadata = &(ferry_metadata_item){"format", "pt"}};
    FAILS(ferry_checkpoint_save("m.safetensors", &entry, 1, &options, &error), FERRY_E_INVALID,
          "metadata_count is 0");
    assert_int_not_equal(access("m.safetensors", F_OK), 0);
}

TEST(half_of_a_workspace)
{
    float values[] = {1, 2};
    const ferry_entry entry = {
        .view = {.data = values, .shape = shape, .rank = 1, .dtype = FERRY_F32}};
    ferry_stash *stash = NULL;
    const ferry_offload_options near = {.struct_size = sizeof(near), .pin_for = device};
    OK(ferry_offload(&entry, 1, &near, &stash, &error));
    const ferry_restore_options halves[] = {
        {.struct_size = sizeof(*halves), .workspace = values},
        {.struct_size = sizeof(*halves), .workspace_bytes = MIB},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(halves); i++)
        FAILS(ferry_restore(stash, &entry.view, 1, &halves[i], &error), FERRY_E_INVALID,
              "is not: set both, or neither");
    ferry_stash_release(stash);
}

TEST(half_of_a_layout)
{
    ferry_layout layout = {.struct_size = sizeof(layout),
                           .rank = 2,
                           .levels = {{.axis = 0}, {.axis = 1}},
                           .diagonal = {.axis = 0, .across = 1, .group_size = 2}};
    const ferry_view view = {.shape = (int64_t[]){4, 4}, .rank = 2, .layout = &layout};
    FAILS(ferry_view_bytes(&view, &(uint64_t){0}, &error), FERRY_E_INVALID, "diagonal needs");
    layout.diagonal.groups = 2;
    FAILS(ferry_view_bytes(&view, &(uint64_t){0}, &error), FERRY_E_INVALID, "level_count is 0");
}

TEST(a_sync_request_with_a_field_missing)
{
    buffer host = buffer_create(FERRY_PLACE_PAGEABLE, 24);
    buffer stored = buffer_create(FERRY_PLACE_DEVICE, 24);
    const ferry_sync_request dense = {
        .struct_size = sizeof(dense),
        .host = host.memory,
        .bytes = host.bytes,
        .device = device,
        .device_memory = stored.memory,
        .shape = (int64_t[]){1, 3, 2, 2},
        .rank = 4,
        .dtype = FERRY_F16,
    };
    ferry_sync_request bad[] = {dense, dense, dense, dense};
    bad[0].layout_name = "NC1HWC0";
    bad[1].bytes = 0;
    bad[2].layout_options = &(ferry_layout_options){sizeof(ferry_layout_options), .bits = 4};
    bad[3].layout_name = "NHWC";
    bad[3].rank = 0;
    const char *words[] = {"device_bytes must be set, since NC1HWC0 pads the tensor to 128 bytes",
                           "it has 0 bytes, and the shape takes 24", "layout_name is not",
                           "its rank is 0"};
    for (size_t i = 0; i < FERRY_COUNT_OF(bad); i++) {
        FAILS(ferry_sync_to_device(&bad[i], &error), FERRY_E_INVALID, words[i]);
        FAILS(ferry_sync_to_host(&bad[i], &error), FERRY_E_INVALID, words[i]);
    }
    buffer_check(&stored);

    ferry_sync_request unpadded = dense;
    unpadded.layout_name = "NHWC";
    OK(ferry_sync_to_device(&unpadded, &error));
    for (size_t i = 0; i < 12; i++)
        memcpy(stored.model + 2 * (i % 4 * 3 + i / 4), host.model + 2 * i, 2);
    buffer_destroy(&host);
    buffer_destroy(&stored);
}

SUITE(omissions, CASE(a_target_with_no_dtype), CASE(a_shape_with_no_rank),
      CASE(scalars_that_the_library_gives_can_be_passed_back), CASE(an_array_with_no_count),
      CASE(half_of_a_workspace), CASE(half_of_a_layout), CASE(a_sync_request_with_a_field_missing))
