/* Casting a checkpoint that has a quantized weight. test_scales.py goes through the conventions. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/buffer.h"
#include "support/failure.h"
#include "support/files.h"

#define PATH "m.safetensors"

enum {
    ROWS = 130,
    COLUMNS = 300,
    WEIGHT = 0,
    SCALE = 1,
    INPUT_SCALE = 2,
};

static const char *const names[] = {"l.weight", "l.weight_scale_inv", "l.input_scale"};
static const int64_t shape[] = {ROWS, COLUMNS};
static const float scale[2][3] = {{0.1F, 0.2F, 0.3F}, {0.4F, 0.5F, 0.6F}};

/* The codes are 448 in even columns, and -224 in odd ones. */
static ferry_checkpoint *open_model(void)
{
    static uint8_t codes[ROWS * COLUMNS];
    for (size_t i = 0; i < sizeof(codes); i++)
        codes[i] = i % 2 == 0 ? 0x7e : 0xf6;
    const ferry_entry entries[] = {
        {names[WEIGHT], {.data = codes, .shape = shape, .rank = 2, .dtype = FERRY_F8_E4M3FN}, 0},
        {names[SCALE],
         {.data = (void *)scale, .shape = (int64_t[]){2, 3}, .rank = 2, .dtype = FERRY_F32},
         0},
        {names[INPUT_SCALE], {.data = (void *)scale, .dtype = FERRY_F32}, 0},
    };
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_save(PATH, entries, 3, NULL, &error));
    OK(ferry_checkpoint_open(PATH, NULL, &checkpoint, &error));
    return checkpoint;
}

/* The weight's true values, from `first_column` on. They last until the next call. */
static const float *true_values(int first_column)
{
    static float values[ROWS * COLUMNS];
    float *next = values;
    for (int row = 0; row < ROWS; row++) {
        for (int column = first_column; column < COLUMNS; column++)
            *next++ = (column % 2 == 0 ? 448.0F : -224.0F) * scale[row / 128][column / 128];
    }
    return values;
}

TEST(a_load_applies_the_scale_and_leaves_it_out)
{
    ferry_checkpoint *checkpoint = open_model();
    const ferry_slice columns = {.axis = 1, .start = 101, .stop = COLUMNS};
    const ferry_load_options options = {.struct_size = sizeof(options),
                                        .slices = (const ferry_slice *[]){&columns, NULL, NULL},
                                        .float_dtype = FERRY_F32};
    ferry_tensor *tensors[3];
    OK(ferry_checkpoint_load(checkpoint, device, names, 3, &options, tensors, &error));
    expect_bytes(ferry_tensor_view(tensors[WEIGHT])->data, true_values(101),
                 sizeof(float) * ROWS * (COLUMNS - 101));
    assert_null(tensors[SCALE]);
    expect_bytes(ferry_tensor_view(tensors[INPUT_SCALE])->data, scale, sizeof(float));
    for (size_t i = 0; i < 3; i++)
        ferry_tensor_release(tensors[i]);
    ferry_checkpoint_close(checkpoint);
}

TEST(scales_are_known_and_keep_their_dtype)
{
    ferry_checkpoint *checkpoint = open_model();
    const ferry_entry *weight = ferry_checkpoint_find(checkpoint, names[WEIGHT]);
    assert_null(ferry_checkpoint_weight_of(checkpoint, names[WEIGHT]));
    assert_ptr_equal(ferry_checkpoint_weight_of(checkpoint, names[INPUT_SCALE]), weight);

    ferry_cast_outcome outcomes[3];
    OK(ferry_checkpoint_plan_cast(checkpoint, names, 3, FERRY_F8_E4M3FN, outcomes, &error));
    assert_true(outcomes[SCALE].dtype == FERRY_F32 && !outcomes[SCALE].is_applied);
    OK(ferry_checkpoint_plan_cast(checkpoint, names + SCALE, 2, FERRY_BF16, outcomes, &error));
    assert_true(outcomes[0].dtype == FERRY_F32 && !outcomes[0].is_applied);
    FAILS(ferry_checkpoint_plan_cast(checkpoint, names, 3, FERRY_F8_E5M2, outcomes, &error),
          FERRY_E_UNSUPPORTED, "its scale \"l.weight_scale_inv\" cannot be applied");

    const ferry_entry entries[] = {*weight, *ferry_checkpoint_find(checkpoint, names[SCALE]), {0}};
    bool is_scale[3];
    OK(ferry_entries_find_scales(entries, 3, is_scale, &error));
    assert_true(!is_scale[0] && is_scale[1] && !is_scale[2]);
    ferry_checkpoint_close(checkpoint);
}

