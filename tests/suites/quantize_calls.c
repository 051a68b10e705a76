/* The quantizer's order with streams, and what it refuses. */
#include <math.h>

#include "engine/gpu_streams.h"
#include "support/gradient.h"
#include "support/schedule.h"
#include "support/strict.h"

/* A large one goes round the ring of slots more than once. */
static gradient *create(ferry_place packed_in, bool is_large)
{
    return gradient_create((gradient_kind){FERRY_F32, 32, FERRY_RANGE_RMS, 1000,
                                           is_large ? 400000 : 3000, .packed_in = packed_in});
}

static ferry_ticket *start(gradient *g, bool is_decoding, ferry_stream stream, unsigned flags)
{
    ferry_quantize_options options = g->options;
    options.stream = stream;
    options.flags = flags;
    ferry_ticket *ticket = NULL;
    OK((is_decoding ? ferry_unquantize_async : ferry_quantize_async)(&g->matrix, 1, &options,
                                                                     &ticket, &error));
    return ticket;
}

static void for_each_placing(void (*scenario)(gradient *g, ferry_stream stream))
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    for (int i = 0; i < (UNDER_SANITIZER ? 6 : 12); i++) {
        if (rig == &strict_rig)
            strict_seed((uint64_t)i);
        gradient *g = create((ferry_place)(i % 3), i % 6 < 2);
        ferry_stream stream = rig->stream_create();
        /* A first use may allocate or pin, which waits for a stalled GPU. */
        gradient_quantize(g);
        gradient_unquantize(g, false, 1);
        scenario(g, stream);
        rig->stream_sync(stream);
        rig->stream_destroy(stream);
        gradient_destroy(g);
    }
}

/* The stream writes the values before, and reads the residual after. */
static void quantize_between_kernels(gradient *g, ferry_stream stream)
{
    buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, g->residual.b.bytes);
    stall_then_fill(stream, &g->values.b);
    ferry_ticket *ticket = start(g, false, stream, 0);
    rig->queue_copy(stream, snapshot.memory, g->residual.b.memory, snapshot.bytes);
    ferry_ticket_cancel(ticket);
    expect_pending(ticket);
    rig->resume();
    finish(ticket);
    gradient_model_quantizing(g);
    buffer_check(&g->packed.b);
    memcpy(snapshot.model, g->residual.b.model, snapshot.bytes);
    rig->stream_sync(stream);
    buffer_destroy(&snapshot);
}

TEST(quantizing_is_work_on_the_stream)
{
    for_each_placing(quantize_between_kernels);
}

static void unquantize_twice_after_a_kernel(gradient *g, ferry_stream stream)
{
    stall_then_fill(stream, &g->values.b);
    if (g->kind.packed_in != FERRY_PLACE_PAGEABLE) {
        rig->queue_fill(stream, g->residual.b.memory, 0x59, g->residual.b.bytes);
        memset(g->residual.b.model, 0x59, g->residual.b.bytes);
        ferry_ticket_release(start(g, false, stream, 0));
    }
    ferry_ticket_release(start(g, true, stream, FERRY_QUANTIZE_ADD));
    ferry_ticket *ticket = start(g, true, stream, FERRY_QUANTIZE_ADD);
    expect_pending(ticket);
    rig->resume();
    finish(ticket);
    if (g->kind.packed_in != FERRY_PLACE_PAGEABLE)
        gradient_model_quantizing(g);
    gradient_model_unquantizing(g, true, 1);
    gradient_model_unquantizing(g, true, 1);
}

TEST(calls_back_to_back_keep_their_order_and_their_scratch)
{
    for_each_placing(unquantize_twice_after_a_kernel);
}

