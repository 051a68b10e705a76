/* Saving into memory. */
#include "support/sample.h"

static const float values[] = {1, 2, 3, 4, 5, 6};
static const int64_t shape[] = {2, 3};

static ferry_entry entry_named(const char *name)
{
    return (ferry_entry){
        .name = name,
        .view = {.data = (void *)values, .dtype = FERRY_F32, .rank = 2, .shape = shape}};
}

TEST(tensors_of_any_place_and_strides_can_be_opened_again)
{
    for (int place = 0; place < PLACES; place++) {
        const dimensions sizes = random_shape(4, 20000);
        sample *source = sample_with_random_strides((ferry_place)place, FERRY_F32, &sizes, true);
        const ferry_entry entries[] = {entry_named("b"), {.name = "a", .view = source->view}};
        const ferry_save_options options = {.struct_size = sizeof(options),
                                            .float_dtype = FERRY_F16};
        size_t bytes = 0;
        OK(ferry_checkpoint_save_memory(NULL, 0, entries, 2, &options, &bytes, &error));
        char *data = malloc(bytes);
        OK(ferry_checkpoint_save_memory(data, bytes, entries, 2, &options, &bytes, &error));

        ferry_checkpoint *checkpoint = NULL;
        ferry_tensor *tensor = NULL;
        OK(ferry_checkpoint_open_memory(data, bytes, &checkpoint, &error));
        OK(ferry_checkpoint_load(checkpoint, cpu, &entries[1].name, 1, NULL, &tensor, &error));
        assert_int_equal(ferry_tensor_view(tensor)->dtype, FERRY_F16);
        expect_converted(ferry_tensor_view(tensor), source, NULL);
        ferry_tensor_release(tensor);
        ferry_checkpoint_close(checkpoint);
        free(data);
        sample_destroy(source);
    }
}

TEST(what_does_not_fit_is_refused_before_any_write)
{
    const ferry_entry entries[] = {entry_named("a"), entry_named("b")};
    const ferry_save_options sharded = {.struct_size = sizeof(sharded), .max_shard_bytes = 1};
    char data[512] = {0};
    size_t bytes = 0;
    OK(ferry_checkpoint_save_memory(NULL, 0, entries, 2, NULL, &bytes, &error));
    FAILS(ferry_checkpoint_save_memory(data, bytes - 1, entries, 2, NULL, &bytes, &error),
          FERRY_E_INVALID, "capacity");
    FAILS(ferry_checkpoint_save_memory(data, sizeof(data), entries, 2, &sharded, &bytes, &error),
          FERRY_E_INVALID, "one file");
    FAILS(ferry_checkpoint_save_memory(NULL, sizeof(data), entries, 2, NULL, &bytes, &error),
          FERRY_E_INVALID, "data is NULL");
    assert_memory_equal(data, (char[sizeof(data)]){0}, sizeof(data));
}

SUITE(serialize, CASE(tensors_of_any_place_and_strides_can_be_opened_again),
      CASE(what_does_not_fit_is_refused_before_any_write))
