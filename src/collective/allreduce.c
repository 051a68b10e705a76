/*
 * One step of the two-stage striped all-reduce:
 *  1. Each rank quantizes its tensors, and sends every stripe to the rank that owns it.
 *  2. The owner adds them up in a fixed order, quantizes the sum, and sends that to all.
 *  3. Every rank, the owner too, unquantizes the same bytes.
 * Plain tensors take the same three stages in plain.c.
 */
#include <stdlib.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/thread.h"
#include "collective/consensus.h"
#include "collective/reducer.h"
#include "tensor/view.h"

/* ---- Checks. They all come first, because a step changes every rank's residuals. ---- */

static ferry_status check_form(const ferry_member *m, const ferry_view *tensor, ferry_error *err)
{
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(tensor, &bytes, err));
    if (tensor->dtype != m->like.dtype || !ferry_views_have_same_shape(tensor, &m->like))
        return ferry_fail(err, FERRY_E_INVALID,
                          "its dtype or shape is not the one that the reducer was made for: pass "
                          "the same tensors in the same order, or make another reducer");
    if (m->count > 0 && (tensor->file != NULL || !ferry_view_is_dense(tensor)))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "it must be dense, row-major and in memory: copy it to such a tensor first");
    return FERRY_OK;
}

static ferry_status take_tensor(ferry_reducer *r, size_t index, const ferry_view *tensor,
                                ferry_error *err)
{
    ferry_member *m = &r->members[index];
    const uint64_t value_bytes = (uint64_t)ferry_value_bytes(m->like.dtype);
    const uint64_t begin = (uintptr_t)tensor->data + tensor->offset;
    FERRY_TRY(check_form(m, tensor, err));
    r->spans[index] = (ferry_span){.member = index};
    if (m->count == 0)
        return FERRY_OK;
    if (tensor->data == NULL || begin % value_bytes != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "its address is NULL, or not aligned: it must be a multiple of the size "
                          "of one element");
    ferry_device *device = NULL;
    FERRY_TRY(ferry_locate(ferry_pointer(begin), NULL, &device, err));
    if (device != r->device)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it is on %s, and the reducer on %s: make a reducer for each device",
                          ferry_device_describe(device)->name,
                          ferry_device_describe(r->device)->name);
    r->spans[index] = (ferry_span){
        .begin = begin, .end = begin + (uint64_t)m->count * value_bytes, .member = index};
    m->values = ferry_pointer(begin);
    for (size_t at = index; at < (size_t)r->transport.ranks * r->count; at += r->count)
        r->matrices[at].values.data = m->values;
    return FERRY_OK;
}

static int compare_spans(const void *a, const void *b)
{
    const uint64_t begins[] = {((const ferry_span *)a)->begin, ((const ferry_span *)b)->begin};
    return (begins[0] > begins[1]) - (begins[0] < begins[1]);
}

static ferry_status prepare(ferry_reducer *r, const ferry_view *tensors, size_t count,
                            ferry_stream stream, ferry_error *err)
{
    if (count != r->count || tensors == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "the reducer was made for %zu tensors, not %zu",
                          r->count, tensors != NULL ? count : 0);
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(ferry_blame_index(take_tensor(r, i, &tensors[i], err), i, err));
    qsort(r->spans, count, sizeof(*r->spans), compare_spans);
    for (const ferry_span *s = r->spans + 1; s < r->spans + count; s++) {
        if (s->begin < s[-1].end)
            return ferry_fail(err, FERRY_E_INVALID,
                              "tensors %zu and %zu overlap: list memory that they share only once",
                              s[-1].member, s->member);
    }
    return ferry_stream_mark(r->device, stream, &r->mark, err);
}

/* ---- The stages ---- */

static void set_sums_packed(ferry_reducer *r, const ferry_message *packed)
{
    for (size_t i = 0; i < r->count; i++)
        r->sums[i].packed.data = packed->data;
}

static ferry_status sum_own_stripes(ferry_reducer *r, ferry_error *err)
{
    const int own = r->transport.rank;
    ferry_quantize_options coding = ferry_coding(r->options.bits, r->options.range, 0);
    /* This rank's own values come first, and then the other ranks' in order. */
    for (int i = 0; i < r->transport.ranks; i++) {
        set_sums_packed(r, &r->arrivals[i == 0 ? own : i - (i <= own)]);
        FERRY_TRY(ferry_unquantize(r->sums, r->count, &coding, err));
        coding.flags = FERRY_QUANTIZE_ADD;
    }
    ferry_plain_sum(r);
    set_sums_packed(r, &r->regions[own]);
    coding.flags = 0;
    return ferry_quantize(r->sums, r->count, &coding, err);
}