static void quantize_beside_the_stream(gradient *g, ferry_stream stream)
{
    buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, g->residual.b.bytes);
    gradient *next = create(FERRY_PLACE_DEVICE, false);
    ferry_stream other = rig->stream_create();
    stall_then_fill(other, &g->values.b);
    ferry_ticket *ticket = start(g, false, other, FERRY_QUANTIZE_DEDICATED_STREAM);
    expect_pending(ticket);
    ferry_ticket *behind = start(next, false, FERRY_STREAM_NONE, FERRY_QUANTIZE_DEDICATED_STREAM);
    expect_pending(behind);
    const pthread_t resumer = resume_soon();
    OK(ferry_ticket_order_stream(ticket, stream, &error));
    rig->queue_copy(stream, snapshot.memory, g->residual.b.memory, snapshot.bytes);
    rig->stream_sync(stream);
    pthread_join(resumer, NULL);
    finish(ticket);
    finish(behind);
    gradient_model_quantizing(next);
    gradient_destroy(next);
    gradient_model_quantizing(g);
    memcpy(snapshot.model, g->residual.b.model, snapshot.bytes);
    buffer_destroy(&snapshot);
    rig->stream_destroy(other);
}

TEST(the_dedicated_stream_follows_the_callers)
{
    for_each_placing(quantize_beside_the_stream);
}

static ferry_stream dedicated(ferry_quantizer_role role)
{
    ferry_stream stream = NULL;
    OK(ferry_quantizer_stream(device, role, &stream, &error));
    return stream;
}

static ferry_ticket *start_dedicated(gradient *g, bool is_decoding)
{
    return start(g, is_decoding, FERRY_STREAM_NONE, FERRY_QUANTIZE_DEDICATED_STREAM);
}

/* The mark is behind the values, and the kernels' stream then reads the residual. */
static void quantize_after_a_mark(gradient *g, ferry_stream stream)
{
    buffer snapshot = buffer_create(FERRY_PLACE_DEVICE, g->residual.b.bytes);
    ferry_stream kernels = dedicated(FERRY_QUANTIZER_KERNELS);
    ferry_ticket *mark = NULL;
    stall_then_fill(stream, &g->values.b);
    OK(ferry_stream_mark(device, stream, &mark, &error));
    OK(ferry_ticket_order_stream(mark, kernels, &error));
    ferry_ticket_release(mark);
    ferry_ticket *ticket = start_dedicated(g, false);
    rig->queue_copy(kernels, snapshot.memory, g->residual.b.memory, snapshot.bytes);
    expect_pending(ticket);
    rig->resume();
    finish(ticket);
    gradient_model_quantizing(g);
    memcpy(snapshot.model, g->residual.b.model, snapshot.bytes);
    rig->stream_sync(kernels);
    buffer_destroy(&snapshot);
}

static void pass_the_work_behind_a_mark(gradient *g, ferry_stream stream)
{
    ferry_ticket *mark = NULL;
    rig->queue_fill(stream, g->values.b.memory, 0x3c, g->values.b.bytes);
    memset(g->values.b.model, 0x3c, g->values.b.bytes);
    OK(ferry_stream_mark(device, stream, &mark, &error));
    rig->stall(stream);
    OK(ferry_ticket_order_stream(mark, dedicated(FERRY_QUANTIZER_KERNELS), &error));
    ferry_ticket_release(mark);
    finish(start_dedicated(g, false));
    rig->resume();
    gradient_model_quantizing(g);
}

TEST(the_kernels_can_follow_an_earlier_mark_and_nothing_after_it)
{
    for_each_placing(quantize_after_a_mark);
    for_each_placing(pass_the_work_behind_a_mark);
}

