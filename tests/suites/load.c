/* Loading checkpoints onto the device. */
#include <unistd.h>

#include "base/machine.h"
#include "io/file.h"
#include "support/buffer.h"
#include "support/files.h"

#define PATH "m.safetensors"

static ferry_checkpoint *open_path(const char *path, ferry_read_mode mode)
{
    const ferry_checkpoint_options options = {.struct_size = sizeof(options), .read_mode = mode};
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(path, &options, &checkpoint, &error));
    return checkpoint;
}

/* Loads everything and closes the checkpoint. The tensors must then hold `data`, in order. */
static void expect_contents(ferry_checkpoint *checkpoint, const unsigned char *data)
{
    const size_t count = ferry_checkpoint_count(checkpoint);
    ferry_tensor **tensors = calloc(count, sizeof(ferry_tensor *));
    OK(ferry_checkpoint_load(checkpoint, device, NULL, count, NULL, tensors, &error));
    for (size_t i = 0; i < count; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
        const ferry_view *view = ferry_tensor_view(tensors[i]);
        assert_string_equal(ferry_tensor_name(tensors[i]), entry->name);
        assert_true(view->dtype == entry->view.dtype && view->rank == entry->view.rank);
        assert_memory_equal(view->shape, entry->view.shape, (size_t)view->rank * sizeof(int64_t));
    }
    ferry_checkpoint_close(checkpoint);

    for (size_t i = 0; i < count; i++) {
        const ferry_view *view = ferry_tensor_view(tensors[i]);
        uint64_t bytes = 0;
        OK(ferry_view_bytes(view, &bytes, &error));
        assert_int_equal((uintptr_t)view->data % 256, 0);
        expect_bytes(view->data, data, bytes);
        data += bytes;
        ferry_tensor_release(tensors[i]);
    }
    free(tensors);
}

TEST(odd_header_unaligned_empty_scalar_and_packed_tensors)
{
    static const char header[] = "{'a':{'dtype':'U8','shape':[3],'data_offsets':[0,3]},"
                                 "'b':{'dtype':'F32','shape':[4],'data_offsets':[3,19]},"
                                 "'empty':{'dtype':'I64','shape':[0],'data_offsets':[19,19]},"
                                 "'flat':{'dtype':'BF16','shape':[2,0],'data_offsets':[19,19]},"
                                 "'scalar':{'dtype':'F64','shape':[],'data_offsets':[19,27]},"
                                 "'f4':{'dtype':'F4','shape':[2,4],'data_offsets':[27,31]},"
                                 "'scale':{'dtype':'F8_E8M0','shape':[2],'data_offsets':[31,33]} }";
    assert_int_equal(strlen(header) % 2, 1);
    unsigned char *data = random_bytes(33);
    write_safetensors(PATH, header, data, 33);
    expect_contents(open_path(PATH, FERRY_READ_AUTO), data);
    expect_contents(open_path(PATH, FERRY_READ_DIRECT), data);

    size_t bytes = 0;
    unsigned char *whole = read_file(PATH, &bytes);
    ferry_checkpoint *checkpoint = NULL;
    FAILS(ferry_checkpoint_open_memory(whole, bytes - 1, &checkpoint, &error), FERRY_E_FORMAT,
          "the checkpoint in memory: it is cut short");
    OK(ferry_checkpoint_open_memory(whole, bytes, &checkpoint, &error));
    expect_contents(checkpoint, data);
    free(whole);
    free(data);
}

TEST(sixty_four_mebibytes_through_four_of_staging)
{
    size_t sizes[64];
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++)
        sizes[i] = MIB;
    unsigned char *data = write_vectors(PATH, sizes, FERRY_COUNT_OF(sizes));
    use_small_staging();
    expect_contents(open_path(PATH, FERRY_READ_AUTO), data);
    assert_in_range(engine_stats().staging_bytes, 1, 4 * MIB);
    free(data);
}

