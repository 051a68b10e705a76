/*
 * Decoding quantized blocks by every route. The model of ggml's blocks is the portable loop, run
 * once over the whole tensor; test_blocks.py compares that with the gguf package.
 */
#include <fenv.h>
#include <math.h>

#include "kernels/decoder/block.h"
#include "kernels/decoder/host.h"
#include "support/failure.h"
#include "support/files.h"
#include "support/sample.h"

#define PATH "model"

/* A checkpoint of one quantized weight, and its true values in the order of their codes. */
typedef struct model {
    ferry_checkpoint *checkpoint;
    const char *name;
    const ferry_entry *decoded;
    float *values;
    unsigned char *file; /* if it was opened in memory */
} model;

static void open_model(model *m, const char *name, bool is_in_memory)
{
    size_t bytes = 0;
    m->file = is_in_memory ? read_file(PATH, &bytes) : NULL;
    OK(is_in_memory ? ferry_checkpoint_open_memory(m->file, bytes, &m->checkpoint, &error)
                    : ferry_checkpoint_open(PATH, NULL, &m->checkpoint, &error));
    m->name = name;
    m->decoded = ferry_checkpoint_decoded(m->checkpoint, name);
}

static void close_model(model *m)
{
    ferry_checkpoint_close(m->checkpoint);
    free(m->values);
    free(m->file);
}

/* ---- Writing models ---- */

static const uint32_t ggml_types[] = {
#define LIST_TYPE(type, elements, bytes) type,
    FERRY_DECODED_GGML_TYPES(LIST_TYPE)};

static void put(FILE *file, uint64_t number, size_t bytes)
{
    assert_int_equal(fwrite(&number, bytes, 1, file), 1);
}

static void write_gguf(uint32_t type, const dimensions *shape, const void *blocks, size_t bytes)
{
    FILE *file = fopen(PATH, "wb");
    assert_non_null(file);
    fputs("GGUF", file);
    put(file, 3, 4); /* the version, and the counts of tensors and metadata */
    put(file, 1, 8);
    put(file, 0, 8);
    put(file, 1, 8);
    fputc('w', file);
    put(file, (uint64_t)shape->rank, 4);
    for (int axis = shape->rank; axis-- > 0;)
        put(file, (uint64_t)shape->sizes[axis], 8);
    put(file, type, 4);
    put(file, 0, 8);
    while (ftell(file) % 32 != 0)
        fputc(0, file);
    assert_int_equal(fwrite(blocks, 1, bytes, file), bytes);
    fclose(file);
}

/* Any bytes are blocks, so the scales include subnormals, infinities and NaNs. */
static model make_gguf(uint32_t ggml_type, const dimensions *shape, bool is_in_memory)
{
    const ferry_block_type *type = ferry_block_type_find(ggml_type);
    const size_t count = (size_t)(count_elements(shape) / type->elements);
    unsigned char *blocks = random_bytes(count * (size_t)type->bytes);
    write_gguf(ggml_type, shape, blocks, count * (size_t)type->bytes);
    model m = {.values = calloc((size_t)count_elements(shape), sizeof(float))};
    const ferry_scheme scheme = {.ggml_type = (ferry_ggml_type)ggml_type,
                                 .elements = type->elements,
                                 .code_bytes = type->bytes};
    if (type->can_decode)
        ferry_portable_decode(&scheme, blocks, blocks, count, m.values);
    free(blocks);
    open_model(&m, "w", is_in_memory);
    return m;
}

static ferry_entry entry_of(const char *name, void *data, ferry_dtype dtype,
                            const dimensions *shape)
{
    return (ferry_entry){.name = name,
                         .view = {.data = data,
                                  .shape = shape->rank > 0 ? shape->sizes : NULL,
                                  .rank = shape->rank,
                                  .dtype = dtype}};
}

static void save_model(const ferry_entry *entries, size_t count)
{
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .flags = FERRY_SAVE_NOT_DURABLE | FERRY_SAVE_ONE_FILE};
    OK(ferry_checkpoint_save(PATH, entries, count, &options, &error));
}

