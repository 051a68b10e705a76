/* Setting up the kernel of decode.cu. */
#include "backend/cuda/decode.h"

#include "backend/cuda/kernels.h"
#include "base/numbers.h"

static void add_axis(ferry_decode_launch *l, const ferry_decoding *d, int index)
{
    const ferry_axis *axis = &d->blocks.axes[index];
    int64_t size = axis->size;
    ferry_decode_axis made = {.dst_stride = axis->strides[FERRY_DST],
                              .src_stride =
                                  (uint32_t)(axis->strides[FERRY_SRC] * d->scheme.elements)};
    if (index == 0) {
        size *= d->scheme.elements / FERRY_DECODE_STRIP;
        made.dst_stride = d->value_stride * FERRY_DECODE_STRIP;
        made.src_stride = FERRY_DECODE_STRIP;
        l->row_axis = l->rank;
    }
    made.size = ferry_divisor_of(size);
    l->axes[l->rank++] = made;
    l->strip_count *= (uint32_t)size;
}

ferry_status ferry_cuda_decode(ferry_device *device, ferry_stream stream, const ferry_decoding *d,
                               ferry_error *err)
{
    const ferry_box *blocks = &d->blocks;
    const int64_t first_column = blocks->offsets[FERRY_CHANNEL];
    const int64_t width = blocks->axes->size * d->scheme.elements;
    ferry_decode_launch l = {
        .scheme = d->scheme,
        .codes = d->codes,
        .scales = d->scales,
        .dst = ferry_box_address(blocks, FERRY_DST),
        .value_stride = d->value_stride,
        .dtype = blocks->ends[FERRY_DST].dtype,
        .strip_count = 1,
        .first_kept = (uint32_t)-ferry_least(first_column, 0),
        .end_kept = (uint32_t)ferry_least(width, d->columns - first_column),
    };

    /* Neighbouring threads write neighbouring memory, also if the destination is transposed. */
    const int densest = ferry_decoding_densest_axis(d);
    add_axis(&l, d, densest);
    uint64_t misalignment = l.dst | (uint64_t)d->value_stride;
    for (int i = 0; i < blocks->rank; i++) {
        misalignment |= (uint64_t)blocks->axes[i].strides[FERRY_DST];
        if (i != densest)
            add_axis(&l, d, i);
    }
    l.is_aligned = misalignment % (uint64_t)ferry_end_bytes(&blocks->ends[FERRY_DST]) == 0;
    const unsigned grid = (unsigned)ferry_divide_up(l.strip_count, FERRY_DECODE_THREADS);
    return ferry_cuda_launch(device, stream, FERRY_KERNEL_DECODE, grid, FERRY_DECODE_THREADS, 0, &l,
                             err);
}
