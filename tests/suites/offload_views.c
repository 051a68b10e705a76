/* Offloading from, and restoring into, tensors that pass through a window. And cancelling. */
#include <sched.h>

#include "support/buffer.h"
#include "support/disk.h"
#include "support/schedule.h"

enum {
    RANK = 3
};

typedef struct strided {
    buffer b;
    int64_t strides[RANK];
    ferry_view view;
} strided;

/* Random bytes, seen with the axes in a random order, with gaps, and with some axes reversed. */
static void scatter(strided *s, ferry_place place, ferry_dtype dtype, const int64_t *shape)
{
    int64_t span = ferry_dtype_bits(dtype) / 8;
    int64_t offset = (int64_t)random_below(2);
    const int fastest = (int)random_below(RANK);
    for (int i = 0; i < RANK; i++) {
        const int axis = (fastest + RANK - i) % RANK;
        const bool is_reversed = random_below(4) == 0;
        s->strides[axis] = is_reversed ? -span : span;
        offset += is_reversed ? span * (shape[axis] - 1) : 0;
        span *= shape[axis] + (int64_t)random_below(2);
    }
    s->b = buffer_create(place, (size_t)span + 1);
    s->view = buffer_view(&s->b, (size_t)offset, shape);
    s->view.rank = RANK;
    s->view.strides = s->strides;
    s->view.dtype = dtype;
}

static unsigned char *model_element(const strided *s, int64_t index)
{
    int64_t offset = (int64_t)s->view.offset;
    for (int axis = RANK; axis-- > 0; index /= s->view.shape[axis])
        offset += index % s->view.shape[axis] * s->strides[axis];
    return s->b.model + offset;
}

static void copy_model(strided *to, const strided *from)
{
    const int64_t *shape = to->view.shape;
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; i++)
        memcpy(model_element(to, i), model_element(from, i),
               (size_t)ferry_dtype_bits(to->view.dtype) / 8);
}

static ferry_stash *offload(const ferry_view *view)
{
    const ferry_offload_options options = {sizeof(options), .pin_for = device};
    ferry_stash *stash = NULL;
    OK(ferry_offload(&(ferry_entry){.name = "w", .view = *view}, 1, &options, &stash, &error));
    return stash;
}

static void check_round_trip(ferry_place from_place, ferry_place to_place, ferry_dtype dtype,
                             const int64_t *shape)
{
    strided from;
    strided to;
    scatter(&from, from_place, dtype, shape);
    scatter(&to, to_place, dtype, shape);
    copy_model(&to, &from);
    ferry_stash *stash = offload(&from.view);
    const ferry_restore_options options = {sizeof(options),
                                           .stream = random_below(2) ? NULL : FERRY_STREAM_NONE};
    ferry_ticket *ticket = NULL;
    if (random_below(2) == 0) {
        OK(ferry_restore(stash, &to.view, 1, &options, &error));
    } else {
        OK(ferry_restore_async(stash, &to.view, 1, &options, &ticket, &error));
        finish(ticket);
    }
    ferry_stash_release(stash);
    buffer_destroy(&to.b);
    buffer_destroy(&from.b);
}

TEST(any_strides_go_both_ways)
{
    static const ferry_dtype dtypes[] = {FERRY_BF16, FERRY_F32, FERRY_U8, FERRY_I64};
    for (int round = 0; round < 40; round++) {
        const int64_t shape[RANK] = {1 + (int64_t)random_below(9), 1 + (int64_t)random_below(20),
                                     1 + (int64_t)random_below(70)};
        check_round_trip((ferry_place)random_below(PLACES), (ferry_place)random_below(PLACES),
                         dtypes[random_below(FERRY_COUNT_OF(dtypes))], shape);
    }
}

/* A window then starts and ends in the middle of a row. */
TEST(a_tensor_may_be_larger_than_the_window)
{
    skip_unless(rig->is_gpu && !UNDER_SANITIZER);
    check_round_trip(FERRY_PLACE_DEVICE, FERRY_PLACE_DEVICE, FERRY_I64, (int64_t[]){3, 1201, 1213});
}

TEST(rows_of_packed_elements_may_have_gaps)
{
    const int64_t shape[] = {3, 8};
    const int64_t row = 4;
    buffer from = buffer_create(FERRY_PLACE_DEVICE, 30);
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 30);
    for (size_t i = 0; i < 3; i++)
        buffer_pair(&to, 7 * i, &from, 9 * i, &row);
    ferry_view view = {from.memory, .shape = shape, .strides = (int64_t[]){9, 0}, .rank = 2,
                       .dtype = FERRY_F4_E2M1};
    ferry_stash *stash = offload(&view);
    view.data = to.memory;
    view.strides = (int64_t[]){7, 0};
    OK(ferry_restore(stash, &view, 1, NULL, &error));
    ferry_stash_release(stash);
    buffer_destroy(&to);
    buffer_destroy(&from);
}

TEST(a_restore_casts_only_when_asked)
{
    const int64_t count = 3;
    int16_t values[] = {-2, 0, 300};
    buffer to = buffer_create(FERRY_PLACE_DEVICE, 3 * sizeof(float));
    ferry_stash *stash =
        offload(&(ferry_view){values, .shape = &count, .rank = 1, .dtype = FERRY_I16});
    const ferry_view view = {to.memory, .shape = &count, .rank = 1, .dtype = FERRY_F32};
    FAILS(ferry_restore(stash, &view, 1, NULL, &error), FERRY_E_INVALID, "but its destination is");
    const ferry_restore_options options = {sizeof(options), .flags = FERRY_RESTORE_CAST};
    OK(ferry_restore(stash, &view, 1, &options, &error));
    memcpy(to.model, (float[]){-2, 0, 300}, to.bytes);
    ferry_stash_release(stash);
    buffer_destroy(&to);
}

