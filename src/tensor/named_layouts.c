#include "tensor/named_layouts.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/numbers.h"
#include "base/options.h"
#include "tensor/dtype.h"
#include "tensor/layout.h"
#include "tensor/view.h"

enum {
    C0 = -1, /* as a channel block: by the element's width */
    TILE = 16,
    PIXEL = 4,
};

enum {
    ROW_MAJOR = 1 << 0,
    PADS_WITH_ZERO_POINT = 1 << 1,
    TAKES_GROUPS = 1 << 2,
    IS_IMAGE = 1 << 3,
};

typedef struct builder builder;

/*
 * A spec lists levels by the letters of their axes. Where an axis also has a small letter, that
 * is the place in a block, and the capital the block: `block` long for C, 16 for N, and 4 for H and
 * W together. A star joins two levels.
 */
typedef struct format {
    const char *name;
    const char *axes;
    const char *spec;
    int block;
    unsigned traits;
    ferry_status (*build)(builder *b, ferry_error *err); /* NULL to follow the spec */
} format;

struct builder {
    const format *format;
    const ferry_view *like;
    ferry_layout_options options;
    int bits;
    int64_t block;
    ferry_layout layout;
};

/* An axis that the shape lacks is one of the spare ones. */
static int axis_of(const builder *b, int letter)
{
    const char *given = b->options.axes != NULL ? b->options.axes : b->format->axes;
    const char *found = strchr(given, letter);
    if (found != NULL)
        return (int)(found - given);
    return b->like->rank + (int)(strchr(b->format->axes, letter) - b->format->axes);
}

static int64_t size_of(const builder *b, int letter)
{
    return ferry_merged_size(b->like, 0, axis_of(b, letter));
}

/* One too many is counted but not kept, for the check of the result to refuse. */
static void add_level(builder *b, int axis, int64_t step, bool joins)
{
    if (b->layout.level_count++ < FERRY_MAX_LEVELS)
        b->layout.levels[b->layout.level_count - 1] = (ferry_level){axis, joins, step, 0};
}

static void add_axes(builder *b, int count)
{
    for (int axis = 0; axis < count; axis++)
        add_level(b, axis, 1, false);
}

static void follow(builder *b, const char *spec)
{
    for (const char *at = spec; *at != '\0'; at++) {
        if (!isalpha(*at))
            continue;
        const int64_t block = *at == 'C' ? b->block : *at == 'N' ? TILE : PIXEL;
        const bool is_block = isupper(*at) && strchr(b->format->spec, tolower(*at)) != NULL;
        add_level(b, axis_of(b, toupper(*at)), is_block ? block : 1, at > spec && at[-1] == '*');
    }
}

static ferry_status build_plain(builder *b, ferry_error *err)
{
    (void)err;
    add_axes(b, b->like->rank);
    return FERRY_OK;
}

static ferry_status build_low_bit(builder *b, ferry_error *err)
{
    if (b->bits >= 8 || b->like->rank == 0)
        return ferry_fail(err, FERRY_E_INVALID, "it needs 1, 2 or 4 bits, and a rank of 1 or more");
    add_axes(b, b->like->rank);
    b->layout.levels[b->like->rank - 1].multiple = 8 / b->bits;
    return FERRY_OK;
}

static ferry_status build_fractal_nz(builder *b, ferry_error *err)
{
    const int rank = b->like->rank;
    if (rank == 0)
        return ferry_fail(err, FERRY_E_INVALID, "it needs a rank of 1 or more");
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
                          "%c is %" PRId64 ", which does not divide into %" PRId64 " groups",
                          letter, size, b->options.groups);
    *group_size = size > 0 ? size / b->options.groups : 1;
    return FERRY_OK;
}

/* As many groups share a filter, along its diagonal, as it takes to fill whole tiles. */
static ferry_status build_fractal_z(builder *b, ferry_error *err)
{
    if (b->options.groups == 1) {
        follow(b, b->format->spec);
        return FERRY_OK;
    }
    int64_t outputs = 0;
    FERRY_TRY(divide_into_groups(b, 'N', &outputs, err));
    const int64_t for_inputs = b->block / ferry_gcd(size_of(b, 'C'), b->block);
    const int64_t for_outputs = TILE / ferry_gcd(outputs, TILE);
    const int64_t sharing = ferry_least(
        b->options.groups, for_inputs / ferry_gcd(for_inputs, for_outputs) * for_outputs);
    b->layout.diagonal = (ferry_diagonal){axis_of(b, 'N'), axis_of(b, 'C'), outputs, sharing};
    add_level(b, axis_of(b, 'N'), sharing * outputs, false);
    follow(b, b->format->spec);
    b->layout.levels[1].joins = true;
    return FERRY_OK;
}

