/* Random views, casts and layouts between random places, against the model. */
#include "base/isa.h"
#include "support/lanes.h"
#include "support/sample.h"
#include "support/strict.h"

enum {
    MOST_CHANNELS = 1 << 19
};

static bool one_in(uint64_t odds)
{
    return random_below(odds) == 0;
}

static int64_t from_1_to(int64_t most)
{
    return 1 + (int64_t)random_below((uint64_t)most);
}

static ferry_dtype random_dtype(void)
{
    return casting_dtypes[random_below(CASTING_DTYPES)];
}

/* Mostly the device. A file is slow to write element by element. */
static ferry_place random_place(bool may_be_file)
{
    return one_in(2) ? FERRY_PLACE_DEVICE : (ferry_place)random_below(PLACES - !may_be_file);
}

static void choose_isa(void)
{
    ferry_isa_set_limit((ferry_isa)random_below(FERRY_ISA_COUNT));
}

/* Gives the scaling blocks in place of channels, and counts them. */
static size_t choose_blocks(ferry_scaling *scaling, const dimensions *shape)
{
    static int64_t sizes[MOST_AXES];
    static int64_t offsets[MOST_AXES];
    size_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        sizes[axis] = one_in(3) ? 1 : from_1_to(shape->sizes[axis] + 1);
        /* Only the first two axes are never merged. */
        offsets[axis] = axis < 2 ? (int64_t)random_below((uint64_t)sizes[axis]) : 0;
        count *= (size_t)ferry_divide_up(offsets[axis] + shape->sizes[axis], sizes[axis]);
    }
    scaling->channel_axis = 0;
    scaling->block_shape = sizes;
    scaling->block_offsets = offsets;
    return count;
}

/* NULL in most cases. The result lasts until the next call. */
static const ferry_scaling *random_scaling(const dimensions *shape)
{
    static double values[MOST_CHANNELS + 1];
    static ferry_scaling scaling;
    if (!one_in(4))
        return NULL;
    const int axis = shape->rank > 0 ? (int)random_below((uint64_t)shape->rank) : 0;
    scaling =
        (ferry_scaling){.struct_size = sizeof(scaling), .scale = values, .channel_axis = axis};
    size_t channels = shape->rank > 0 ? (size_t)shape->sizes[axis] : 1;
    if (one_in(2))
        channels = choose_blocks(&scaling, shape);
    for (size_t i = 0; i <= channels; i++)
        values[i] = (double)random_below(2000) / 333 - 2;
    const size_t counts[] = {channels, channels, 1, 0};
    scaling.scale_count = counts[random_below(3)];
    scaling.bias_count = counts[random_below(4)];
    scaling.bias = scaling.bias_count > 0 ? values + 1 : NULL;
    return &scaling;
}

static void convert_random_views(int trials, int most_rank, int64_t most_elements)
{
    for (int trial = 0; trial < trials; trial++) {
        choose_isa();
        const dimensions shape = random_shape(most_rank, most_elements);
        const bool is_complex = one_in(20);
        const ferry_dtype from = is_complex ? FERRY_C64 : random_dtype();
        const ferry_dtype to = is_complex || one_in(2) ? from : random_dtype();
        const ferry_place place = random_place(true);
        sample *dst = place == FERRY_PLACE_FILE && most_elements > 5000
                          ? sample_create(place, to, &shape, NULL)
                          : sample_with_random_strides(place, to, &shape, false);
        convert_and_destroy(dst, sample_with_random_strides(random_place(true), from, &shape, true),
                            is_complex ? NULL : random_scaling(&shape));
    }
}

TEST(small_views)
{
    convert_random_views(UNDER_SANITIZER ? 500 : 2000, MOST_AXES, 3000);
}

TEST(views_of_many_chunks)
{
    use_small_staging();
    convert_random_views(UNDER_SANITIZER ? 20 : 150, 4, MOST_CHANNELS);
}

