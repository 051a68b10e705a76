/* What a save writes, and where. */
#include <fnmatch.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/files.h"
#include "support/sample.h"
#include "support/weights.h"

#define INDEX "model.safetensors.index.json"
#define TWO_SHARDS "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
#define TWO_MARKED_SHARDS                                                                          \
    "model-*-00001-of-00002.safetensors "                                                          \
    "model-*-00002-of-00002.safetensors"
#define OTHERS "adapter.safetensors config.json "

static void expect_folder(const char *path, const char *pattern)
{
    if (fnmatch(pattern, list_folder(path), 0) != 0)
        fail_msg("%s holds %s", path, list_folder(path));
}

static ferry_checkpoint *open_checkpoint(const char *path)
{
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(path, NULL, &checkpoint, &error));
    return checkpoint;
}

static void expect_saved(const ferry_checkpoint *checkpoint, const char *name, const sample *src,
                         ferry_dtype dtype)
{
    ferry_tensor *tensor = NULL;
    OK(ferry_checkpoint_load(checkpoint, cpu, &name, 1, NULL, &tensor, &error));
    const ferry_view *view = ferry_tensor_view(tensor);
    assert_int_equal(view->dtype, dtype);
    assert_int_equal(view->rank, src->shape.rank);
    assert_memory_equal(view->shape, src->shape.sizes, (size_t)view->rank * sizeof(int64_t));
    assert_int_equal(ferry_checkpoint_find(checkpoint, name)->view.offset * 8 %
                         (uint64_t)ferry_dtype_bits(dtype),
                     0);
    expect_converted(view, src, NULL);
    ferry_tensor_release(tensor);
}

TEST(tensors_of_any_place_strides_and_dtype)
{
    enum {
        COUNT = 8
    };
    const char *names[COUNT] = {"a", "b.c", "gewicht/ü", "\"quoted\"\n", "", "重み", "g", "h"};
    for (int round = 0; round < 12; round++) {
        sample *samples[COUNT];
        ferry_entry entries[COUNT];
        for (int i = 0; i < COUNT; i++) {
            const dimensions shape = random_shape(4, 20000);
            samples[i] =
                sample_with_random_strides((ferry_place)random_below(PLACES),
                                           (ferry_dtype)random_below(FERRY_F64 + 1), &shape, true);
            entries[i] = (ferry_entry){names[i], samples[i]->view, 0};
        }
        const ferry_save_options options = {.struct_size = sizeof(options),
                                            .max_shard_bytes = round % 3 == 0 ? 30000 : 0,
                                            .float_dtype = round % 2 == 0 ? FERRY_BF16 : 0,
                                            .flags = FERRY_SAVE_NOT_DURABLE};
        OK(ferry_checkpoint_save("model", entries, COUNT, &options, &error));

        ferry_checkpoint *checkpoint = open_checkpoint("model");
        assert_int_equal(ferry_checkpoint_count(checkpoint), COUNT);
        for (int i = 0; i < COUNT; i++) {
            const ferry_dtype dtype = samples[i]->view.dtype;
            const bool is_cast = options.float_dtype != 0 && ferry_dtype_is_float(dtype);
            expect_saved(checkpoint, names[i], samples[i], is_cast ? FERRY_BF16 : dtype);
            sample_destroy(samples[i]);
        }
        ferry_checkpoint_close(checkpoint);
    }
}

TEST(a_tensor_with_a_layout_is_saved_dense)
{
    const dimensions shape = {4, {2, 19, 3, 5}};
    const ferry_layout layout = named_layout("NC1HWC0", FERRY_F16, &shape, NULL);
    sample *src = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &shape, &layout);
    OK(ferry_checkpoint_save("m.safetensors", &(ferry_entry){"x", src->view, 0}, 1, NULL, &error));
    ferry_checkpoint *checkpoint = open_checkpoint("m.safetensors");
    expect_saved(checkpoint, "x", src, FERRY_F16);
    ferry_checkpoint_close(checkpoint);
    sample_destroy(src);
}

