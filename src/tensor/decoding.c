#include "tensor/decoding.h"

#include <stdlib.h>

#include "base/numbers.h"

int ferry_decoding_densest_axis(const ferry_decoding *d)
{
    int densest = 0;
    int64_t least = llabs(d->value_stride);
    for (int i = 1; i < d->blocks.rank; i++) {
        const int64_t stride = llabs(d->blocks.axes[i].strides[FERRY_DST]);
        if (stride < least && d->blocks.axes[i].size > 1) {
            least = stride;
            densest = i;
        }
    }
    return densest;
}

void ferry_decoding_redirect(ferry_decoding *d, uint64_t codes, uint64_t scales)
{
    d->codes = codes;
    d->scales = scales;
    ferry_box_redirect(&d->blocks, FERRY_SRC, 0, true);
}

void ferry_decoding_values(const ferry_decoding *d, uint64_t floats, ferry_box *values)
{
    const int64_t first_column = d->blocks.offsets[FERRY_CHANNEL];
    const int64_t width = d->blocks.axes->size * d->scheme.elements;
    const int64_t skipped = -ferry_least(first_column, 0);
    ferry_box_copy(values, &d->blocks);
    values->offsets[FERRY_CHANNEL] = 0;
    values->axes[0] = (ferry_axis){.size = width, .strides = {[FERRY_DST] = d->value_stride}};
    values->ends[FERRY_SRC].dtype = FERRY_F32;
    ferry_box_redirect(values, FERRY_SRC, floats, true);
    ferry_box_narrow(values, 0, skipped, ferry_least(width, d->columns - first_column) - skipped);
}
