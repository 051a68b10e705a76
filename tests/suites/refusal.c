/* Bad copies are refused before anything is written. */
#include <sys/stat.h>

#include "support/sample.h"

static const int64_t hundred = 100;

/* Puts `bad` behind a good pair, whose destination must stay as it was. */
static ferry_status try_behind_a_good_pair(ferry_view dst, ferry_view src)
{
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 100);
    buffer from = buffer_create(FERRY_PLACE_PAGEABLE, 100);
    const ferry_pair pairs[] = {
        {buffer_view(&to, 0, &hundred), buffer_view(&from, 0, &hundred), "good", NULL},
        {dst, src, "bad", NULL},
    };
    ferry_ticket *ticket = NULL;
    const ferry_status status = ferry_copy_many_async(pairs, 2, NULL, &ticket, NULL);
    assert_null(ticket);
    assert_int_equal(ferry_copy_many(pairs, 2, NULL, &error), status);
    assert_non_null(strstr(error.message, "tensor \"bad\""));
    buffer_destroy(&to);
    buffer_destroy(&from);
    return status;
}

#define INVALID(dst, src, words)                                                                   \
    FAILS(try_behind_a_good_pair((dst), (src)), FERRY_E_INVALID, (words))

TEST(views_that_do_not_match_or_make_sense)
{
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 1000);
    const ferry_view good = buffer_view(&b, 500, &hundred);
    ferry_view bad = buffer_view(&b, 0, (int64_t[]){99});
    INVALID(bad, good, "the destination is uint8 [99] but the source is uint8 [100]");
    bad = buffer_view(&b, 0, &hundred);
    bad.dtype = FERRY_F8_E8M0;
    FAILS(try_behind_a_good_pair(bad, good), FERRY_E_UNSUPPORTED,
          "cannot cast uint8 to float8_e8m0fnu: float8_e8m0fnu only moves unchanged");
    bad = (ferry_view){.data = b.memory, .shape = (int64_t[]){1L << 40, 1L << 40}, .rank = 2};
    INVALID(good, bad, "source: uint8 [1099511627776, 1099511627776] is too large");
    INVALID(((ferry_view){.shape = &hundred, .rank = 1}), good, "destination: its data is NULL");
    INVALID(((ferry_view){.data = b.memory, .rank = 1}), good, "the shape is NULL");

    bad = buffer_view(&b, UINT64_MAX - 5, &hundred);
    INVALID(bad, good, "outside the address space");
    bad = buffer_view(&b, 0, &hundred);
    const int64_t wild_strides[] = {INT64_MAX, INT64_MIN, -(1L << 56), 1L << 55};
    for (size_t i = 0; i < FERRY_COUNT_OF(wild_strides); i++) {
        bad.strides = &wild_strides[i];
        INVALID(good, bad, "outside the address space");
    }
    ferry_view packed = good;
    bad.dtype = packed.dtype = FERRY_F4_E2M1;
    INVALID(bad, packed, "is packed: with strides");
    buffer_destroy(&b);
}

TEST(overlaps_in_every_place)
{
    for (int place = 0; place < PLACES; place++) {
        buffer b = buffer_create((ferry_place)place, 1000);
        INVALID(buffer_view(&b, 99, &hundred), buffer_view(&b, 0, &hundred),
                "the destination overlaps the source");
        ferry_view broadcast = buffer_view(&b, 500, &hundred);
        broadcast.strides = (int64_t[]){0};
        INVALID(broadcast, buffer_view(&b, 0, &hundred), "the destination overlaps itself");

        ferry_pair pairs[] = {
            {buffer_view(&b, 0, &hundred), buffer_view(&b, 500, &hundred), "a", NULL},
            {buffer_view(&b, 99, &hundred), buffer_view(&b, 700, &hundred), NULL, NULL},
        };
        FAILS(ferry_copy_many(pairs, 2, NULL, &error), FERRY_E_INVALID,
              "tensor 1: the destination overlaps the destination of tensor \"a\"");
        pairs[1].dst.offset = 599;
        FAILS(ferry_copy_many(pairs, 2, NULL, &error), FERRY_E_INVALID,
              "overlaps the source of tensor \"a\"");
        buffer_destroy(&b);
    }
}

