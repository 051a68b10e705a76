/*
 * The stages of a step for plain tensors, which packing would not shrink. Their stripes travel in
 * their own dtype, in the same messages as the packed ones, and the host adds them up.
 */
#include <string.h>

#include "collective/reducer.h"

/* Values in a message may be unaligned. */
static double read_value(ferry_dtype dtype, const char *values, int64_t index)
{
    double wide = 0;
    float single = 0;
    uint16_t half = 0;
    if (dtype == FERRY_F64) {
        memcpy(&wide, values + index * (int64_t)sizeof(wide), sizeof(wide));
        return wide;
    }
    if (dtype == FERRY_F32) {
        memcpy(&single, values + index * (int64_t)sizeof(single), sizeof(single));
        return single;
    }
    memcpy(&half, values + index * (int64_t)sizeof(half), sizeof(half));
    return ferry_float_from(dtype, half);
}

static void write_value(ferry_dtype dtype, char *values, int64_t index, double value)
{
    if (dtype == FERRY_F64) {
        memcpy(values + index * (int64_t)sizeof(value), &value, sizeof(value));
    } else if (dtype == FERRY_F32) {
        const float single = (float)value;
        memcpy(values + index * (int64_t)sizeof(single), &single, sizeof(single));
    } else {
        const uint16_t half = (uint16_t)ferry_float_to(dtype, ferry_double_to_float(value, true));
        memcpy(values + index * (int64_t)sizeof(half), &half, sizeof(half));
    }
}

/*
 * Quantizing to whole words fetches the values plus the residual, and clears the residual. Only a
 * residual that was loaded or written by the caller is not zero already.
 */
static ferry_status stage_with_residuals(ferry_reducer *r, ferry_dtype real, ferry_error *err)
{
    size_t count = 0;
    for (const ferry_member *m = r->members; m < r->members + r->count; m++) {
        if (!m->is_plain || ferry_real_dtype(m) != real)
            continue;
        r->plain_matrices[count++] = (ferry_matrix){
            .values = ferry_flat_view(m->values, 0, m->like.dtype, &m->count),
            .packed = ferry_flat_view(m->staged, 0, FERRY_U8, &m->staged_bytes),
            .residual = m->flat_residual.data != NULL ? &m->flat_residual : NULL,
        };
    }
    const ferry_quantize_options whole_words = ferry_coding(ferry_dtype_bits(real), 0, 0);
    return count > 0 ? ferry_quantize(r->plain_matrices, count, &whole_words, err) : FERRY_OK;
}

ferry_status ferry_plain_fetch(ferry_reducer *r, ferry_error *err)
{
    FERRY_TRY(stage_with_residuals(r, FERRY_F32, err));
    FERRY_TRY(stage_with_residuals(r, FERRY_F64, err));
    for (size_t index = 0; index < r->count; index++) {
        const ferry_member *m = &r->members[index];
        const ferry_dtype real = ferry_real_dtype(m);
        for (int rank = 0; m->is_plain && rank < r->transport.ranks; rank++) {
            const ferry_stripe *s = ferry_stripe_at(r, rank, index);
            for (int64_t i = 0; i < s->count; i++)
                write_value(m->like.dtype, r->regions[rank].data + s->offset, i,
                            read_value(real, m->staged, FERRY_HEADER_WORDS + s->first + i));
        }
    }
    return FERRY_OK;
}

/* Divides before narrowing, since a sum of float16 may overflow where its mean does not. */
void ferry_plain_sum(ferry_reducer *r)
{
    const int ranks = r->transport.ranks;
    const double divisor = (r->options.flags & FERRY_REDUCE_MEAN) != 0 ? ranks : 1;
    for (size_t index = 0; index < r->count; index++) {
        const ferry_member *m = &r->members[index];
        const ferry_stripe *s = ferry_stripe_at(r, r->transport.rank, index);
        for (int64_t i = 0; m->is_plain && i < s->count; i++) {
            double sum = 0;
            for (int rank = 0; rank < ranks; rank++)
                sum += read_value(m->like.dtype, r->arrivals[rank].data + s->offset, i);
            write_value(m->like.dtype, r->regions[r->transport.rank].data + s->offset, i,
                        sum / divisor);
        }
    }
}

ferry_status ferry_plain_store(ferry_reducer *r, ferry_error *err)
{
    size_t count = 0;
    for (size_t index = 0; index < r->count; index++) {
        const ferry_member *m = &r->members[index];
        for (int rank = 0; m->is_plain && rank < r->transport.ranks; rank++) {
            const ferry_stripe *s = ferry_stripe_at(r, rank, index);
            const int64_t skipped = s->first * ferry_value_bytes(m->like.dtype);
            if (s->count > 0)
                r->plain_pairs[count++] = (ferry_pair){
                    .dst = ferry_flat_view(m->values, skipped, FERRY_U8, &s->bytes),
                    .src = ferry_flat_view(r->regions[rank].data, s->offset, FERRY_U8, &s->bytes),
                };
        }
    }
    const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                        .stream = FERRY_STREAM_NONE};
    return count > 0 ? ferry_copy_many(r->plain_pairs, count, &at_once, err) : FERRY_OK;
}
