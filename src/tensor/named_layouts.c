/* The layouts that have names. */
#include "tensor/layout.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/numbers.h"
#include "base/options.h"
#include "tensor/dtype.h"
#include "tensor/view.h"

enum {
    C0 = -1, /* as a `block`: 16, 32 or 64, by the element's type and width */
    TILE = 16,
    PIXEL = 4,
    LSTM_GATES = 4,
};

enum {
    ROW_MAJOR = 1 << 0,
    PADS_WITH_ZERO_POINT = 1 << 1,
    TAKES_GROUPS = 1 << 2, /* and calls `build` only if there are several */
    IS_IMAGE = 1 << 3,
    TAKES_RNN_SIZES = 1 << 4,
    TAKES_AXES_IN_ANY_ORDER = 1 << 5,
};

typedef struct builder builder;

/*
 * `spec` lists the levels, outermost first, by the letters of their axes. An axis that also appears
 * as a small letter is cut into blocks: the capital counts the blocks, and the small letter is the
 * place in a block. A block is `block` long for C, 16 for N, and 4 for H and W together. A star
 * joins two levels. A layout with no `spec` and no `build` is row-major.
 */
typedef struct named_layout {
    const char *name;
    const char *axes;
    const char *spec;
    int block;
    unsigned traits;
    ferry_status (*build)(builder *b, ferry_error *err); /* NULL to use `spec` */
} named_layout;

struct builder {
    const named_layout *named;
    const ferry_view *like;
    ferry_layout_options options;
    int bits;
    int64_t block;
    ferry_layout layout;
};

/* An axis that the shape lacks is one of the spare ones. */
static int axis_of(const builder *b, int letter)
{
    const char *given = b->options.axes != NULL ? b->options.axes : b->named->axes;
    const char *found = strchr(given, letter);
    if (found != NULL)
        return (int)(found - given);
    return b->like->rank + (int)(strchr(b->named->axes, letter) - b->named->axes);
}

static int64_t size_of(const builder *b, int letter)
{
    return ferry_merged_size(b->like, 0, axis_of(b, letter));
}

/* A level past the limit is counted but not stored, so that the final check refuses the layout. */
static void add_level(builder *b, int axis, int64_t step, bool joins)
{
    if (b->layout.level_count++ < FERRY_MAX_LEVELS)
        b->layout.levels[b->layout.level_count - 1] =
            (ferry_level){.axis = axis, .joins = joins, .step = step};
}

static void add_axes(builder *b, int count)
{
    for (int axis = 0; axis < count; axis++)
        add_level(b, axis, 1, false);
}

static void add_spec(builder *b, const char *spec)
{
    for (const char *at = spec; *at != '\0'; at++) {
        if (!isalpha(*at))
            continue;
        const int64_t block = *at == 'C' ? b->block : *at == 'N' ? TILE : PIXEL;
        const bool is_block = isupper(*at) && strchr(b->named->spec, tolower(*at)) != NULL;
        add_level(b, axis_of(b, toupper(*at)), is_block ? block : 1, at > spec && at[-1] == '*');
    }
}

static ferry_status check_least_rank(const builder *b, int least, ferry_error *err)
{
    if (b->like->rank < least)
        return ferry_fail(err, FERRY_E_INVALID, "it needs a rank of %d or more, but the rank is %d",
                          least, b->like->rank);
    return FERRY_OK;
}

static ferry_status build_low_bit(builder *b, ferry_error *err)
{
    if (b->bits >= 8)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it needs 1, 2 or 4 bits, but the elements have %d: set the option bits",
                          b->bits);
    FERRY_TRY(check_least_rank(b, 1, err));
    add_axes(b, b->like->rank);
    b->layout.levels[b->like->rank - 1].multiple = 8 / b->bits;
    return FERRY_OK;
}