static ferry_status exchange(ferry_reducer *r, const ferry_message *sends,
                             const ferry_message *receives, ferry_error *err)
{
    FERRY_TRY(r->transport.exchange(&r->transport, sends, receives, err));
    for (int rank = 0; rank < r->transport.ranks; rank++)
        r->stats.bytes_sent += rank != r->transport.rank ? sends[rank].bytes : 0;
    return FERRY_OK;
}

/* A rank that fails halfway keeps sending, and then warns the others before any uses its bytes. */
static ferry_status reduce(ferry_reducer *r, ferry_error *err)
{
    const size_t stripes = (size_t)r->transport.ranks * r->count;
    ferry_quantize_options coding = ferry_coding(r->options.bits, r->options.range, 0);
    ferry_status status = ferry_quantize(r->matrices, stripes, &coding, err);
    if (status == FERRY_OK)
        status = ferry_plain_fetch(r, err);
    if (r->transport.ranks > 1) {
        FERRY_TRY(exchange(r, r->regions, r->arrivals, err));
        if (status == FERRY_OK)
            status = sum_own_stripes(r, err);
        FERRY_TRY(exchange(r, r->broadcasts, r->regions, err));
    }
    FERRY_TRY(ferry_agree_to_go_on(&r->transport, status, err));
    if ((r->options.flags & FERRY_REDUCE_MEAN) != 0) {
        coding.scale = 1.0 / r->transport.ranks;
        coding.flags = FERRY_QUANTIZE_SATURATE;
    }
    status = ferry_unquantize(r->matrices, stripes, &coding, err);
    if (status == FERRY_OK)
        status = ferry_plain_store(r, err);
    FERRY_TRY(ferry_agree_to_go_on(&r->transport, status, err));
    r->stats.steps++;
    return FERRY_OK;
}

/*
 * `status` is the result of prepare(). A rank that failed there still takes part, to tell the
 * others.
 */
static ferry_status step(ferry_reducer *r, ferry_status status, ferry_error *err)
{
    if (status == FERRY_OK)
        status = FERRY_WAIT(reducer_for_stream,
                            ferry_ticket_wait(r->mark, FERRY_DONE, FERRY_FOREVER, err));
    else if (r->mark != NULL) /* a failure leaves nothing in flight */
        (void)!ferry_ticket_wait(r->mark, FERRY_DONE, FERRY_FOREVER, NULL);
    ferry_ticket_release(r->mark);
    r->mark = NULL;
    FERRY_TRY(ferry_agree_to_go_on(&r->transport, status, err));
    return reduce(r, err);
}

/* ---- The calls ---- */

ferry_status ferry_allreduce(ferry_reducer *reducer, const ferry_view *tensors, size_t count,
                             ferry_stream stream, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    ferry_error failure;
    const ferry_status prepared = prepare(reducer, tensors, count, stream, &failure);
    return ferry_report(step(reducer, prepared, &failure), &failure, err);
}

static void *step_in_background(void *reducer)
{
    ferry_reducer *r = reducer;
    r->outcome.status = step(r, FERRY_OK, &r->outcome);
    r->has_ended = true;
    ferry_eventcount_notify(&r->wakeup, FERRY_EVERYONE);
    return NULL;
}

ferry_status ferry_allreduce_async(ferry_reducer *reducer, const ferry_view *tensors, size_t count,
                                   ferry_stream stream, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    ferry_error failure;
    ferry_status status = prepare(reducer, tensors, count, stream, &failure);
    if (status == FERRY_OK && !reducer->transport.allows_threads)
        status = ferry_fail(&failure, FERRY_E_UNSUPPORTED,
                            "an all-reduce in the background needs MPI_Init_thread() with "
                            "MPI_THREAD_MULTIPLE");
    reducer->has_ended = false;
    if (status == FERRY_OK)
        status = ferry_thread_start(&reducer->thread, "ferry-reduce", step_in_background, reducer,
                                    &failure);
    reducer->is_busy = status == FERRY_OK;
    return status == FERRY_OK ? FERRY_OK
                              : ferry_report(step(reducer, status, &failure), &failure, err);
}

ferry_status ferry_allreduce_wait(ferry_reducer *reducer, uint64_t timeout_ns, ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    if (!reducer->is_busy)
        return FERRY_OK;
    const uint64_t deadline = ferry_deadline(timeout_ns);
    while (!reducer->has_ended && ferry_now_ns() < deadline) {
        const unsigned epoch = ferry_eventcount_prepare_wait(&reducer->wakeup);
        if (!reducer->has_ended)
            ferry_eventcount_commit_wait(&reducer->wakeup, epoch, deadline);
        ferry_eventcount_finish_wait(&reducer->wakeup);
    }
    if (!reducer->has_ended)
        return ferry_fail(err, FERRY_E_TIMEOUT, "the all-reduce is still under way");
    pthread_join(reducer->thread, NULL);
    reducer->is_busy = false;
    return ferry_error_forward(err, &reducer->outcome);
}