static float widen(ferry_dtype dtype, uint64_t bits)
{
    return ferry_float_of((uint32_t)model_cast(FERRY_F32, dtype, bits, NULL));
}

static float one_nan(float value)
{
    return isnan(value) ? NAN : value;
}

/* A stack of matrices, with a scale for each `block` of it. */
static model make_float8(const dimensions *shape, const int64_t block[3], bool is_in_memory)
{
    const ferry_dtype dtype = random_below(4) > 0 ? FERRY_F8_E4M3FN : FERRY_F8_E5M2;
    const int64_t *sizes = shape->sizes;
    dimensions grid = {.rank = 3};
    for (int axis = 0; axis < 3; axis++)
        grid.sizes[axis] = ferry_divide_up(sizes[axis], block[axis]);
    unsigned char *codes = random_bytes((size_t)count_elements(shape));
    float *scales = calloc((size_t)count_elements(&grid), sizeof(float));
    for (int64_t i = 0; i < count_elements(&grid); i++)
        scales[i] = (float)(random_below(1000000) + 1) / 7e8F;
    float widened[256];
    for (uint64_t code = 0; code < 256; code++)
        widened[code] = widen(dtype, code);

    model m = {.values = calloc((size_t)count_elements(shape), sizeof(float))};
    for (int64_t i = 0; i < count_elements(shape); i++) {
        const int64_t row = i / sizes[2];
        const int64_t scale_row =
            row / sizes[1] / block[0] * grid.sizes[1] + row % sizes[1] / block[1];
        m.values[i] = one_nan(widened[codes[i]] *
                              scales[scale_row * grid.sizes[2] + i % sizes[2] / block[2]]);
    }
    save_model((ferry_entry[]){entry_of("w", codes, dtype, shape),
                               entry_of("w_scale", scales, FERRY_F32, &grid)},
               2);
    free(scales);
    free(codes);
    open_model(&m, "w", is_in_memory);
    return m;
}

typedef enum float4_kind {
    MXFP4_BLOCKS, /* whose values are transposed */
    NVFP4_MULTIPLIED,
    NVFP4_DIVIDED,
    FLOAT4_KINDS
} float4_kind;

static model make_float4(float4_kind kind, const dimensions *shape, bool is_in_memory)
{
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    static const char *const names[FLOAT4_KINDS][3] = {
        {"w_blocks", "w_scales"},
        {"weight", "weight_scale", "weight_scale_2"},
        {"weight_packed", "weight_scale", "weight_global_scale"}};
    const bool is_mx = kind == MXFP4_BLOCKS;
    const int64_t block = is_mx ? 32 : 16;
    const int64_t count = count_elements(shape);
    unsigned char *codes = random_bytes((size_t)count / 2);
    unsigned char *scales = random_bytes((size_t)(count / block));
    float global = 0.37F;
    model m = {.values = calloc((size_t)count, sizeof(float))};
    for (int64_t i = 0; i < count; i++) {
        const unsigned stored = scales[i / block];
        const int code = codes[i / 2] >> i % 2 * 4 & 15;
        float scale = stored == 255 ? NAN : ldexpf(1, (int)stored - 127);
        if (!is_mx) {
            scale = widen(FERRY_F8_E4M3FN, stored);
            scale = kind == NVFP4_MULTIPLIED ? scale * global : scale / global;
        }
        m.values[i] = one_nan((code < 8 ? sizes[code] : -sizes[code - 8]) * scale);
    }
    const int64_t *s = shape->sizes;
    const dimensions grid = {3, {s[0], s[1], s[2] / block}};
    const dimensions packed = is_mx ? (dimensions){4, {s[0], s[1], s[2] / block, 16}}
                                    : (dimensions){3, {s[0], s[1], s[2] / 2}};
    const ferry_entry entries[] = {
        entry_of(names[kind][0], codes, FERRY_U8, &packed),
        entry_of(names[kind][1], scales, is_mx ? FERRY_U8 : FERRY_F8_E4M3FN, &grid),
        entry_of(names[kind][2], &global, FERRY_F32, &(dimensions){0})};
    save_model(entries, is_mx ? 2 : 3);
    free(scales);
    free(codes);
    open_model(&m, names[kind][0], is_in_memory);
    return m;
}