TEST(a_target_gets_true_values_or_nothing)
{
    ferry_checkpoint *checkpoint = open_model();
    buffer b = buffer_create(FERRY_PLACE_DEVICE, sizeof(float) * ROWS * COLUMNS);
    uint16_t rounded = 0;
    ferry_target targets[] = {
        {names[WEIGHT], {.data = b.memory, .shape = shape, .rank = 2, .dtype = FERRY_I32}, NULL},
        {names[INPUT_SCALE], {.data = &rounded, .dtype = FERRY_BF16}, NULL},
    };
    FAILS(ferry_checkpoint_load_into(checkpoint, targets, 1, NULL, &error), FERRY_E_UNSUPPORTED,
          "l.weight_scale_inv");
    targets[0].view.dtype = FERRY_F32;
    FAILS(ferry_checkpoint_load_into(checkpoint, targets, 2, NULL, &error), FERRY_E_UNSUPPORTED,
          "the scale \"l.input_scale\" from float32 to bfloat16");

    ferry_pair pair = {.dst = targets[0].view,
                       .src = ferry_checkpoint_find(checkpoint, names[WEIGHT])->view,
                       .name = names[WEIGHT]};
    pair.src.offset++;
    FAILS(ferry_checkpoint_copy_many(checkpoint, &pair, 1, NULL, &error), FERRY_E_INVALID,
          "not a slice of tensor \"l.weight\"");
    buffer_check(&b);

    OK(ferry_checkpoint_load_into(checkpoint, targets, 1, NULL, &error));
    memcpy(b.model, true_values(0), b.bytes);
    buffer_destroy(&b);
    ferry_checkpoint_close(checkpoint);
}

TEST(a_save_applies_scales_that_are_on_the_device)
{
    ferry_checkpoint *checkpoint = open_model();
    ferry_tensor *tensors[2];
    OK(ferry_checkpoint_load(checkpoint, device, names, 2, NULL, tensors, &error));
    ferry_checkpoint_close(checkpoint);
    const ferry_entry entries[] = {{names[SCALE], *ferry_tensor_view(tensors[SCALE]), 0},
                                   {names[WEIGHT], *ferry_tensor_view(tensors[WEIGHT]), 0}};
    const ferry_save_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_F32};
    ferry_save *save = NULL;
    OK(ferry_checkpoint_save_async(PATH, entries, 2, &options, &save, &error));
    OK(ferry_save_wait(save, FERRY_FOREVER, &error));
    ferry_save_release(save);
    ferry_tensor_release(tensors[WEIGHT]);
    ferry_tensor_release(tensors[SCALE]);

    OK(ferry_checkpoint_open(PATH, NULL, &checkpoint, &error));
    OK(ferry_checkpoint_load(checkpoint, cpu, NULL, 1, NULL, tensors, &error));
    expect_bytes(ferry_tensor_view(tensors[0])->data, true_values(0),
                 sizeof(float) * ROWS * COLUMNS);
    ferry_tensor_release(tensors[0]);
    ferry_checkpoint_close(checkpoint);
}

static ferry_status load_and_convert(void)
{
    static float values[ROWS * COLUMNS];
    const ferry_target target = {
        .name = names[WEIGHT],
        .view = {.data = values, .shape = shape, .rank = 2, .dtype = FERRY_F32}};
    const ferry_load_options load = {.struct_size = sizeof(load), .float_dtype = FERRY_F32};
    const ferry_save_options save = {
        .struct_size = sizeof(save), .float_dtype = FERRY_F32, .flags = FERRY_SAVE_NOT_DURABLE};
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensors[2] = {NULL};
    ferry_status status = ferry_checkpoint_open(PATH, NULL, &checkpoint, &error);
    if (status == FERRY_OK)
        status = ferry_checkpoint_load(checkpoint, cpu, names, 2, &load, tensors, &error);
    if (status == FERRY_OK)
        status = ferry_checkpoint_load_into(checkpoint, &target, 1, NULL, &error);
    if (status == FERRY_OK) {
        assert_memory_equal(values, ferry_tensor_view(tensors[WEIGHT])->data, sizeof(values));
        const ferry_entry entries[] = {*ferry_checkpoint_find(checkpoint, names[WEIGHT]),
                                       *ferry_checkpoint_find(checkpoint, names[SCALE])};
        status = ferry_checkpoint_save("out.safetensors", entries, 2, &save, &error);
    }
    ferry_tensor_release(tensors[WEIGHT]);
    ferry_checkpoint_close(checkpoint);
    return status;
}