TEST(the_bytes_of_a_file_with_empty_scalar_packed_and_shared_tensors)
{
    unsigned char data[] = {1, 2, 3, 4, 5, 6, 7, 8};
    const ferry_entry entries[] = {
        {"f4", {data, NULL, 4, (int64_t[]){2, 4}, NULL, 2, FERRY_F4_E2M1, NULL}, 0},
        {"none", {.shape = (int64_t[]){2, 0}, .rank = 2, .dtype = FERRY_I64}, 0},
        {"one", {.data = data, .dtype = FERRY_F32}, 0},
        {"same", {.data = data, .dtype = FERRY_F32}, 0},
    };
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .metadata = &(ferry_metadata_item){"k", "v"},
                                        .metadata_count = 1};
    OK(ferry_checkpoint_save("m.safetensors", entries, 4, &options, &error));
    write_safetensors("expected",
                      "{'__metadata__':{'k':'v'},"
                      "'none':{'dtype':'I64','shape':[2,0],'data_offsets':[0,0]},"
                      "'one':{'dtype':'F32','shape':[],'data_offsets':[0,4]},"
                      "'same':{'dtype':'F32','shape':[],'data_offsets':[4,8]},"
                      "'f4':{'dtype':'F4','shape':[2,4],'data_offsets':[8,12]}}       ",
                      "\1\2\3\4\1\2\3\4\5\6\7\10", 12);
    size_t bytes[2];
    unsigned char *files[] = {read_file("m.safetensors", &bytes[0]),
                              read_file("expected", &bytes[1])};
    assert_int_equal(bytes[0], bytes[1]);
    assert_memory_equal(files[0], files[1], bytes[0]);
    free(files[0]);
    free(files[1]);

    OK(ferry_checkpoint_save("m.safetensors", NULL, 0, NULL, &error));
    ferry_checkpoint *checkpoint = open_checkpoint("m.safetensors");
    assert_int_equal(ferry_checkpoint_count(checkpoint), 0);
    ferry_checkpoint_close(checkpoint);
}

/* These are large enough for direct writes, and no tensor starts on a page. */
TEST(a_checkpoint_larger_than_staging)
{
    use_small_staging();
    for (int place = 0; place < PLACES; place++) {
        weights *w = weights_create((ferry_place)place, place % 2 == 0 ? 3 : 60,
                                    place % 2 == 0 ? 4500001 : 150001);
        OK(weights_save(w, "m.safetensors", 0));
        assert_true(weights_are_at(w, "m.safetensors"));
        assert_in_range(engine_stats().staging_bytes, 0, 4 * MIB);
        weights_destroy(w);
    }
}

TEST(a_save_sees_what_the_stream_wrote_before_it)
{
    skip_unless(rig->is_gpu);
    weights *w = weights_create(FERRY_PLACE_DEVICE, 2, 3000000);
    const ferry_copy_options copy = on_stream(rig->stream_create());
    const ferry_save_options options = {.struct_size = sizeof(options), .copy = &copy};
    for (int is_async = 0; is_async < 2; is_async++) {
        memset(w->b.model, 7 + is_async, w->b.bytes);
        rig->queue_fill(copy.stream, w->b.memory, 7 + is_async, w->b.bytes);
        ferry_save *save = NULL;
        OK(is_async ? ferry_checkpoint_save_async("m", w->entries, 2, &options, &save, &error)
                    : ferry_checkpoint_save("m", w->entries, 2, &options, &error));
        OK(is_async ? ferry_save_wait(save, FERRY_FOREVER, &error) : FERRY_OK);
        ferry_save_release(save);
        assert_true(weights_are_at(w, "m"));
    }
    rig->stream_destroy(copy.stream);
    weights_destroy(w);
}

TEST(a_folder_changes_between_one_file_and_many_and_keeps_its_other_files)
{
    const size_t per_shard[] = {2, 2, 3, 0, 2, 4};
    char sets[FERRY_COUNT_OF(per_shard)][200];
    mkdir("m", 0777);
    write_json("m/config.json", "{}");
    free(write_vectors("m/adapter.safetensors", (size_t[]){5}, 1));
    for (size_t i = 0; i < FERRY_COUNT_OF(per_shard); i++) {
        weights *w = weights_create(FERRY_PLACE_DEVICE, 4, 1000);
        OK(weights_save(w, "m", per_shard[i]));
        snprintf(sets[i], sizeof(sets[i]), "%.199s", list_folder("m"));
        const bool is_sharded = per_shard[i] % 4 != 0;
        expect_folder("m", !is_sharded ? OTHERS "model.safetensors"
                           : i == 0    ? OTHERS TWO_SHARDS " " INDEX
                                       : OTHERS TWO_MARKED_SHARDS " " INDEX);
        for (size_t earlier = 0; earlier < i && is_sharded; earlier++)
            assert_string_not_equal(sets[i], sets[earlier]);
        assert_true(weights_are_at(w, "m"));
        weights_destroy(w);
    }
}