enum {
    FLOAT8_KINDS = 6,
    KINDS = FERRY_COUNT_OF(ggml_types) + FLOAT4_KINDS + FLOAT8_KINDS,
};

/* `columns` is a multiple of 256. Some kinds take a few fewer. */
static model make_model(size_t kind, int64_t rows, int64_t columns, bool is_in_memory)
{
    dimensions shape = {3, {2, rows, columns}};
    if (kind < FERRY_COUNT_OF(ggml_types))
        return make_gguf(ggml_types[kind], &shape, is_in_memory);
    kind -= FERRY_COUNT_OF(ggml_types);
    if (kind < FLOAT4_KINDS)
        return make_float4((float4_kind)kind, &shape, is_in_memory);
    kind -= FLOAT4_KINDS;
    const int64_t blocks[FLOAT8_KINDS][3] = {{1, 128, 128},   {1, 128, 128},      {1, 128, 128},
                                             {1, 1, columns}, {2, rows, columns}, {1, rows, 1}};
    shape.sizes[2] -= kind == 1 ? 40 : kind == 2 ? 3 : 0;
    return make_float8(&shape, blocks[kind], is_in_memory);
}

/* ---- Checking ---- */

/* All the values, as a sample that has only a model. */
static void take_all(const model *m, sample *s)
{
    const ferry_view *view = &m->decoded->view;
    *s = (sample){.b.model = (unsigned char *)m->values, .view = *view, .shape.rank = view->rank};
    int64_t dense = sizeof(float);
    for (int axis = view->rank; axis-- > 0; dense *= view->shape[axis]) {
        s->shape.sizes[axis] = view->shape[axis];
        s->strides[axis] = view->strides != NULL ? view->strides[axis] : dense;
    }
    s->view.shape = s->shape.sizes;
    s->view.strides = s->strides;
}

static void slice_at_random(sample *s)
{
    static const int64_t steps[] = {1, 1, 1, 1, -1, 2, 33, -3};
    for (int axis = 0; axis < s->shape.rank; axis++) {
        const int64_t size = s->shape.sizes[axis];
        if (random_below(3) == 0)
            continue;
        const int64_t step = steps[random_below(FERRY_COUNT_OF(steps))];
        const int64_t start = (int64_t)random_below((uint64_t)size);
        const int64_t most = (step > 0 ? size - 1 - start : start) / llabs(step) + 1;
        s->shape.sizes[axis] = 1 + (int64_t)random_below((uint64_t)most);
        s->view.offset += (uint64_t)(start * s->strides[axis]);
        s->strides[axis] *= step;
    }
}

static void decode_and_destroy(const model *m, sample *dst, const sample *src)
{
    ferry_pair pair = sample_pair(dst, src, NULL);
    pair.name = m->name;
    OK(ferry_checkpoint_copy_many(m->checkpoint, &pair, 1, NULL, &error));
    sample_destroy(dst);
}

static void decode_all(const model *m, ferry_place place, ferry_dtype dtype)
{
    sample all;
    take_all(m, &all);
    decode_and_destroy(m, sample_create(place, dtype, &all.shape, NULL), &all);
}

static const ferry_dtype floats[] = {FERRY_BF16, FERRY_F32, FERRY_F16, FERRY_F64};

/* ---- The tests ---- */

TEST(the_decoders_are_those_of_the_table)
{
    size_t count = 0;
    for (uint32_t number = 0; number < 256; number++)
        count += ferry_block_type_find(number) != NULL && ferry_block_type_find(number)->can_decode;
    assert_int_equal(count, FERRY_COUNT_OF(ggml_types));
#define CHECK_TYPE(type, its_elements, its_bytes)                                                  \
    assert_true(ferry_block_type_find(type)->can_decode &&ferry_block_type_find(type)->elements == \
                    (its_elements) &&                                                              \
                ferry_block_type_find(type)->bytes == (its_bytes));
    FERRY_DECODED_GGML_TYPES(CHECK_TYPE)
}