/* These reach each width and shape of tile. */
TEST(permutations_of_dense_tensors)
{
    const ferry_dtype dtypes[] = {FERRY_U8, FERRY_F16, FERRY_F32, FERRY_I64};
    const int64_t sizes[] = {1, 2, 3, 4, 9, 16, 24, 49, 64, 80, 196, 257, 1024};
    for (int trial = 0; trial < (UNDER_SANITIZER ? 40 : 400); trial++) {
        choose_isa();
        const ferry_dtype dtype = dtypes[trial % 4];
        dimensions shape = {0};
        while (shape.rank < 5 && count_elements(&shape) < 3000)
            shape.sizes[shape.rank++] =
                sizes[random_below(FERRY_COUNT_OF(sizes) - (count_elements(&shape) > 200 ? 3 : 0))];
        int64_t strides[MOST_AXES] = {0};
        for (int64_t span = ferry_dtype_bits(dtype) / 8, left = shape.rank; left > 0;) {
            const uint64_t axis = random_below((uint64_t)shape.rank);
            if (strides[axis] == 0) {
                strides[axis] = span;
                span *= shape.sizes[axis];
                left--;
            }
        }
        convert_and_destroy(sample_create(FERRY_PLACE_DEVICE, dtype, &shape, NULL),
                            sample_create(FERRY_PLACE_DEVICE, dtype, &shape, strides), NULL);
    }
}

/* ---- Layouts ---- */

static void choose_packing(ferry_layout *layout, ferry_dtype dtype, bool may_pack)
{
    if (may_pack && (dtype == FERRY_U8 || dtype == FERRY_I8 || dtype == FERRY_BOOL) && one_in(2))
        layout->bits = 1 << random_below(3);
    layout->fill = dtype == FERRY_I8 ? -(int64_t)random_below(2) : (int64_t)random_below(2);
}

/* A diagonal or a gap keeps to the first two axes, and merging to the rest. */
static ferry_layout invent_layout(const dimensions *shape)
{
    ferry_layout layout = {.struct_size = sizeof(layout), .rank = shape->rank};
    int levels_left[MOST_AXES + 1] = {0};
    for (int axis = 0; axis <= shape->rank; axis++) {
        if (axis > 2 && axis < shape->rank && one_in(3))
            layout.merged_axes |= 1U << axis;
        else
            levels_left[axis] = one_in(2) ? 1 : (int)from_1_to(axis < 2 ? 3 : 2);
        layout.level_count += levels_left[axis];
    }
    if (shape->rank > 0 && one_in(4))
        layout.diagonal =
            (ferry_diagonal){0, one_in(2) ? 1 : shape->rank, from_1_to(3), from_1_to(3)};
    const int gapped = (int)random_below(2);
    if (gapped < shape->rank && layout.diagonal.groups == 0 && one_in(3))
        layout.gap = (ferry_gap){gapped, from_1_to(shape->sizes[gapped] + 1) - 1, from_1_to(7)};
    for (int i = 0; i < layout.level_count;) {
        const int axis = (int)random_below((uint64_t)shape->rank + 1);
        if (levels_left[axis] == 0)
            continue;
        const bool joins = i > 0 && one_in(3);
        const int64_t step = --levels_left[axis] > 0 ? from_1_to(axis < shape->rank ? 6 : 2) : 0;
        layout.levels[i++] =
            (ferry_level){axis, joins, step, !joins && one_in(6) ? from_1_to(4) : 0};
    }
    return layout;
}

static ferry_layout pick_named_layout(const dimensions *shape, ferry_dtype dtype)
{
    static const char *const names[] = {
        "NHWC",       "HWCN",      "NC1HWC0", "FRACTAL_Z",      "FRACTAL_Z", "FRACTAL_Z_C04",
        "FRACTAL_NZ", "C1HWNCoC0", "NCHW4",   "NCHW4",          "NCHW32",    "CHWN4",
        "NHWCD4",     "NHWCD4I",   "HWC8",    "FRACTAL_ZN_LSTM"};
    const ferry_view like = {.shape = shape->sizes, .rank = shape->rank, .dtype = dtype};
    ferry_layout layout = {.struct_size = sizeof(layout)};
    ferry_layout_options options = {.struct_size = sizeof(options)};
    do
        options.groups = one_in(2) ? 1 : from_1_to(6);
    while (ferry_layout_get(names[random_below(FERRY_COUNT_OF(names))], &like, &options, &layout,
                            NULL));
    return layout;
}

static sample *random_stored(ferry_dtype dtype, const dimensions *shape, bool is_named,
                             bool is_source)
{
    const ferry_place place = random_place(is_source || one_in(8));
    if (one_in(4))
        return sample_with_random_strides(place, dtype, shape, is_source);
    ferry_layout layout = is_named ? pick_named_layout(shape, dtype) : invent_layout(shape);
    choose_packing(&layout, dtype, is_source || place != FERRY_PLACE_FILE);
    return sample_with_layout(place, dtype, shape, &layout);
}

static void convert_random_layouts(const dimensions *shape, bool is_named)
{
    choose_isa();
    const ferry_dtype from = one_in(3) ? casting_dtypes[random_below(3)] : random_dtype();
    const ferry_dtype to = one_in(2) ? from : random_dtype();
    sample *dst = random_stored(to, shape, is_named, false);
    convert_and_destroy(dst, random_stored(from, shape, is_named, true), random_scaling(shape));
}

