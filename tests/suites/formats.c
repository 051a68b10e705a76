/* The named layouts, against their definitions as pad, reshape and transpose. */
#include "support/sample.h"
#include "tensor/view.h"

/* Which element of the logical tensor each place holds, counting from 1; 0 for padding. */
typedef struct array {
    dimensions shape;
    int32_t *ids;
} array;

static int64_t up(int64_t size, int64_t block)
{
    return ferry_divide_up(size, block);
}

static array array_create(dimensions shape)
{
    return (array){shape, calloc((size_t)count_elements(&shape), sizeof(int32_t))};
}

/* Axis i of the result is axis `order[i]`, padded to `sizes[i]`. */
static void rearrange(array *a, const char *order, const int64_t *sizes)
{
    dimensions shape = {.rank = a->shape.rank};
    memcpy(shape.sizes, sizes, (size_t)shape.rank * sizeof(*sizes));
    array result = array_create(shape);
    for (int64_t i = 0, count = count_elements(&a->shape); i < count; i++) {
        int64_t indexes[MOST_AXES] = {0};
        for (int64_t axis = shape.rank - 1, left = i; axis >= 0; left /= a->shape.sizes[axis--])
            indexes[axis] = left % a->shape.sizes[axis];
        int64_t place = 0;
        for (int axis = 0; axis < shape.rank; axis++)
            place = place * shape.sizes[axis] + indexes[order[axis] - '0'];
        result.ids[place] = a->ids[i];
    }
    free(a->ids);
    *a = result;
}

static void pad(array *a, int axis, int64_t multiple)
{
    dimensions padded = a->shape;
    padded.sizes[axis] = up(padded.sizes[axis], multiple) * multiple;
    rearrange(a, "012345678", padded.sizes);
}

static void transpose(array *a, const char *order)
{
    int64_t sizes[MOST_AXES] = {0};
    for (int axis = 0; axis < a->shape.rank; axis++)
        sizes[axis] = a->shape.sizes[order[axis] - '0'];
    rearrange(a, order, sizes);
}

static void set_shape(array *a, dimensions shape)
{
    assert_int_equal(count_elements(&shape), count_elements(&a->shape));
    a->shape = shape;
}

