/* GGUF, PyTorch and NumPy files from C. The Python tests have files from their own libraries. */
#include "checkpoint/save/transposed.h"
#include "formats/swapped_file.h"
#include "support/child.h"
#include "support/disk.h"
#include "support/failure.h"
#include "support/files.h"
#include "support/format_samples.h"

static const int64_t shape[] = {SAMPLE_ROWS, SAMPLE_COLUMNS};

static ferry_checkpoint *open_sample(const char *path)
{
    assert_true(write_format_samples());
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(path, NULL, &checkpoint, &error));
    return checkpoint;
}

/* Loads the matrix onto the rig's device, and its last two columns as floats onto the host. */
static ferry_status check_matrix(const ferry_checkpoint *checkpoint, const char *name)
{
    ferry_tensor *tensor = NULL;
    int16_t whole[SAMPLE_ROWS * SAMPLE_COLUMNS];
    FERRY_TRY(ferry_checkpoint_load(checkpoint, device, &name, 1, NULL, &tensor, &error));
    const ferry_view host = {.data = whole, .shape = shape, .rank = 2, .dtype = FERRY_I16};
    const ferry_status status = ferry_copy(&host, ferry_tensor_view(tensor), NULL, &error);
    ferry_tensor_release(tensor);
    FERRY_TRY(status);
    assert_memory_equal(whole, ((int16_t[]){1, 2, 3, 4, 5, 6}), sizeof(whole));

    float part[4];
    const ferry_target target = {
        .name = name,
        .view = {.data = part, .shape = (int64_t[]){2, 2}, .rank = 2, .dtype = FERRY_F32},
        .slice = &(ferry_slice){.axis = 1, .start = 1, .stop = 3}};
    FERRY_TRY(ferry_checkpoint_load_into(checkpoint, &target, 1, NULL, &error));
    assert_memory_equal(part, ((float[]){2, 3, 5, 6}), sizeof(part));
    return FERRY_OK;
}

TEST(each_format_loads_from_a_file_and_from_memory)
{
    for (const format_sample *s = format_samples; s < format_samples + SAMPLE_COUNT; s++) {
        ferry_checkpoint *checkpoint = open_sample(s->path);
        OK(check_matrix(checkpoint, s->tensor));
        ferry_checkpoint_close(checkpoint);

        size_t bytes = 0;
        unsigned char *content = read_file(s->path, &bytes);
        OK(ferry_checkpoint_open_memory(content, bytes, &checkpoint, &error));
        OK(check_matrix(checkpoint, s->tensor));
        ferry_checkpoint_close(checkpoint);
        free(content);
    }
}

TEST(a_pickle_keeps_its_strides_and_shared_storages)
{
    ferry_checkpoint *checkpoint = open_sample("zip/pytorch");
    const ferry_view *w = &ferry_checkpoint_find(checkpoint, "model.w")->view;
    const ferry_view *tied = &ferry_checkpoint_find(checkpoint, "model.tied")->view;
    assert_memory_equal(w->strides, ((int64_t[]){2, 4}), 2 * sizeof(int64_t));
    assert_true(w->file == tied->file && w->offset == tied->offset);

    const char *name = NULL;
    const char *what = NULL;
    assert_true(ferry_checkpoint_left_out(checkpoint, 0, &name, &what));
    assert_string_equal(name, "step");
    assert_string_equal(what, "int");
    assert_false(ferry_checkpoint_left_out(checkpoint, 1, NULL, NULL));
    ferry_checkpoint_close(checkpoint);
}