TEST(every_scheme_gives_the_same_bits_everywhere)
{
    const ferry_isa best = ferry_isa_best();
    for (size_t kind = 0; kind < KINDS; kind++) {
        model m = make_model(kind, 5, 768, false);
        for (size_t i = 0; i < FERRY_COUNT_OF(floats); i++)
            decode_all(&m, FERRY_PLACE_DEVICE, floats[i]);
        for (ferry_isa isa = FERRY_ISA_PORTABLE; isa <= best; isa++) {
            ferry_isa_set_limit(isa);
            decode_all(&m, FERRY_PLACE_PAGEABLE, FERRY_F32);
        }
        close_model(&m);
    }
}

TEST(any_slice_goes_to_any_strides_in_any_place)
{
    for (size_t kind = 0; kind < KINDS; kind++) {
        model m = make_model(kind, kind < KINDS - FLOAT8_KINDS ? 9 : 131, 512, kind % 3 == 0);
        for (int round = 0; round < 12; round++) {
            sample part;
            take_all(&m, &part);
            slice_at_random(&part);
            const ferry_place place =
                round % 2 == 0 ? FERRY_PLACE_DEVICE : (ferry_place)random_below(PLACES);
            const ferry_dtype dtype = floats[random_below(FERRY_COUNT_OF(floats))];
            decode_and_destroy(&m,
                               round % 3 == 0 || place == FERRY_PLACE_FILE
                                   ? sample_create(place, dtype, &part.shape, NULL)
                                   : sample_with_random_strides(place, dtype, &part.shape, false),
                               &part);
        }
        close_model(&m);
    }
}

TEST(a_weight_of_many_chunks_is_whole_from_the_cache_or_the_disk)
{
    skip_unless(!UNDER_EMULATOR); /* where the model of so many values is slow */
    use_small_staging();
    const size_t q6_k = 9;
    const size_t float4 = FERRY_COUNT_OF(ggml_types);
    const size_t kinds[] = {q6_k, float4 + MXFP4_BLOCKS, float4 + NVFP4_DIVIDED,
                            float4 + FLOAT4_KINDS + 1};
    for (size_t i = 0; i < FERRY_COUNT_OF(kinds); i++) {
        model m = make_model(kinds[i], 301, 1024, false);
        decode_all(&m, FERRY_PLACE_DEVICE, FERRY_BF16);
        decode_all(&m, FERRY_PLACE_FILE, FERRY_F32);
        (void)make_cold(PATH);
        sample part;
        take_all(&m, &part);
        part.view.offset += (uint64_t)(3 * part.strides[1] + 37 * part.strides[2]);
        part.shape.sizes[1] -= 5;
        part.shape.sizes[2] -= 50;
        decode_and_destroy(&m, sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &part.shape, NULL),
                           &part);
        for (int round = 0; round < 6; round++) { /* sparse ones need several reads of scales */
            take_all(&m, &part);
            slice_at_random(&part);
            decode_and_destroy(&m, sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &part.shape, NULL),
                               &part);
        }
        close_model(&m);
    }
}

TEST(blocks_cross_the_link_packed)
{
    skip_unless(rig->is_gpu);
    model m = make_gguf(FERRY_GGML_Q4_K, &(dimensions){2, {64, 1024}}, false);
    sample part;
    take_all(&m, &part);
    part.view.offset += 300 * sizeof(float);
    part.shape.sizes[1] = 256; /* of the second and the third block in each row */
    sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_BF16, &part.shape, NULL);
    const ferry_pair pair = sample_pair(dst, &part, NULL);
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&pair, 1, NULL, &ticket, &error));
    close_model(&m); /* the transfer keeps what it reads */
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_ticket_get_stats(ticket, &stats, &error));
    assert_int_equal(stats.bytes, 64 * 2 * 144);
    assert_int_equal(stats.routes, 1 << FERRY_ROUTE_UPLOAD);
    ferry_ticket_release(ticket);
    sample_destroy(dst);
}