static ferry_status build_fractal_nz(builder *b, ferry_error *err)
{
    FERRY_TRY(check_least_rank(b, 1, err));
    const int rank = b->like->rank;
    const int rows = rank > 1 ? rank - 2 : rank;
    add_axes(b, rank - 2);
    add_level(b, rank - 1, b->block, false);
    add_level(b, rows, TILE, false);
    add_level(b, rows, 1, false);
    add_level(b, rank - 1, 1, false);
    return FERRY_OK;
}

static ferry_status divide_into_groups(const builder *b, int letter, int64_t *group_size,
                                       ferry_error *err)
{
    const int64_t size = size_of(b, letter);
    if (size % b->options.groups != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%c is %" PRId64 ", which does not divide into %" PRId64
                          " groups: it must be a multiple of groups",
                          letter, size, b->options.groups);
    *group_size = size > 0 ? size / b->options.groups : 1;
    return FERRY_OK;
}

/* As many groups share a filter, along its diagonal, as it takes to fill whole tiles. */
static ferry_status build_grouped_fractal_z(builder *b, ferry_error *err)
{
    int64_t outputs = 0;
    FERRY_TRY(divide_into_groups(b, 'N', &outputs, err));
    const int64_t for_inputs = b->block / ferry_gcd(size_of(b, 'C'), b->block);
    const int64_t for_outputs = TILE / ferry_gcd(outputs, TILE);
    const int64_t sharing = ferry_least(
        b->options.groups, for_inputs / ferry_gcd(for_inputs, for_outputs) * for_outputs);
    b->layout.diagonal = (ferry_diagonal){.axis = axis_of(b, 'N'),
                                          .across = axis_of(b, 'C'),
                                          .group_size = outputs,
                                          .groups = sharing};
    add_level(b, axis_of(b, 'N'), sharing * outputs, false);
    add_spec(b, b->named->spec);
    b->layout.levels[1].joins = true;
    return FERRY_OK;
}

static ferry_status build_fractal_z_c04(builder *b, ferry_error *err)
{
    if (size_of(b, 'C') > b->block || b->bits <= 8)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it takes at most 4 channels, of a dtype wider than 8 bits, but got %" PRId64
            " of %d bits: use FRACTAL_Z",
            size_of(b, 'C'), b->bits);
    const bool has_rows = axis_of(b, 'H') < b->like->rank;
    if (has_rows && axis_of(b, 'W') < b->like->rank)
        b->layout.merged_axes = UINT32_C(1) << axis_of(b, 'W');
    add_spec(b, b->named->spec);
    for (int i = 0; !has_rows && i < b->layout.level_count; i++) {
        if (b->layout.levels[i].axis == axis_of(b, 'H'))
            b->layout.levels[i].axis = axis_of(b, 'W');
    }
    return FERRY_OK;
}

static ferry_status build_diagonal_tiles(builder *b, ferry_error *err)
{
    (void)err;
    const int spare = b->like->rank + FERRY_SPARE_AXES - 1;
    add_spec(b, b->named->spec);
    add_level(b, spare, 1, false);
    b->layout.diagonal = (ferry_diagonal){
        .axis = axis_of(b, 'C'), .across = spare, .group_size = 1, .groups = b->block};
    return FERRY_OK;
}

static ferry_status build_grouped_nchw4(builder *b, ferry_error *err)
{
    int64_t channels = 0;
    FERRY_TRY(divide_into_groups(b, 'C', &channels, err));
    add_spec(b, "N");
    add_level(b, axis_of(b, 'C'), channels, false);
    add_spec(b, "*C H W c");
    b->layout.fill = 0;
    return FERRY_OK;
}

