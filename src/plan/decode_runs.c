#include "plan/decode_runs.h"

#include "plan/decoded_file.h"

enum {
    VALUE_BYTES = sizeof(float)
};

/* Whether the box is contiguous rows that do not overlap, and are whole blocks apart. */
static bool has_regular_rows(const ferry_box *box, int64_t block_bytes)
{
    if (box->rank == 0 || box->axes->strides[FERRY_SRC] != VALUE_BYTES)
        return false;
    for (const ferry_axis *axis = box->axes + 1; axis < box->axes + box->rank; axis++) {
        const int64_t stride = axis->strides[FERRY_SRC];
        if (stride % block_bytes != 0 || stride < box->axes->size * VALUE_BYTES)
            return false;
    }
    return true;
}

bool ferry_decode_run_make(ferry_decode_run *made, const ferry_file *file, const ferry_box *values)
{
    if (values->is_fill || values->affines != NULL || values->ends[FERRY_SRC].dtype != FERRY_F32 ||
        values->ends[FERRY_DST].packed_bits != 0)
        return false;
    ferry_decoding *d = &made->decoding;
    ferry_box *box = &d->blocks;
    ferry_box_copy(box, values);
    ferry_box_order(box, FERRY_SRC);
    uint64_t begin = 0;
    uint64_t end = 0;
    ferry_box_extent(box, FERRY_SRC, &begin, &end);
    ferry_encoded *tensor = made->tensor = ferry_decoded_file_find(file, begin);
    const int64_t elements = tensor->scheme.elements;
    if (begin % VALUE_BYTES != 0 || end > ferry_encoded_end(tensor) ||
        !has_regular_rows(box, elements * VALUE_BYTES))
        return false;

    const int64_t first = (int64_t)(begin - tensor->offset) / VALUE_BYTES;
    const int64_t skipped = first % elements;
    d->scheme = tensor->scheme;
    d->codes = d->scales = 0;
    d->columns = box->axes->size;
    d->value_stride = box->axes->strides[FERRY_DST];
    box->ends[FERRY_SRC] = (ferry_end){.dtype = FERRY_U8};
    box->offsets[FERRY_SRC] = first / elements;
    box->offsets[FERRY_CHANNEL] = -skipped;
    box->axes[0] = (ferry_axis){.size = ferry_divide_up(skipped + d->columns, elements),
                                .strides = {[FERRY_SRC] = 1, [FERRY_CHANNEL] = elements}};
    for (int i = 1; i < box->rank; i++)
        box->axes[i].strides[FERRY_SRC] /= elements * VALUE_BYTES;

    /* Whole blocks reach further than the destination, whose strides may be vast. */
    int64_t reach = 0;
    if (__builtin_mul_overflow(d->value_stride, 4 * (d->columns + elements), &reach))
        return false;
    box->axes->strides[FERRY_DST] = elements * d->value_stride;
    box->offsets[FERRY_DST] -= skipped * d->value_stride;
    return true;
}

ferry_status ferry_decode_run_store(ferry_plan *plan, const ferry_decode_run *d, uint32_t *record,
                                    ferry_error *err)
{
    const size_t head = offsetof(ferry_decode_run, decoding.blocks);
    return ferry_plan_add_aux(plan, d, head + ferry_box_size(&d->decoding.blocks), record, err);
}

void ferry_decode_run_load(ferry_decode_run *d, const ferry_plan *plan, const ferry_run *run,
                           ferry_shift shift)
{
    ferry_box *box = &d->decoding.blocks;
    const size_t head = offsetof(ferry_decode_run, decoding.blocks.axes);
    const char *stored = (const char *)(plan->aux + run->conversion);
    memcpy(d, stored, head);
    memcpy(box->axes, stored + head, (size_t)box->rank * sizeof(ferry_axis));
    box->ends[FERRY_DST].base += shift.dst;
}

void ferry_codes_extent(const ferry_encoded *tensor, const ferry_box *blocks, uint64_t *begin,
                        uint64_t *end)
{
    ferry_box_extent(blocks, FERRY_SRC, begin, end);
    *begin = tensor->codes.at + *begin * (uint64_t)tensor->scheme.code_bytes;
    *end = tensor->codes.at + *end * (uint64_t)tensor->scheme.code_bytes;
}

uint64_t ferry_decode_run_granule(const ferry_plan *plan, const ferry_run *run, uint64_t most_bytes)
{
    ferry_decode_run d;
    ferry_decode_run_load(&d, plan, run, (ferry_shift){0});
    const int64_t unit = ferry_scheme_bytes(&d.decoding.scheme);
    return (uint64_t)(ferry_box_granule(&d.decoding.blocks, (int64_t)most_bytes / unit) * unit);
}

int64_t ferry_decode_run_take(const ferry_decode_run *d, int64_t first, int64_t most,
                              ferry_decoding *part)
{
    memcpy(part, &d->decoding, offsetof(ferry_decoding, blocks));
    return ferry_box_take(&d->decoding.blocks, first, most, &part->blocks);
}
