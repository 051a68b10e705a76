/* Making a reducer that all ranks agree on, and ending it. */
#include "collective/reducer.h"

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"
#include "collective/consensus.h"
#include "tensor/view.h"

enum {
    KNOWN_FLAGS = FERRY_REDUCE_MEAN | FERRY_REDUCE_NO_FEEDBACK | FERRY_REDUCE_LAST_AXIS
};

static void discard(ferry_reducer *r)
{
    if (r == NULL)
        return;
    ferry_tensor_release(r->memory);
    ferry_pinned_free(r->packed, NULL);
    void *const arrays[] = {r->members,    r->stripes,        r->matrices,   r->sums,
                            r->residuals,  r->spans,          r->regions,    r->arrivals,
                            r->broadcasts, r->plain_matrices, r->plain_pairs};
    for (size_t i = 0; i < FERRY_COUNT_OF(arrays); i++)
        ferry_free(arrays[i]);
    ferry_free(r);
}

static ferry_status read_options(ferry_reducer_options *o, const ferry_reducer_options *options,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_reducer_options, o, options, err));
    o->bits = o->bits != 0 ? o->bits : 1;
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_reducer_options, o->flags, KNOWN_FLAGS, o->reserved, err));
    if (o->block_size != 0 && (o->flags & FERRY_REDUCE_LAST_AXIS) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "give a block size or FERRY_REDUCE_LAST_AXIS, not both");
    const ferry_quantize_options coding = ferry_coding(o->bits, o->range, 0);
    return ferry_quantize(NULL, 0, &coding, err); /* only checks the options */
}

static ferry_status read_member(ferry_member *m, const ferry_view *tensor,
                                const ferry_reducer_options *o, ferry_error *err)
{
    int64_t packed[2];
    /* This also checks the view. */
    FERRY_TRY(ferry_packed_shape(tensor, o->bits, o->block_size, packed, err));
    m->like = ferry_view_of_shape(tensor->dtype, tensor->rank, m->shape);
    m->count = packed[0] > 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        m->shape[axis] = tensor->shape[axis];
        m->count *= m->shape[axis];
    }
    const bool follows_last_axis = (o->flags & FERRY_REDUCE_LAST_AXIS) != 0;
    m->rows = o->block_size > 0 ? o->block_size : ferry_default_rows(m, follows_last_axis);
    FERRY_TRY(ferry_packed_shape(tensor, o->bits, m->rows, packed, err));
    m->column_bytes = packed[1];

    const int64_t value_bytes = ferry_value_bytes(tensor->dtype);
    m->is_plain = o->block_size == 0 && !follows_last_axis && m->count > 0 &&
                  packed[0] * packed[1] >= m->count * value_bytes;
    if (m->is_plain) {
        m->rows = 1;
        m->column_bytes = value_bytes;
        m->staged_bytes = (FERRY_HEADER_WORDS + m->count) * ferry_word_bytes(m->like.dtype);
    }
    return FERRY_OK;
}

static ferry_status build(ferry_reducer *r, const ferry_view *tensors,
                          const ferry_reducer_options *options, ferry_error *err)
{
    FERRY_TRY(read_options(&r->options, options, err));
    if (r->count == 0)
        return ferry_fail(err, FERRY_E_INVALID, "a reducer needs at least one tensor");
    r->members = ferry_calloc(r->count, sizeof(*r->members), err);
    if (r->members == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < r->count; i++)
        FERRY_TRY(
            ferry_blame_index(read_member(&r->members[i], &tensors[i], &r->options, err), i, err));
    FERRY_TRY(ferry_reducer_lay_out(r, err));
    return ferry_reducer_reset(r, err);
}

static uint64_t digest_of_shape(const ferry_member *m)
{
    uint64_t digest = (uint64_t)m->like.rank;
    for (int axis = 0; axis < m->like.rank; axis++)
        digest = (digest ^ digest >> 32 ^ (uint64_t)m->shape[axis]) * UINT64_C(0x9e3779b97f4a7c15);
    return digest;
}

static ferry_status compare_ranks(const ferry_reducer *r, ferry_error *err)
{
    const ferry_reducer_options *o = &r->options;
    const ferry_agreed_value settings[] = {
        {.name = "the bits", .value = (uint64_t)o->bits},
        {.name = "the range rule", .value = o->range},
        {.name = "the block size", .value = (uint64_t)o->block_size},
        {.name = "the flags", .value = o->flags},
        {.name = "the number of tensors", .value = r->count},
    };
    FERRY_TRY(ferry_agree_on(&r->transport, settings, FERRY_COUNT_OF(settings), err));
    for (const ferry_member *m = r->members; m < r->members + r->count; m++) {
        const ferry_agreed_value facts[] = {
            {.name = "its dtype", .value = m->like.dtype, .is_opaque = true},
            {.name = "the number of values in its shape", .value = (uint64_t)m->count},
            {.name = "its shape", .value = digest_of_shape(m), .is_opaque = true},
        };
        const ferry_status status =
            ferry_agree_on(&r->transport, facts, FERRY_COUNT_OF(facts), err);
        FERRY_TRY(ferry_blame_index(status, (size_t)(m - r->members), err));
    }
    return FERRY_OK;
}

ferry_status ferry_reducer_open(const ferry_transport *transport, ferry_device *device,
                                const ferry_view *tensors, size_t count,
                                const ferry_reducer_options *options, ferry_reducer **reducer,
                                ferry_error *err)
{
    ferry_error failure;
    ferry_status own = FERRY_E_NOMEM;
    ferry_reducer *r = ferry_calloc(1, sizeof(*r), &failure);
    if (device == NULL || reducer == NULL || (tensors == NULL && count > 0)) {
        own = ferry_fail(&failure, FERRY_E_INVALID, "ferry_reducer_create: %s is NULL",
                         device == NULL    ? "device"
                         : reducer == NULL ? "reducer"
                                           : "tensors");
    } else if (r != NULL) {
        r->transport = *transport;
        r->device = device;
        r->count = count;
        own = build(r, tensors, options, &failure);
    }
    ferry_status status = ferry_agree_to_go_on(transport, own, &failure);
    if (own == FERRY_OK && status == FERRY_OK &&
        (status = compare_ranks(r, &failure)) == FERRY_OK) {
        *reducer = r;
        return FERRY_OK;
    }
    discard(r);
    transport->close(transport);
    return ferry_report(status, &failure, err);
}

void ferry_reducer_destroy(ferry_reducer *reducer)
{
    if (reducer == NULL)
        return;
    if (reducer->is_busy)
        pthread_join(reducer->thread, NULL);
    reducer->transport.close(&reducer->transport);
    discard(reducer);
}

ferry_status ferry_reducer_get_stats(const ferry_reducer *reducer, ferry_reducer_stats *stats,
                                     ferry_error *err)
{
    FERRY_REQUIRE(reducer, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(ferry_reducer_check_idle(reducer, err));
    return FERRY_WRITE_RESULT(ferry_reducer_stats, stats, &reducer->stats, err);
}