static ferry_status set_pitch(builder *b, ferry_level *first, int64_t row, ferry_error *err)
{
    const ferry_layout_options *o = &b->options;
    if (b->bits < 8)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it cannot hold packed elements of %d bits: leave bits unset, or use LOWBIT", b->bits);
    if ((o->pitch_alignment_bytes & (o->pitch_alignment_bytes - 1)) != 0 ||
        (o->pitch_alignment_pixels & (o->pitch_alignment_pixels - 1)) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the pitch's alignments are %" PRIu32 " bytes and %" PRIu32
                          " pixels, but each must be 0 or a power of two",
                          o->pitch_alignment_bytes, o->pitch_alignment_pixels);

    const uint64_t element = (uint64_t)b->bits / 8;
    const uint64_t alignment = ferry_max(o->pitch_alignment_bytes,
                                         ferry_max(o->pitch_alignment_pixels, 1) * PIXEL * element);
    if (o->pitch_bytes != 0 && (o->pitch_bytes % alignment != 0 || o->pitch_bytes > INT64_MAX ||
                                o->pitch_bytes / element < (uint64_t)row))
        return ferry_fail(err, FERRY_E_INVALID,
                          "a pitch of %" PRIu64 " bytes must be a multiple of %" PRIu64
                          ", and hold a row of %" PRId64 " elements",
                          o->pitch_bytes, alignment, row);
    first->multiple = (int64_t)((o->pitch_bytes != 0 ? o->pitch_bytes : alignment) / element);
    return FERRY_OK;
}

static ferry_status build_image(builder *b, ferry_error *err)
{
    const int rank = b->like->rank;
    const int split = b->options.split_axis != 0 ? b->options.split_axis : 1;
    if (split < 1 || split >= rank)
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot split a shape of rank %d at axis %d: split_axis must leave an "
                          "axis on each side",
                          rank, split);
    if (b->like->shape[rank - 1] % PIXEL != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the last axis is %" PRId64
                          ", not a multiple of 4: pad it, since a pixel has 4 elements",
                          b->like->shape[rank - 1]);
    int64_t row = 1;
    for (int axis = 0; axis < rank; axis++) {
        add_level(b, axis, 1, axis != 0 && axis != split);
        row *= axis >= split ? b->like->shape[axis] : 1;
    }
    return set_pitch(b, &b->layout.levels[split], row, err);
}

static ferry_status build_nhwcd4_image(builder *b, ferry_error *err)
{
    add_spec(b, b->named->spec);
    const int64_t row = ferry_divide_up(size_of(b, 'C'), PIXEL) * size_of(b, 'W') * PIXEL;
    return set_pitch(b, &b->layout.levels[2], row, err);
}

/* ---- Recurrent layers. Each gate's columns, and the input's rows, end at a block's end. ---- */

static void add_gate_blocks(builder *b, int axis, int64_t hidden_size)
{
    add_level(b, axis, hidden_size, false);
    add_level(b, axis, b->block, true);
}

static void pad_input_rows(builder *b, int axis, int64_t input_size)
{
    if (input_size % TILE != 0)
        b->layout.gap =
            (ferry_gap){.axis = axis, .at = input_size, .size = TILE - input_size % TILE};
}

static ferry_status check_gates(const builder *b, int least_rank, ferry_error *err)
{
    const int64_t hidden_size = b->options.hidden_size;
    FERRY_TRY(check_least_rank(b, least_rank, err));
    if (hidden_size <= 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "hidden_size is %" PRId64 ": set it to the number of columns of one gate",
                          hidden_size);
    const int64_t columns = b->like->shape[b->like->rank - 1];
    if (columns % hidden_size != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the last axis is %" PRId64
                          ", but it must be a multiple of hidden_size, which is %" PRId64,
                          columns, hidden_size);
    return FERRY_OK;
}

static ferry_status build_rnn_bias(builder *b, ferry_error *err)
{
    FERRY_TRY(check_gates(b, 1, err));
    const int columns = b->like->rank - 1;
    add_axes(b, columns);
    add_gate_blocks(b, columns, b->options.hidden_size);
    add_level(b, columns, 1, true);
    return FERRY_OK;
}