/* The download stream takes the pinned codes away, and the upload stream brings them back. */
static void use_the_copy_streams(int64_t count)
{
    gradient *g = gradient_create((gradient_kind){FERRY_F32, 32, FERRY_RANGE_RMS, 1000, count,
                                                  .packed_in = FERRY_PLACE_PINNED});
    buffer away = buffer_create(FERRY_PLACE_DEVICE, g->packed.b.bytes);
    ferry_stream downloads = dedicated(FERRY_QUANTIZER_DOWNLOADS);
    ferry_stream uploads = dedicated(FERRY_QUANTIZER_UPLOADS);
    gradient_quantize(g); /* a first use may allocate, which waits for a stalled GPU */

    rig->stall(downloads);
    ferry_ticket *ticket = start_dedicated(g, false);
    rig->queue_copy(downloads, away.memory, g->packed.b.memory, away.bytes);
    expect_pending(ticket);
    buffer_check(&g->packed.b);
    rig->resume();
    rig->stream_sync(downloads);
    finish(ticket);
    gradient_model_quantizing(g);
    memcpy(away.model, g->packed.b.model, away.bytes);

    memset(g->packed.b.memory, 0, away.bytes);
    rig->stall(uploads);
    rig->queue_copy(uploads, g->packed.b.memory, away.memory, away.bytes);
    ticket = start_dedicated(g, true);
    expect_pending(ticket);
    rig->resume();
    finish(ticket);
    gradient_model_unquantizing(g, false, 1);
    buffer_destroy(&away);
    gradient_destroy(g);
}

TEST(the_copy_streams_order_the_packed_bytes)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    use_the_copy_streams(3000);
    use_the_copy_streams(400000);
    if (!UNDER_SANITIZER) /* enough for the DMAs to end on a second stream */
        use_the_copy_streams(FERRY_BYTES_BETWEEN_CHANGES / 4 / 1000 * 1300);
}

TEST(the_dedicated_streams_are_three_and_last)
{
    ferry_stream streams[3];
    for (ferry_quantizer_role role = 0; role < FERRY_COUNT_OF(streams); role++)
        streams[role] = dedicated(role);
    OK(ferry_configure(NULL, &error));
    for (ferry_quantizer_role role = 0; role < FERRY_COUNT_OF(streams); role++) {
        assert_ptr_equal(dedicated(role), rig->is_gpu ? streams[role] : FERRY_STREAM_NONE);
        assert_true(!rig->is_gpu || streams[role] != streams[(role + 1) % 3]);
        OK(ferry_stream_sync(device, streams[role], &error));
    }
    FAILS(ferry_quantizer_stream(device, 3, streams, &error), FERRY_E_INVALID, "3 is not a role");
    if (!rig->is_gpu)
        return;
    gradient *g = create(FERRY_PLACE_PINNED, false);
    g->options.flags = FERRY_QUANTIZE_DEDICATED_STREAM;
    rig->capture_begin(streams[FERRY_QUANTIZER_DOWNLOADS]);
    g->options.stream = FERRY_STREAM_NONE;
    FAILS(ferry_quantize(&g->matrix, 1, &g->options, &error), FERRY_E_UNSUPPORTED, "capture");
    rig->capture_end(streams[FERRY_QUANTIZER_DOWNLOADS]);
    gradient_destroy(g);
}

static void pass_a_stalled_call(gradient *g, ferry_stream stream)
{
    gradient *other = create(FERRY_PLACE_DEVICE, false);
    ferry_stream stalled = rig->stream_create();
    rig->stall(stalled);
    ferry_ticket *held = start(other, false, stalled, FERRY_QUANTIZE_DEDICATED_STREAM);
    finish(start(g, true, stream, 0));
    finish(start(g, true, FERRY_STREAM_NONE, FERRY_QUANTIZE_ADD));
    expect_pending(held);
    rig->resume();
    finish(held);
    gradient_model_quantizing(other);
    gradient_model_unquantizing(g, true, 1);
    gradient_destroy(other);
    rig->stream_destroy(stalled);
}

TEST(calls_on_other_streams_do_not_wait)
{
    for_each_placing(pass_a_stalled_call);
}