TEST(metadata_comes_as_text_and_in_its_own_type)
{
    static const char *const texts[] = {"1", "hi", "1e-05", "-2", "<array of 2>"};
    ferry_checkpoint *checkpoint = open_sample("gguf/model");
    for (size_t i = 0; i < FERRY_COUNT_OF(texts); i++) {
        const char *text = NULL;
        assert_true(ferry_checkpoint_metadata(checkpoint, i, NULL, &text));
        assert_string_equal(text, texts[i]);
    }
    ferry_value *low = NULL;
    ferry_value *lists = NULL;
    FAILS(ferry_checkpoint_read_value(checkpoint, "high", &low, &error), FERRY_E_NOT_FOUND,
          "has no metadata \"high\"");
    OK(ferry_checkpoint_read_value(checkpoint, "low", &low, &error));
    OK(ferry_checkpoint_read_value(checkpoint, "lists", &lists, &error));
    ferry_checkpoint_close(checkpoint);

    assert_true(low->kind == FERRY_VALUE_NUMBER && low->dtype == FERRY_I16);
    assert_true(*(const int16_t *)low->data == -2);
    assert_true(lists->kind == FERRY_VALUE_LIST && lists->count == 2);
    const ferry_value *inner = lists->data;
    const ferry_value *strings = inner[0].data;
    assert_true(strings[0].kind == FERRY_VALUE_STRING && strings[1].count == 0);
    assert_string_equal(strings[0].data, "\xff");
    assert_true(inner[1].kind == FERRY_VALUE_NUMBERS && inner[1].dtype == FERRY_U16);
    assert_memory_equal(inner[1].data, ((uint16_t[]){7, 256}), 2 * sizeof(uint16_t));
    ferry_value_free(low);
    ferry_value_free(lists);
}

TEST(a_batch_keeps_an_inflated_file_after_its_checkpoint_is_closed)
{
    ferry_checkpoint *checkpoint = open_sample("zip/numpy-deflated");
    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_create(NULL, &batch, &error));
    OK(ferry_batch_add(batch, cpu, &ferry_checkpoint_find(checkpoint, "fortran")->view, "w",
                       &tensor, &error));
    ferry_checkpoint_close(checkpoint);
    OK(ferry_batch_apply(batch, NULL, &error));
    assert_memory_equal(ferry_tensor_view(tensor)->data, ((int16_t[]){1, 2, 3, 4, 5, 6}), 12);
    ferry_tensor_release(tensor);
    ferry_batch_destroy(batch);
}

static const ferry_file *inflated;

static bool read_in_a_child(void)
{
    disk_set_read_hook(NULL);
    if (is_child())
        _exit(ferry_file_read(inflated, 0, &(char){0}, 1, NULL) != FERRY_E_UNAVAILABLE);
    return false;
}

TEST(a_child_that_is_forked_during_inflating_gets_an_error_and_does_not_hang)
{
    ferry_checkpoint *checkpoint = open_sample("zip/numpy-deflated");
    inflated = ferry_checkpoint_find(checkpoint, "plain")->view.file;
    char first = 0;
    disk_set_read_hook(read_in_a_child);
    OK(ferry_file_read(inflated, 0, &first, 1, &error));
    assert_true(first == '\x93');
    if (is_child())
        _exit(ferry_file_read(inflated, 1, &first, 1, NULL) != FERRY_OK || first != 'N');
    ferry_checkpoint_close(checkpoint);
}

TEST(swapped_words_can_be_read_from_any_byte_to_any_other)
{
    static const char stored[] = "...76543210fedcba98";
    static const char swapped[] = "...0123456789abcdef";
    ferry_file file = ferry_memory_file(stored, strlen(stored), "stored");
    ferry_entry_list list = {0};
    ferry_view view = {.offset = 3, .dtype = FERRY_F64};
    OK(ferry_view_swap_bytes(&view, &file, &list, &error));
    for (size_t begin = view.offset; begin < strlen(stored); begin++) {
        for (size_t end = begin + 1; end <= strlen(stored); end++) {
            char got[sizeof(stored)];
            OK(ferry_file_read(view.file, begin, got, end - begin, &error));
            assert_memory_equal(got, swapped + begin, end - begin);
        }
    }
    ferry_list_free(&list);
}