TEST(files_that_cannot_serve)
{
    buffer b = buffer_create(FERRY_PLACE_FILE, 1000);
    unsigned char memory[100];
    const ferry_view host = {.data = memory, .shape = &hundred, .rank = 1};
    INVALID(host, buffer_view(&b, 901, &hundred), "which has only 1000");

    ferry_view second_handle = buffer_view(&b, 50, &hundred);
    OK(ferry_file_open(ferry_file_path(b.file), NULL, &second_handle.file, &error));
    INVALID(second_handle, host, "was not opened for writing");
    INVALID(buffer_view(&b, 0, &hundred), second_handle, "overlaps the source");
    second_handle.data = memory;
    INVALID(host, second_handle, "both data and a file");
    ferry_file_close(second_handle.file);
    buffer_destroy(&b);

    ferry_file *file = NULL;
    mkfifo("pipe", 0600);
    FAILS(ferry_file_open("pipe", NULL, &file, &error), FERRY_E_IO, "pipe is not a regular file");
    FAILS(ferry_file_open(".", NULL, &file, &error), FERRY_E_IO, "is a folder");
    FAILS(ferry_file_open("absent", NULL, &file, &error), FERRY_E_NOT_FOUND, "cannot open absent");
}

TEST(a_view_past_its_gpu_allocation)
{
    skip_unless(rig->is_gpu);
    buffer b = buffer_create(FERRY_PLACE_DEVICE, 1000);
    unsigned char memory[100];
    INVALID(buffer_view(&b, 904, &hundred),
            ((ferry_view){.data = memory, .shape = &hundred, .rank = 1}),
            "it runs 4 bytes past the end of its allocation on cuda:0");
    buffer_destroy(&b);
}

TEST(layouts_that_make_no_sense)
{
    const dimensions shape = {4, {2, 3, 2, 2}};
    const ferry_layout good = named_layout("NCHW4", FERRY_U8, &shape, NULL);
    sample *dst = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_U8, &shape, &good);
    sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &shape, NULL);
    ferry_layout *layout = &dst->layout;
#define REFUSE(change, words) (*layout = good, (change), INVALID(dst->view, src->view, (words)))
    REFUSE(layout->rank = 5, "destination: the layout is for rank 5, but the rank is 4");
    REFUSE(layout->struct_size = 0, "struct_size is 0");
    REFUSE(layout->level_count = 33, "33 levels");
    REFUSE(layout->level_count = 4, "levels for axis 1 do not end in a step of 1");
    REFUSE(layout->levels[0].axis = 4, "levels for axis 0");
    REFUSE(layout->levels[2].axis = 12, "is for axis 12");
    REFUSE(layout->levels[1].step = -4, "negative step");
    REFUSE(layout->levels[1].step = INT64_MAX, "too large in its layout");
    REFUSE(layout->levels[3].multiple = INT64_MAX, "too large in its layout");
    REFUSE(layout->levels[0].joins = true, "is the first");
    REFUSE(layout->merged_axes = 8, "is for axis 3, which is merged");
    REFUSE(layout->merged_axes = 16, "past its rank");
    REFUSE(layout->diagonal = ((ferry_diagonal){1, 0, 1, 2}), "two axes in order");
    REFUSE(layout->diagonal = ((ferry_diagonal){0, 5, 1, 2}), "levels for axis 5");
    REFUSE(layout->gap.at = 1, "the layout's gap has size 0");
    REFUSE(layout->gap = ((ferry_gap){4, 0, 1}), "the layout's gap is in axis 4");
    REFUSE(layout->gap = ((ferry_gap){-1, 0, 1}), "the layout's gap is in axis -1");
    REFUSE(layout->gap = ((ferry_gap){0, 1000, 1}), "the layout's gap is at index 1000");
    REFUSE(layout->gap = ((ferry_gap){0, 0, INT64_MAX}), "too large in its layout");
    REFUSE(layout->fill = -1, "the fill -1 does not fit");
    if (rig->is_gpu)
        REFUSE(layout->levels[1].step = 64, "past the end of its allocation");
    REFUSE(dst->view.strides = dst->strides, "both strides and a layout");
    sample_destroy(dst);

    ferry_layout packed = good;
    packed.bits = 4;
    dst = sample_with_layout(FERRY_PLACE_FILE, FERRY_U8, &shape, &packed);
    FAILS(try_behind_a_good_pair(dst->view, src->view), FERRY_E_UNSUPPORTED,
          "cannot be packed into a file");
    sample_destroy(dst);
    sample_destroy(src);
}