#define RESHAPE(a, ...)                                                                            \
    set_shape((a), (dimensions){FERRY_COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

typedef struct job {
    const char *name;
    ferry_dtype dtype;
    dimensions shape;
    ferry_layout_options options;
    int64_t fill;
} job;

/* Uploads a tensor, compares it with the array, which is freed, and downloads it again. */
static void check(const job *j, array *expected)
{
    const ferry_layout layout = named_layout(j->name, j->dtype, &j->shape, &j->options);
    int64_t places = 0;
    int64_t held = 0;
    model_place(&layout, &j->shape, 0, &places);
    assert_int_equal(places, count_elements(&expected->shape));
    for (int64_t place = 0; place < places; place++) {
        const int32_t id = expected->ids[place];
        held += id > 0;
        if (id > 0 && model_place(&layout, &j->shape, id - 1, &places) != place)
            fail_msg("%s puts element %d elsewhere than at %ld", j->name, id - 1, (long)place);
    }
    assert_int_equal(held, count_elements(&j->shape));
    assert_int_equal(layout.fill, j->fill);
    free(expected->ids);

    sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, j->dtype, &j->shape, &layout);
    dimensions physical = {0};
    int64_t sizes[FERRY_MAX_LEVELS];
    OK(ferry_view_physical_shape(&stored->view, &physical.rank, sizes, &error));
    assert_int_equal(physical.rank, expected->shape.rank);
    assert_memory_equal(sizes, expected->shape.sizes, (size_t)physical.rank * sizeof(*sizes));

    sample *plain = sample_create(FERRY_PLACE_PAGEABLE, j->dtype, &j->shape, NULL);
    const ferry_pair upload = sample_pair(stored, plain, NULL);
    OK(ferry_copy_many(&upload, 1, NULL, &error));
    sample_destroy(plain);
    convert_and_destroy(sample_create(FERRY_PLACE_PAGEABLE, j->dtype, &j->shape, NULL), stored,
                        NULL);
}

static array start(job *j, const char *name)
{
    j->name = name;
    array a = array_create(j->shape);
    for (int32_t i = 0; i < count_elements(&j->shape); i++)
        a.ids[i] = i + 1;
    return a;
}

static int64_t c0_of(const job *j)
{
    return j->options.bits == 4 ? 64 : j->dtype == FERRY_I8 || j->dtype == FERRY_U8 ? 32 : 16;
}

static void check_permutation(job j, const char *name, const char *order)
{
    array a = start(&j, name);
    transpose(&a, order);
    check(&j, &a);
}

/* Splits C, which is axis 1, into blocks. */
static void split_channels(array *a, int64_t block)
{
    pad(a, 1, block);
    dimensions split = {a->shape.rank + 1, {a->shape.sizes[0], a->shape.sizes[1] / block, block}};
    memcpy(split.sizes + 3, a->shape.sizes + 2, (size_t)(a->shape.rank - 2) * sizeof(int64_t));
    set_shape(a, split);
}

static void check_blocked(job j, const char *name, int64_t block, const char *order,
                          bool is_quantised)
{
    array a = start(&j, name);
    split_channels(&a, block);
    transpose(&a, order);
    j.fill = is_quantised ? j.options.zero_point : 0;
    check(&j, &a);
}

/* Of filters that follow one another: (runs, N, C, H, W). */
static void make_fractal_z(array *a, int64_t c0)
{
    pad(a, 1, 16);
    pad(a, 2, c0);
    const dimensions padded = a->shape;
    const int64_t *s = padded.sizes;
    RESHAPE(a, s[0], s[1] / 16, 16, s[2] / c0, c0, s[3], s[4]);
    transpose(a, "0356124");
    RESHAPE(a, s[0] * s[2] / c0 * s[3] * s[4], s[1] / 16, 16, c0);
}

static void check_fractal_z(job j, int64_t groups)
{
    j.shape.sizes[0] *= groups;
    j.options.groups = groups;
    const int64_t *s = j.shape.sizes;
    const int64_t outputs = s[0] / groups;
    const int64_t filter = s[1] * s[2] * s[3];
    int64_t sharing = 1;
    while (sharing < groups && (sharing * s[1] % c0_of(&j) != 0 || sharing * outputs % 16 != 0))
        sharing++;

    j.name = "FRACTAL_Z";
    array a = array_create(
        (dimensions){5, {up(groups, sharing), sharing * outputs, sharing * s[1], s[2], s[3]}});
    for (int32_t i = 0; i < s[0] * filter; i++) {
        const int64_t n = i / filter;
        a.ids[(n * sharing + n / outputs % sharing) * filter + i % filter] = i + 1;
    }
    make_fractal_z(&a, c0_of(&j));
    check(&j, &a);
}

static void check_fractal_z_c04(job j)
{
    j.shape.sizes[1] = 1 + j.shape.sizes[1] % 4;
    const int64_t *s = j.shape.sizes;
    array a = start(&j, "FRACTAL_Z_C04");
    RESHAPE(&a, s[0], s[1], s[2] * s[3]);
    pad(&a, 0, 16);
    pad(&a, 1, 4);
    pad(&a, 2, 4);
    RESHAPE(&a, up(s[0], 16), 16, 4, up(s[2] * s[3], 4), 4);
    transpose(&a, "30142");
    RESHAPE(&a, up(s[2] * s[3], 4), up(s[0], 16), 16, 16);
    check(&j, &a);
}

static void check_fractal_nz(job j)
{
    const int64_t *s = j.shape.sizes;
    j.shape = (dimensions){4, {s[2], s[3], s[0], s[1]}};
    array a = start(&j, "FRACTAL_NZ");
    pad(&a, 2, 16);
    pad(&a, 3, c0_of(&j));
    RESHAPE(&a, s[0], s[1], up(s[2], 16), 16, up(s[3], c0_of(&j)), c0_of(&j));
    transpose(&a, "014235");
    check(&j, &a);

    j.shape = (dimensions){1, {s[3]}};
    a = start(&j, "FRACTAL_NZ");
    pad(&a, 0, c0_of(&j));
    RESHAPE(&a, up(s[0], c0_of(&j)), 1, 1, c0_of(&j));
    pad(&a, 2, 16);
    check(&j, &a);
}

static void check_diagonal_tiles(job j)
{
    const int64_t c0 = c0_of(&j);
    j.shape.sizes[0] = 1 + j.shape.sizes[0] % 3;
    array a = start(&j, "C1HWNCoC0");
    split_channels(&a, c0);
    transpose(&a, "13402");
    dimensions shape = a.shape;
    shape.sizes[shape.rank++] = c0;
    array tiles = array_create(shape);
    for (int64_t i = 0; i < count_elements(&a.shape); i++)
        tiles.ids[i * c0 + i % c0] = a.ids[i];
    free(a.ids);
    check(&j, &tiles);
}

static void check_grouped_nchw4(job j, int64_t groups)
{
    const int64_t channels = j.shape.sizes[1];
    j.shape.sizes[1] *= groups;
    j.options.groups = groups;
    const int64_t *s = j.shape.sizes;
    array a = start(&j, "NCHW4");
    RESHAPE(&a, s[0], groups, channels, s[2], s[3]);
    pad(&a, 2, 4);
    RESHAPE(&a, s[0], groups * up(channels, 4), 4, s[2], s[3]);
    transpose(&a, "01342");
    check(&j, &a);
}

static void check_images(job j)
{
    const int64_t *s = j.shape.sizes;
    const int64_t element = ferry_dtype_bits(j.dtype) / 8;
    j.options.pitch_alignment_bytes = 128;
    array a = start(&j, "NHWCD4I");
    split_channels(&a, 4);
    transpose(&a, "03142");
    RESHAPE(&a, s[0] * s[2], up(s[1], 4) * s[3] * 4);
    pad(&a, 1, 128 / element);
    check(&j, &a);

    j.shape.sizes[3] *= 4;
    j.options = (ferry_layout_options){.split_axis = 3, .pitch_alignment_pixels = 8};
    a = start(&j, "IMAGE2D");
    RESHAPE(&a, s[0] * s[1] * s[2], s[3]);
    pad(&a, 1, 32);
    check(&j, &a);

    j.options = (ferry_layout_options){.split_axis = 2, .pitch_bytes = 1024};
    a = start(&j, "IMAGE2D");
    RESHAPE(&a, s[0] * s[1], s[2] * s[3]);
    pad(&a, 1, 1024 / element);
    check(&j, &a);
}

static void check_five_axes(job j)
{
    const int64_t *s = j.shape.sizes;
    const int64_t c0 = c0_of(&j);
    j.shape.sizes[j.shape.rank++] = 2;
    check_permutation(j, "NCDHW", "01234");
    check_permutation(j, "NDHWC", "02341");
    check_blocked(j, "NDC1HWC0", c0, "031452", false);

    array a = start(&j, "FRACTAL_Z_3D");
    pad(&a, 0, 16);
    pad(&a, 1, c0);
    RESHAPE(&a, up(s[0], 16), 16, up(s[1], c0), c0, s[2], s[3], s[4]);
    transpose(&a, "4256013");
    RESHAPE(&a, s[2] * up(s[1], c0) * s[3] * s[4], up(s[0], 16), 16, c0);
    check(&j, &a);
}

static void check_all(job j)
{
    const int64_t *s = j.shape.sizes;
    check_permutation(j, "ND", "0123");
    check_permutation(j, "DefaultFormat", "0123");
    check_permutation(j, "nchw", "0123");
    check_permutation(j, "NHWC", "0231");
    check_permutation(j, "HWCN", "2310");
    check_blocked(j, "NC1HWC0", c0_of(&j), "01342", false);
    check_blocked(j, "NC1HWC0_C04", 4, "01342", false);
    check_blocked(j, "NCHW4", 4, "01342", true);
    check_blocked(j, "NCHW8", 8, "01342", true);
    check_blocked(j, "NCHW88", 8, "01342", true);
    check_blocked(j, "NCHW32", 32, "01342", true);
    check_blocked(j, "NCHW64", 64, "01342", true);
    check_blocked(j, "CHWN4", 4, "13402", true);
    check_blocked(j, "NHWCD4", 4, "03142", false);
    check_fractal_z(j, 1);
    check_fractal_nz(j);
    check_diagonal_tiles(j);
    check_grouped_nchw4(j, 3);
    check_five_axes(j);
    if (ferry_dtype_bits(j.dtype) > 8)
        check_fractal_z_c04(j);
    if (j.options.bits == 0)
        check_images(j);

    array a = start(&j, "HWC8");
    pad(&a, 1, 8);
    transpose(&a, "0231");
    assert_int_equal(a.shape.sizes[3], 8 * up(s[1], 8));
    check(&j, &a);
}

TEST(each_by_its_definition)
{
    const dimensions shapes[] = {{4, {1, 1, 1, 1}}, {4, {17, 35, 3, 2}}, {4, {16, 64, 2, 2}}};
    for (size_t i = 0; i < FERRY_COUNT_OF(shapes); i++) {
        check_all((job){.dtype = i == 1 ? FERRY_F16 : FERRY_F32, .shape = shapes[i]});
        check_all((job){.dtype = FERRY_I8, .shape = shapes[i], .options.zero_point = -77});
        check_all(
            (job){.dtype = FERRY_U8, .shape = shapes[i], .options = {.zero_point = 9, .bits = 4}});
    }
    check_all((job){.dtype = FERRY_BOOL, .shape = {4, {2, 17, 1, 3}}});
}

TEST(grouped_filters)
{
    for (int trial = 0; trial < 40; trial++) {
        const dimensions shape = {
            4, {1 + (int64_t)random_below(9), 1 + (int64_t)random_below(9), 1, 2}};
        check_fractal_z((job){.dtype = trial % 2 ? FERRY_F16 : FERRY_I8, .shape = shape},
                        2 + (int64_t)random_below(20));
    }
    check_fractal_z((job){.dtype = FERRY_I8, .shape = {4, {1, 1, 1, 1}}}, 32);
}

TEST(low_bit_rows_start_on_a_byte)
{
    for (int bits = 1; bits <= 4; bits *= 2) {
        for (int64_t last = 1; last <= 35; last += 2) {
            job j = {.dtype = FERRY_I8, .shape = {2, {5, last}}, .options.bits = bits};
            array a = start(&j, "LOWBIT");
            pad(&a, 1, 8 / bits);
            check(&j, &a);
        }
    }
}

/* Numbers the places of `batch` padded matrices of weights, which have a row for each input. */
static array pad_recurrent(int64_t batch, int64_t input, int64_t state, int64_t gates,
                           int64_t hidden)
{
    const int64_t first_state_row = up(input, 16) * 16;
    const int64_t rows = first_state_row + up(state, 16) * 16;
    array a = array_create((dimensions){4, {batch, rows, gates, hidden}});
    int32_t id = 0;
    for (int64_t place = 0; place < count_elements(&a.shape); place++) {
        const int64_t row = place / (gates * hidden) % rows;
        if (row < input || (row >= first_state_row && row < first_state_row + state))
            a.ids[place] = ++id;
    }
    pad(&a, 3, 16);
    RESHAPE(&a, batch, rows / 16, 16, gates * up(hidden, 16), 16);
    return a;
}

static void check_rnn_weights(job j, int64_t input, int64_t state, int64_t gates)
{
    const int64_t hidden = j.options.hidden_size;
    j.name = "FRACTAL_ZN_RNN";
    j.shape = (dimensions){3, {2, input + state, gates * hidden}};
    array a = pad_recurrent(2, input, state, gates, hidden);
    transpose(&a, "01342");
    check(&j, &a);
}

static void check_lstm_weights(ferry_dtype dtype, int64_t input, int64_t hidden)
{
    const job jobs[] = {
        {"FRACTAL_ZN_LSTM", dtype, {2, {input + hidden, 4 * hidden}}, .options.axes = "CN"},
        {"FRACTAL_ZN_LSTM", dtype, {4, {2, 1, input + hidden, 4 * hidden}}, .options.axes = "HWCN"},
        {"FRACTAL_ZN_LSTM", dtype, .shape = {4, {4 * hidden, input + hidden, 1, 1}}},
    };
    for (const job *j = jobs; j < jobs + FERRY_COUNT_OF(jobs); j++) {
        array a = pad_recurrent(j == jobs + 1 ? 2 : 1, input, hidden, 4, hidden);
        transpose(&a, "10342");
        RESHAPE(&a, a.shape.sizes[0] * a.shape.sizes[1], 4 * up(hidden, 16), 16, 16);
        for (int64_t i = 0; j->options.axes == NULL && i < count_elements(&a.shape); i++) {
            const int64_t by_rows = a.ids[i] - 1; /* NCHW holds the matrix by columns */
            if (a.ids[i] > 0)
                a.ids[i] = (int32_t)(by_rows % (4 * hidden) * (input + hidden) +
                                     by_rows / (4 * hidden) + 1);
        }
        check(j, &a);
    }
}

static void check_rnn_bias(job j, int64_t gates)
{
    const int64_t hidden = j.options.hidden_size;
    j.shape = (dimensions){2, {2, gates * hidden}};
    array a = start(&j, "ND_RNN_BIAS");
    RESHAPE(&a, 2, gates, hidden);
    pad(&a, 2, c0_of(&j));
    RESHAPE(&a, 2, gates * a.shape.sizes[2]);
    check(&j, &a);
}

TEST(recurrent_layers)
{
    const int64_t sizes[][2] = {{13, 30}, {1, 1}, {16, 32}, {33, 7}, {20, 20}, {32, 17}};
    for (size_t i = 0; i < FERRY_COUNT_OF(sizes); i++) {
        const int64_t input = sizes[i][0];
        const int64_t hidden = sizes[i][1];
        job j = {.dtype = i % 2 ? FERRY_F32 : FERRY_F16,
                 .options = {.input_size = input, .hidden_size = hidden}};
        check_rnn_weights(j, input, hidden, 4);
        check_rnn_weights(j, input, 0, 3);
        check_rnn_weights(j, 0, hidden, 1);
        check_rnn_bias(j, 4);
        check_lstm_weights(j.dtype, input, hidden);
        j.dtype = FERRY_I8;
        check_rnn_bias(j, 3);
    }
}

TEST(letters_name_the_axes_of_a_lower_rank)
{
    const char *subsets[] = {"", "C", "W", "CH", "NW", "HW", "NCH"};
    for (size_t i = 0; ferry_layout_name(i) != NULL; i++) {
        for (size_t k = 0; k < FERRY_COUNT_OF(subsets); k++) {
            dimensions low = {0};
            dimensions full = {4, {1, 1, 1, 1}};
            for (const char *letter = subsets[k]; *letter != '\0'; letter++, low.rank++)
                low.sizes[low.rank] = full.sizes[strcspn("NCHW", (char[]){*letter, 0})] =
                    3 + low.rank % 2;
            ferry_layout padded = {.struct_size = sizeof(padded)};
            ferry_layout lettered = padded;
            const ferry_layout_options options = {sizeof(options), .axes = subsets[k]};
            const ferry_view views[] = {{.shape = full.sizes, .rank = 4, .dtype = FERRY_F16},
                                        ferry_view_of_shape(FERRY_F16, low.rank, low.sizes)};
            if (ferry_layout_get(ferry_layout_name(i), &views[0], NULL, &padded, NULL) !=
                    FERRY_OK ||
                ferry_layout_get(ferry_layout_name(i), &views[1], &options, &lettered, NULL) !=
                    FERRY_OK) {
                assert_non_null(
                    strstr("ND DefaultFormat NCDHW NDHWC NDC1HWC0 FRACTAL_Z_3D FRACTAL_NZ "
                           "IMAGE2D LOWBIT FRACTAL_ZN_RNN FRACTAL_ZN_LSTM ND_RNN_BIAS",
                           ferry_layout_name(i)));
                continue;
            }
            for (int64_t element = 0, a = 0, b = 0; element < count_elements(&low); element++) {
                assert_int_equal(model_place(&lettered, &low, element, &a),
                                 model_place(&padded, &full, element, &b));
                assert_int_equal(a, b);
            }
            convert_and_destroy(sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &low, &lettered),
                                sample_create(FERRY_PLACE_DEVICE, FERRY_F16, &low, NULL), NULL);
        }
    }
}