static ferry_status build_rnn_weights(builder *b, ferry_error *err)
{
    /* MindSpore sizes these with blocks of 32 columns, but converts only in blocks of 16. */
    if (b->block != TILE)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "MindSpore defines no order of elements for %s: use a dtype of 16 bits "
                          "or more, or fill in a ferry_layout of your own",
                          ferry_dtype_name(b->like->dtype));
    FERRY_TRY(check_gates(b, 2, err));
    const int rows = b->like->rank - 2;
    const int64_t size = b->like->shape[rows];
    const int64_t input_size = b->options.input_size;
    const int64_t hidden_size = b->options.hidden_size;
    if (size != input_size && size != hidden_size) {
        if (input_size <= 0 || size - hidden_size != input_size)
            return ferry_fail(err, FERRY_E_INVALID,
                              "there are %" PRId64 " rows, but there must be input_size (%" PRId64
                              "), hidden_size (%" PRId64 ") or their sum",
                              size, input_size, hidden_size);
        pad_input_rows(b, rows, input_size);
    }
    add_axes(b, rows);
    add_level(b, rows, TILE, false);
    add_gate_blocks(b, rows + 1, hidden_size);
    add_level(b, rows + 1, 1, false);
    add_level(b, rows, 1, false);
    return FERRY_OK;
}

static ferry_status build_lstm_weights(builder *b, ferry_error *err)
{
    const int64_t outputs = size_of(b, 'N');
    const int64_t hidden_size = outputs / LSTM_GATES;
    if (hidden_size == 0 || outputs % LSTM_GATES != 0 || size_of(b, 'C') < hidden_size)
        return ferry_fail(err, FERRY_E_INVALID,
                          "N is %" PRId64 " and C is %" PRId64
                          ", but N must be 4 times the hidden size, and C the input size plus the "
                          "hidden size; for a matrix of C rows, set the axes to \"CN\"",
                          outputs, size_of(b, 'C'));
    pad_input_rows(b, axis_of(b, 'C'), size_of(b, 'C') - hidden_size);
    add_spec(b, "C*H*W");
    add_gate_blocks(b, axis_of(b, 'N'), hidden_size);
    add_spec(b, "n c");
    return FERRY_OK;
}

static const named_layout named_layouts[] = {
    {"ND", NULL, NULL, 0, ROW_MAJOR, NULL},
    {"DefaultFormat", NULL, NULL, 0, ROW_MAJOR, NULL},
    {"NCHW", "NCHW", "N C H W", 0, ROW_MAJOR, NULL},
    {"NCDHW", "NCDHW", "N C D H W", 0, ROW_MAJOR, NULL},
    {"NHWC", "NCHW", "N H W C", 0, 0, NULL},
    {"HWCN", "NCHW", "H W C N", 0, 0, NULL},
    {"NDHWC", "NCDHW", "N D H W C", 0, 0, NULL},
    {"NC1HWC0", "NCHW", "N C H W c", C0, 0, NULL},
    {"NC1HWC0_C04", "NCHW", "N C H W c", 4, 0, NULL},
    {"NDC1HWC0", "NCDHW", "N D C H W c", C0, 0, NULL},
    {"FRACTAL_Z", "NCHW", "C*H*W N n c", C0, TAKES_GROUPS, build_grouped_fractal_z},
    {"FRACTAL_Z_3D", "NCDHW", "D*C*H*W N n c", C0, 0, NULL},
    {"FRACTAL_Z_C04", "NCHW", "H N n h*C*c", 4, 0, build_fractal_z_c04},
    {"FRACTAL_NZ", NULL, NULL, C0, 0, build_fractal_nz},
    {"C1HWNCoC0", "NCHW", "C H W N c", C0, 0, build_diagonal_tiles},
    {"NCHW4", "NCHW", "N C H W c", 4, PADS_WITH_ZERO_POINT | TAKES_GROUPS, build_grouped_nchw4},
    {"NCHW8", "NCHW", "N C H W c", 8, PADS_WITH_ZERO_POINT, NULL},
    {"NCHW88", "NCHW", "N C H W c", 8, PADS_WITH_ZERO_POINT, NULL},
    {"NCHW32", "NCHW", "N C H W c", 32, PADS_WITH_ZERO_POINT, NULL},
    {"NCHW64", "NCHW", "N C H W c", 64, PADS_WITH_ZERO_POINT, NULL},
    {"CHWN4", "NCHW", "C H W N c", 4, PADS_WITH_ZERO_POINT, NULL},
    {"NHWCD4", "NCHW", "N H C W c", 4, 0, NULL},
    {"NHWCD4I", "NCHW", "N*H C*W*c", 4, IS_IMAGE, build_nhwcd4_image},
    {"IMAGE2D", NULL, NULL, 0, IS_IMAGE, build_image},
    {"LOWBIT", NULL, NULL, 0, 0, build_low_bit},
    {"HWC8", "NCHW", "N H W C*c", 8, 0, NULL},
    {"FRACTAL_ZN_RNN", NULL, NULL, C0, TAKES_RNN_SIZES, build_rnn_weights},
    {"FRACTAL_ZN_LSTM", "NCHW", "C*H*W N n c", TILE, TAKES_AXES_IN_ANY_ORDER, build_lstm_weights},
    {"ND_RNN_BIAS", NULL, NULL, C0, TAKES_RNN_SIZES, build_rnn_bias},
};

