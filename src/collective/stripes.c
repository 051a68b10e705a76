/* Which rank sums which columns, and where a reducer keeps them. */
#include <stdio.h>

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "collective/reducer.h"

enum {
    ALIGNMENT = 256
};

/* Far more than any machine has, and so far below INT64_MAX that no sum here overflows. */
#define MOST_BYTES (INT64_C(1) << 52)

/* Each rank has as many columns as any other, except that the first few have one more. */
static ferry_stripe stripe_of(const ferry_member *m, int rank, int ranks)
{
    const int64_t share = m->packed_shape[0] / ranks;
    const int64_t extra = m->packed_shape[0] % ranks;
    const int64_t columns = share + (rank < extra);
    const int64_t first =
        ferry_least((rank * share + ferry_least(rank, extra)) * m->rows, m->count);
    return (ferry_stripe){first, ferry_least(columns * m->rows, m->count - first),
                          .packed_bytes = columns * m->packed_shape[1]};
}

static ferry_view flat(ferry_dtype dtype, const int64_t *count, int64_t offset)
{
    return (ferry_view){.offset = (uint64_t)offset, .shape = count, .rank = 1, .dtype = dtype};
}

static ferry_dtype real_of(const ferry_member *m)
{
    return m->like.dtype == FERRY_F64 ? FERRY_F64 : FERRY_F32;
}

/* Gives `count` values room at the end of the device's memory. */
static ferry_view claim(const ferry_member *m, const int64_t *count, int64_t *end)
{
    const ferry_view view = flat(real_of(m), count, *end);
    *end +=
        (int64_t)ferry_align_up((uint64_t)(*count * (ferry_dtype_bits(view.dtype) / 8)), ALIGNMENT);
    *end = ferry_least(*end, MOST_BYTES);
    return view;
}

static ferry_status allocate_arrays(ferry_reducer *r, ferry_error *err)
{
    const size_t ranks = (size_t)r->transport.ranks;
    r->stripes = ferry_calloc(r->count, ranks * sizeof(*r->stripes), err);
    r->matrices = ferry_calloc(r->count, ranks * sizeof(*r->matrices), err);
    r->sums = ferry_calloc(r->count, sizeof(*r->sums), err);
    r->residuals = ferry_calloc(r->count, 2 * sizeof(*r->residuals), err);
    r->spans = ferry_calloc(r->count, sizeof(*r->spans), err);
    r->regions = ferry_calloc(ranks, sizeof(*r->regions), err);
    r->arrivals = ferry_calloc(ranks, sizeof(*r->arrivals), err);
    r->broadcasts = ferry_calloc(ranks, sizeof(*r->broadcasts), err);
    return r->stripes && r->matrices && r->sums && r->residuals && r->spans && r->regions &&
                   r->arrivals && r->broadcasts
               ? FERRY_OK
               : FERRY_E_NOMEM;
}

static ferry_status deal_stripes(ferry_reducer *r, ferry_error *err)
{
    int64_t total = 0;
    for (int rank = 0; rank < r->transport.ranks; rank++) {
        for (size_t i = 0; i < r->count; i++) {
            const size_t at = (size_t)rank * r->count + i;
            const ferry_member *m = &r->members[i];
            ferry_stripe *s = &r->stripes[at];
            *s = stripe_of(m, rank, r->transport.ranks);
            r->matrices[at] = (ferry_matrix){
                flat(m->like.dtype, &s->count, s->first * (ferry_dtype_bits(m->like.dtype) / 8)),
                flat(FERRY_U8, &s->packed_bytes, (int64_t)r->regions[rank].bytes),
                .block_size = m->rows};
            r->regions[rank].bytes += (size_t)s->packed_bytes;
            if ((total += s->packed_bytes) > MOST_BYTES / r->transport.ranks)
                return ferry_fail(err, FERRY_E_NOMEM, "the tensors are too large for any memory");
        }
    }
    return FERRY_OK;
}