static void expect_upload(const char *name, dimensions shape, int64_t groups,
                          const uint16_t *values, const uint16_t *expected, size_t bytes)
{
    const ferry_layout layout =
        named_layout(name, FERRY_U16, &shape, &(ferry_layout_options){.groups = groups});
    sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_U16, &shape, &layout);
    const ferry_view src = {(void *)values, .shape = shape.sizes, .rank = shape.rank,
                            .dtype = FERRY_U16};
    OK(ferry_copy(&stored->view, &src, NULL, &error));
    memcpy(stored->b.model + stored->view.offset, expected, bytes);
    sample_destroy(stored);
}

#define VALUES(...)                                                                                \
    (const uint16_t[])                                                                             \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define RESULT(...) VALUES(__VA_ARGS__), sizeof(VALUES(__VA_ARGS__))

static void expect_size(const char *name, ferry_dtype dtype, dimensions shape,
                        ferry_layout_options options, int64_t last, uint64_t wanted_bytes)
{
    const ferry_layout layout = named_layout(name, dtype, &shape, &options);
    const ferry_view view = {
        .shape = shape.sizes, .rank = shape.rank, .dtype = dtype, .layout = &layout};
    int rank = 0;
    int64_t physical[FERRY_MAX_LEVELS];
    uint64_t bytes = 0;
    OK(ferry_view_physical_shape(&view, &rank, physical, &error));
    OK(ferry_view_bytes(&view, &bytes, &error));
    assert_int_equal(physical[rank - 1], last);
    assert_int_equal(bytes, wanted_bytes);
}