TEST(values_are_a_source_like_any_other)
{
    model m = make_gguf(FERRY_GGML_Q5_0, &(dimensions){4, {3, 20, 2, 64}}, false);
    sample all;
    take_all(&m, &all);
    const ferry_layout layout = named_layout("NC1HWC0", FERRY_F16, &all.shape, NULL);
    decode_and_destroy(&m, sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &all.shape, &layout),
                       &all);

    const ferry_scaling scaling = {
        .struct_size = sizeof(scaling), .scale = &(double){3}, .scale_count = 1};
    for (int is_scaled = 0; is_scaled < 2; is_scaled++) {
        sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_I16, &all.shape, NULL);
        const ferry_pair pair = sample_pair(dst, &all, is_scaled ? &scaling : NULL);
        OK(ferry_copy_many_on_stream(&pair, 1, NULL, &error));
        if (rig->is_gpu)
            rig->stream_sync(NULL);
        sample_destroy(dst);
    }

    unsigned char bytes[1001];
    const int64_t size = sizeof(bytes);
    OK(ferry_copy(&(ferry_view){.data = bytes, .shape = &size, .rank = 1},
                  &(ferry_view){.file = all.view.file, .offset = 129, .shape = &size, .rank = 1},
                  NULL, &error));
    assert_memory_equal(bytes, (char *)m.values + 129, sizeof(bytes));
    close_model(&m);
}

TEST(a_gpu_with_no_kernels_gets_values_from_the_host)
{
    skip_unless(rig == &strict_rig);
    model m = make_gguf(FERRY_GGML_Q8_0, &(dimensions){2, {300, 512}}, false);
    ferry_device *plain = NULL;
    ferry_tensor *tensor = NULL;
    const ferry_load_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_F32};
    OK(ferry_device_get("cuda:2", &plain, &error));
    OK(ferry_checkpoint_load(m.checkpoint, plain, NULL, 1, &options, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, m.values, m.decoded->bytes);
    ferry_tensor_release(tensor);
    close_model(&m);
}

TEST(the_callers_rounding_mode_changes_nothing)
{
    model m = make_gguf(FERRY_GGML_Q4_K, &(dimensions){2, {4, 512}}, true);
    float values[4 * 512];
    ferry_view dst = m.decoded->view;
    dst.file = NULL;
    dst.data = values;
    fesetround(FE_UPWARD);
    const ferry_status status = ferry_copy(&dst, &m.decoded->view, NULL, &error);
    const int mode = fegetround();
    fesetround(FE_TONEAREST);
    OK(status);
    assert_int_equal(mode, FE_UPWARD);
    assert_memory_equal(values, m.values, sizeof(values));
    close_model(&m);
}

TEST(a_load_gives_the_name_and_shape_of_the_values)
{
    model m = make_float4(MXFP4_BLOCKS, &(dimensions){3, {2, 3, 64}}, false);
    const char *const names[] = {"w_scales", "w_blocks"};
    const ferry_slice rows = {.axis = 1, .start = 30, .stop = 35};
    const ferry_load_options options = {.struct_size = sizeof(options),
                                        .slices = (const ferry_slice *[]){NULL, &rows},
                                        .float_dtype = FERRY_BF16};
    ferry_tensor *tensors[2];
    OK(ferry_checkpoint_load(m.checkpoint, device, names, 2, &options, tensors, &error));
    assert_null(tensors[0]);
    assert_string_equal(ferry_tensor_name(tensors[1]), "w");
    assert_memory_equal(ferry_tensor_view(tensors[1])->shape, ((int64_t[]){2, 5, 3}),
                        3 * sizeof(int64_t));
    sample part;
    take_all(&m, &part);
    part.view.offset += 30 * sizeof(float);
    part.shape.sizes[1] = 5;
    expect_converted(ferry_tensor_view(tensors[1]), &part, NULL);
    ferry_tensor_release(tensors[1]);

    sample *dst = sample_with_random_strides(FERRY_PLACE_DEVICE, FERRY_F16, &part.shape, false);
    const ferry_target target = {
        .name = "w_blocks", .view = sample_pair(dst, &part, NULL).dst, .slice = &rows};
    OK(ferry_checkpoint_load_into(m.checkpoint, &target, 1, NULL, &error));
    sample_destroy(dst);
    close_model(&m);
}

