/* What the header of one safetensors file may and may not hold. */
#include <errno.h>
#include <unistd.h>

#include <tensorferry/save.h>

#include "base/alloc.h"
#include "formats/format.h"
#include "support/files.h"

#define PATH "m.safetensors"
#define X(fields) "{'x':{" fields "}}"
#define FOUR_BYTES "{'dtype':'U8','shape':[4],'data_offsets':[0,4]}"

static ferry_checkpoint *open_header(const char *json, size_t data_bytes)
{
    write_safetensors(PATH, json, NULL, data_bytes);
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(PATH, NULL, &checkpoint, &error));
    return checkpoint;
}

TEST(every_dtype_of_the_format)
{
    const struct {
        const char *stored;
        const char *name;
        size_t bits;
    } dtypes[] = {
        {"BOOL", "bool", 8},
        {"U8", "uint8", 8},
        {"I8", "int8", 8},
        {"U16", "uint16", 16},
        {"I16", "int16", 16},
        {"U32", "uint32", 32},
        {"I32", "int32", 32},
        {"U64", "uint64", 64},
        {"I64", "int64", 64},
        {"F16", "float16", 16},
        {"BF16", "bfloat16", 16},
        {"F32", "float32", 32},
        {"F64", "float64", 64},
        {"C64", "complex64", 64},
        {"F8_E4M3", "float8_e4m3fn", 8},
        {"F8_E5M2", "float8_e5m2", 8},
        {"F8_E8M0", "float8_e8m0fnu", 8},
        {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8},
        {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8},
        {"F6_E2M3", "float6_e2m3fn", 6},
        {"F6_E3M2", "float6_e3m2fn", 6},
        {"F4", "float4_e2m1fn", 4},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(dtypes); i++) {
        char json[128];
        snprintf(json, sizeof(json), X("'dtype':'%s','shape':[2,4],'data_offsets':[0,%zu]"),
                 dtypes[i].stored, dtypes[i].bits);
        ferry_checkpoint *checkpoint = open_header(json, dtypes[i].bits);
        assert_string_equal(ferry_dtype_name(ferry_checkpoint_find(checkpoint, "x")->view.dtype),
                            dtypes[i].name);
        ferry_checkpoint_close(checkpoint);
    }
}

TEST(what_real_writers_produce)
{
    const char *headers[] = {
        "{'x':" FOUR_BYTES "}     ",
        " \n\t{\r\n  'x' : " FOUR_BYTES "\n}\n",
        "{'__metadata__':null,'x':" FOUR_BYTES "}",
        "{'x':" FOUR_BYTES ",'__metadata__':{}}",
        "{'\\u0078':" FOUR_BYTES "}",
        X("'data_offsets':[0,4],'extra':[1.5,{}],'shape':[4],'dtype':'U8'"),
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(headers); i++) {
        ferry_checkpoint *checkpoint = open_header(headers[i], 4);
        assert_int_equal(ferry_checkpoint_count(checkpoint), 1);
        assert_int_equal(ferry_checkpoint_find(checkpoint, "x")->view.offset,
                         8 + strlen(headers[i]));
        assert_false(ferry_checkpoint_metadata(checkpoint, 0, NULL, NULL));
        ferry_checkpoint_close(checkpoint);
    }

    /* A length of 0x280 starts with the two bytes that a pickle does. */
    char padded[0x280 + 1];
    snprintf(padded, sizeof(padded), "%-640s", "{}");
    ferry_checkpoint *empty = open_header(padded, 0);
    assert_true(ferry_checkpoint_count(empty) == 0 && ferry_checkpoint_entry(empty, 0) == NULL);
    ferry_checkpoint_close(empty);
}

TEST(entries_come_in_stored_order_with_metadata)
{
    ferry_checkpoint *checkpoint =
        open_header("{'\xe5\xb1\x82':{'dtype':'U8','shape':[1],'data_offsets':[4,5]},"
                    "'__metadata__':{'format':'pt'},'':" FOUR_BYTES "}",
                    5);
    assert_string_equal(ferry_checkpoint_entry(checkpoint, 0)->name, "");
    assert_string_equal(ferry_checkpoint_entry(checkpoint, 1)->name, "\xe5\xb1\x82");
    assert_null(ferry_checkpoint_find(checkpoint, "__metadata__"));
    const char *key = NULL;
    const char *value = NULL;
    assert_true(ferry_checkpoint_metadata(checkpoint, 0, &key, &value));
    assert_string_equal(key, "format");
    assert_string_equal(value, "pt");
    ferry_checkpoint_close(checkpoint);
}