const char *ferry_layout_name(size_t index)
{
    return index < FERRY_COUNT_OF(named_layouts) ? named_layouts[index].name : NULL;
}

static ferry_status find(const char *name, const named_layout **found, ferry_error *err)
{
    for (*found = named_layouts; *found < named_layouts + FERRY_COUNT_OF(named_layouts); ++*found) {
        if (strcasecmp(name, (*found)->name) == 0)
            return FERRY_OK;
    }
    char known[FERRY_COUNT_OF(named_layouts) * sizeof(", FRACTAL_ZN_LSTM")];
    for (size_t i = 0, used = 0; i < FERRY_COUNT_OF(named_layouts); i++)
        used += (size_t)snprintf(known + used, sizeof(known) - used, "%s%s", i > 0 ? ", " : "",
                                 named_layouts[i].name);
    return ferry_fail(err, FERRY_E_INVALID, "\"%.100s\" is not a layout: use one of %s", name,
                      known);
}

ferry_status ferry_named_layout_describe(const char *name, const char **axes, bool *is_row_major,
                                         ferry_error *err)
{
    const named_layout *found = NULL;
    FERRY_TRY(find(name, &found, err));
    *axes = found->axes;
    *is_row_major = (found->traits & ROW_MAJOR) != 0;
    return FERRY_OK;
}

static ferry_status check_axes(const builder *b, ferry_error *err)
{
    const char *all = b->named->axes;
    const char *given = b->options.axes;
    const size_t rank = (size_t)b->like->rank;
    if (all == NULL)
        return given == NULL
                   ? FERRY_OK
                   : ferry_fail(err, FERRY_E_INVALID, "it has no axis letters: leave axes unset");
    if (given == NULL && rank != strlen(all))
        return ferry_fail(err, FERRY_E_INVALID, "it needs rank %zu (%s), but the rank is %zu%s",
                          strlen(all), all, rank,
                          rank < strlen(all) ? ": set axes to the letters of those it has" : "");
    if (given == NULL)
        return FERRY_OK;

    const bool takes_any_order = (b->named->traits & TAKES_AXES_IN_ANY_ORDER) != 0;
    size_t matched = 0;
    for (const char *letter = all; *letter != '\0'; letter++)
        matched += takes_any_order ? strchr(given, *letter) != NULL : given[matched] == *letter;
    if (given[matched] != '\0' || matched != rank)
        return ferry_fail(err, FERRY_E_INVALID, "the axes \"%.20s\" are not %zu of %s%s", given,
                          rank, all, takes_any_order ? "" : ", in order");
    return FERRY_OK;
}