TEST(between_any_two_named_layouts)
{
    for (int trial = 0; trial < (UNDER_SANITIZER ? 100 : 500); trial++)
        convert_random_layouts(
            &(dimensions){
                4, {from_1_to(20), from_1_to(one_in(3) ? 4 : 36), from_1_to(3), from_1_to(3)}},
            true);
}

TEST(between_any_two_invented_layouts)
{
    for (int trial = 0; trial < (UNDER_SANITIZER ? 200 : 1000); trial++) {
        const dimensions shape = random_shape(4, 600);
        convert_random_layouts(&shape, false);
    }
}

TEST(layouts_of_many_chunks)
{
    const struct {
        const char *name;
        ferry_dtype dtype;
        int bits;
    } cases[] = {{"NC1HWC0", FERRY_F16, 0},
                 {"FRACTAL_Z", FERRY_F32, 0},
                 {"NCHW64", FERRY_I8, 4},
                 {"ND", FERRY_U8, 1}};
    const dimensions shape = {4, {19, 67, UNDER_SANITIZER ? 9 : 27, 23}};
    use_small_staging();
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        const ferry_layout layout = named_layout(cases[i].name, cases[i].dtype, &shape,
                                                 &(ferry_layout_options){.bits = cases[i].bits});
        sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, cases[i].dtype, &shape, &layout);
        convert_and_destroy(stored, sample_create(FERRY_PLACE_PAGEABLE, FERRY_I16, &shape, NULL),
                            NULL);
        stored = sample_with_layout(FERRY_PLACE_DEVICE, cases[i].dtype, &shape, &layout);
        convert_and_destroy(sample_create(FERRY_PLACE_PINNED, cases[i].dtype, &shape, NULL), stored,
                            NULL);
    }
}

TEST(the_manuals_own_layout)
{
    const ferry_layout tiles = {
        .struct_size = sizeof(tiles),
        .rank = 2,
        .level_count = 4,
        .levels = {{.axis = 0, .step = 8}, {.axis = 1, .step = 32}, {.axis = 0}, {.axis = 1}},
    };
    const dimensions shape = {2, {10, 40}};
    int64_t places = 0;
    assert_int_equal(model_place(&tiles, &shape, 9 * 40 + 35, &places), 3 * 256 + 32 + 3);
    assert_int_equal(places, 4 * 256);
    sample *dst = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &shape, &tiles);
    convert_and_destroy(dst, sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &shape, NULL), NULL);
}

TEST(packed_dtypes_move_between_layouts)
{
    const dimensions shape = {4, {2, 5, 3, 7}};
    const ferry_layout layouts[] = {named_layout("ND", FERRY_F4_E2M1, &shape, NULL),
                                    named_layout("NC1HWC0", FERRY_F4_E2M1, &shape, NULL)};
    for (int to = 0; to < 2; to++) {
        sample *dst = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F4_E2M1, &shape, &layouts[to]);
        sample *src =
            sample_with_layout(FERRY_PLACE_PAGEABLE, FERRY_F4_E2M1, &shape, &layouts[!to]);
        (to ? src : dst)->view.layout = NULL;
        convert_and_destroy(dst, src, NULL);
    }
}

TEST(floats_saturate_when_packed_and_integers_wrap)
{
    const dimensions shape = {1, {4}};
    const ferry_layout layout =
        named_layout("LOWBIT", FERRY_I8, &shape, &(ferry_layout_options){.bits = 4});
    sample *dst = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_I8, &shape, &layout);
    ferry_view src = {(float[]){7.9F, 8, -1, -9}, .shape = shape.sizes, .rank = 1,
                      .dtype = FERRY_F32};
    OK(ferry_copy(&dst->view, &src, NULL, &error));
    memcpy(dst->b.model + dst->view.offset, (uint8_t[]){0x77, 0x8f}, 2);
    buffer_check(&dst->b);
    src.data = (int32_t[]){7, 8, -1, -9};
    src.dtype = FERRY_I32;
    OK(ferry_copy(&dst->view, &src, NULL, &error));
    memcpy(dst->b.model + dst->view.offset, (uint8_t[]){0x87, 0x7f}, 2);
    sample_destroy(dst);
}

/* ---- Lists, plans and lanes ---- */

