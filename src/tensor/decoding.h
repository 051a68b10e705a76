/* A decoding turns a box of quantized blocks into values at a strided destination. */
#ifndef FERRY_TENSOR_DECODING_H
#define FERRY_TENSOR_DECODING_H

#include "tensor/box.h"
#include "tensor/scheme.h"

/*
 * The elements of `blocks` are whole blocks, and its three roles give, for each block:
 *
 *   FERRY_DST      the address of its first value
 *   FERRY_SRC      its index in `codes` and in `scales`
 *   FERRY_CHANNEL  the column of its first value
 *
 * The axes are in the source's order, and the first runs along a row, even if its size is 1.
 * Only the values in columns 0 to `columns` - 1 are written, so a row may start or end in a block.
 */
typedef struct ferry_decoding {
    ferry_scheme scheme;
    uint64_t codes; /* addresses */
    uint64_t scales;
    int64_t columns;
    int64_t value_stride; /* in the destination, from one column to the next */
    ferry_box blocks;     /* last, since only the axes that it uses need be stored */
} ferry_decoding;

/* The codes and the scale of one block. */
static inline int64_t ferry_scheme_bytes(const ferry_scheme *scheme)
{
    return scheme->code_bytes + scheme->scale_bytes;
}

static inline void ferry_decoding_copy(ferry_decoding *copy, const ferry_decoding *d)
{
    memcpy(copy, d, offsetof(ferry_decoding, blocks) + ferry_box_size(&d->blocks));
}

/* The axis along which the destination's values are closest. */
int ferry_decoding_densest_axis(const ferry_decoding *d);

/* Says that the blocks now lie at these addresses, with no gaps, in the order of the axes. */
void ferry_decoding_redirect(ferry_decoding *d, uint64_t codes, uint64_t scales);

/*
 * Gives the box that takes the values from `floats` to the destination. That array has all the
 * values of the blocks, in the order of the axes.
 */
void ferry_decoding_values(const ferry_decoding *d, uint64_t floats, ferry_box *values);

#endif
