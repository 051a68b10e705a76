/* Shard indexes and model folders. */
#include <sys/stat.h>
#include <unistd.h>

#include <tensorferry/save.h>

#include "support/disk.h"
#include "support/files.h"

#define INDEX "model.safetensors.index.json"
#define FIRST "model-00001-of-00002.safetensors"
#define SECOND "model-00002-of-00002.safetensors"
#define WEIGHT_MAP "'weight_map':{'b':'" SECOND "','a':'" FIRST "'}"

/* One byte-long tensor for each letter of `names`. */
static void write_shard(const char *path, const char *names)
{
    char json[512] = "";
    char *at = json + snprintf(json, sizeof(json), "{'__metadata__':{'from':'%s'}", names);
    for (size_t i = 0; names[i] != '\0'; i++)
        at += snprintf(at, 80, ",'%c':{'dtype':'U8','shape':[],'data_offsets':[%zu,%zu]}", names[i],
                       i, i + 1);
    *at = '}';
    write_safetensors(path, json, NULL, strlen(names));
}

static void expect_names(const char *path, const char *names)
{
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(path, NULL, &checkpoint, &error));
    assert_int_equal(ferry_checkpoint_count(checkpoint), strlen(names));
    for (size_t i = 0; names[i] != '\0'; i++)
        assert_int_equal(ferry_checkpoint_entry(checkpoint, i)->name[0], names[i]);
    ferry_checkpoint_close(checkpoint);
}

static void write_model(void)
{
    write_shard(FIRST, "a");
    write_shard(SECOND, "b");
    write_json(INDEX, "{'metadata':{'total_size':2}," WEIGHT_MAP "}");
}

TEST(an_index_as_people_save_it)
{
    write_model();
    expect_names(INDEX, "ab");
    expect_names("./", "ab");
    write_json(INDEX, "\xef\xbb\xbf{\r\n'extra':[1],\r\n" WEIGHT_MAP "}\r\n");
    expect_names(".", "ab");
    write_json(INDEX, "\n\t{" WEIGHT_MAP ",'metadata':{'total_size':2.0,'weight_map':null}}\n\n");
    expect_names(".", "ab");

    write_shard("part \xc3\xa9 \xe5\xb1\x82", "c");
    write_json(INDEX, "{'weight_map':{'c':'part \\u00e9 \xe5\xb1\x82'}}");
    expect_names(".", "c");
    write_shard(FIRST, "ab");
    write_json(INDEX, "{'weight\\u005fmap':{'a':'" FIRST
                      "','b':'\\u006dodel-00001-of-00002.safetensors'}}");
    expect_names(INDEX, "ab");
}

TEST(the_index_decides_between_copies_and_unlisted_tensors_are_kept)
{
    write_model();
    write_shard(FIRST, "abc");
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(INDEX, NULL, &checkpoint, &error));
    assert_string_equal(ferry_file_path(ferry_checkpoint_find(checkpoint, "b")->view.file), SECOND);
    const char *value = NULL;
    assert_true(ferry_checkpoint_metadata(checkpoint, 0, NULL, &value));
    assert_string_equal(value, "abc");
    ferry_checkpoint_close(checkpoint);
    expect_names(INDEX, "acb");

    write_shard(SECOND, "bc");
    REFUSES(INDEX, FERRY_E_FORMAT, "tensor \"c\" is in both " FIRST " and " SECOND);
}

TEST(a_hugging_face_cache_of_links)
{
    mkdir("blobs", 0777);
    mkdir("snap shot \xc3\xa9", 0777);
    write_shard("blobs/1", "a");
    write_shard("blobs/2", "b");
    write_json("blobs/3", "{" WEIGHT_MAP "}");
    assert_int_equal(symlink("../blobs/1", "snap shot \xc3\xa9/" FIRST) |
                         symlink("../blobs/2", "snap shot \xc3\xa9/" SECOND) |
                         symlink("../blobs/3", "snap shot \xc3\xa9/" INDEX),
                     0);
    expect_names("snap shot \xc3\xa9", "ab");
    expect_names("snap shot \xc3\xa9/" INDEX, "ab");
}