static uint64_t direct_bytes_of_a_load(ferry_read_mode mode, const unsigned char *data)
{
    const uint64_t before = engine_stats().direct_read_bytes;
    expect_contents(open_path(PATH, mode), data);
    return engine_stats().direct_read_bytes - before;
}

static void pretend_free_memory(size_t bytes)
{
    char line[64];
    snprintf(line, sizeof(line), "MemAvailable: %zu kB\n", bytes / KIB);
    write_under("proc/meminfo", line);
    ferry_machine_set_root(".");
}

TEST(a_cold_file_is_cached_if_it_fits_and_read_directly_if_not)
{
    skip_unless(!UNDER_EMULATOR); /* where the library cannot ask the page cache */
    size_t sizes[500];
    size_t total = 0;
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++)
        total += sizes[i] = random_below(i % 50 == 0 ? 9 * MIB : 20 * KIB);
    unsigned char *data = write_vectors(PATH, sizes, FERRY_COUNT_OF(sizes));
    assert_int_equal(direct_bytes_of_a_load(FERRY_READ_AUTO, data), 0);

    const bool is_cold = make_cold(PATH);
    if (is_cold) {
        pretend_free_memory(total / 2);
        /* Reading the header brings a little more into the cache. */
        assert_in_range(direct_bytes_of_a_load(FERRY_READ_AUTO, data), total / 2, total);
        pretend_free_memory(2 * total);
        assert_int_equal(direct_bytes_of_a_load(FERRY_READ_AUTO, data), 0);
        pretend_free_memory(0); /* the last load left nothing cold */
        assert_int_equal(direct_bytes_of_a_load(FERRY_READ_AUTO, data), 0);
        assert_true(make_cold(PATH));
        assert_int_equal(direct_bytes_of_a_load(FERRY_READ_BUFFERED, data), 0);
        pretend_free_memory(2 * total);
        use_small_staging();
        assert_int_equal(direct_bytes_of_a_load(FERRY_READ_DIRECT, data), total);
    }
    ferry_machine_set_root("");
    free(data);
    skip_unless(is_cold);
}

TEST(all_the_shards_must_fit_to_be_cached)
{
    skip_unless(!UNDER_EMULATOR);
    static const char *const shards[] = {"m-1-of-2.safetensors", "m-2-of-2.safetensors"};
    write_safetensors(shards[0],
                      "{'a':{'dtype':'U8','shape':[9000000],'data_offsets':[0,9000000]}}", NULL,
                      9000000);
    write_safetensors(shards[1],
                      "{'b':{'dtype':'U8','shape':[9000000],'data_offsets':[0,9000000]}}", NULL,
                      9000000);
    for (size_t room = 12 * MIB; room <= 24 * MIB; room *= 2) {
        skip_unless(make_cold(shards[0]) && make_cold(shards[1]));
        ferry_checkpoint *checkpoint = open_path(".", FERRY_READ_AUTO);
        ferry_tensor *tensors[2];
        const uint64_t before = engine_stats().direct_read_bytes;
        pretend_free_memory(room);
        OK(ferry_checkpoint_load(checkpoint, device, NULL, 2, NULL, tensors, &error));
        ferry_machine_set_root("");
        assert_int_equal(engine_stats().direct_read_bytes > before, room == 12 * MIB);
        ferry_tensor_release(tensors[0]);
        ferry_tensor_release(tensors[1]);
        ferry_checkpoint_close(checkpoint);
    }
}

