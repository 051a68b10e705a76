/* Loading a checkpoint one tensor at a time. */
#include <fcntl.h>
#include <sys/stat.h>

#include <tensorferry/iterator.h>

#include "support/failure.h"
#include "support/files.h"
#include "support/weights.h"

#define PATH "m.safetensors"

enum {
    COUNT = 24,
    SIZE = 100000
};

static ferry_checkpoint *open_checkpoint(void)
{
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(PATH, NULL, &checkpoint, &error));
    return checkpoint;
}

static weights *save_weights(size_t count)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, count, SIZE);
    OK(weights_save(w, PATH, 0));
    return w;
}

static ferry_load_iterator *iterate(const ferry_checkpoint *checkpoint, uint64_t budget)
{
    ferry_load_iterator *iterator = NULL;
    OK(ferry_load_iterator_create(checkpoint, device, NULL, ferry_checkpoint_count(checkpoint),
                                  NULL, budget, &iterator, &error));
    return iterator;
}

static void expect_weight(const weights *w, const char *name, const ferry_tensor *tensor)
{
    const size_t index = strtoul(name + 1, NULL, 10);
    expect_bytes(ferry_tensor_view(tensor)->data, w->b.model + index * SIZE, SIZE);
}

TEST(kept_tensors_stay_right_under_any_budget)
{
    weights *w = save_weights(COUNT);
    ferry_checkpoint *checkpoint = open_checkpoint();
    const uint64_t budgets[] = {1, SIZE, 3 * (uint64_t)SIZE, 0};
    for (size_t b = 0; b < FERRY_COUNT_OF(budgets); b++) {
        ferry_load_iterator *iterator = iterate(checkpoint, budgets[b]);
        const char *names[COUNT];
        ferry_tensor *tensors[COUNT];
        for (size_t i = 0; i < COUNT; i++)
            OK(ferry_load_iterator_next(iterator, &names[i], &tensors[i], &error));
        assert_int_equal(ferry_load_iterator_next(iterator, names, tensors, &error), FERRY_END);
        ferry_load_iterator_destroy(iterator);
        for (size_t i = 0; i < COUNT; i++) {
            assert_string_equal(names[i], ferry_checkpoint_entry(checkpoint, i)->name);
            expect_weight(w, names[i], tensors[i]);
            ferry_tensor_release(tensors[i]);
        }
    }
    ferry_checkpoint_close(checkpoint);
    weights_destroy(w);
}

TEST(names_slices_and_casts)
{
    static const char header[] = "{'a':{'dtype':'F32','shape':[2,2],'data_offsets':[0,16]},"
                                 "'empty':{'dtype':'I64','shape':[0],'data_offsets':[16,16]}}";
    const float values[] = {1, 2, 3, 4};
    write_safetensors(PATH, header, values, sizeof(values));
    ferry_checkpoint *checkpoint = open_checkpoint();
    const char *names[] = {"empty", "a"};
    const ferry_slice *slices[] = {NULL, &(ferry_slice){.axis = 1, .start = 1, .stop = 2}};
    ferry_load_options options = {
        .struct_size = sizeof(options), .slices = slices, .float_dtype = FERRY_F64};
    ferry_load_iterator *iterator = NULL;
    OK(ferry_load_iterator_create(checkpoint, device, names, 2, &options, 0, &iterator, &error));
    for (size_t i = 0; i < 2; i++) {
        const char *name = NULL;
        ferry_tensor *tensor = NULL;
        OK(ferry_load_iterator_next(iterator, &name, &tensor, &error));
        assert_string_equal(name, names[i]);
        if (i == 1)
            expect_bytes(ferry_tensor_view(tensor)->data, (double[]){2, 4}, 2 * sizeof(double));
        ferry_tensor_release(tensor);
    }
    ferry_load_iterator_destroy(iterator);

    slices[1] = &(ferry_slice){.axis = 2, .stop = 1};
    FAILS(ferry_load_iterator_create(checkpoint, device, names, 2, &options, 0, &iterator, &error),
          FERRY_E_INVALID, "\"a\"");
    names[0] = "b";
    FAILS(ferry_load_iterator_create(checkpoint, device, names, 2, NULL, 0, &iterator, &error),
          FERRY_E_NOT_FOUND, "no tensor \"b\"");
    options.batch = &(ferry_batch_options){0};
    FAILS(ferry_load_iterator_create(checkpoint, device, names, 2, &options, 0, &iterator, &error),
          FERRY_E_INVALID, "no batch options");
    ferry_checkpoint_close(checkpoint);
}

TEST(a_replaced_file_is_kept_and_a_written_one_is_an_error)
{
    weights *old = save_weights(COUNT);
    ferry_checkpoint *checkpoint = open_checkpoint();
    ferry_load_iterator *iterator = iterate(checkpoint, 1);
    weights *newer = save_weights(COUNT);
    const char *name = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_load_iterator_next(iterator, &name, &tensor, &error));
    expect_weight(old, name, tensor);
    ferry_tensor_release(tensor);
    ferry_load_iterator_destroy(iterator);
    ferry_checkpoint_close(checkpoint);

    checkpoint = open_checkpoint();
    iterator = iterate(checkpoint, 0);
    assert_int_equal(utimensat(AT_FDCWD, PATH, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    for (int attempt = 0; attempt < 2; attempt++)
        FAILS(ferry_load_iterator_next(iterator, &name, &tensor, &error), FERRY_E_IO,
              PATH " has changed since it was opened");
    ferry_load_iterator_destroy(iterator);
    ferry_checkpoint_close(checkpoint);
    weights_destroy(newer);
    weights_destroy(old);
}

static ferry_checkpoint *shared_checkpoint;
static weights *shared_weights;

static ferry_status take_one_and_stop(void)
{
    ferry_load_iterator *iterator = NULL;
    const char *name = NULL;
    ferry_tensor *tensor = NULL;
    ferry_status status =
        ferry_load_iterator_create(shared_checkpoint, device, NULL, 3, NULL, 0, &iterator, &error);
    if (status == FERRY_OK)
        status = ferry_load_iterator_next(iterator, &name, &tensor, &error);
    ferry_load_iterator_destroy(iterator);
    stop_failing();
    if (status == FERRY_OK)
        expect_weight(shared_weights, name, tensor);
    ferry_tensor_release(tensor);
    return status;
}

TEST(stopping_early_leaks_nothing_under_any_failure)
{
    shared_weights = save_weights(3);
    shared_checkpoint = open_checkpoint();
    fail_each_call(take_one_and_stop);
    ferry_checkpoint_close(shared_checkpoint);
    weights_destroy(shared_weights);
}

SUITE(iterator, CASE(kept_tensors_stay_right_under_any_budget), CASE(names_slices_and_casts),
      CASE(a_replaced_file_is_kept_and_a_written_one_is_an_error),
      CASE(stopping_early_leaks_nothing_under_any_failure))