static ferry_status build_fractal_z_c04(builder *b, ferry_error *err)
{
    if (size_of(b, 'C') > b->block || b->bits <= 8)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it takes at most 4 channels, of a dtype wider than 8 bits");
    const bool has_rows = axis_of(b, 'H') < b->like->rank;
    if (has_rows && axis_of(b, 'W') < b->like->rank)
        b->layout.merged_axes = UINT32_C(1) << axis_of(b, 'W');
    follow(b, b->format->spec);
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
    follow(b, b->format->spec);
    add_level(b, spare, 1, false);
    b->layout.diagonal = (ferry_diagonal){axis_of(b, 'C'), spare, 1, b->block};
    return FERRY_OK;
}

static ferry_status build_nchw4(builder *b, ferry_error *err)
{
    if (b->options.groups == 1) {
        follow(b, b->format->spec);
        return FERRY_OK;
    }
    int64_t channels = 0;
    FERRY_TRY(divide_into_groups(b, 'C', &channels, err));
    follow(b, "N");
    add_level(b, axis_of(b, 'C'), channels, false);
    follow(b, "*C H W c");
    b->layout.fill = 0;
    return FERRY_OK;
}

static ferry_status set_pitch(builder *b, ferry_level *first, int64_t row, ferry_error *err)
{
    const ferry_layout_options *o = &b->options;
    if (b->bits < 8)
        return ferry_fail(err, FERRY_E_INVALID, "it cannot hold packed elements");
    if ((o->pitch_alignment_bytes & (o->pitch_alignment_bytes - 1)) != 0 ||
        (o->pitch_alignment_pixels & (o->pitch_alignment_pixels - 1)) != 0)
        return ferry_fail(err, FERRY_E_INVALID, "the pitch's alignment must be a power of two");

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
        return ferry_fail(err, FERRY_E_INVALID, "cannot split a shape of rank %d at axis %d", rank,
                          split);
    if (b->like->shape[rank - 1] % PIXEL != 0)
        return ferry_fail(err, FERRY_E_INVALID, "the last axis is %" PRId64 ", not a multiple of 4",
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
    follow(b, b->format->spec);
    const int64_t row = ferry_divide_up(size_of(b, 'C'), PIXEL) * size_of(b, 'W') * PIXEL;
    return set_pitch(b, &b->layout.levels[2], row, err);
}

static const format formats[] = {
    {"ND", NULL, NULL, 0, ROW_MAJOR, build_plain},
    {"DefaultFormat", NULL, NULL, 0, ROW_MAJOR, build_plain},
    {"NCHW", "NCHW", "N C H W", 0, ROW_MAJOR, NULL},
    {"NCDHW", "NCDHW", "N C D H W", 0, ROW_MAJOR, NULL},
    {"NHWC", "NCHW", "N H W C", 0, 0, NULL},
    {"HWCN", "NCHW", "H W C N", 0, 0, NULL},
    {"NDHWC", "NCDHW", "N D H W C", 0, 0, NULL},
    {"NC1HWC0", "NCHW", "N C H W c", C0, 0, NULL},
    {"NC1HWC0_C04", "NCHW", "N C H W c", 4, 0, NULL},
    {"NDC1HWC0", "NCDHW", "N D C H W c", C0, 0, NULL},
    {"FRACTAL_Z", "NCHW", "C*H*W N n c", C0, TAKES_GROUPS, build_fractal_z},
    {"FRACTAL_Z_3D", "NCDHW", "D*C*H*W N n c", C0, 0, NULL},
    {"FRACTAL_Z_C04", "NCHW", "H N n h*C*c", 4, 0, build_fractal_z_c04},
    {"FRACTAL_NZ", NULL, NULL, C0, 0, build_fractal_nz},
    {"C1HWNCoC0", "NCHW", "C H W N c", C0, 0, build_diagonal_tiles},
    {"NCHW4", "NCHW", "N C H W c", 4, PADS_WITH_ZERO_POINT | TAKES_GROUPS, build_nchw4},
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
};

const char *ferry_layout_name(size_t index)
{
    return index < FERRY_COUNT_OF(formats) ? formats[index].name : NULL;
}

static ferry_status find(const char *name, const format **found, ferry_error *err)
{
    for (*found = formats; *found < formats + FERRY_COUNT_OF(formats); ++*found) {
        if (strcasecmp(name, (*found)->name) == 0)
            return FERRY_OK;
    }
    char known[FERRY_COUNT_OF(formats) * sizeof(", FRACTAL_Z_C04")];
    for (size_t i = 0, used = 0; i < FERRY_COUNT_OF(formats); i++)
        used += (size_t)snprintf(known + used, sizeof(known) - used, "%s%s", i > 0 ? ", " : "",
                                 formats[i].name);
    return ferry_fail(err, FERRY_E_INVALID, "\"%.100s\" is not a layout: use one of %s", name,
                      known);
}

ferry_status ferry_format_describe(const char *name, ferry_format_facts *facts, ferry_error *err)
{
    const format *found = NULL;
    FERRY_TRY(find(name, &found, err));
    *facts = (ferry_format_facts){found->axes, (found->traits & ROW_MAJOR) != 0};
    return FERRY_OK;
}

static ferry_status check_axes(const builder *b, ferry_error *err)
{
    const char *all = b->format->axes;
    const char *given = b->options.axes;
    const size_t rank = (size_t)b->like->rank;
    if (all == NULL)
        return given == NULL ? FERRY_OK
                             : ferry_fail(err, FERRY_E_INVALID, "it has no axis letters");
    if (given == NULL && rank != strlen(all))
        return ferry_fail(err, FERRY_E_INVALID, "it needs rank %zu (%s), but the rank is %zu",
                          strlen(all), all, rank);
    if (given == NULL)
        return FERRY_OK;

    size_t matched = 0;
    for (const char *letter = all; *letter != '\0'; letter++)
        matched += given[matched] == *letter;
    if (given[matched] != '\0' || matched != rank)
        return ferry_fail(err, FERRY_E_INVALID, "the axes \"%.20s\" are not %zu of %s, in order",
                          given, rank, all);
    return FERRY_OK;
}

static ferry_status check_options(const builder *b, ferry_error *err)
{
    const ferry_layout_options *o = &b->options;
    const unsigned traits = b->format->traits;
    if (o->groups < 1 || (o->groups > 1 && (traits & TAKES_GROUPS) == 0))
        return ferry_fail(err, FERRY_E_INVALID, "it cannot have %" PRId64 " groups", o->groups);
    if ((o->pitch_alignment_bytes | o->pitch_alignment_pixels | o->pitch_bytes) != 0 &&
        (traits & IS_IMAGE) == 0)
        return ferry_fail(err, FERRY_E_INVALID, "it has no pitch");
    if (o->split_axis != 0 && b->format->build != build_image)
        return ferry_fail(err, FERRY_E_INVALID, "it takes no split_axis");
    if (o->zero_point != 0 && !ferry_dtype_is_integer(b->like->dtype))
        return ferry_fail(err, FERRY_E_INVALID, "%s has no zero point",
                          ferry_dtype_name(b->like->dtype));
    if (o->bits < 0)
        return ferry_fail(err, FERRY_E_INVALID, "it cannot have %d bits", o->bits);
    return check_axes(b, err);
}

static ferry_status build(builder *b, ferry_error *err)
{
    b->options.groups += b->options.groups == 0;
    FERRY_TRY(check_options(b, err));
    b->bits = b->options.bits != 0 ? b->options.bits : ferry_dtype_bits(b->like->dtype);
    const bool is_byte_integer = b->like->dtype == FERRY_U8 || b->like->dtype == FERRY_I8;
    const int c0 = b->bits == 4 ? 64 : is_byte_integer ? 32 : 16;
    b->block = b->format->block == C0 ? c0 : b->format->block;
    b->layout = (ferry_layout){
        .struct_size = sizeof(ferry_layout),
        .rank = b->like->rank,
        .bits = b->options.bits,
        .fill = (b->format->traits & PADS_WITH_ZERO_POINT) != 0 ? b->options.zero_point : 0,
    };
    if (b->format->build != NULL)
        FERRY_TRY(b->format->build(b, err));
    else
        follow(b, b->format->spec);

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
    FERRY_TRY(find(name, &b.format, err));
    const ferry_status status = build(&b, err);
    if (status != FERRY_OK) {
        ferry_error_prefix(err, "%s", b.format->name);
        return status;
    }
    return FERRY_WRITE_RESULT(ferry_layout, layout, &b.layout, err);
}
