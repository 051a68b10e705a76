/* Setting up the kernel of strips.cu. */
#include "backend/cuda/strips.h"

#include <assert.h>
#include <stdlib.h>

#include "backend/cuda/kernels.h"
#include "base/numbers.h"

enum {
    WARP = 32,
    WIDEST_STORE = 16,
};

static_assert(sizeof(ferry_strips) <= 4096, "it must fit a kernel's arguments");

static ferry_strip_end end_of(const ferry_box *box, ferry_role role)
{
    const ferry_end *end = &box->ends[role];
    uint64_t misalignment = ferry_box_address(box, role);
    for (int i = 0; i < box->rank; i++)
        misalignment |= (uint64_t)box->axes[i].strides[role];
    return (ferry_strip_end){
        .base = end->base,
        .offset = box->offsets[role],
        .stride = box->axes->strides[role],
        .dtype = end->dtype,
        .bytes = (int)ferry_end_bytes(end),
        .packed_bits = end->packed_bits,
        .saturates = end->saturates,
        .is_aligned = misalignment % (uint64_t)ferry_end_bytes(end) == 0,
    };
}

/* Neighbouring threads take neighbouring elements, unless each can write its strip in one store. */
static uint32_t choose_spacing(const ferry_box *box, const ferry_strip_end *dst)
{
    const bool is_one_store =
        dst->stride == dst->bytes && dst->bytes * FERRY_STRIP_ELEMENTS <= WIDEST_STORE &&
        (dst->base + (uint64_t)dst->offset) % WIDEST_STORE == 0 &&
        (box->rank == 1 || box->axes[1].strides[FERRY_DST] % WIDEST_STORE == 0);
    const bool is_long = box->axes->size >= WARP * FERRY_STRIP_ELEMENTS / 2;
    return is_long && !is_one_store && dst->packed_bits == 0 ? WARP : 1;
}

/* The axis with the shortest source stride, or 0 if rows are already dense enough in the source. */
static int find_transposed_axis(const ferry_box *box)
{
    int order[FERRY_MAX_RANK];
    ferry_box_axes_by_stride(box, FERRY_SRC, order);
    return box->is_fill || llabs(box->axes->strides[FERRY_SRC]) <= WIDEST_STORE ? 0 : order[0];
}

static void add_axis(ferry_strips *s, const ferry_axis *axis, int64_t size)
{
    s->axes[s->rank++] = (ferry_strip_axis){.dst_stride = axis->strides[FERRY_DST],
                                            .src_stride = axis->strides[FERRY_SRC],
                                            .channel_stride = (int32_t)axis->strides[FERRY_CHANNEL],
                                            .size = ferry_divisor_of(size)};
    s->strip_count *= (uint32_t)size;
}

static void lay_axes(ferry_strips *s, const ferry_box *box)
{
    /*
     * In a transposition each thread writes adjacent elements, and adjacent threads read adjacent
     * ones.
     */
    const int transposed = find_transposed_axis(box);
    s->spacing = transposed != 0 ? 1 : choose_spacing(box, &s->dst);
    s->row_length = (uint32_t)box->axes->size;
    s->channel_stride = (int32_t)box->axes->strides[FERRY_CHANNEL];
    s->strip_count = 1;
    s->rank = 0;
    if (transposed != 0)
        add_axis(s, &box->axes[transposed], box->axes[transposed].size);
    s->row_axis = s->rank;
    add_axis(s, box->axes,
             ferry_divide_up(box->axes->size, s->spacing * FERRY_STRIP_ELEMENTS) * s->spacing);
    for (int i = 1; i < box->rank; i++) {
        if (i != transposed)
            add_axis(s, &box->axes[i], box->axes[i].size);
    }
}

/* Counts the channels from the box's lowest, which goes in `*lowest`, to its highest. */
static int64_t count_channels(const ferry_box *box, int64_t *lowest)
{
    int64_t count = 1;
    *lowest = box->offsets[FERRY_CHANNEL];
    for (const ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        const int64_t reach = axis->strides[FERRY_CHANNEL] * (axis->size - 1);
        *lowest += ferry_least(reach, 0);
        count += llabs(reach);
    }
    return count;
}

static ferry_status launch(ferry_device *device, ferry_stream stream, const ferry_box *box,
                           ferry_error *err)
{
    ferry_strips s = {
        .dst = end_of(box, FERRY_DST),
        .src = end_of(box, FERRY_SRC),
        .fill = box->fill,
        .is_fill = box->is_fill,
        .scales = box->affines != NULL,
    };
    s.via = ferry_via_for(s.dst.dtype, s.src.dtype, s.scales);
    lay_axes(&s, box);
    if (box->affines != NULL) {
        int64_t lowest = 0;
        const size_t count = (size_t)count_channels(box, &lowest);
        memcpy(s.affines, box->affines + lowest, count * sizeof(ferry_affine));
        s.channel = (int32_t)(box->offsets[FERRY_CHANNEL] - lowest);
    }
    const bool is_wide = s.via == FERRY_VIA_DOUBLE || s.dst.bytes == 8 || s.src.bytes == 8;
    const ferry_kernel kernel = is_wide ? FERRY_KERNEL_WIDE_STRIPS : FERRY_KERNEL_NARROW_STRIPS;
    const unsigned blocks = (unsigned)ferry_divide_up(s.strip_count, FERRY_STRIP_THREADS);
    return ferry_cuda_launch(device, stream, kernel, blocks, FERRY_STRIP_THREADS, 0, &s, err);
}

/* The scales travel as arguments, so a box with too many channels is halved until they fit. */
// NOLINTNEXTLINE(misc-no-recursion)
ferry_status ferry_cuda_convert_strips(ferry_device *device, ferry_stream stream,
                                       const ferry_box *box, ferry_error *err)
{
    ferry_box part;
    ferry_box_copy(&part, box);
    ferry_box_merge(&part);
    if (part.rank == 0)
        part.axes[part.rank++] = (ferry_axis){.size = 1};
    int64_t lowest = 0;
    if (count_channels(&part, &lowest) <= FERRY_STRIP_CHANNELS)
        return launch(device, stream, &part, err);

    int coarsest = 0;
    for (int i = 1; i < part.rank; i++) {
        if (llabs(part.axes[i].strides[FERRY_CHANNEL]) >
            llabs(part.axes[coarsest].strides[FERRY_CHANNEL]))
            coarsest = i;
    }
    const int64_t size = part.axes[coarsest].size;
    const int64_t half = INT64_C(1) << ferry_log2((uint64_t)size - 1);
    ferry_box_narrow(&part, coarsest, 0, half);
    FERRY_TRY(ferry_cuda_convert_strips(device, stream, &part, err));
    ferry_box_narrow(&part, coarsest, half, size - half);
    return ferry_cuda_convert_strips(device, stream, &part, err);
}
