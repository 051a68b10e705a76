/* Which rank sums which columns, and where a reducer keeps them. */
#include <stdio.h>

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "collective/reducer.h"

enum {
    ALIGNMENT = 256,
    DEFAULT_BLOCK = 2048, /* at 1 bit, its range adds 3% to its codes */
    ROW_MULTIPLE = 32,    /* whole words of 1-bit codes, and aligned columns */
};

/* Far more than any machine has, and so far below INT64_MAX that no sum here overflows. */
#define MOST_BYTES (INT64_C(1) << 52)

/* The size of an empty matrix, which the quantizer skips. */
static const int64_t none = 0;

/* The blocks are about equal, since a short last column takes as many bytes as a full one. */
int64_t ferry_default_rows(const ferry_member *m, bool follows_last_axis)
{
    if (follows_last_axis)
        return m->like.rank > 0 ? m->shape[m->like.rank - 1] : 1;
    if (m->count <= DEFAULT_BLOCK)
        return m->count;
    const int64_t columns = ferry_divide_up(m->count, DEFAULT_BLOCK);
    return (int64_t)ferry_align_up((uint64_t)ferry_divide_up(m->count, columns), ROW_MULTIPLE);
}

static int64_t columns_in(int64_t count, int64_t rows)
{
    return count > 0 ? ferry_divide_up(count, rows) : 0;
}

/* Each rank has as many columns as any other, except that the first few have one more. */
ferry_stripe ferry_stripe_of(const ferry_member *m, int64_t rows, int rank, int ranks)
{
    const int64_t share = columns_in(m->count, rows) / ranks;
    const int64_t extra = columns_in(m->count, rows) % ranks;
    const int64_t columns = share + (rank < extra);
    const int64_t first = ferry_least((rank * share + ferry_least(rank, extra)) * rows, m->count);
    return (ferry_stripe){.first = first, .count = ferry_least(columns * rows, m->count - first)};
}

/* The number of a stripe's values that go through the quantizer. */
static const int64_t *coded_count(const ferry_member *m, const ferry_stripe *s)
{
    return m->is_plain ? &none : &s->count;
}

/* Reserves room for `count` values at offset `*end` in the device's memory, and advances `*end`. */
static ferry_view reserve(const ferry_member *m, const int64_t *count, int64_t *end)
{
    const ferry_view view = ferry_flat_view(NULL, *end, ferry_real_dtype(m), count);
    *end += (int64_t)ferry_align_up((uint64_t)(*count * ferry_value_bytes(view.dtype)), ALIGNMENT);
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
    r->plain_matrices = ferry_calloc(r->count, sizeof(*r->plain_matrices), err);
    r->plain_pairs = ferry_calloc(r->count, ranks * sizeof(*r->plain_pairs), err);
    return r->stripes && r->matrices && r->sums && r->residuals && r->spans && r->regions &&
                   r->arrivals && r->broadcasts && r->plain_matrices && r->plain_pairs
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
            *s = ferry_stripe_of(m, m->rows, rank, r->transport.ranks);
            s->offset = (int64_t)r->regions[rank].bytes;
            s->bytes = columns_in(s->count, m->rows) * m->column_bytes;
            const int64_t skipped = s->first * ferry_value_bytes(m->like.dtype);
            r->matrices[at] = (ferry_matrix){
                .values = ferry_flat_view(NULL, skipped, m->like.dtype, coded_count(m, s)),
                .packed =
                    ferry_flat_view(NULL, s->offset, FERRY_U8, m->is_plain ? &none : &s->bytes),
                .block_size = m->rows};
            r->regions[rank].bytes += (size_t)s->bytes;
            if ((total += s->bytes) > MOST_BYTES / r->transport.ranks)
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
    for (size_t i = 0; i < r->count; i++)
        bytes += (size_t)r->members[i].staged_bytes;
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
    for (size_t i = 0; i < r->count; next += r->members[i++].staged_bytes)
        r->members[i].staged = next;
    return FERRY_OK;
}

static void reserve_residuals(ferry_reducer *r, size_t index, int64_t *end)
{
    ferry_member *m = &r->members[index];
    const int64_t *own = coded_count(m, ferry_stripe_at(r, r->transport.rank, index));
    ferry_entry *pair = &r->residuals[2 * index];
    snprintf(m->names[0], sizeof(m->names[0]), "residual.%zu", index);
    snprintf(m->names[1], sizeof(m->names[1]), "stripe_residual.%zu", index);
    const uint64_t real_bytes = (uint64_t)ferry_word_bytes(m->like.dtype);
    pair[0] = (ferry_entry){.name = m->names[0],
                            .view = reserve(m, &m->count, end),
                            .bytes = (uint64_t)m->count * real_bytes};
    pair[1] = (ferry_entry){
        .name = m->names[1], .view = reserve(m, own, end), .bytes = (uint64_t)*own * real_bytes};
    pair[0].view.shape = m->like.shape;
    pair[0].view.rank = m->like.rank;
}

static void connect_residuals(ferry_reducer *r, size_t index, void *memory)
{
    ferry_member *m = &r->members[index];
    ferry_entry *pair = &r->residuals[2 * index];
    const ferry_dtype real = ferry_real_dtype(m);
    const int64_t offset = (int64_t)pair[0].view.offset;
    pair[0].view.data = pair[1].view.data = memory;
    m->flat_residual = ferry_flat_view(memory, offset, real, &m->count);
    r->sums[index].residual = &pair[1].view;
    for (size_t at = index; at < (size_t)r->transport.ranks * r->count; at += r->count) {
        ferry_stripe *s = &r->stripes[at];
        s->residual = ferry_flat_view(memory, offset + s->first * ferry_value_bytes(real), real,
                                      coded_count(m, s));
        r->matrices[at].residual = &s->residual;
    }
}

static ferry_status place_on_device(ferry_reducer *r, ferry_error *err)
{
    const bool has_feedback = (r->options.flags & FERRY_REDUCE_NO_FEEDBACK) == 0;
    const size_t own = (size_t)r->transport.rank * r->count;
    int64_t end = 0;
    for (size_t i = 0; has_feedback && i < r->count; i++)
        reserve_residuals(r, i, &end);
    r->residual_bytes = end;
    for (size_t i = 0; r->transport.ranks > 1 && i < r->count; i++) {
        r->sums[i] = r->matrices[own + i];
        r->sums[i].values = reserve(&r->members[i], r->matrices[own + i].values.shape, &end);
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
