/*
 * Every conversion is done as one or more boxes. A box is a rectangular set of elements, with a
 * stride for each axis in the destination, in the source, and in the table of scales.
 */
#ifndef FERRY_TENSOR_BOX_H
#define FERRY_TENSOR_BOX_H

#include <string.h>

#include <tensorferry/view.h>

#include "tensor/affine.h"

/* What an offset or a stride is for. A box's two ends are the destination and the source. */
typedef enum ferry_role {
    FERRY_DST,
    FERRY_SRC,
    FERRY_CHANNEL, /* the index into the table of scales */
    FERRY_ROLES,
} ferry_role;

typedef struct ferry_axis {
    int64_t size;
    int64_t strides[FERRY_ROLES];
} ferry_axis;

typedef struct ferry_end {
    uint64_t base;     /* an address, or a file offset */
    ferry_dtype dtype; /* of a byte or more */
    int packed_bits;   /* 0, or the bits stored for each element; offsets then count bits */
    bool saturates;    /* packing clamps a value, rather than keeping its low bits */
} ferry_end;

typedef struct ferry_box {
    ferry_end ends[2];
    int64_t offsets[FERRY_ROLES]; /* of the first element */
    const ferry_affine *affines;  /* by channel; NULL for no scaling */
    uint64_t fill;
    bool is_fill; /* every element is `fill`, and the source is only a dtype */
    int rank;
    ferry_axis axes[FERRY_MAX_RANK]; /* innermost first, and none is empty */
} ferry_box;

/* The size of the struct, without the axes that this box does not use. */
static inline size_t ferry_box_size(const ferry_box *box)
{
    return offsetof(ferry_box, axes) + (size_t)box->rank * sizeof(ferry_axis);
}

static inline void ferry_box_copy(ferry_box *copy, const ferry_box *box)
{
    memcpy(copy, box, ferry_box_size(box));
}

/* The size of one element, unpacked. */
static inline int64_t ferry_end_bytes(const ferry_end *end)
{
    return ferry_dtype_bits(end->dtype) / 8;
}

/* The stride of contiguous elements. */
static inline int64_t ferry_end_step(const ferry_end *end)
{
    return end->packed_bits != 0 ? end->packed_bits : ferry_end_bytes(end);
}

/* The address of the first element, for an end that is not packed. */
static inline uint64_t ferry_box_address(const ferry_box *box, ferry_role role)
{
    return box->ends[role].base + (uint64_t)box->offsets[role];
}

static inline bool ferry_box_casts(const ferry_box *box)
{
    return box->ends[FERRY_DST].dtype != box->ends[FERRY_SRC].dtype || box->affines != NULL;
}

/* Whether the box only copies whole bytes: it does not cast, fill, pack or unpack. */
static inline bool ferry_box_is_raw(const ferry_box *box)
{
    return !ferry_box_casts(box) && !box->is_fill &&
           (box->ends[FERRY_DST].packed_bits | box->ends[FERRY_SRC].packed_bits) == 0;
}

int64_t ferry_box_elements(const ferry_box *box);

/* Drops axes of size 1, and joins neighbours that continue each other in every role. */
void ferry_box_merge(ferry_box *box);

/* Reverses and sorts the axes so that `role` goes forward through memory, and merges them. */
void ferry_box_order(ferry_box *box, ferry_role role);

/* Sorts the axes so that consecutive elements form long contiguous stretches at both ends. */
void ferry_box_order_for_both(ferry_box *box);

/* The axes' numbers, from the shortest stride of `role` to the longest. Zero strides come last. */
void ferry_box_axes_by_stride(const ferry_box *box, ferry_role role, int order[FERRY_MAX_RANK]);

/* How many elements, from the first, are contiguous at that end. */
int64_t ferry_box_stretch(const ferry_box *box, ferry_role role);

/* Whether that end is unpacked, and has no gaps in the order of the axes. */
bool ferry_box_is_dense(const ferry_box *box, ferry_role role);

/* Whether the innermost axis is contiguous at both ends. */
bool ferry_box_has_rows(const ferry_box *box);

/* The bytes that an end reaches, from `*begin` to before `*end`. */
void ferry_box_extent(const ferry_box *box, ferry_role role, uint64_t *begin, uint64_t *end);

/* Keeps `count` indexes of one axis, from `start` on. */
void ferry_box_narrow(ferry_box *box, int axis, int64_t start, int64_t count);

/*
 * Sets `part` to the largest box that starts at element `first` and has at most `most` consecutive
 * elements. Returns how many it has.
 */
int64_t ferry_box_take(const ferry_box *box, int64_t first, int64_t most, ferry_box *part);

/*
 * A number of elements, at most `most`. Cutting at its multiples makes ferry_box_take() give few
 * and regular parts.
 */
int64_t ferry_box_granule(const ferry_box *box, int64_t most);

/*
 * Replaces one end with dense memory at `address`. If `casts`, that end keeps its dtype. Otherwise
 * it takes the other end's dtype, and the box only copies.
 */
void ferry_box_redirect(ferry_box *box, ferry_role role, uint64_t address, bool casts);

/*
 * Grows `extents`, which start at 1 or more, into a tile of at most `most` elements. The tile's
 * contiguous length in the destination is about `dst_weight` times that in the source. The box must
 * be in the destination's order.
 */
void ferry_box_tile(const ferry_box *box, int64_t most, int64_t dst_weight,
                    int64_t extents[FERRY_MAX_RANK]);

/* A position in a walk over a box's outer axes. */
typedef struct ferry_cursor {
    int64_t offsets[FERRY_ROLES];
    int64_t indexes[FERRY_MAX_RANK];
} ferry_cursor;

static inline void ferry_cursor_begin(ferry_cursor *cursor, const ferry_box *box)
{
    memcpy(cursor->offsets, box->offsets, sizeof(cursor->offsets));
    memset(cursor->indexes, 0, (size_t)box->rank * sizeof(int64_t));
}

/* Steps along the axes from `first_axis` outwards. Returns false after the last position. */
static inline bool ferry_cursor_next(ferry_cursor *cursor, const ferry_box *box, int first_axis)
{
    for (int i = first_axis; i < box->rank; i++) {
        const ferry_axis *axis = &box->axes[i];
        const bool wraps = ++cursor->indexes[i] == axis->size;
        for (int role = 0; role < FERRY_ROLES; role++)
            cursor->offsets[role] += axis->strides[role] * (wraps ? 1 - axis->size : 1);
        if (!wraps)
            return true;
        cursor->indexes[i] = 0;
    }
    return false;
}

static inline uint64_t ferry_cursor_address(const ferry_cursor *cursor, const ferry_box *box,
                                            ferry_role role)
{
    return box->ends[role].base + (uint64_t)cursor->offsets[role];
}

#endif