TEST(a_list_of_all_kinds)
{
    enum {
        COUNT = 300
    };
    sample *samples[COUNT][2];
    ferry_pair pairs[COUNT];
    use_small_staging();
    for (size_t i = 0; i < COUNT; i++) {
        const dimensions shape = random_shape(3, one_in(40) ? 200000 : 2000);
        const ferry_dtype from = one_in(2) ? FERRY_F32 : random_dtype();
        samples[i][0] = one_in(2)
                            ? sample_create(random_place(true), FERRY_F16, &shape, NULL)
                            : sample_with_random_strides(random_place(false), from, &shape, false);
        samples[i][1] = sample_with_random_strides(random_place(true), from, &shape, true);
        pairs[i] = sample_pair(samples[i][0], samples[i][1], NULL);
    }
    OK(ferry_copy_many(pairs, COUNT, NULL, &error));
    for (size_t i = 0; i < COUNT; i++) {
        sample_destroy(samples[i][0]);
        sample_destroy(samples[i][1]);
    }
}

TEST(the_narrower_dtype_crosses_the_link)
{
    skip_unless(rig->is_gpu);
    const dimensions shape = {1, {200000}};
    for (int i = 0; i < 4; i++) {
        const bool is_upload = i % 2;
        const uint64_t before = engine_stats().staged_bytes;
        sample *narrow = sample_create(i / 2 ? FERRY_PLACE_DEVICE : FERRY_PLACE_PAGEABLE,
                                       FERRY_BF16, &shape, NULL);
        sample *wide = sample_create(i / 2 ? FERRY_PLACE_PAGEABLE : FERRY_PLACE_DEVICE, FERRY_F64,
                                     &shape, NULL);
        convert_and_destroy(is_upload ? narrow : wide, is_upload ? wide : narrow, NULL);
        assert_int_equal(engine_stats().staged_bytes - before, 2 * 200000);
    }

    const uint64_t before = engine_stats().staged_bytes;
    sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &shape, NULL);
    convert_and_destroy(dst, sample_create(FERRY_PLACE_PINNED, FERRY_U8, &shape, NULL), NULL);
    assert_int_equal(engine_stats().staged_bytes, before);
}

TEST(a_plan_keeps_its_scaling_and_takes_offsets)
{
    const dimensions shape = {2, {3, 50000}};
    for (int place = FERRY_PLACE_PAGEABLE; place <= FERRY_PLACE_DEVICE; place++) {
        double scales[] = {0.5, 2, -3};
        const ferry_scaling scaling = {sizeof(scaling), .scale = scales, .scale_count = 3};
        sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &shape, NULL);
        sample *src = sample_create((ferry_place)place, FERRY_U8, &shape, (int64_t[]){1, 3});
        ferry_pair pair = sample_pair(dst, src, &scaling);
        pair.dst.offset -= 32;
        pair.src.offset -= 7;
        ferry_copy_plan *plan = NULL;
        OK(ferry_copy_plan_create(
            &pair, 1, &(ferry_copy_plan_options){sizeof(ferry_copy_plan_options), 32, 7}, &plan,
            &error));
        memset(scales, 0, sizeof(scales));
        use_small_staging();
        OK(ferry_copy_plan_run(plan, 32, 7, NULL, &error));
        ferry_copy_plan_release(plan);
        sample_destroy(dst);
        sample_destroy(src);
    }
}

static void convert_on_lanes(void)
{
    const dimensions shape = {4, {3, 21, 40, 40}};
    const ferry_layout layouts[] = {named_layout("NC1HWC0", FERRY_F16, &shape, NULL),
                                    named_layout("HWC8", FERRY_F16, &shape, NULL)};
    sample *samples[] = {sample_create(FERRY_PLACE_PAGEABLE, FERRY_F16, &shape, NULL),
                         sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &shape, &layouts[0]),
                         sample_create(FERRY_PLACE_DEVICE, FERRY_F32, &shape, NULL),
                         sample_with_layout(FERRY_PLACE_PAGEABLE, FERRY_F16, &shape, &layouts[1])};
    const lanes l = lanes_create(device);
    ferry_pair pairs[3];
    for (int i = 0; i < 3; i++)
        pairs[i] = sample_pair(samples[i + 1], samples[i], NULL);
    OK(ferry_lane_copy(l.up, &pairs[0], 1, NULL, &error));
    OK(ferry_lane_copy(l.up, &pairs[1], 1, NULL, &error));
    lane_follow(l.down, lane_mark(l.up));
    OK(ferry_lane_copy(l.down, &pairs[2], 1, NULL, &error));
    lane_wait(l.down);
    ferry_transferer_destroy(l.transferer);
    for (int i = 0; i < 4; i++)
        sample_destroy(samples[i]);
}