TEST(codes_are_never_cast)
{
    model m = make_gguf(FERRY_GGML_Q4_0, &(dimensions){2, {2, 64}}, false);
    float values[2 * 64];
    const ferry_view stored = ferry_checkpoint_find(m.checkpoint, "w")->view;
    ferry_pair pair = {
        .dst = {.data = values, .shape = stored.shape, .rank = 2, .dtype = FERRY_F32},
        .src = stored,
        .name = "w"};
    FAILS(ferry_checkpoint_copy_many(m.checkpoint, &pair, 1, NULL, &error), FERRY_E_INVALID,
          "float32 [2, 64]");
    pair.dst.shape = pair.src.shape = (int64_t[]){1, 36};
    FAILS(ferry_checkpoint_copy_many(m.checkpoint, &pair, 1, NULL, &error), FERRY_E_INVALID,
          "a slice of the codes");
    pair.dst.dtype = FERRY_I32;
    FAILS(ferry_checkpoint_copy_many(m.checkpoint, &pair, 1, NULL, &error), FERRY_E_UNSUPPORTED,
          "(Q4_0) to int32");
    close_model(&m);

    const uint32_t iq2_xxs = 16;
    m = make_gguf(iq2_xxs, &(dimensions){2, {2, 256}}, false);
    assert_null(m.decoded);
    ferry_tensor *tensor = NULL;
    const ferry_load_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_F32};
    FAILS(ferry_checkpoint_load(m.checkpoint, device, NULL, 1, &options, &tensor, &error),
          FERRY_E_UNSUPPORTED, "(IQ2_XXS) to float32");
    close_model(&m);
}

static const model *failing;

static ferry_status load_and_convert(void)
{
    const ferry_load_options load = {.struct_size = sizeof(load), .float_dtype = FERRY_F32};
    const ferry_save_options save = {
        .struct_size = sizeof(save), .float_dtype = FERRY_BF16, .flags = FERRY_SAVE_NOT_DURABLE};
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensor = NULL;
    ferry_status status = ferry_checkpoint_open(PATH, NULL, &checkpoint, &error);
    if (status == FERRY_OK)
        status =
            ferry_checkpoint_load(checkpoint, device, &failing->name, 1, &load, &tensor, &error);
    if (status == FERRY_OK) {
        const ferry_entry entries[] = {*ferry_checkpoint_entry(checkpoint, 0),
                                       *ferry_checkpoint_entry(checkpoint, 1),
                                       *ferry_checkpoint_entry(checkpoint, 2)};
        status =
            ferry_checkpoint_save_like(checkpoint, "out.safetensors", entries, 3, &save, &error);
        stop_failing();
        expect_bytes(ferry_tensor_view(tensor)->data, failing->values, failing->decoded->bytes);
    }
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);
    return status;
}

TEST(any_failure_is_reported_and_leaks_nothing)
{
    static model m;
    m = make_float4(NVFP4_DIVIDED, &(dimensions){3, {2, 3, 64}}, false);
    failing = &m;
    fail_each_call(load_and_convert);
    close_model(&m);
}

SUITE(blocks, CASE(the_decoders_are_those_of_the_table),
      CASE(every_scheme_gives_the_same_bits_everywhere),
      CASE(any_slice_goes_to_any_strides_in_any_place),
      CASE(a_weight_of_many_chunks_is_whole_from_the_cache_or_the_disk),
      CASE(blocks_cross_the_link_packed), CASE(values_are_a_source_like_any_other),
      CASE(a_gpu_with_no_kernels_gets_values_from_the_host),
      CASE(the_callers_rounding_mode_changes_nothing),
      CASE(a_load_gives_the_name_and_shape_of_the_values), CASE(codes_are_never_cast),
      CASE(any_failure_is_reported_and_leaks_nothing))