static ferry_status place_messages(ferry_reducer *r, ferry_error *err)
{
    const int ranks = r->transport.ranks;
    const ferry_message *own = &r->regions[r->transport.rank];
    size_t bytes = (size_t)(ranks - 1) * own->bytes;
    for (int rank = 0; rank < ranks; rank++)
        bytes += r->regions[rank].bytes;
    FERRY_TRY(ferry_pinned_alloc(r->device, ferry_max(bytes, 1), &r->packed, err));

    char *next = r->packed;
    for (int rank = 0; rank < ranks; next += r->regions[rank++].bytes) {
        r->regions[rank].data = next;
        for (size_t i = 0; i < r->count; i++)
            r->matrices[(size_t)rank * r->count + i].packed.data = next;
    }
    for (int rank = 0; rank < ranks; rank++) {
        r->broadcasts[rank] = r->arrivals[rank] = *own;
        if (rank != r->transport.rank) {
            r->arrivals[rank].data = next;
            next += own->bytes;
        }
    }
    return FERRY_OK;
}

static void claim_residuals(ferry_reducer *r, size_t index, int64_t *end)
{
    ferry_member *m = &r->members[index];
    const ferry_stripe *own = &r->stripes[(size_t)r->transport.rank * r->count + index];
    ferry_entry *pair = &r->residuals[2 * index];
    snprintf(m->names[0], sizeof(m->names[0]), "residual.%zu", index);
    snprintf(m->names[1], sizeof(m->names[1]), "stripe_residual.%zu", index);
    const uint64_t real_bytes = (uint64_t)ferry_dtype_bits(real_of(m)) / 8;
    pair[0] = (ferry_entry){m->names[0], claim(m, &m->count, end), (uint64_t)m->count * real_bytes};
    pair[1] =
        (ferry_entry){m->names[1], claim(m, &own->count, end), (uint64_t)own->count * real_bytes};
    pair[0].view.shape = m->like.shape;
    pair[0].view.rank = m->like.rank;
}

static void connect_residuals(ferry_reducer *r, size_t index, void *memory)
{
    ferry_entry *pair = &r->residuals[2 * index];
    pair[0].view.data = pair[1].view.data = memory;
    r->sums[index].residual = r->sums[index].new_residual = &pair[1].view;
    for (size_t at = index; at < (size_t)r->transport.ranks * r->count; at += r->count) {
        ferry_stripe *s = &r->stripes[at];
        const ferry_dtype real = pair[0].view.dtype;
        s->residual = flat(real, &s->count,
                           (int64_t)pair[0].view.offset + s->first * (ferry_dtype_bits(real) / 8));
        s->residual.data = memory;
        r->matrices[at].residual = r->matrices[at].new_residual = &s->residual;
    }
}

static ferry_status place_on_device(ferry_reducer *r, ferry_error *err)
{
    const bool has_feedback = (r->options.flags & FERRY_REDUCE_NO_FEEDBACK) == 0;
    const size_t own = (size_t)r->transport.rank * r->count;
    int64_t end = 0;
    for (size_t i = 0; has_feedback && i < r->count; i++)
        claim_residuals(r, i, &end);
    r->residual_bytes = end;
    for (size_t i = 0; r->transport.ranks > 1 && i < r->count; i++) {
        r->sums[i] = r->matrices[own + i];
        r->sums[i].values = claim(&r->members[i], &r->stripes[own + i].count, &end);
    }
    FERRY_TRY(ferry_tensor_create(r->device, FERRY_U8, 1, &end, &r->memory, err));
    void *memory = ferry_tensor_view(r->memory)->data;
    for (size_t i = 0; i < r->count; i++) {
        r->sums[i].values.data = memory;
        if (has_feedback)
            connect_residuals(r, i, memory);
    }
    return FERRY_OK;
}

ferry_status ferry_reducer_lay_out(ferry_reducer *r, ferry_error *err)
{
    FERRY_TRY(allocate_arrays(r, err));
    FERRY_TRY(deal_stripes(r, err));
    FERRY_TRY(place_messages(r, err));
    return place_on_device(r, err);
}
