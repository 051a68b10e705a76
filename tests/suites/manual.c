/*
 * The C examples of the README and docs/, each with the variables that it takes for granted. Most
 * leave out the checks of each status, which show in `err` instead. ../manual.sh runs the whole
 * programs, and compiles these as C++ with the variables of ../manual_names.h.
 */
#include <unistd.h>

#include "support/files.h"
#include "support/gradient.h"
#include "support/lanes.h"
#include "support/sample.h"
#include "support/schedule.h"

#pragma GCC diagnostic ignored "-Wunused-result"
#pragma GCC diagnostic ignored "-Wshadow"

#define gpu device

static ferry_error err;

static int set_up_example(void **state)
{
    err = (ferry_error){0};
    return set_up_test(state);
}

static int tear_down_example(void **state)
{
    assert_string_equal(err.message, "");
    return tear_down_test(state);
}

#define EXAMPLE(name) cmocka_unit_test_setup_teardown(name, set_up_example, tear_down_example)

static void await_default_stream(void)
{
    if (rig->is_gpu)
        rig->stream_sync(NULL);
}

TEST(copies)
{
    const size_t bytes = MIB;
    buffer from = buffer_create(FERRY_PLACE_PAGEABLE, bytes);
    buffer to = buffer_create(FERRY_PLACE_DEVICE, bytes);
    void *on_gpu = to.memory;
    const void *on_host = from.memory;
    {
#include "manual/README_1.inc"
    } expect_bytes(on_gpu, on_host, bytes);

    const ferry_pair pairs[] = {buffer_pair(&to, 0, &from, 7, &(int64_t){500000})};
    const size_t count = 1;
    ferry_stream stream = NULL;
    memcpy(to.model + 500000, from.model + 500000, bytes - 500000);
#include "manual/c-api_1.inc"
    assert_int_equal(status, FERRY_OK);
    await_default_stream();
    buffer_destroy(&to);
    buffer_destroy(&from);
    while (ferry_configure(NULL, NULL) == FERRY_E_BUSY) /* the example does not wait for its end */
        continue;
}

TEST(copies_in_stream_order)
{
    buffer from = buffer_create(FERRY_PLACE_PAGEABLE, 4 * KIB);
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 4 * KIB);
    const ferry_pair pairs[] = {buffer_pair(&to, 0, &from, 0, &(int64_t){4 * KIB})};
    const size_t count = 1;
    ferry_stream stream = NULL;
#include "manual/c-api_2.inc"
    assert_int_equal(status, FERRY_OK);
    await_default_stream();
    buffer_destroy(&to);
    buffer_destroy(&from);
}

TEST(checkpoints)
{
    sample *weight = sample_create(FERRY_PLACE_DEVICE, FERRY_BF16, &(dimensions){2, {1, 8}}, NULL);
    const ferry_view on_gpu = weight->view;
    const ferry_view on_host = {.data = &(int64_t){42}, .dtype = FERRY_I64};
    {
#include "manual/saving_1.inc"
    } {
        const int64_t rank = 0;
        const int64_t rows = 1;
        const int64_t whole[] = {1, 8};
        const size_t ranks = 1;
        uint64_t shards[1];
#include "manual/saving_2.inc"
        assert_int_equal(access("sharded/model.safetensors.index.json", F_OK), 0);
    }
    const int64_t rank = 1;
    const char *names[] = {"weight", "step"};
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensors[2] = {NULL};
    OK(ferry_checkpoint_open("checkpoint", NULL, &checkpoint, &error));
#include "manual/checkpoints_1.inc"
    assert_int_equal(status, FERRY_OK);
    {
        const int64_t row_count = 1;
        uint32_t buffer[4];
#include "manual/checkpoints_2.inc"
        assert_int_equal(status, FERRY_OK);
        for (size_t i = 0; i < 4; i++)
            assert_memory_equal((char *)&buffer[i] + 2, weight->b.model + on_gpu.offset + 8 + 2 * i,
                                2);
    }
    expect_bytes(ferry_tensor_view(tensors[0])->data, weight->b.model + on_gpu.offset + 8, 8);
    expect_bytes(ferry_tensor_view(tensors[1])->data, on_host.data, 8);
    ferry_tensor_release(tensors[0]);
    ferry_tensor_release(tensors[1]);
    ferry_checkpoint_close(checkpoint);
    sample_destroy(weight);
}

