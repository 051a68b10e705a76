/* What the header of one safetensors file may and may not hold. */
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
         "a Python pickle"},
        {BYTES("PK\x03\x04\0\0\x08\x08\0\0"), "a PyTorch pickle"},
        {BYTES("GGUF\x03\0\0\0\x23\x01\0\0"), "a GGUF file"},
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

TEST(a_header_that_would_swamp_the_parser)
{
    const size_t values = 5000000;
    char *json = calloc(2 * values + 16, 1);
    char *at = stpcpy(json, "{'x':[");
    for (size_t i = 0; i < values; i++)
        at = stpcpy(at, "1,");
    write_safetensors(PATH, json, NULL, 0);
    REFUSES(PATH, FERRY_E_FORMAT, "has over 4194304 values");

    memset(json + 6, '[', 100000);
    write_safetensors(PATH, json, NULL, 0);
    REFUSES(PATH, FERRY_E_FORMAT, "depth");
    free(json);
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
      CASE(a_header_that_would_swamp_the_parser),
      CASE(a_damaged_file_is_refused_or_stays_in_bounds))