/* The figures are those of MindSpore's and MegEngine's unit tests. */
TEST(the_worked_examples)
{
    const dimensions cube = {4, {2, 2, 2, 2}};
    expect_upload("HWCN", cube, 1,
                  VALUES(12581, 14220, 14937, 14302, 15004, 14951, 14694, 14564, 14069, 14554,
                         10507, 14787, 13016, 15263, 14872, 10838),
                  RESULT(12581, 14069, 15004, 13016, 14220, 14554, 14951, 15263, 14937, 10507,
                         14694, 14872, 14302, 14787, 14564, 10838));
    expect_upload("NHWC", cube, 1,
                  VALUES(11750, 13778, 15007, 15321, 15163, 13446, 15063, 14467, 15056, 13284,
                         15219, 14797, 12684, 14288, 14855, 14799),
                  RESULT(11750, 15163, 13778, 13446, 15007, 15063, 15321, 14467, 15056, 12684,
                         13284, 14288, 15219, 14855, 14797, 14799));
    const uint16_t *counting = VALUES(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16);
    expect_upload("NCHW4", (dimensions){4, {1, 8, 1, 2}}, 1, counting,
                  RESULT(1, 3, 5, 7, 2, 4, 6, 8, 9, 11, 13, 15, 10, 12, 14, 16));
    expect_upload("NCHW4", (dimensions){4, {1, 6, 1, 2}}, 2, counting,
                  RESULT(1, 3, 5, 0, 2, 4, 6, 0, 7, 9, 11, 0, 8, 10, 12, 0));
    expect_upload("NCHW88", (dimensions){4, {2, 4, 1, 2}}, 1,
                  VALUES(1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4, 5, 6, 7, 8),
                  RESULT(1, 3, 5, 7, 0, 0, 0, 0, 2, 4, 6, 8, 0, 0, 0, 0, 1, 3, 5, 7, 0, 0, 0, 0, 2,
                         4, 6, 8, 0, 0, 0, 0));

    const ferry_layout_options rnn = {.input_size = 13, .hidden_size = 30};
    expect_size("FRACTAL_ZN_RNN", FERRY_F16, (dimensions){2, {43, 120}}, rnn, 16,
                3 * 8 * 16 * 16 * 2);
    expect_size("ND_RNN_BIAS", FERRY_F16, (dimensions){1, {120}}, rnn, 128, 128 * 2);

    const dimensions image = {3, {5, 3, 8}};
    expect_size("IMAGE2D", FERRY_F32, image, (ferry_layout_options){.pitch_alignment_bytes = 1024},
                256, 5 * 1024);
    expect_size("IMAGE2D", FERRY_F32, image, (ferry_layout_options){.pitch_alignment_pixels = 512},
                2048, 5 * 8192);
    expect_size("LOWBIT", FERRY_U8, (dimensions){4, {16, 32, 7, 7}},
                (ferry_layout_options){.bits = 4}, 8, 14336);
    expect_size("FRACTAL_Z", FERRY_I8, (dimensions){4, {32, 1, 1, 1}},
                (ferry_layout_options){.groups = 32}, 32, 1024);
}