TEST(shard_names_may_not_leave_the_folder)
{
    mkdir("model", 0777);
    mkdir("model/sub", 0777);
    write_shard("outside", "a");
    write_shard("model/sub/..inside", "a");
    const char *names[] = {"../outside", "sub/../../outside", "sub//..", "/outside", "..", ""};
    for (size_t i = 0; i < FERRY_COUNT_OF(names); i++) {
        char json[128];
        snprintf(json, sizeof(json), "{'weight_map':{'a':'%s'}}", names[i]);
        write_json("model/" INDEX, json);
        REFUSES("model", FERRY_E_FORMAT, "is not a file inside the folder");
    }
    write_json("model/" INDEX, "{'weight_map':{'a':'./sub/..inside'}}");
    expect_names("model", "a");
}

TEST(broken_indexes)
{
    write_model();
    write_shard(SECOND, "z");
    REFUSES(INDEX, FERRY_E_FORMAT, "puts tensor \"b\" in " SECOND ", which lacks it");
    write_json(SECOND, "version https://git-lfs.github.com/spec/v1\n");
    REFUSES(".", FERRY_E_FORMAT, SECOND " is not a checkpoint: it is a Git LFS pointer");
    unlink(SECOND);
    REFUSES(INDEX, FERRY_E_NOT_FOUND, "cannot open " SECOND);

    const char *cases[][2] = {
        {"{'architectures':[]}", "has no \"weight_map\" object"},
        {"{'weight_map':{'a':1}}", "the shard of tensor \"a\" is not a string"},
        {"{'weight_map':{'a':'x','a':'y'}}", "duplicate object key"},
        {"{'weight_map':", "the index has bad JSON"},
        {"{'weight_map':{'a':'" FIRST "' 'b':'" FIRST "'}}", "the index has bad JSON"},
        {"{'weight_map':{'a':'sub\\" FIRST "'}}", "invalid escape"},
        {"<!doctype html>", "is not a shard index: it is an HTML page"},
        {"\xff\xfe{", "UTF-16"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        write_json(INDEX, cases[i][0]);
        REFUSES(INDEX, FERRY_E_FORMAT, cases[i][1]);
    }
}

/* It maps `tensors` names to the shards "0", "1" and so on, in turn. */
static void write_long_index(int tensors, int shards)
{
    FILE *out = fopen(INDEX, "w");
    fputs("{\"metadata\":{\"format\":\"pt\"},\"weight_map\":{", out);
    for (int i = 0; i < tensors; i++)
        fprintf(out, "\"%d\":\"%d\"%s", i, i % shards, i + 1 < tensors ? "," : "}}");
    assert_int_equal(fclose(out), 0);
}

TEST(an_index_past_a_limit_opens_no_shard)
{
    write_long_index(20000, 10000);
    REFUSES(INDEX, FERRY_E_NOT_FOUND, "cannot open 0");
    write_long_index(10001, 10001);
    REFUSES(INDEX, FERRY_E_FORMAT, "the index has over 10000 shards");
    write_long_index(1000001, 1);
    REFUSES(INDEX, FERRY_E_FORMAT, "the index has over 1000000 tensors");
    assert_int_equal(truncate(INDEX, 100000001), 0);
    REFUSES(INDEX, FERRY_E_FORMAT, "the index has over 100000000 bytes");
}

TEST(a_long_shard_name_is_refused_in_whole_characters)
{
    char json[4096];
    char *at = stpcpy(json, "{'weight_map':{'a':'");
    for (int i = 0; i < 1000; i++)
        at = stpcpy(at, "層");
    stpcpy(at, "'}}");
    write_json(INDEX, json);
    REFUSES(INDEX, FERRY_E_FORMAT, "層...\" has a name of over 512 bytes");

    at = stpcpy(json, "{'weight_map':{'a':'");
    for (int i = 0; i < 513; i++)
        at = stpcpy(at, "\\u0061");
    stpcpy(at, "'}}");
    write_json(INDEX, json);
    REFUSES(INDEX, FERRY_E_FORMAT, "the index has over 512 bytes in a shard's name");
}

/* These headers and their index are malformed, so parsing any would give another error. */
TEST(all_shards_are_counted_before_any_is_parsed)
{
    const char item[] = "'':0,";
    const size_t count = 250001;
    char *json = malloc(count * strlen(item) + 2);
    char *at = stpcpy(json, "{");
    for (size_t i = 0; i < count; i++)
        at = stpcpy(at, item);
    write_safetensors("0", json, NULL, 0);
    free(json);
    assert_int_equal(link("0", "1") | link("0", "2") | link("0", "3"), 0);
    write_json(INDEX, "{'weight_map':{'':'0','':'1','':'2','':'3'}}");
    REFUSES(INDEX, FERRY_E_FORMAT, "3: the checkpoint's headers have over 1000000 tensors in all");
}

TEST(a_folder_without_an_index)
{
    REFUSES("absent", FERRY_E_NOT_FOUND, "cannot open absent");
    REFUSES(".", FERRY_E_NOT_FOUND, "holds no safetensors file");
    write_json("pytorch_model.bin", "");
    REFUSES(".", FERRY_E_FORMAT, "pytorch_model.bin is not a checkpoint: it is empty");
    unlink("pytorch_model.bin");

    write_json("._weights.safetensors", "junk");
    write_shard("weights.safetensors", "w");
    expect_names(".", "w");
    write_shard(SECOND, "b");
    REFUSES(".", FERRY_E_INVALID, "is ambiguous");
    unlink("weights.safetensors");
    REFUSES(".", FERRY_E_NOT_FOUND, "lacks shard 1 of 2");
    write_shard(FIRST, "a");
    expect_names(".", "ab");
    write_shard("model.fp16-00001-of-00001.safetensors", "h");
    REFUSES(".", FERRY_E_INVALID, "both " FIRST " and model.fp16-00001-of-00001.safetensors");
}

TEST(variants_and_leftover_shards_are_ignored)
{
    write_model();
    write_shard("consolidated.safetensors", "c");
    write_shard("model-00001-of-00009.safetensors", "s");
    write_shard("model.safetensors-00001-of-00009.safetensors", "s");
    write_shard("model.fp16.safetensors", "h");
    write_shard("model.fp16-00001-of-00002.safetensors", "h");
    write_json("model.safetensors.index.fp16.json", "{}");
    expect_names(".", "ab");
}

TEST(a_variant_is_opened_only_if_it_is_the_only_one)
{
    write_shard("model.fp16-00001-of-00001.safetensors", "h");
    write_json("model.safetensors.index.fp16.json",
               "{'weight_map':{'h':'model.fp16-00001-of-00001.safetensors'}}");
    expect_names(".", "h");
    write_shard("model.bf16.safetensors", "b");
    REFUSES(".", FERRY_E_INVALID, "both model.safetensors.index.fp16.json and model.bf16");
}

TEST(transformers_prefers_the_single_file)
{
    write_shard("adapter.safetensors", "x");
    write_json("ema.safetensors.index.json", "{}");
    write_model();
    expect_names(".", "ab");
    write_shard("model.safetensors", "m");
    expect_names(".", "m");
    unlink(FIRST);
    expect_names(".", "m");
}

TEST(diffusers_prefers_an_index_that_has_its_shards)
{
    write_shard("diffusion_pytorch_model.safetensors", "d");
    write_shard("diffusion_pytorch_model.fp16.safetensors", "h");
    write_json("diffusion_pytorch_model.safetensors.index.json", "{'weight_map':{'s':'part'}}");
    expect_names(".", "d");
    write_shard("part", "s");
    expect_names(".", "s");
}

TEST(the_config_decides_between_libraries)
{
    write_shard("training_args.safetensors", "t");
    write_shard("adapter_model.safetensors", "a");
    expect_names(".", "a");
    write_shard("diffusion_pytorch_model.safetensors", "d");
    expect_names(".", "d");
    write_shard("model.safetensors", "m");
    expect_names(".", "m");
    write_json("adapter_config.json", "{}");
    expect_names(".", "a");

    const char *configs[][2] = {
        {"{'model_type':'gpt2'}", "m"},
        {"{'_class_name':'UNet2DModel','limit':[0,Infinity]}", "d"},
        {"{'transformers_weights':'training_args.safetensors'}", "t"},
        {"{'transformers_weights':'./../training_args.safetensors'}", "m"},
        {"not JSON", "m"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(configs); i++) {
        write_json("config.json", configs[i][0]);
        expect_names(".", configs[i][1]);
    }
}

TEST(an_index_in_capitals_or_with_numbers_that_only_python_writes)
{
    write_shard(FIRST, "a");
    write_shard("NaN", "b");
    write_json("model.safetensors.index.JSON",
               "{'metadata':{'\\'':NaN,'low':-Infinity,'high':[Infinity]},"
               "'weight_map':{'a':'" FIRST "','b':'NaN'}}");
    expect_names("model.safetensors.index.JSON", "ba");
    expect_names(".", "ba");
    write_json(INDEX, "{'metadata':NaNs," WEIGHT_MAP "}");
    REFUSES(INDEX, FERRY_E_FORMAT, "the index has bad JSON");
}

TEST(an_index_may_list_the_lone_file)
{
    write_shard("model.safetensors", "a");
    write_json(INDEX, "{'weight_map':{'a':'model.safetensors'}}");
    expect_names(".", "a");
}

TEST(the_content_tells_an_index_from_a_shard)
{
    write_shard("shard.json", "a");
    write_json("index.txt", "{'weight_map':{'a':'shard.json'}}");
    expect_names("shard.json", "a");
    expect_names("index.txt", "a");
    write_json("nested", "{'weight_map':{'a':'index.txt'}}");
    REFUSES("nested", FERRY_E_FORMAT, "index.txt is not a checkpoint: it is JSON text");
}

static void save_two_shards(void)
{
    const ferry_entry tensors[] = {{.name = "a", .view = {.data = "a"}},
                                   {.name = "b", .view = {.data = "b"}}};
    const ferry_save_options options = {
        .struct_size = sizeof(options), .max_shard_bytes = 1, .flags = FERRY_SAVE_NOT_DURABLE};
    OK(ferry_checkpoint_save("model", tensors, 2, &options, &error));
}

static int saves_left;

static bool save_before_reading(void)
{
    disk_set_read_hook(NULL); /* the save reads too */
    save_two_shards();
    if (--saves_left > 0)
        disk_set_read_hook(save_before_reading);
    return false;
}

TEST(opening_is_tried_again_for_as_long_as_saves_replace_the_files)
{
    const char *paths[] = {"model", "model/" INDEX};
    save_two_shards();
    for (size_t i = 0; i < FERRY_COUNT_OF(paths); i++) {
        saves_left = 20;
        disk_set_read_hook(save_before_reading);
        expect_names(paths[i], "ab");
        assert_int_equal(saves_left, 0);
    }
}

SUITE(folder, CASE(an_index_as_people_save_it),
      CASE(the_index_decides_between_copies_and_unlisted_tensors_are_kept),
      CASE(a_hugging_face_cache_of_links), CASE(shard_names_may_not_leave_the_folder),
      CASE(broken_indexes), CASE(an_index_past_a_limit_opens_no_shard),
      CASE(a_long_shard_name_is_refused_in_whole_characters),
      CASE(all_shards_are_counted_before_any_is_parsed), CASE(a_folder_without_an_index),
      CASE(variants_and_leftover_shards_are_ignored),
      CASE(a_variant_is_opened_only_if_it_is_the_only_one),
      CASE(transformers_prefers_the_single_file),
      CASE(diffusers_prefers_an_index_that_has_its_shards),
      CASE(the_config_decides_between_libraries),
      CASE(an_index_in_capitals_or_with_numbers_that_only_python_writes),
      CASE(an_index_may_list_the_lone_file), CASE(the_content_tells_an_index_from_a_shard),
      CASE(opening_is_tried_again_for_as_long_as_saves_replace_the_files))