static void consume(const char *name, const ferry_tensor *tensor)
{
    assert_string_equal(name, "step");
    expect_bytes(ferry_tensor_view(tensor)->data, &(int64_t){42}, sizeof(int64_t));
}

TEST(an_iterator)
{
    const ferry_entry step = {.name = "step", .view = {.data = &(int64_t){42}, .dtype = FERRY_I64}};
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_save("step.safetensors", &step, 1, NULL, &error));
    OK(ferry_checkpoint_open("step.safetensors", NULL, &checkpoint, &error));
#include "manual/models_1.inc"
    assert_int_equal(status, FERRY_END);
    ferry_checkpoint_close(checkpoint);
}

static ferry_status read_range(void *store, uint64_t offset, void *memory, size_t bytes,
                               ferry_error *failure)
{
    (void)failure;
    memcpy(memory, (char *)store + offset, bytes);
    return FERRY_OK;
}

TEST(a_reader)
{
    const ferry_entry step = {.name = "step", .view = {.data = &(int64_t){42}, .dtype = FERRY_I64}};
    OK(ferry_checkpoint_save("step.safetensors", &step, 1, NULL, &error));
    size_t size = 0;
    unsigned char *store = read_file("step.safetensors", &size);
    ferry_checkpoint *checkpoint = NULL;
#include "manual/sources_1.inc"
    ferry_tensor *tensor = NULL;
    OK(ferry_checkpoint_load(checkpoint, gpu, NULL, 1, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, step.view.data, 8);
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);
    free(store);
}

TEST(layouts)
{
    ferry_view view = {.shape = (int64_t[]){2, 17, 3, 5}, .rank = 4, .dtype = FERRY_F16};
    uint64_t bytes = 0;
    int rank = 0;
    int64_t shape[FERRY_MAX_LEVELS];
#include "manual/conversions_1.inc"
    assert_int_equal(bytes, 2 * 32 * 3 * 5 * 2);
    assert_memory_equal(shape, ((int64_t[]){2, 2, 3, 5, 16}), (size_t)rank * sizeof(*shape));

#include "manual/conversions_2.inc"
    view = (ferry_view){.shape = (int64_t[]){9, 70}, .rank = 2, .layout = &tiles};
    OK(ferry_view_physical_shape(&view, &rank, shape, &error));
    assert_memory_equal(shape, ((int64_t[]){2, 3, 8, 32}), 4 * sizeof(*shape));
}

TEST(the_synchronizer)
{
    const int64_t shape[] = {16, 16, 1, 1}; /* one tile, so the layout keeps its order */
    const size_t weight_bytes = 512;
    const size_t filter_bytes = 512;
    unsigned char *weights = random_bytes(weight_bytes);
    void *filter = rig->alloc(filter_bytes);
    ferry_stream stream = NULL;
#include "manual/conversions_3.inc"
    expect_bytes(filter, weights, weight_bytes);
    rig->free(filter);
    free(weights);
}

static void launch_kernel(ferry_stream stream, void *on_gpu)
{
    if (rig->is_gpu)
        rig->queue_fill(stream, on_gpu, 9, 100);
    else
        memset(on_gpu, 9, 100);
}

TEST(lanes_and_marks)
{
    const size_t bytes = MIB;
    ferry_transferer *transferer = lanes_create(device).transferer;
    unsigned char *input = random_bytes(bytes);
    unsigned char *output = malloc(bytes);
    void *on_gpu = rig->alloc(bytes);
    ferry_stream compute = NULL;
    ferry_ticket *filled = NULL;
    ferry_ticket *computed = NULL;
#include "manual/overlap_1.inc"
    assert_memory_equal(output, memset(input, 9, 100), bytes);
    ferry_transferer_destroy(transferer);
    rig->free(on_gpu);
    free(output);
    free(input);
}