TEST(a_file_that_is_only_named_like_a_shard_is_kept)
{
    const char *paths[] = {
        "m/model-ema-00001-of-00001.safetensors", "m/model-00001-of-00001.safetensors",
        "m/model-20240101-00001-of-00001.safetensors", "m/model.fp16.safetensors"};
    weights *other = weights_create(FERRY_PLACE_PAGEABLE, 1, 10);
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(paths); i++) {
        assert_int_equal(mkdir("m", 0777), 0);
        OK(weights_save(other, paths[i / 2], 0));
        OK(weights_save(w, "m", i % 2));
        OK(weights_save(w, "m", 0));
        assert_true(weights_are_at(other, paths[i / 2]));
        assert_int_equal(unlink(paths[i / 2]) | unlink("m/model.safetensors") | rmdir("m"), 0);
    }
    weights_destroy(other);
    weights_destroy(w);
}

TEST(a_shard_that_another_index_lists_is_kept)
{
    weights *best = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    OK(weights_save(best, "m", 1));
    assert_int_equal(link("m/" INDEX, "m/best.json") | symlink(INDEX, "m/latest.json"), 0);
    OK(weights_save(w, "m", 1));
    OK(weights_save(w, "m", 0));
    assert_true(weights_are_at(best, "m/best.json") && weights_are_at(w, "m"));
    expect_folder("m", "best.json latest.json " TWO_SHARDS " model.safetensors");
    weights_destroy(best);
    weights_destroy(w);
}

TEST(the_index_is_what_shows_that_a_shard_is_old)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    mkdir("m", 0777);
    write_json("m/" INDEX, "{'weight_map':{'a':'model.safetensors-1-of-3.safetensors',"
                           "'b':'./part-2-of-3.safetensors','c':'lost-3-of-3.safetensors',"
                           "'d':'base.safetensors'}}");
    write_json("m/model.safetensors-1-of-3.safetensors", "");
    write_json("m/part-2-of-3.safetensors", "");
    write_json("m/base.safetensors", "");
    write_json("m/model-00001-of-00003.safetensors", "");
    OK(weights_save(w, "m", 0));
    expect_folder("m", "base.safetensors model-00001-of-00003.safetensors model.safetensors");
    weights_destroy(w);
}

TEST(a_folder_gets_the_name_that_its_library_reads)
{
    const struct {
        const char *file;
        const char *text;
        const char *saved;
    } cases[] = {
        {"diffusion_pytorch_model.safetensors", "", "diffusion_pytorch_model.safetensors"},
        {"diffusion_pytorch_model.fp16.safetensors", "", "diffusion_pytorch_model.safetensors"},
        {"diffusion_pytorch_model.bin", "", "diffusion_pytorch_model.safetensors"},
        {"config.json", "{'_diffusers_version':'1'}", "diffusion_pytorch_model.safetensors"},
        {"adapter_model.safetensors", "", "adapter_model.safetensors"},
        {"adapter_config.json", "{}", "adapter_model.safetensors"},
        {"config.json", "{'transformers_weights':'own.safetensors'}", "own.safetensors"},
        {"consolidated.safetensors", "", "model.safetensors"},
    };
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        assert_int_equal(mkdir("m", 0777) | chdir("m"), 0);
        write_json(cases[i].file, cases[i].text);
        OK(weights_save(w, ".", 0));
        assert_true(weights_are_at(w, cases[i].saved) && weights_are_at(w, "."));
        assert_int_equal(access(cases[i].file, F_OK) | unlink(cases[i].saved), 0);
        unlink(cases[i].file);
        assert_int_equal(chdir("..") | rmdir("m"), 0);
    }

    mkdir("m", 0777);
    write_json("m/adapter_model.safetensors", "");
    FAILS(weights_save(w, "m", 1), FERRY_E_INVALID, "peft, which reads only one file");
    weights_destroy(w);
}