TEST(conversions_on_a_lane_take_effect_in_order)
{
    use_small_staging();
    for (uint64_t seed = 0; seed < 6; seed++) {
        strict_seed(seed);
        convert_on_lanes();
    }
}

TEST(a_conversion_follows_the_stream)
{
    skip_unless(rig->is_gpu);
    const dimensions shape = {2, {300, 400}};
    ferry_stream stream = rig->stream_create();
    const ferry_copy_options options = on_stream(stream);
    for (int place = FERRY_PLACE_PAGEABLE; place <= FERRY_PLACE_DEVICE; place++) {
        sample *dst = sample_create((ferry_place)place, FERRY_F32, &shape, NULL);
        sample *src = sample_create(FERRY_PLACE_DEVICE, FERRY_U16, &shape, (int64_t[]){2, 600});
        OK(ferry_copy(&dst->view, &src->view, &options, &error));
        stall_then_fill(stream, &src->b);
        const ferry_pair pair = sample_pair(dst, src, NULL);
        ferry_ticket *ticket = NULL;
        OK(ferry_copy_many_async(&pair, 1, &options, &ticket, &error));
        expect_pending(ticket);
        rig->resume();
        finish(ticket);
        sample_destroy(dst);
        sample_destroy(src);
    }
    rig->stream_destroy(stream);
}

/* ---- Several GPUs ---- */

static ferry_tensor *tensor_on(const char *name, ferry_dtype dtype, const dimensions *shape)
{
    ferry_device *gpu = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_device_get(name, &gpu, &error));
    OK(ferry_tensor_create(gpu, dtype, shape->rank, shape->sizes, &tensor, &error));
    return tensor;
}

TEST(between_gpus)
{
    int gpus = 0;
    skip_unless(rig->is_gpu && ferry_gpu_count(&gpus, NULL) == FERRY_OK && gpus > 1);
    use_small_staging();
    const dimensions shape = {2, {700, 500}};
    for (int i = 0; i < CASTING_DTYPES; i += 3) {
        sample *src = sample_create(FERRY_PLACE_DEVICE, FERRY_I16, &shape, (int64_t[]){2, 1408});
        ferry_tensor *dst = tensor_on("cuda:1", casting_dtypes[i], &shape);
        OK(ferry_copy(ferry_tensor_view(dst), &src->view, NULL, &error));
        expect_converted(ferry_tensor_view(dst), src, NULL);
        ferry_tensor_release(dst);
        sample_destroy(src);
    }
}

TEST(a_gpu_with_no_kernels_leaves_it_to_the_host_or_says_why)
{
    skip_unless(rig == &strict_rig);
    const dimensions shape = {2, {300, 400}};
    sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &shape, (int64_t[]){1, 300});
    ferry_tensor *dst = tensor_on("cuda:2", FERRY_F32, &shape);
    ferry_view view = *ferry_tensor_view(dst);
    OK(ferry_copy(&view, &src->view, NULL, &error));
    expect_converted(&view, src, NULL);

    const dimensions half = {2, {300, 200}};
    sample *back = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &half, NULL);
    view.shape = half.sizes;
    view.strides = (int64_t[]){1600, 4};
    OK(ferry_copy(&back->view, &view, NULL, &error));
    for (size_t row = 0; row < 300; row++)
        rig->copy(back->b.model + back->view.offset + row * 800, (char *)view.data + row * 1600,
                  800);
    back->view.dtype = FERRY_F16;
    FAILS(ferry_copy(&back->view, &view, NULL, &error), FERRY_E_UNSUPPORTED,
          "converting it on cuda:2 takes kernels");
    ferry_tensor_release(dst);
    sample_destroy(back);
    sample_destroy(src);
}

SUITE(convert, CASE(small_views), CASE(views_of_many_chunks), CASE(permutations_of_dense_tensors),
      CASE(between_any_two_named_layouts), CASE(between_any_two_invented_layouts),
      CASE(layouts_of_many_chunks), CASE(the_manuals_own_layout),
      CASE(packed_dtypes_move_between_layouts), CASE(floats_saturate_when_packed_and_integers_wrap),
      CASE(a_list_of_all_kinds), CASE(the_narrower_dtype_crosses_the_link),
      CASE(a_plan_keeps_its_scaling_and_takes_offsets),
      CASE(conversions_on_a_lane_take_effect_in_order), CASE(a_conversion_follows_the_stream),
      CASE(between_gpus), CASE(a_gpu_with_no_kernels_leaves_it_to_the_host_or_says_why))