TEST(any_failure_is_reported_and_leaks_nothing)
{
    ferry_checkpoint_close(open_model());
    fail_each_call(load_and_convert);
}

static ferry_status load_decoded(const ferry_checkpoint *checkpoint, ferry_tensor **weight)
{
    const ferry_load_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_F32};
    return ferry_checkpoint_load(checkpoint, device, names, 1, &options, weight, &error);
}

TEST(an_extract_keeps_a_weight_packed_and_outlives_its_checkpoint)
{
    ferry_checkpoint *checkpoint = open_model();
    ferry_checkpoint *extract = NULL;
    const char *twice[] = {names[WEIGHT], names[WEIGHT]};
    OK(ferry_checkpoint_extract(checkpoint, cpu, twice, 2, NULL, &extract, &error));
    ferry_checkpoint_close(checkpoint);
    assert_int_equal(truncate(PATH, 0), 0);

    assert_int_equal(ferry_checkpoint_count(extract), 3);
    assert_int_equal(ferry_checkpoint_find(extract, names[WEIGHT])->bytes, ROWS * COLUMNS);
    ferry_tensor *weight = NULL;
    OK(load_decoded(extract, &weight));
    ferry_checkpoint_close(extract);
    expect_bytes(ferry_tensor_view(weight)->data, true_values(0), sizeof(float) * ROWS * COLUMNS);
    ferry_tensor_release(weight);
}

TEST(an_extract_on_a_gpu_is_not_decoded)
{
    ferry_checkpoint *checkpoint = open_model();
    ferry_checkpoint *extract = NULL;
    OK(ferry_checkpoint_extract(checkpoint, device, names, 1, NULL, &extract, &error));
    expect_bytes(ferry_checkpoint_find(extract, names[SCALE])->view.data, scale, sizeof(scale));
    if (ferry_device_describe(device)->is_gpu) {
        assert_null(ferry_checkpoint_decoded(extract, names[WEIGHT]));
        FAILS(load_decoded(extract, &(ferry_tensor *){NULL}), FERRY_E_UNSUPPORTED, "host memory");
    }
    ferry_checkpoint_close(extract);
    ferry_checkpoint_close(checkpoint);
}

TEST(an_extract_of_nothing_of_an_unknown_name_or_of_a_written_file)
{
    ferry_checkpoint *checkpoint = open_model();
    ferry_checkpoint *extract = NULL;
    FAILS(ferry_checkpoint_extract(checkpoint, device, (const char *[]){"x"}, 1, NULL, &extract,
                                   &error),
          FERRY_E_NOT_FOUND, "no tensor \"x\"");
    OK(ferry_checkpoint_extract(checkpoint, device, NULL, 0, NULL, &extract, &error));
    assert_int_equal(ferry_checkpoint_count(extract), 0);
    ferry_checkpoint_close(extract);
    assert_int_equal(utimensat(AT_FDCWD, PATH, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    FAILS(ferry_checkpoint_extract(checkpoint, device, names, 1, NULL, &extract, &error),
          FERRY_E_IO, "has changed");
    ferry_checkpoint_close(checkpoint);
}

static ferry_checkpoint *to_extract_from;

static ferry_status extract_weight(void)
{
    ferry_checkpoint *extract = NULL;
    const ferry_status status =
        ferry_checkpoint_extract(to_extract_from, device, names, 1, NULL, &extract, &error);
    stop_failing();
    assert_int_equal(ferry_checkpoint_count(extract), status == FERRY_OK ? 3 : 0);
    ferry_checkpoint_close(extract);
    return status;
}

TEST(an_extract_leaks_nothing_under_any_failure)
{
    to_extract_from = open_model();
    fail_each_call(extract_weight);
    ferry_checkpoint_close(to_extract_from);
}

SUITE(scales, CASE(an_extract_keeps_a_weight_packed_and_outlives_its_checkpoint),
      CASE(an_extract_on_a_gpu_is_not_decoded),
      CASE(an_extract_of_nothing_of_an_unknown_name_or_of_a_written_file),
      CASE(an_extract_leaks_nothing_under_any_failure),
      CASE(a_load_applies_the_scale_and_leaves_it_out), CASE(scales_are_known_and_keep_their_dtype),
      CASE(a_target_gets_true_values_or_nothing),
      CASE(a_save_applies_scales_that_are_on_the_device),
      CASE(any_failure_is_reported_and_leaks_nothing))
