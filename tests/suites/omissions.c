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
              "workspace and workspace_bytes need each other");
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

SUITE(omissions, CASE(a_target_with_no_dtype),
      CASE(scalars_that_the_library_gives_can_be_passed_back),
      CASE(half_of_a_workspace), CASE(half_of_a_layout))