static ferry_status check_options(const builder *b, ferry_error *err)
{
    const ferry_layout_options *o = &b->options;
    const unsigned traits = b->named->traits;
    if (o->groups < 1 || (o->groups > 1 && (traits & TAKES_GROUPS) == 0))
        return ferry_fail(err, FERRY_E_INVALID,
                          "it cannot have %" PRId64
                          " groups: only FRACTAL_Z and NCHW4 take 1 or more",
                          o->groups);
    if ((o->pitch_alignment_bytes | o->pitch_alignment_pixels | o->pitch_bytes) != 0 &&
        (traits & IS_IMAGE) == 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it has no pitch: only IMAGE2D and NHWCD4I take the pitch options");
    if (o->split_axis != 0 && b->named->build != build_image)
        return ferry_fail(err, FERRY_E_INVALID, "it takes no split_axis: only IMAGE2D does");
    if ((o->input_size | o->hidden_size) != 0 && (traits & TAKES_RNN_SIZES) == 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it takes no input_size or hidden_size: only FRACTAL_ZN_RNN and "
                          "ND_RNN_BIAS do");
    if (o->zero_point != 0 && !ferry_dtype_is_integer(b->like->dtype))
        return ferry_fail(err, FERRY_E_INVALID, "%s has no zero point: only integers do",
                          ferry_dtype_name(b->like->dtype));
    if (o->bits < 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "bits is %d, but it must be 1, 2 or 4, or 0 for the dtype's own",
                          o->bits);
    return check_axes(b, err);
}

static ferry_status build(builder *b, ferry_error *err)
{
    b->options.groups += b->options.groups == 0;
    FERRY_TRY(check_options(b, err));
    b->bits = b->options.bits != 0 ? b->options.bits : ferry_dtype_bits(b->like->dtype);
    const bool is_byte_integer = b->like->dtype == FERRY_U8 || b->like->dtype == FERRY_I8;
    const int c0 = b->bits == 4 ? 64 : is_byte_integer ? 32 : 16;
    b->block = b->named->block == C0 ? c0 : b->named->block;
    b->layout = (ferry_layout){
        .struct_size = sizeof(ferry_layout),
        .rank = b->like->rank,
        .bits = b->options.bits,
        .fill = (b->named->traits & PADS_WITH_ZERO_POINT) != 0 ? b->options.zero_point : 0,
    };
    const bool is_ungrouped = (b->named->traits & TAKES_GROUPS) != 0 && b->options.groups == 1;
    if (b->named->build != NULL && !is_ungrouped)
        FERRY_TRY(b->named->build(b, err));
    else if (b->named->spec != NULL)
        add_spec(b, b->named->spec);
    else
        add_axes(b, b->like->rank);

    ferry_view view = *b->like;
    view.strides = NULL;
    view.layout = &b->layout;
    uint64_t bytes = 0;
    return ferry_layout_bytes(&view, &bytes, err);
}

ferry_status ferry_layout_get(const char *name, const ferry_view *like,
                              const ferry_layout_options *options, ferry_layout *layout,
                              ferry_error *err)
{
    FERRY_REQUIRE(name, err);
    FERRY_REQUIRE(like, err);
    FERRY_REQUIRE(layout, err);
    builder b = {.like = like};
    int64_t elements = 0;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_layout_options, &b.options, options, err));
    FERRY_TRY(ferry_view_count(like, &elements, err));
    FERRY_TRY(find(name, &b.named, err));
    const ferry_status status = build(&b, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "%s", b.named->name);
        return status;
    }
    if (b.layout.gap.size != 0 && layout->struct_size == FERRY_FIRST_SIZE(ferry_layout))
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s needs the field gap, which the caller's ferry_layout lacks: compile "
                          "with the headers of TensorFerry " FERRY_VERSION,
                          b.named->name);
    return FERRY_WRITE_RESULT(ferry_layout, layout, &b.layout, err);
}