TEST(chosen_names_in_any_order)
{
    const size_t sizes[] = {1000, 300000, 7, 2000000, 5};
    unsigned char *data = write_vectors(PATH, sizes, FERRY_COUNT_OF(sizes));
    const char *names[] = {"t4", "t0", "t2", "t0", "t3"};
    const size_t offsets[] = {2301007, 0, 301000, 0, 301007};
    ferry_tensor *tensors[FERRY_COUNT_OF(names)] = {NULL};
    for (ferry_read_mode mode = FERRY_READ_AUTO; mode <= FERRY_READ_DIRECT; mode++) {
        ferry_checkpoint *checkpoint = open_path(PATH, mode);
        OK(ferry_checkpoint_load(checkpoint, device, names, FERRY_COUNT_OF(names), NULL, tensors,
                                 &error));
        for (size_t i = 0; i < FERRY_COUNT_OF(names); i++) {
            expect_bytes(ferry_tensor_view(tensors[i])->data, data + offsets[i],
                         sizes[names[i][1] - '0']);
            ferry_tensor_release(tensors[i]);
            tensors[i] = NULL;
        }
        FAILS(ferry_checkpoint_load(checkpoint, device, (const char *[]){"t0", "t9"}, 2, NULL,
                                    tensors, &error),
              FERRY_E_NOT_FOUND, PATH " has no tensor \"t9\"");
        FAILS(ferry_checkpoint_load(checkpoint, device, NULL, 4, NULL, tensors, &error),
              FERRY_E_INVALID, "has 5 tensors");
        assert_null(tensors[0]);
        ferry_checkpoint_close(checkpoint);
    }
    free(data);
}

TEST(into_the_callers_memory)
{
    static const int64_t shapes[] = {100, 1500000, 1500001};
    unsigned char *data = write_vectors(PATH, (size_t[]){100, 1500000}, 2);
    ferry_checkpoint *checkpoint = open_path(PATH, FERRY_READ_AUTO);
    for (int place = 0; place < PLACES; place++) {
        buffer b = buffer_create((ferry_place)place, 2000000);
        ferry_target targets[] = {{"t0", buffer_view(&b, 1600001, &shapes[0]), NULL},
                                  {"t1", buffer_view(&b, 3, &shapes[2]), NULL}};
        FAILS(ferry_checkpoint_load_into(checkpoint, targets, 2, NULL, &error), FERRY_E_INVALID,
              "tensor \"t1\": the destination is uint8 [1500001]");
        buffer_check(&b);
        targets[1].view.shape = &shapes[1];
        OK(ferry_checkpoint_load_into(checkpoint, targets, 2, NULL, &error));
        memcpy(b.model + 1600001, data, 100);
        memcpy(b.model + 3, data + 100, 1500000);
        buffer_destroy(&b);
    }
    ferry_checkpoint_close(checkpoint);
    free(data);
}

/* Returns false if the file should be cold and cannot be made so. */
static bool expect_cut_short(ferry_read_mode mode, bool wants_cold)
{
    free(write_vectors(PATH, (size_t[]){9 * MIB}, 1));
    ferry_checkpoint *checkpoint = open_path(PATH, mode);
    assert_int_equal(truncate(PATH, 3000001), 0);
    const bool is_as_wanted = !wants_cold || make_cold(PATH);
    ferry_tensor *tensor = NULL;
    FAILS(ferry_checkpoint_load(checkpoint, device, NULL, 1, NULL, &tensor, &error), FERRY_E_IO,
          PATH " was cut short while in use");
    assert_null(tensor);
    ferry_checkpoint_close(checkpoint);
    return is_as_wanted;
}

TEST(a_file_cut_short_after_it_was_opened)
{
    use_small_staging();
    for (ferry_read_mode mode = FERRY_READ_AUTO; mode <= FERRY_READ_DIRECT; mode++)
        expect_cut_short(mode, false);
}

TEST(a_cold_file_cut_short_after_it_was_opened)
{
    skip_unless(expect_cut_short(FERRY_READ_BUFFERED, true));
}

/* A load may fail before it gets that far, so the fill is called directly. */
TEST(filling_the_cache_past_the_end_raises_no_signal)
{
    free(write_vectors(PATH, (size_t[]){9 * MIB}, 1));
    ferry_file *file = NULL;
    OK(ferry_file_open(PATH, NULL, &file, &error));
    assert_int_equal(truncate(PATH, 3000001), 0);
    ferry_file_fill_cache(file, 0, 9 * MIB);
    char byte = 0;
    FAILS(ferry_file_read(file, 8 * MIB, &byte, 1, &error), FERRY_E_IO,
          PATH " was cut short while in use");
    ferry_file_close(file);
}

