/* Bad copies are refused before anything is written. */
#include <sys/stat.h>

#include "support/buffer.h"

static const int64_t hundred = 100;

/* Puts `bad` behind a good pair, whose destination must stay as it was. */
static ferry_status try_behind_a_good_pair(ferry_view dst, ferry_view src)
{
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 100);
    buffer from = buffer_create(FERRY_PLACE_PAGEABLE, 100);
    const ferry_pair pairs[] = {
        {buffer_view(&to, 0, &hundred), buffer_view(&from, 0, &hundred), "good"},
        {dst, src, "bad"},
    };
    ferry_ticket *ticket = NULL;
    const ferry_status status = ferry_copy_async(pairs, 2, NULL, &ticket, NULL);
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
    bad.dtype = FERRY_I8;
    INVALID(bad, good, "the destination is int8 [100]");
    bad = (ferry_view){.data = b.memory, .shape = (int64_t[]){1L << 40, 1L << 40}, .rank = 2};
    INVALID(good, bad, "source: uint8 [1099511627776, 1099511627776] is too large");
    INVALID(((ferry_view){.shape = &hundred, .rank = 1}), good, "destination: its data is NULL");
    INVALID(((ferry_view){.data = b.memory, .rank = 1}), good, "the shape is NULL");

    bad = buffer_view(&b, UINT64_MAX - 5, &hundred);
    INVALID(bad, good, "outside the address space");
    bad = buffer_view(&b, 0, &hundred);
    const int64_t wild_strides[] = {INT64_MAX, INT64_MIN, -(1L << 56)};
    for (size_t i = 0; i < FERRY_COUNT_OF(wild_strides); i++) {
        bad.strides = &wild_strides[i];
        INVALID(good, bad, "outside the address space");
    }
    ferry_view packed = good;
    bad.dtype = packed.dtype = FERRY_F4_E2M1;
    INVALID(bad, packed, "is packed, and cannot have strides");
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
            {buffer_view(&b, 0, &hundred), buffer_view(&b, 500, &hundred), "a"},
            {buffer_view(&b, 99, &hundred), buffer_view(&b, 700, &hundred), NULL},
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

TEST(strides_that_make_too_many_runs)
{
    const int64_t count = 5 << 20;
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)count);
    const ferry_view src = {.data = &dst, .shape = &count, .strides = (int64_t[]){0}, .rank = 1};
    FAILS(try_behind_a_good_pair(buffer_view(&dst, 0, &count), src), FERRY_E_UNSUPPORTED,
          "5242880 runs of 1 bytes");
    buffer_destroy(&dst);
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
    FAILS(ferry_copy_async(NULL, 0, NULL, NULL, &error), FERRY_E_INVALID, "ticket is NULL");
    FAILS(ferry_copy_bytes(&found, names, SIZE_MAX, NULL, &error), FERRY_E_INVALID, "too large");
    FAILS(ferry_ticket_wait(NULL, FERRY_DONE, 0, &error), FERRY_E_INVALID, "ticket is NULL");
    assert_null(found);
}

SUITE(refusal, CASE(views_that_do_not_match_or_make_sense), CASE(overlaps_in_every_place),
      CASE(files_that_cannot_serve), CASE(a_view_past_its_gpu_allocation),
      CASE(strides_that_make_too_many_runs), CASE(bad_arguments))