TEST(requests_that_cannot_be_met)
{
    const dimensions nchw = {4, {6, 5, 3, 3}};
    const dimensions weights = {2, {43, 120}};
    const struct {
        const char *name;
        ferry_dtype dtype;
        dimensions shape;
        ferry_layout_options options;
        const char *words;
    } cases[] = {
        {"NHCW", FERRY_F16, nchw, {0}, "\"NHCW\" is not a layout: use one of ND, "},
        {"FRACTAL_ZN", FERRY_F16, nchw, {0}, "FRACTAL_ZN_LSTM, ND_RNN_BIAS"},
        {"FRACTAL_ZN_RNN", FERRY_F16, weights, {0}, "hidden_size is 0: set it to"},
        {"FRACTAL_ZN_RNN", FERRY_F16, weights, {.hidden_size = 30}, "there are 43 rows"},
        {"FRACTAL_ZN_RNN", FERRY_F16, {1, {120}}, {.hidden_size = 30}, "a rank of 2 or more"},
        {"ND_RNN_BIAS", FERRY_F16, weights, {.hidden_size = 7}, "a multiple of hidden_size"},
        {"FRACTAL_ZN_LSTM", FERRY_F16, weights, {.axes = "NC"}, "N is 43 and C is 120"},
        {"FRACTAL_ZN_LSTM", FERRY_F16, {2, {120, 29}}, {.axes = "NC"}, "N is 120 and C is 29"},
        {"FRACTAL_ZN_LSTM", FERRY_F16, weights, {.axes = "CC"}, "are not 2 of NCHW"},
        {"FRACTAL_NZ", FERRY_F16, weights, {.hidden_size = 30}, "takes no input_size or hidden"},
        {"NHWC", FERRY_F16, {3, {2, 2, 2}}, {0}, "NHWC: it needs rank 4 (NCHW), but the rank is 3"},
        {"NDC1HWC0", FERRY_F16, nchw, {0}, "it needs rank 5"},
        {"FRACTAL_NZ", FERRY_F16, {0}, {0}, "a rank of 1 or more"},
        {"NHWC", FERRY_F16, {2, {2, 2}}, {.axes = "HC"}, "are not 2 of NCHW, in order"},
        {"NHWC", FERRY_F16, {2, {2, 2}}, {.axes = "C"}, "are not 2 of NCHW"},
        {"ND", FERRY_F16, nchw, {.axes = "NCHW"}, "no axis letters"},
        {"FRACTAL_Z_C04", FERRY_F16, nchw, {0}, "at most 4 channels"},
        {"FRACTAL_Z_C04", FERRY_I8, {4, {6, 3, 3, 3}}, {0}, "wider than 8 bits"},
        {"FRACTAL_Z",
         FERRY_F16,
         nchw,
         {.groups = 4},
         "N is 6, which does not divide into 4 groups"},
        {"NCHW4", FERRY_I8, nchw, {.groups = 2}, "C is 5"},
        {"NHWC", FERRY_F16, nchw, {.groups = 2}, "cannot have 2 groups"},
        {"NCHW4", FERRY_U8, nchw, {.zero_point = 256}, "the fill 256 does not fit 8 bits of uint8"},
        {"NCHW64", FERRY_I8, nchw, {.zero_point = 8, .bits = 4}, "does not fit 4 bits"},
        {"NCHW4", FERRY_F32, nchw, {.zero_point = 1}, "float32 has no zero point"},
        {"NCHW8", FERRY_F16, nchw, {.bits = 4}, "cannot store float16 in 4 bits"},
        {"LOWBIT", FERRY_U8, nchw, {.bits = 3}, "take 1, 2 or 4"},
        {"LOWBIT", FERRY_U8, nchw, {0}, "it needs 1, 2 or 4 bits"},
        {"IMAGE2D", FERRY_F32, nchw, {0}, "not a multiple of 4"},
        {"IMAGE2D", FERRY_F32, nchw, {.split_axis = 4}, "at axis 4"},
        {"NHWCD4I", FERRY_F32, nchw, {.pitch_alignment_bytes = 48}, "a power of two"},
        {"NHWCD4I", FERRY_F32, nchw, {.pitch_bytes = 80}, "hold a row of 24 elements"},
        {"NHWCD4", FERRY_F32, nchw, {.pitch_bytes = 1024}, "it has no pitch"},
        {"C1HWNCoC0", FERRY_U8, {4, {1L << 30, 1, 1L << 26, 1}}, {0}, "too large in its layout"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        ferry_layout_options options = cases[i].options;
        options.struct_size = sizeof(options);
        ferry_layout layout = {.struct_size = sizeof(layout)};
        const ferry_view like =
            ferry_view_of_shape(cases[i].dtype, cases[i].shape.rank, cases[i].shape.sizes);
        FAILS(ferry_layout_get(cases[i].name, &like, &options, &layout, &error), FERRY_E_INVALID,
              cases[i].words);
        assert_int_equal(layout.level_count, 0);
    }
}

TEST(what_has_no_defined_order_or_no_room_is_refused)
{
    const ferry_layout_options options = {sizeof(options), .input_size = 13, .hidden_size = 30};
    ferry_view like = {.shape = (int64_t[]){43, 120}, .rank = 2, .dtype = FERRY_I8};
    ferry_layout layout = {.struct_size = sizeof(layout)};
    FAILS(ferry_layout_get("FRACTAL_ZN_RNN", &like, &options, &layout, &error), FERRY_E_UNSUPPORTED,
          "FRACTAL_ZN_RNN: MindSpore defines no order of elements for int8");
    like.dtype = FERRY_F16;
    layout.struct_size = offsetof(ferry_layout, gap);
    FAILS(ferry_layout_get("FRACTAL_ZN_RNN", &like, &options, &layout, &error), FERRY_E_UNSUPPORTED,
          "needs the field gap");
    assert_int_equal(layout.level_count, 0);
}

TEST(a_gap_cannot_be_in_an_axis_that_the_other_layout_merges)
{
    const dimensions shape = {4, {2, 3, 4, 5}};
    const ferry_layout merging = named_layout("FRACTAL_Z_C04", FERRY_F16, &shape, NULL);
    ferry_layout gapped = named_layout("NCHW", FERRY_F16, &shape, NULL);
    gapped.gap = (ferry_gap){.axis = 3, .at = 2, .size = 1};
    sample *dst = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &shape, &merging);
    sample *src = sample_with_layout(FERRY_PLACE_PAGEABLE, FERRY_F16, &shape, &gapped);
    FAILS(ferry_copy(&dst->view, &src->view, NULL, &error), FERRY_E_UNSUPPORTED,
          "a gap in axis 3, which the other merges");
    sample_destroy(dst);
    sample_destroy(src);
}

SUITE(formats, CASE(each_by_its_definition), CASE(grouped_filters),
      CASE(low_bit_rows_start_on_a_byte), CASE(recurrent_layers),
      CASE(letters_name_the_axes_of_a_lower_rank), CASE(the_worked_examples),
      CASE(requests_that_cannot_be_met), CASE(what_has_no_defined_order_or_no_room_is_refused),
      CASE(a_gap_cannot_be_in_an_axis_that_the_other_layout_merges))