TEST(broken_headers_name_the_file_and_the_fault)
{
    const struct {
        const char *json;
        size_t data_bytes;
        const char *words;
    } cases[] = {
        {"{'x':" FOUR_BYTES "}", 0, "cut short: 4 bytes are missing"},
        {"{'x':" FOUR_BYTES "}", 7, "3 bytes at its end belong to no tensor"},
        {"{'x':" FOUR_BYTES ",'y':" FOUR_BYTES "}", 4, "tensor \"y\" overlaps tensor \"x\""},
        {"{'x':" FOUR_BYTES ",'\\u0078':" FOUR_BYTES "}", 4, "duplicate object key"},
        {"{'x':" FOUR_BYTES, 4, "bad JSON"},
        {"{'x':" FOUR_BYTES "}junk", 4, "bad JSON"},
        {"{'\xff':" FOUR_BYTES "}", 4, "bad JSON"},
        {"{'x\\u0000y':" FOUR_BYTES "}", 4, "NUL"},
        {"[]", 0, "does not start with '{'"},
        {" []", 0, "not a JSON object"},
        {"{'x':3}", 0, "tensor \"x\": it has no \"dtype\""},
        {"{'__metadata__':[]}", 0, "__metadata__ is not an object"},
        {"{'__metadata__':{'step':3}}", 0, "\"step\" is not a string"},
        {X("'dtype':'U8','shape':[4],'data_offsets':[2,6]"), 6, "2 bytes before tensor \"x\""},
        {X("'dtype':'F128','shape':[],'data_offsets':[0,16]"), 16, "the dtype \"F128\" is unknown"},
        {X("'dtype':'F32','shape':[4],'data_offsets':[0,4]"), 4,
         "make 16 bytes, but its offsets span 4"},
        {X("'dtype':'F4','shape':[1,3],'data_offsets':[0,2]"), 2, "whole number of bytes"},
        {X("'dtype':'U8','shape':[-4],'data_offsets':[0,4]"), 4, "\"shape\" must be"},
        {X("'dtype':'U8','shape':[4.0],'data_offsets':[0,4]"), 4, "\"shape\" must be"},
        {X("'dtype':'U8','data_offsets':[0,1]"), 1, "\"shape\" must be"},
        {X("'dtype':'U8','shape':[4],'data_offsets':[4,0]"), 4, "\"data_offsets\" must be"},
        {X("'dtype':'U8','shape':[4],'data_offsets':[0,4,8]"), 4, "\"data_offsets\" must be"},
        {X("'dtype':'U8','shape':[4294967296,4294967296],'data_offsets':[0,0]"), 0, "overflows"},
        {X("'dtype':'U8','shape':[18446744073709551616],'data_offsets':[0,0]"), 0, "too big"},
        /* 2^53 + 1, which a double would round. */
        {X("'dtype':'U8','shape':[9007199254740993],'data_offsets':[0,9007199254740993]"), 0,
         "9007199254740993 bytes are missing"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        write_safetensors(PATH, cases[i].json, NULL, cases[i].data_bytes);
        REFUSES(PATH, FERRY_E_FORMAT, cases[i].words);
        assert_non_null(strstr(error.message, PATH));
    }
}

TEST(other_kinds_of_file_are_named_for_what_they_are)
{
#define BYTES(text) text, sizeof(text) - 1
    const struct {
        const char *content;
        size_t bytes;
        const char *words;
    } cases[] = {
        {BYTES("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
         "Git LFS pointer"},
        {BYTES("\n <!DOCTYPE html><html></html>"), "an HTML page"},
        {BYTES("\xef\xbb\xbf<HTML>"), "an HTML page"},
        {BYTES("\x80\x02\x8a\x0al\xfc\x9c"
               "F\xf9 j\xa8P\x19."),
         "the pickle is cut short"},
        {BYTES("\x80\x04}."), "a Python pickle that torch.save() did not write"},
        {BYTES("PK\x03\x04\0\0\x08\x08\0\0"), "the zip archive is cut short"},
        {BYTES("{\"error\":\"denied\"}"), "is JSON, but is not a shard index"},
        {BYTES("\x08\0\0\0\0\0\0\0{\"x\":1\0}"), "bad JSON at byte 14: a NUL"},
        {BYTES(""), "it is empty"},
        {BYTES("abc"), "it has only 3 bytes"},
        {BYTES("\xff\xff\xff\xff\xff\xff\xff\x7f{}"), "the limit is 100000000"},
        {BYTES("\x80\x02\0\0\0\0\0\0{}"), "638 bytes of its header are missing"},
        {BYTES("\0\0\0\0\0\0\0\0\0\0\0\0"), "does not start with '{'"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        write_file(PATH, cases[i].content, cases[i].bytes);
        REFUSES(PATH, FERRY_E_FORMAT, cases[i].words);
    }
}

/* `count` items between `start` and `end`. In an item, # stands for its number. */
static void write_repeated(const char *start, const char *item, size_t count, const char *end)
{
    const char *mark = strchr(item, '#');
    char *json = malloc(strlen(start) + count * (strlen(item) + 8) + strlen(end) + 1);
    char *at = stpcpy(json, start);
    for (size_t i = 0; i < count; i++)
        at = mark != NULL ? at + sprintf(at, "%.*s%zu%s", (int)(mark - item), item, i, mark + 1)
                          : stpcpy(at, item);
    stpcpy(at, end);
    write_safetensors(PATH, json, NULL, 0);
    free(json);
}

/* What happens before the parser sees the header, given the shards before it. */
static ferry_status survey(ferry_header_counts *counts)
{
    ferry_file *file = NULL;
    OK(ferry_file_open(PATH, NULL, &file, &error));
    const ferry_file_format *format = NULL;
    OK(ferry_file_format_find(file, &format, &error));
    const ferry_status status = format->survey(file, counts, &error);
    ferry_file_close(file);
    return status;
}

TEST(each_limit_is_exact_and_holds_before_parsing)
{
    const struct {
        const char *start;
        const char *item;
        size_t most;
        const char *words;
    } limits[] = {
        {"{'x':", "[", 63, "has over 64 levels of nesting"},
        {"{'x':{'extra':", "{'':", 62, "has over 64 levels of nesting"},
        {"{'x':{'shape':[1", ",1", 31, "has over 32 axes in one shape"},
        {"{'x':{'\\u0073hape':[1", ",1", 31, "has over 32 axes in one shape"},
        {"{'\\u005F_metadata\\u005f_':{}", ",'':0", 300000, "has over 300000 tensors"},
        {"{'__metadata__':{", "'':0,", 1000000, "have over 1000000 metadata items"},
        {"{'x':[", ",", 4000000 - 3, "has over 4000000 keys and values"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(limits); i++) {
        write_repeated(limits[i].start, limits[i].item, limits[i].most, "");
        OK(survey(&(ferry_header_counts){0}));
        write_repeated(limits[i].start, limits[i].item, limits[i].most + 1, "");
        REFUSES(PATH, FERRY_E_FORMAT, limits[i].words);
    }

    write_file(PATH, "\x01\xe1\xf5\x05\0\0\0\0{", 9);
    assert_int_equal(truncate(PATH, 8 + 100000001), 0);
    REFUSES(PATH, FERRY_E_FORMAT, "100000001 bytes long, and the limit is 100000000");
}

TEST(the_limits_hold_for_the_sum_of_the_headers)
{
    const char json[] = "{'__metadata__':{'a':'b'},'x':" FOUR_BYTES "}";
    write_safetensors(PATH, json, NULL, 4);
    const ferry_header_counts nearly_full = {.bytes = 200000000 - strlen(json),
                                             .values = 16000000 - 15,
                                             .tensors = 1000000 - 1,
                                             .metadata_items = 1000000 - 1};
    ferry_header_counts counts = nearly_full;
    OK(survey(&counts));
    FAILS(survey(&(ferry_header_counts){.bytes = nearly_full.bytes + 1}), FERRY_E_FORMAT,
          "over 200000000 bytes in all");
    FAILS(survey(&(ferry_header_counts){.values = nearly_full.values + 1}), FERRY_E_FORMAT,
          "over 16000000 keys and values in all");
    FAILS(survey(&(ferry_header_counts){.tensors = nearly_full.tensors + 1}), FERRY_E_FORMAT,
          "over 1000000 tensors in all");
    FAILS(survey(&(ferry_header_counts){.metadata_items = nearly_full.metadata_items + 1}),
          FERRY_E_FORMAT, "over 1000000 metadata items in all");
}

#define EMPTY "'dtype':'U8','data_offsets':[0,0]"

TEST(only_structure_counts_against_the_limits)
{
    const char *cases[][3] = {
        {"{'x':{" EMPTY ",'shape':[0],'note':'\\\\','more':'\\'", "[{,:", "'}}"},
        {"{'x':{" EMPTY ",'shape':[0],'other':[", "1,", "1]}}"},
        {"{'x':{" EMPTY ",'shape':[0],'shapes':[", "1,", "1],'shap':0}}"},
        {"{'x':{" EMPTY ",'shape':[0],'other':{'shape':[", "1,", "1]}}}"},
        {"{", "'#':{" EMPTY ",'shape':[0,1,1]},", "'__metadata__':null}"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        write_repeated(cases[i][0], cases[i][1], 100, cases[i][2]);
        ferry_checkpoint *checkpoint = NULL;
        OK(ferry_checkpoint_open(PATH, NULL, &checkpoint, &error));
        ferry_checkpoint_close(checkpoint);
    }
}

TEST(a_save_is_held_to_the_same_limits)
{
    enum {
        COUNT = 10001,
        ITEMS = 1000
    };
    char(*names)[8] = calloc(COUNT, sizeof(*names));
    ferry_entry *tensors = calloc(COUNT, sizeof(*tensors));
    ferry_metadata_item items[ITEMS];
    for (size_t i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof(names[i]), "%zu", i);
        tensors[i] = (ferry_entry){.name = names[i], .view = {.data = names, .dtype = FERRY_U8}};
        items[i % ITEMS] = (ferry_metadata_item){names[i % ITEMS], ""};
    }
    ferry_save_options options = {.struct_size = sizeof(options), .max_shard_bytes = 1};
    FAILS(ferry_checkpoint_save("saved", tensors, COUNT, &options, &error), FERRY_E_INVALID,
          "over 10000 shards");
    options.metadata = items; /* each shard repeats them */
    options.metadata_count = ITEMS;
    FAILS(ferry_checkpoint_save("saved", tensors, 1001, &options, &error), FERRY_E_INVALID,
          "over 1000000 metadata items");
    assert_int_not_equal(access("saved", F_OK), 0);
    free(tensors);
    free(names);
}

TEST(names_in_any_script_survive_a_save_under_any_file_name)
{
    const char *names[] = {"poids é", "вес", "وزن",       "重み",
                           "भार",     "😀",   "e\xcc\x81", "\x1b\n\x7f\"\\"};
    ferry_entry tensors[FERRY_COUNT_OF(names)];
    for (size_t i = 0; i < FERRY_COUNT_OF(names); i++)
        tensors[i] = (ferry_entry){.name = names[i], .view = {.data = names, .dtype = FERRY_U8}};
    const struct {
        const char *path;
        ferry_save_options options;
    } saves[] = {
        {"mon modèle/模型", {.struct_size = sizeof(ferry_save_options), .max_shard_bytes = 4}},
        {"un été.json", {.struct_size = sizeof(ferry_save_options), .max_shard_bytes = 4}},
        {"one.json", {.struct_size = sizeof(ferry_save_options), .flags = FERRY_SAVE_ONE_FILE}},
    };
    for (size_t s = 0; s < FERRY_COUNT_OF(saves); s++) {
        OK(ferry_checkpoint_save(saves[s].path, tensors, FERRY_COUNT_OF(names), &saves[s].options,
                                 &error));
        ferry_checkpoint *checkpoint = NULL;
        OK(ferry_checkpoint_open(saves[s].path, NULL, &checkpoint, &error));
        for (size_t i = 0; i < FERRY_COUNT_OF(names); i++)
            assert_non_null(ferry_checkpoint_find(checkpoint, names[i]));
        ferry_checkpoint_close(checkpoint);
    }

    ferry_checkpoint *escaped = open_header("{'\\u91cd\\ud83d\\ude00':" FOUR_BYTES "}", 4);
    assert_non_null(ferry_checkpoint_find(escaped, "重😀"));
    ferry_checkpoint_close(escaped);
}

TEST(a_name_neither_controls_a_message_nor_crowds_out_its_cause)
{
    write_safetensors(PATH, "{'\\u001b[2J\\n\\u007f\\u009b':3}", NULL, 0);
    REFUSES(PATH, FERRY_E_FORMAT, "tensor \"\\x1b[2J\\x0a\\x7f\\x9b\": it has no");
    write_repeated("{'__metadata__':{'", "重", 1000, "':3}}");
    REFUSES(PATH, FERRY_E_FORMAT, "重...\" is not a string");
    write_repeated("{'x':{'dtype':'", "重", 1000, "'}}");
    REFUSES(PATH, FERRY_E_FORMAT, "重...\" is unknown");
}

TEST(a_message_quotes_no_half_of_a_character)
{
    write_safetensors(PATH, "{'\\é':3}", NULL, 0);
    REFUSES(PATH, FERRY_E_FORMAT, "invalid escape");
    assert_null(strchr(error.message, "é"[0]));
}

static bool is_memory_short;

static void *malloc_up_to_16_kib(size_t bytes)
{
    if (bytes <= 16 * KIB)
        return malloc(bytes);
    is_memory_short = true;
    errno = ENOMEM;
    return NULL;
}

static bool refuse_once_short(void)
{
    return is_memory_short;
}

TEST(a_string_too_long_for_the_memory_left_is_blamed_on_memory)
{
    write_repeated("{'__metadata__':{'a':'", "b", 100 * KIB, "'}}");
    json_malloc_t usual_malloc = NULL;
    json_free_t usual_free = NULL;
    json_get_alloc_funcs(&usual_malloc, &usual_free);
    json_set_alloc_funcs(malloc_up_to_16_kib, free);
    ferry_alloc_set_hook(refuse_once_short);
    const ferry_status status =
        ferry_checkpoint_open(PATH, NULL, &(ferry_checkpoint *){NULL}, &error);
    ferry_alloc_set_hook(NULL);
    json_set_alloc_funcs(usual_malloc, usual_free);
    FAILS(status, FERRY_E_NOMEM, "out of memory while parsing the header");
}

TEST(a_damaged_file_is_refused_or_stays_in_bounds)
{
    free(write_vectors(PATH, (size_t[]){10, 0, 33}, 3));
    size_t bytes = 0;
    unsigned char *sound = read_file(PATH, &bytes);
    int accepted = 0;
    for (int trial = 0; trial < 5000; trial++) {
        const size_t kept = trial % 4 == 0 ? 1 + random_below(bytes) : bytes;
        unsigned char *damaged = memcpy(malloc(kept), sound, kept);
        damaged[random_below(kept)] =
            (unsigned char)(trial % 2 ? '0' + random_below(10) : random_below(256));
        ferry_checkpoint *checkpoint = NULL;
        const ferry_status status =
            ferry_checkpoint_open_memory(damaged, kept, &checkpoint, &error);
        assert_true(status == FERRY_OK || status == FERRY_E_FORMAT);
        for (size_t i = 0; i < ferry_checkpoint_count(checkpoint); i++) {
            const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
            assert_true(entry->view.offset + entry->bytes <= kept);
        }
        accepted += status == FERRY_OK;
        ferry_checkpoint_close(checkpoint);
        free(damaged);
    }
    assert_in_range(accepted, 100, 2500);
    free(sound);
}

SUITE(header, CASE(every_dtype_of_the_format), CASE(what_real_writers_produce),
      CASE(entries_come_in_stored_order_with_metadata),
      CASE(broken_headers_name_the_file_and_the_fault),
      CASE(other_kinds_of_file_are_named_for_what_they_are),
      CASE(each_limit_is_exact_and_holds_before_parsing),
      CASE(the_limits_hold_for_the_sum_of_the_headers),
      CASE(only_structure_counts_against_the_limits), CASE(a_save_is_held_to_the_same_limits),
      CASE(names_in_any_script_survive_a_save_under_any_file_name),
      CASE(a_name_neither_controls_a_message_nor_crowds_out_its_cause),
      CASE(a_message_quotes_no_half_of_a_character),
      CASE(a_string_too_long_for_the_memory_left_is_blamed_on_memory),
      CASE(a_damaged_file_is_refused_or_stays_in_bounds))