TEST(more_shards_than_descriptors)
{
    skip_unless(!UNDER_EMULATOR); /* where no mapping keeps a removed shard's inode from reuse */
    weights *old = weights_create(FERRY_PLACE_DEVICE, MOST_WEIGHTS, 5000);
    weights *w = weights_create(FERRY_PLACE_DEVICE, MOST_WEIGHTS, 5000);
    OK(weights_save(old, "m", 1));
    const int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free + 40, before.rlim_max});

    ferry_checkpoint *checkpoint = NULL;
    const ferry_checkpoint_options direct = {.struct_size = sizeof(direct),
                                             .read_mode = FERRY_READ_DIRECT};
    OK(ferry_checkpoint_open("m", &direct, &checkpoint, &error));
    ferry_entry stored[MOST_WEIGHTS];
    for (size_t i = 0; i < MOST_WEIGHTS; i++)
        stored[i] = *ferry_checkpoint_entry(checkpoint, i);
    assert_int_equal(chdir("m"), 0);
    OK(ferry_checkpoint_save("../copy", stored, MOST_WEIGHTS, NULL, &error));
    assert_int_equal(chdir(".."), 0);
    assert_true(weights_are_at(old, "copy"));

    OK(weights_save(w, "m", 1));
    assert_true(weights_are_at(w, "m"));
    OK(weights_save(w, "m", 0));
    expect_folder("m", "model.safetensors");
    FAILS(ferry_checkpoint_save("copy", stored, MOST_WEIGHTS, NULL, &error), FERRY_E_IO,
          "was replaced or removed while in use");
    ferry_checkpoint_close(checkpoint);
    setrlimit(RLIMIT_NOFILE, &before);
    weights_destroy(old);
    weights_destroy(w);
}

TEST(a_link_to_a_folder_is_followed)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 1, 10);
    assert_int_equal(mkdir("step-100", 0777) | symlink("step-100", "latest"), 0);
    OK(weights_save(w, "latest", 0));
    struct stat facts;
    assert_true(lstat("latest", &facts) == 0 && S_ISLNK(facts.st_mode));
    assert_true(weights_are_at(w, "step-100"));
    weights_destroy(w);
}

TEST(a_checkpoint_can_be_resharded_onto_itself)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 4, 1000);
    OK(weights_save(w, "m", 1));
    ferry_checkpoint *checkpoint = open_checkpoint("m");
    ferry_entry stored[4];
    for (size_t i = 0; i < 4; i++)
        stored[i] = *ferry_checkpoint_entry(checkpoint, i);
    const ferry_save_options options = weights_options(w, 2);
    OK(ferry_checkpoint_save("m", stored, 4, &options, &error));
    ferry_checkpoint_close(checkpoint);
    expect_folder("m", TWO_MARKED_SHARDS " " INDEX);
    assert_true(weights_are_at(w, "m"));
    weights_destroy(w);
}

TEST(what_a_path_means)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 10);
    OK(weights_save(w, "runs/7/step-1.5", 1));
    assert_string_equal(list_folder("runs/7/step-1.5"), TWO_SHARDS " " INDEX);
    OK(weights_save(w, "runs/v1.0/", 0));
    assert_string_equal(list_folder("runs/v1.0"), "model.safetensors");
    OK(weights_save(w, "runs/ema.safetensors.index.json", 1));
    assert_true(weights_are_at(w, "runs/ema.safetensors.index.json"));
    OK(weights_save(w, "runs/w.bin", 0));
    const ferry_save_options one = {.struct_size = sizeof(one), .flags = FERRY_SAVE_ONE_FILE};
    OK(ferry_checkpoint_save("runs/w", w->entries, 2, &one, &error));
    assert_string_equal(list_folder("runs"),
                        "7 ema-00001-of-00002.safetensors ema-00002-of-00002.safetensors "
                        "ema.safetensors.index.json v1.0 w w.bin");
    assert_string_equal(list_folder("runs/w"), "");

    FAILS(ferry_checkpoint_save("runs", w->entries, 2, &one, &error), FERRY_E_IO, "is a folder");
    FAILS(weights_save(w, "m.safetensors", 1), FERRY_E_INVALID, "the tensors make 2 shards");
    FAILS(weights_save(w, "absent/m.safetensors", 0), FERRY_E_NOT_FOUND, "cannot save in absent");
    FAILS(weights_save(w, "", 0), FERRY_E_INVALID, "is empty");
    mkfifo("pipe", 0666);
    FAILS(weights_save(w, "pipe", 0), FERRY_E_IO, "not a regular file");
    weights_destroy(w);
}