TEST(quantizing_after_a_mark)
{
    gradient *g = gradient_create(
        (gradient_kind){FERRY_F32, 1, FERRY_RANGE_RMS, 100, 300, .packed_in = FERRY_PLACE_PINNED});
    const ferry_matrix matrix = g->matrix;
    void *on_gpu = rig->alloc(100);
    ferry_stream compute = NULL;
    ferry_stream kernels = NULL;
    ferry_ticket *mark = NULL;
    ferry_ticket *ticket = NULL;
#include "manual/compression_1.inc"
    finish(ticket);
    await_default_stream();
    gradient_model_quantizing(g);
    gradient_destroy(g);
    rig->free(on_gpu);
}

TEST(paging)
{
    const uint64_t page_bytes = 1000;
    const uint64_t gpu_pages = 2;
    const uint64_t host_pages = 5;
    const uint64_t gpu_page = 1;
    const uint64_t host_page = 3;
    const size_t layers = 1;
    const int64_t page = (int64_t)page_bytes;
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 4000);
    buffer here = buffer_create(FERRY_PLACE_PINNED, 10000);
    ferry_pair pairs[2];
    for (size_t i = 0; i < 2; i++) {
        pairs[i] = buffer_pair(&there, i * 2000 + 1000, &here, i * 5000 + 3000, &page);
        pairs[i].dst.offset -= 1000;
        pairs[i].src.offset -= 3000;
    }
    const lanes l = lanes_create(device);
    ferry_lane *up = l.up;
    ferry_copy_plan *swap_in = NULL;
#include "manual/overlap_2.inc"
    ferry_transferer_destroy(l.transferer);
    ferry_copy_plan_release(swap_in);
    buffer_destroy(&there);
    buffer_destroy(&here);
}

TEST(offloading)
{
    const int64_t values = 5000;
    buffer from = buffer_create(FERRY_PLACE_DEVICE, 2 * (size_t)values);
    buffer to = buffer_create(FERRY_PLACE_DEVICE, from.bytes);
    const ferry_entry entries[] = {
        {.view = {from.memory, .shape = &values, .rank = 1, .dtype = FERRY_BF16}}};
    const ferry_view views[] = {{to.memory, .shape = &values, .rank = 1, .dtype = FERRY_BF16}};
    const size_t count = 1;
    ferry_stash *stash = NULL;
#include "manual/offloading_1.inc"
    memcpy(to.model, from.model, from.bytes);
    buffer_destroy(&to);
    buffer_destroy(&from);
}

TEST(parking)
{
    buffer from = buffer_create(FERRY_PLACE_DEVICE, 9000);
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 9000);
    const ferry_buffer buffers[] = {{.data = from.memory, .bytes = from.bytes}};
    void *destinations[] = {to.memory};
    const size_t count = 1;
    ferry_parking *parking = NULL;
#include "manual/parking_2.inc"
    memcpy(to.model, from.model, from.bytes);
    buffer_destroy(&to);
    buffer_destroy(&from);
}

TEST(a_region)
{
    skip_unless(rig->is_gpu);
    const size_t bytes = 9000;
    unsigned char *on_host = random_bytes(bytes);
    ferry_gpu_region *region = NULL;
    void *weights = NULL;
#include "manual/parking_1.inc"
    expect_bytes(weights, on_host, bytes);
    ferry_gpu_region_destroy(region);
    free(on_host);
}

SUITE(manual, EXAMPLE(parking), EXAMPLE(a_region), EXAMPLE(copies), EXAMPLE(copies_in_stream_order),
      EXAMPLE(checkpoints), EXAMPLE(an_iterator), EXAMPLE(a_reader), EXAMPLE(layouts),
      EXAMPLE(the_synchronizer), EXAMPLE(lanes_and_marks), EXAMPLE(quantizing_after_a_mark),
      EXAMPLE(paging), EXAMPLE(offloading))