TEST(scalings_that_make_no_sense)
{
    const dimensions shape = {2, {4, 3}};
    sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_F64, &shape, NULL);
    sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F64, &shape, NULL);
    const double values[4] = {0};
    ferry_scaling scaling = {sizeof(scaling), values, 3, values, 4, .channel_axis = 1};
    ferry_pair pair = {dst->view, src->view, NULL, &scaling};
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID,
          "bias has 4 values, but axis 1 has 3 channels");
    scaling.channel_axis = 2;
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID,
          "channel_axis is 2 but the rank is 2");
    scaling.block_offsets = (int64_t[]){0, 2};
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "needs a block_shape");
    scaling.block_shape = (int64_t[]){2, 2};
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "both a channel_axis and");
    scaling.channel_axis = 0;
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "offset 2 is not inside one");
    scaling.block_offsets = NULL;
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID,
          "scale has 3 values, but there are 4 blocks");
    scaling = (ferry_scaling){sizeof(scaling), .scale_count = 1};
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_INVALID, "scale is NULL");
    scaling.scale = values;
    pair.dst.dtype = pair.src.dtype = FERRY_C64;
    FAILS(ferry_copy_many(&pair, 1, NULL, &error), FERRY_E_UNSUPPORTED, "cannot scale complex64");
    sample_destroy(dst);
    sample_destroy(src);
}

TEST(conversions_that_overlap)
{
    const dimensions shape = {4, {2, 3, 20, 20}};
    const ferry_layout layout = named_layout("NCHW4", FERRY_I32, &shape, NULL);
    sample *s = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_I32, &shape, &layout);
    OK(ferry_copy(&s->view, &s->view, NULL, &error));
    ferry_view dense = s->view;
    dense.layout = NULL;
    INVALID(s->view, dense, "the destination overlaps the source");
    ferry_view cast = dense;
    cast.dtype = FERRY_F32;
    INVALID(cast, dense, "the destination overlaps the source");
    cast.strides = (int64_t[]){4800, 1600, 78, 4};
    INVALID(cast, s->view, "the destination overlaps itself");

    const ferry_view rows = {s->b.memory, .shape = (int64_t[]){2, 16}, .rank = 2};
    ferry_view first_row_twice = rows;
    first_row_twice.strides = (int64_t[]){0, 1};
    INVALID(first_row_twice, rows, "the destination overlaps itself");
    sample_destroy(s);
}

TEST(bad_arguments)
{
    ferry_device *found = NULL;
    const char *names[] = {"gpu", "cuda:", "cuda:-1", "cuda:0x", "CPU", ""};
    for (size_t i = 0; i < FERRY_COUNT_OF(names); i++)
        FAILS(ferry_device_get(names[i], &found, &error), FERRY_E_INVALID,
              "use cpu, cuda or cuda:N");
    FAILS(ferry_device_get("cuda:99999999999999999999", &found, &error), FERRY_E_UNAVAILABLE, "");
    FAILS(ferry_copy_many(NULL, 1, NULL, &error), FERRY_E_INVALID, "pairs is NULL");
    FAILS(ferry_copy(NULL, NULL, NULL, &error), FERRY_E_INVALID, "dst is NULL");
    FAILS(ferry_copy_many_async(NULL, 0, NULL, NULL, &error), FERRY_E_INVALID, "ticket is NULL");
    FAILS(ferry_copy_bytes(&found, names, SIZE_MAX, NULL, &error), FERRY_E_INVALID, "too large");
    FAILS(ferry_ticket_wait(NULL, FERRY_DONE, 0, &error), FERRY_E_INVALID, "ticket is NULL");
    assert_null(found);
}

SUITE(refusal, CASE(views_that_do_not_match_or_make_sense), CASE(overlaps_in_every_place),
      CASE(files_that_cannot_serve), CASE(a_view_past_its_gpu_allocation),
      CASE(layouts_that_make_no_sense), CASE(scalings_that_make_no_sense),
      CASE(conversions_that_overlap), CASE(bad_arguments))