TEST(permissions_are_kept_and_a_link_is_replaced_rather_than_followed)
{
    weights *old = weights_create(FERRY_PLACE_PAGEABLE, 1, 10);
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 1, 10);
    OK(weights_save(old, "blob.bin", 0));
    assert_int_equal(chmod("blob.bin", 0600) | symlink("blob.bin", "m.safetensors"), 0);
    OK(weights_save(w, "m.safetensors", 0));
    struct stat facts;
    assert_int_equal(lstat("m.safetensors", &facts), 0);
    assert_int_equal(facts.st_mode, S_IFREG | 0600);
    assert_true(weights_are_at(old, "blob.bin") && weights_are_at(w, "m.safetensors"));
    weights_destroy(old);
    weights_destroy(w);
}

TEST(a_refused_save_changes_nothing)
{
    weights *w = weights_create(FERRY_PLACE_DEVICE, 2, MIB);
    OK(weights_save(w, "m", 0));
    const ferry_view good = w->entries[1].view;
    const ferry_view odd = {w->b.memory, NULL, 0, (int64_t[]){1, 3}, NULL, 2, FERRY_F4_E2M1, NULL};
    const struct {
        ferry_entry second;
        const char *words;
    } cases[] = {
        {{"t0", good, 0}, "used twice"},
        {{"__metadata__", good, 0}, "keeps that name"},
        {{"\xff", good, 0}, "not UTF-8"},
        {{NULL, good, 0}, "name is NULL"},
        {{"odd", odd, 0}, "whole number of bytes"},
        {{"nowhere", {.shape = &w->size, .rank = 1}, 0}, "\"nowhere\""},
    };
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(cases); i++) {
        const ferry_entry entries[] = {w->entries[0], cases[i / 2].second};
        FAILS(ferry_checkpoint_save(i % 2 ? "m" : "new", entries, 2, NULL, &error), FERRY_E_INVALID,
              cases[i / 2].words);
    }
    ferry_save_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_I8};
    FAILS(ferry_checkpoint_save("m", w->entries, 2, &options, &error), FERRY_E_INVALID, "int8");

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max});
    const ferry_status status = weights_save(w, "m", 1);
    setrlimit(RLIMIT_FSIZE, &before);
    FAILS(status, FERRY_E_IO, "cannot reserve");

    assert_string_equal(list_folder("new"), "");
    assert_string_equal(list_folder("m"), "model.safetensors");
    assert_true(weights_are_at(w, "m"));
    weights_destroy(w);
}

TEST(sizes)
{
    const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"4096", 4096},       {"5GB", 5000000000}, {"1.5 GiB", 3 << 29},
                 {"200mb", 200000000}, {"1KiB", 1024},      {"7B", 7}};
    uint64_t bytes = 0;
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++) {
        OK(ferry_size_parse(sizes[i].text, &bytes, &error));
        assert_int_equal(bytes, sizes[i].bytes);
    }
    const char *wrong[] = {"", "0", "-1", "GB", "5 parsecs", "1e3", "0.1", "99999999999999TB"};
    for (size_t i = 0; i < FERRY_COUNT_OF(wrong); i++)
        FAILS(ferry_size_parse(wrong[i], &bytes, &error), FERRY_E_INVALID, wrong[i]);
}

SUITE(save, CASE(tensors_of_any_place_strides_and_dtype),
      CASE(a_tensor_with_a_layout_is_saved_dense),
      CASE(the_bytes_of_a_file_with_empty_scalar_packed_and_shared_tensors),
      CASE(a_checkpoint_larger_than_staging), CASE(a_save_sees_what_the_stream_wrote_before_it),
      CASE(a_folder_changes_between_one_file_and_many_and_keeps_its_other_files),
      CASE(a_file_that_is_only_named_like_a_shard_is_kept),
      CASE(a_shard_that_another_index_lists_is_kept),
      CASE(the_index_is_what_shows_that_a_shard_is_old),
      CASE(a_folder_gets_the_name_that_its_library_reads), CASE(more_shards_than_descriptors),
      CASE(a_link_to_a_folder_is_followed), CASE(a_checkpoint_can_be_resharded_onto_itself),
      CASE(what_a_path_means),
      CASE(permissions_are_kept_and_a_link_is_replaced_rather_than_followed),
      CASE(a_refused_save_changes_nothing), CASE(sizes))
