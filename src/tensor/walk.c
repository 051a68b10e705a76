#include "tensor/walk.h"

/* Keeps the axes in order of destination stride, so that writes go forward through memory. */
static void insert_axis(ferry_walk *walk, ferry_axis axis)
{
    if (axis.dst_stride < 0) {
        walk->dst_offset += axis.dst_stride * (axis.size - 1);
        walk->src_offset += axis.src_stride * (axis.size - 1);
        axis.dst_stride = -axis.dst_stride;
        axis.src_stride = -axis.src_stride;
    }
    int at = walk->rank++;
    for (; at > 0 && walk->axes[at - 1].dst_stride > axis.dst_stride; at--)
        walk->axes[at] = walk->axes[at - 1];
    walk->axes[at] = axis;
}

/* Folds into the run each innermost axis that continues it on both sides. */
static void merge_axes(ferry_walk *walk)
{
    int merged = 0;
    for (; merged < walk->rank; merged++) {
        const ferry_axis *axis = &walk->axes[merged];
        if (axis->dst_stride != (int64_t)walk->run_bytes || axis->src_stride != axis->dst_stride)
            break;
        walk->run_bytes *= (uint64_t)axis->size;
    }
    walk->rank -= merged;
    for (int i = 0; i < walk->rank; i++)
        walk->axes[i] = walk->axes[i + merged];
}

void ferry_walk_begin(ferry_walk *walk, const ferry_view *dst, const ferry_view *src,
                      uint64_t bytes)
{
    walk->dst_offset = 0;
    walk->src_offset = 0;
    walk->rank = 0;
    walk->run_bytes = bytes;
    walk->run_count = 1;
    if (dst->strides == NULL && src->strides == NULL)
        return;

    int64_t dense_stride = ferry_dtype_bits(dst->dtype) / 8;
    walk->run_bytes = (uint64_t)dense_stride;
    for (int axis = dst->rank - 1; axis >= 0; axis--) {
        const int64_t size = dst->shape[axis];
        if (size > 1)
            insert_axis(walk, (ferry_axis){
                                  .size = size,
                                  .dst_stride = dst->strides ? dst->strides[axis] : dense_stride,
                                  .src_stride = src->strides ? src->strides[axis] : dense_stride,
                              });
        dense_stride *= size;
    }
    merge_axes(walk);
    walk->run_count = bytes / walk->run_bytes;
}

void ferry_walk_next(ferry_walk *walk)
{
    for (ferry_axis *axis = walk->axes; axis < walk->axes + walk->rank; axis++) {
        if (++axis->index < axis->size) {
            walk->dst_offset += axis->dst_stride;
            walk->src_offset += axis->src_stride;
            return;
        }
        axis->index = 0;
        walk->dst_offset -= axis->dst_stride * (axis->size - 1);
        walk->src_offset -= axis->src_stride * (axis->size - 1);
    }
}