TEST(shards_load_as_one)
{
    unsigned char *data = random_bytes(700000);
    write_safetensors("a.safetensors",
                      "{'y':{'dtype':'F16','shape':[150000],'data_offsets':[0,300000]}}", data,
                      300000);
    write_safetensors("b.safetensors",
                      "{'x':{'dtype':'I32','shape':[100000],'data_offsets':[0,400000]}}",
                      data + 300000, 400000);
    write_json("model.safetensors.index.json",
               "{'weight_map':{'x':'b.safetensors','y':'a.safetensors'}}");
    expect_contents(open_path(".", FERRY_READ_AUTO), data);
    free(data);
}

TEST(tensors_of_a_checkpoint_in_memory_are_views_of_that_memory)
{
    unsigned char *data = write_vectors(PATH, (size_t[]){10, 33}, 2);
    size_t bytes = 0;
    unsigned char *file = read_file(PATH, &bytes);
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open_memory(file, bytes, &checkpoint, &error));
    const ferry_view *last = &ferry_checkpoint_entry(checkpoint, 1)->view;
    assert_true(last->file == NULL && last->data == file && last->offset == bytes - 33);
    expect_contents(checkpoint, data);
    free(file);
    free(data);
}

static atomic_size_t slow_reads;
static atomic_size_t cache_fills;

static ferry_status read_slowly(const ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                                ferry_error *err)
{
    if (bytes > file->source->cold_read_bytes)
        return ferry_fail(err, FERRY_E_IO, "a read of %zu bytes is too long", bytes);
    memcpy(memory, file->memory + offset, bytes);
    slow_reads++;
    return FERRY_OK;
}

static void count_cache_fill(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    (void)file, (void)offset, (void)bytes;
    cache_fills++;
}

static bool is_never_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    (void)file, (void)offset, (void)bytes;
    return false;
}

/* The first has only what is required. The second is like a server, with limits of its own. */
TEST(any_source_can_be_read_within_its_limits)
{
    static const ferry_source slow = {.read = read_slowly,
                                      .is_cached = is_never_cached,
                                      .cold_read_bytes = 32 * KIB,
                                      .cold_gap_bytes = KIB,
                                      .fill_cache = count_cache_fill};
    static ferry_file files[2]; /* the engine may drop its references after the copy returns */
    const int64_t bytes = 1000 * KIB + 1;
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    files[0] = files[1] = ferry_memory_file(src.memory, src.bytes, "bytes");
    files[1].source = &slow;
    for (size_t i = 0; i < FERRY_COUNT_OF(files); i++) {
        for (int64_t step = 1; step <= 2; step++) {
            const int64_t count = bytes / step;
            buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)count);
            const ferry_pair pair = {
                .dst = buffer_view(&dst, 0, &count),
                .src = {.file = &files[i], .shape = &count, .strides = &step, .rank = 1}};
            for (int64_t at = 0; at < count; at++)
                dst.model[at] = src.model[at * step];
            OK(ferry_copy_many(&pair, 1, NULL, &error));
            buffer_destroy(&dst);
        }
    }
    assert_in_range(slow_reads, 2 * 1000 / 32, 4 * 1000 / 32);
    assert_int_equal(cache_fills, slow_reads);
    buffer_destroy(&src);
}

SUITE(load, CASE(odd_header_unaligned_empty_scalar_and_packed_tensors),
      CASE(sixty_four_mebibytes_through_four_of_staging),
      CASE(a_cold_file_is_cached_if_it_fits_and_read_directly_if_not),
      CASE(all_the_shards_must_fit_to_be_cached), CASE(chosen_names_in_any_order),
      CASE(into_the_callers_memory), CASE(a_file_cut_short_after_it_was_opened),
      CASE(a_cold_file_cut_short_after_it_was_opened),
      CASE(filling_the_cache_past_the_end_raises_no_signal), CASE(shards_load_as_one),
      CASE(tensors_of_a_checkpoint_in_memory_are_views_of_that_memory),
      CASE(any_source_can_be_read_within_its_limits))