TEST(a_file_that_is_cut_anywhere_is_refused)
{
    assert_true(write_format_samples());
    for (const format_sample *s = format_samples; s < format_samples + SAMPLE_COUNT; s++) {
        size_t bytes = 0;
        unsigned char *content = read_file(s->path, &bytes);
        while (bytes-- > 0) {
            ferry_checkpoint *checkpoint = NULL;
            FAILS(ferry_checkpoint_open_memory(content, bytes, &checkpoint, &error), FERRY_E_FORMAT,
                  "the checkpoint in memory");
        }
        free(content);
    }
}

static atomic_size_t reads;

static bool count_read(void)
{
    reads++;
    return false;
}

/* The window is smaller than one matrix, so both outer axes are cut. */
TEST(a_transposed_source_is_saved_with_few_reads)
{
    enum {
        STACK = 2,
        ROWS = 300,
        COLUMNS = 500,
        BYTES = STACK * ROWS * COLUMNS
    };
    unsigned char *stored = random_bytes(BYTES);
    write_file("from", stored, BYTES);
    const int64_t sizes[] = {STACK, ROWS, COLUMNS};
    ferry_pair pair = {.dst = {.shape = sizes, .rank = 3, .dtype = FERRY_U16},
                       .src = {.shape = sizes,
                               .strides = (int64_t[]){1, STACK, STACK * ROWS},
                               .rank = 3,
                               .dtype = FERRY_U8}};
    const ferry_file_options writable = {.struct_size = sizeof(writable),
                                         .flags = FERRY_FILE_WRITABLE};
    OK(ferry_file_open("from", NULL, &pair.src.file, &error));
    OK(ferry_file_open("to", &writable, &pair.dst.file, &error));
    reads = 0;
    disk_set_read_hook(count_read);
    OK(ferry_write_pairs(&pair, 1, 290 * KIB, NULL, &error));
    disk_set_read_hook(NULL);
    ferry_file_close(pair.src.file);
    ferry_file_close(pair.dst.file);

    size_t bytes = 0;
    uint16_t *written = (uint16_t *)read_file("to", &bytes);
    assert_int_equal(bytes, BYTES * sizeof(*written));
    for (size_t i = 0; i < BYTES; i++) {
        const size_t row = i / COLUMNS % ROWS;
        assert_int_equal(written[i],
                         stored[i / COLUMNS / ROWS + STACK * (row + ROWS * (i % COLUMNS))]);
    }
    assert_in_range(reads, 1, 3 * COLUMNS);
    free(written);
    free(stored);
}

static const format_sample *failing;

static ferry_status open_and_load(void)
{
    ferry_checkpoint *checkpoint = NULL;
    FERRY_TRY(ferry_checkpoint_open(failing->path, NULL, &checkpoint, &error));
    ferry_status status = check_matrix(checkpoint, failing->tensor);
    const char *key = NULL;
    for (size_t i = 0; status == FERRY_OK && ferry_checkpoint_metadata(checkpoint, i, &key, NULL);
         i++) {
        ferry_value *value = NULL;
        status = ferry_checkpoint_read_value(checkpoint, key, &value, &error);
        ferry_value_free(value);
    }
    ferry_checkpoint_close(checkpoint);
    return status;
}

TEST(each_allocation_and_read_may_fail)
{
    assert_true(write_format_samples());
    for (failing = format_samples; failing < format_samples + SAMPLE_COUNT; failing++)
        fail_each_call(open_and_load);
}

SUITE(file_formats, CASE(each_format_loads_from_a_file_and_from_memory),
      CASE(a_pickle_keeps_its_strides_and_shared_storages),
      CASE(metadata_comes_as_text_and_in_its_own_type),
      CASE(a_batch_keeps_an_inflated_file_after_its_checkpoint_is_closed),
      CASE(a_child_that_is_forked_during_inflating_gets_an_error_and_does_not_hang),
      CASE(swapped_words_can_be_read_from_any_byte_to_any_other),
      CASE(a_file_that_is_cut_anywhere_is_refused),
      CASE(a_transposed_source_is_saved_with_few_reads), CASE(each_allocation_and_read_may_fail))