TEST(destinations_may_interleave_but_not_overlap)
{
    const int64_t count = 4;
    char values[] = "abcd";
    char mixed[] = "........";
    const ferry_entry entry = {.view = {values, .shape = &count, .rank = 1}};
    ferry_stash *stash = NULL;
    OK(ferry_offload((ferry_entry[]){entry, entry}, 2, NULL, &stash, &error));
    ferry_view views[] = {{mixed, .shape = &count, .strides = (int64_t[]){2}, .rank = 1},
                          {mixed + 1, .shape = &count, .strides = (int64_t[]){2}, .rank = 1}};
    OK(ferry_restore(stash, views, 2, NULL, &error));
    assert_string_equal(mixed, "aabbccdd");
    views[1].strides = NULL;
    FAILS(ferry_restore(stash, views, 2, NULL, &error), FERRY_E_INVALID, "overlaps");
    views[0].strides = (int64_t[]){0};
    FAILS(ferry_restore(stash, views, 1, NULL, &error), FERRY_E_INVALID, "overlaps itself");
    ferry_stash_release(stash);
}

TEST(a_strided_restore_is_work_on_the_stream)
{
    skip_unless(rig->is_gpu);
    const int64_t shape[RANK] = {5, 300, 400};
    strided from;
    strided to;
    scatter(&from, FERRY_PLACE_PAGEABLE, FERRY_BF16, shape);
    scatter(&to, FERRY_PLACE_DEVICE, FERRY_BF16, shape);
    buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, to.b.bytes);
    ferry_stash *stash = offload(&from.view);
    const ferry_restore_options options = {sizeof(options), .stream = rig->stream_create()};
    OK(ferry_restore(stash, &to.view, 1, &options,
                     &error)); /* the first use may wait for the GPU */

    ferry_ticket *ticket = NULL;
    rig->stall(options.stream);
    rig->queue_fill(options.stream, to.b.memory, 0, to.b.bytes);
    memset(to.b.model, 0, to.b.bytes);
    copy_model(&to, &from);
    OK(ferry_restore_async(stash, &to.view, 1, &options, &ticket, &error));
    ferry_stash_release(stash);
    queue_snapshot(options.stream, &snapshot, &to.b);
    expect_pending(ticket);
    rig->resume();
    finish(ticket);
    rig->stream_sync(options.stream);
    rig->stream_destroy(options.stream);
    buffer_destroy(&snapshot);
    buffer_destroy(&to.b);
    buffer_destroy(&from.b);
}

TEST(an_offload_or_a_restore_that_waits_can_be_cancelled)
{
    skip_unless(rig->is_gpu);
    const int64_t bytes = MIB;
    buffer on_device = buffer_create(FERRY_PLACE_DEVICE, MIB);
    buffer on_host = buffer_create(FERRY_PLACE_PINNED, MIB);
    const ferry_entry entry = {.view = buffer_view(&on_device, 0, &bytes)};
    const ferry_view destination = buffer_view(&on_host, 0, &bytes);
    ferry_stash *whole = offload(&entry.view);
    ferry_stream stream = rig->stream_create();
    const ferry_offload_options out = {sizeof(out), .stream = stream};
    const ferry_restore_options back = {sizeof(back), .stream = stream};

    ferry_stash *abandoned = NULL;
    ferry_ticket *tickets[2];
    rig->stall(stream);
    OK(ferry_offload_async(&entry, 1, &out, &abandoned, &tickets[0], &error));
    OK(ferry_restore_async(whole, &destination, 1, &back, &tickets[1], &error));
    for (size_t i = 0; i < 2; i++) {
        ferry_ticket_cancel(tickets[i]);
        FAILS(ferry_ticket_wait(tickets[i], FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_CANCELLED,
              "cancelled");
        ferry_ticket_release(tickets[i]);
    }
    rig->resume();
    FAILS(ferry_restore(abandoned, &destination, 1, NULL, &error), FERRY_E_CANCELLED, "cancelled");
    ferry_stash_release(abandoned);
    ferry_stash_release(whole);
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
    buffer_destroy(&on_host);
    buffer_destroy(&on_device);
}

static _Atomic(ferry_ticket *) under_way;

static bool cancel_on_read(void)
{
    while (under_way == NULL)
        sched_yield();
    ferry_ticket_cancel(under_way);
    return false;
}

TEST(an_offload_that_has_begun_can_be_cancelled)
{
    const int64_t bytes = MIB;
    buffer file = buffer_create(FERRY_PLACE_FILE, MIB);
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    under_way = NULL;
    disk_set_read_hook(cancel_on_read);
    OK(ferry_offload_async(&(ferry_entry){.view = buffer_view(&file, 0, &bytes)}, 1, NULL, &stash,
                           &ticket, &error));
    under_way = ticket;
    FAILS(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_CANCELLED,
          "cancelled");
    disk_set_read_hook(NULL);
    assert_int_equal(ferry_stash_bytes(stash), 0);
    ferry_ticket_release(ticket);
    ferry_stash_release(stash);
    buffer_destroy(&file);
}

SUITE(offload_views, CASE(any_strides_go_both_ways), CASE(a_tensor_may_be_larger_than_the_window),
      CASE(rows_of_packed_elements_may_have_gaps), CASE(a_restore_casts_only_when_asked),
      CASE(destinations_may_interleave_but_not_overlap),
      CASE(a_strided_restore_is_work_on_the_stream),
      CASE(an_offload_or_a_restore_that_waits_can_be_cancelled),
      CASE(an_offload_that_has_begun_can_be_cancelled))