TEST(every_way_of_starting_gives_the_same)
{
    const unsigned ways[] = {FERRY_QUANTIZE_DEDICATED_STREAM, FERRY_QUANTIZE_SYNCHRONOUS,
                             FERRY_QUANTIZE_DEDICATED_STREAM | FERRY_QUANTIZE_SYNCHRONOUS};
    for (size_t i = 0; i < 6 * FERRY_COUNT_OF(ways); i++) {
        const unsigned flags = ways[i / 6];
        gradient *g = create((ferry_place)(i % 3), i % 6 < 2);
        for (int is_decoding = 0; is_decoding < 2; is_decoding++) {
            ferry_ticket *ticket = start(g, is_decoding, NULL, flags);
            if ((flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0)
                OK(ferry_ticket_wait(ticket, FERRY_DONE, 0, &error));
            finish(ticket);
        }
        gradient_model_quantizing(g);
        gradient_model_unquantizing(g, false, 1);
        gradient_destroy(g);
    }
    ferry_scratch_stats scratch = {.struct_size = sizeof(scratch)};
    OK(ferry_scratch_get_stats(device, &scratch, &error));
    assert_int_equal(scratch.used_bytes, 0);
    assert_int_equal(pool_stats().used_bytes, 0);
}

TEST(the_host_waits_for_a_stream_that_fills_pinned_values)
{
    skip_unless(rig->is_gpu);
    static const int64_t count = 100;
    static const int64_t packed_bytes = 24;
    buffer on_gpu = buffer_create(FERRY_PLACE_DEVICE, 4 * (size_t)count);
    buffer pinned = buffer_create(FERRY_PLACE_PINNED, 4 * (size_t)count);
    float packed[6];
    const ferry_matrix matrix = {
        .values = {pinned.memory, .shape = &count, .rank = 1, .dtype = FERRY_F32},
        .packed = {packed, .shape = &packed_bytes, .rank = 1}};
    OK(ferry_warm_up(device, &error));
    stall_then_fill(NULL, &on_gpu);
    queue_snapshot(NULL, &pinned, &on_gpu);
    const pthread_t resumer = resume_soon();
    const ferry_quantize_options options = {sizeof(options), .range = FERRY_RANGE_MINMAX};
    OK(ferry_quantize(&matrix, 1, &options, &error));
    pthread_join(resumer, NULL);
    assert_memory_equal(packed, pinned.model, 2 * sizeof(float));
    buffer_destroy(&pinned);
    buffer_destroy(&on_gpu);
}

static void refused(const ferry_matrix *second, const ferry_quantize_options *options,
                    const char *words)
{
    gradient *first = create(FERRY_PLACE_DEVICE, false);
    const ferry_matrix matrices[] = {first->matrix, *second};
    FAILS(ferry_quantize(matrices, 2, options, &error), FERRY_E_INVALID, words);
    gradient_destroy(first);
}

TEST(bad_matrices_are_refused_before_anything_is_written)
{
    gradient *g = create(FERRY_PLACE_DEVICE, false);
    ferry_view odd = g->residual.view;
    ferry_matrix m;
#define REFUSED(change, words) (m = g->matrix, (change), refused(&m, &g->options, (words)))
    REFUSED(m.values.dtype = FERRY_I32, "float32 or float64, not int32");
    REFUSED(m.block_size = -1, "the block size is -1");
    REFUSED(m.block_size = INT64_MAX, "too large");
    REFUSED(m.block_size = 500, "it has 12024 bytes, but needs 12048, of shape [6, 2008]");
    REFUSED(m.packed.dtype = FERRY_I8, "must be uint8");
    REFUSED(m.values.offset++, "not aligned for float32");
    REFUSED(m.values.data = NULL, "the values");
    REFUSED((m.values.strides = (int64_t[]){4, 12}), "must be dense");
    REFUSED((m.name = "w", m.new_residual = &m.values), "\"w\"");
    REFUSED(m.new_residual = &m.values, "the new residual and the values of matrix 1 overlap");
    REFUSED((m.residual = &m.values, m.new_residual = NULL), "overlap");
    REFUSED((odd.offset += 4, m.residual = &odd), "overlap");
    REFUSED((odd.dtype = FERRY_F16, m.residual = &odd), "for float32 values must be float32");
    REFUSED((odd.rank = 1, m.residual = &odd), "does not have the shape of the values");
    if (rig->is_gpu) {
        odd = g->residual.view;
        odd.data = g->residual.b.model;
        REFUSED(m.residual = &odd, "it is on the host, but the call's first values are on cuda:0");
        REFUSED(m.packed.offset += 4 * KIB, "past the end of its allocation");
    }
#undef REFUSED
    const ferry_matrix twice[] = {g->matrix, g->matrix};
    FAILS(ferry_unquantize(twice, 2, &g->options, &error), FERRY_E_INVALID, "overlap");
    FAILS(ferry_quantize(NULL, 1, NULL, &error), FERRY_E_INVALID, "matrices is NULL");
    FAILS(ferry_quantize_async(twice, 1, NULL, NULL, &error), FERRY_E_INVALID, "ticket is NULL");
    gradient_destroy(g);
}

TEST(bad_options_are_refused)
{
    gradient *g = create(FERRY_PLACE_DEVICE, false);
    ferry_quantize_options o;
#define REFUSED(change, words) (o = g->options, (change), refused(&g->matrix, &o, (words)))
    REFUSED(o.bits = 3, "bits is 3; for float32 it must be a power of two up to 32");
    REFUSED(o.bits = 64, "bits is 64");
    REFUSED(o.bits = -1, "bits is -1");
    REFUSED(o.range = 4, "4 is not a range rule");
    REFUSED(o.flags = 16, "0x10 is an unknown flag");
    REFUSED(o.flags = FERRY_QUANTIZE_ADD, "for unquantizing");
    REFUSED(o.flags = FERRY_QUANTIZE_SATURATE, "for unquantizing");
    REFUSED(o.scale = NAN, "the scale is nan");
#undef REFUSED
    if (rig->is_gpu) {
        g->options.stream = rig->stream_create();
        rig->capture_begin(g->options.stream);
        FAILS(ferry_quantize(&g->matrix, 1, &g->options, &error), FERRY_E_UNSUPPORTED, "capture");
        rig->capture_end(g->options.stream);
        rig->stream_destroy(g->options.stream);
    }
    gradient_destroy(g);
}

TEST(a_gpu_without_kernels_says_so)
{
    skip_unless(rig == &strict_rig);
    ferry_device *old = NULL;
    ferry_tensor *values = NULL;
    char packed[12];
    OK(ferry_device_get("cuda:2", &old, &error));
    OK(ferry_tensor_create(old, FERRY_F32, 0, NULL, &values, &error));
    const ferry_matrix matrix = {*ferry_tensor_view(values),
                                 .packed = {packed, .shape = (int64_t[]){12}, .rank = 1}};
    FAILS(ferry_quantize(&matrix, 1, NULL, &error), FERRY_E_UNSUPPORTED, "on cuda:2 takes kernels");
    ferry_tensor_release(values);
}

SUITE(quantize_calls, CASE(quantizing_is_work_on_the_stream),
      CASE(calls_back_to_back_keep_their_order_and_their_scratch),
      CASE(the_dedicated_stream_follows_the_callers),
      CASE(the_kernels_can_follow_an_earlier_mark_and_nothing_after_it),
      CASE(the_copy_streams_order_the_packed_bytes), CASE(the_dedicated_streams_are_three_and_last),
      CASE(calls_on_other_streams_do_not_wait), CASE(every_way_of_starting_gives_the_same),
      CASE(the_host_waits_for_a_stream_that_fills_pinned_values),
      CASE(bad_matrices_are_refused_before_anything_is_written), CASE(bad_options_are_refused),
      CASE(a_gpu_without_kernels_says_so))
