/*
 * Boxes: every conversion comes down to these. A box is a rectangular set of elements with a stride
 * for each axis in the destination, in the source, and in the table of scales.
 */
#ifndef FERRY_TENSOR_BOX_H
#define FERRY_TENSOR_BOX_H

#include <string.h>

#include <tensorferry/convert.h>

#include "tensor/affine.h"

typedef enum ferry_role {
    FERRY_DST,
    FERRY_SRC,
    FERRY_CHANNEL,
    FERRY_ROLES,
} ferry_role;

enum {
    FERRY_BOX_AXES = FERRY_MAX_RANK
};

typedef struct ferry_axis {
    int64_t size;
    int64_t strides[FERRY_ROLES];
} ferry_axis;

typedef struct ferry_end {
    uint64_t base;     /* an address, or a file offset */
    ferry_dtype dtype; /* of a byte or more */
    int packed_bits;   /* nonzero: so many are stored, and its offset and strides count bits */
    bool saturates;    /* packing clamps, rather than keep the low bits */
} ferry_end;

typedef struct ferry_box {
    ferry_end ends[2];
    int64_t offsets[FERRY_ROLES]; /* of the first element */
    const ferry_affine *affines;  /* by channel; NULL for no scaling */
    uint64_t fill;
    bool is_fill; /* every element is `fill`, and the source is only a dtype */
    int rank;
    ferry_axis axes[FERRY_BOX_AXES]; /* innermost first, and none is empty */
} ferry_box;

/* A pair of views to make boxes of, for ferry_map(). */
typedef struct ferry_mapping {
    const ferry_view *views[2]; /* by role: matched, not empty, and with extents that are checked */
    uint64_t bases[2];          /* of their first elements */
    const ferry_affine *affines;
    int channel_axis;            /* -1 unless there is an affine for each channel */
    const ferry_scaling *blocks; /* NULL unless there is an affine for each of its blocks */
    /* Gets each box. No two write the same bit. */
    ferry_status (*take)(void *context, const ferry_box *box, ferry_error *err);
    void *context;
} ferry_mapping;

/* Of the struct, without the axes that it does not use. */
static inline size_t ferry_box_size(const ferry_box *box)
{
    return offsetof(ferry_box, axes) + (size_t)box->rank * sizeof(ferry_axis);
}

static inline void ferry_box_copy(ferry_box *copy, const ferry_box *box)
{
    memcpy(copy, box, ferry_box_size(box));
}

/* Of one element, unpacked. */
static inline int64_t ferry_end_bytes(const ferry_end *end)
{
    return ferry_dtype_bits(end->dtype) / 8;
}

/* The stride of elements that lie side by side. */
static inline int64_t ferry_end_step(const ferry_end *end)
{
    return end->packed_bits != 0 ? end->packed_bits : ferry_end_bytes(end);
}

/* For an end that is not packed. */
static inline uint64_t ferry_box_address(const ferry_box *box, ferry_role role)
{
    return box->ends[role].base + (uint64_t)box->offsets[role];
}

static inline bool ferry_box_casts(const ferry_box *box)
{
    return box->ends[FERRY_DST].dtype != box->ends[FERRY_SRC].dtype || box->affines != NULL;
}

/* Whether it only moves whole bytes from its source. */
static inline bool ferry_box_is_raw(const ferry_box *box)
{
    return !ferry_box_casts(box) && !box->is_fill &&
           (box->ends[FERRY_DST].packed_bits | box->ends[FERRY_SRC].packed_bits) == 0;
}

int64_t ferry_box_elements(const ferry_box *box);

/* Drops axes of size 1, and joins neighbours that continue each other in every role. */
void ferry_box_merge(ferry_box *box);

/* Turns and sorts the axes so that `role` goes forward through memory, and merges them. */
void ferry_box_order(ferry_box *box, ferry_role role);

/* Sorts the axes so that a range of elements is in long stretches at both ends. */
void ferry_box_order_for_both(ferry_box *box);

/* The axes' numbers, from the shortest stride of `role` to the longest. Zero strides come last. */
void ferry_box_rank_axes(const ferry_box *box, ferry_role role, int order[FERRY_BOX_AXES]);

/* How many of the first elements lie side by side at that end. */
int64_t ferry_box_stretch(const ferry_box *box, ferry_role role);

/* Whether that end is unpacked, and has no gaps in the order of the axes. */
bool ferry_box_is_dense(const ferry_box *box, ferry_role role);

/* Whether the innermost axis lies side by side at both ends. */
bool ferry_box_has_rows(const ferry_box *box);

/* The bytes that an end reaches, from `*begin` to before `*end`. */
void ferry_box_extent(const ferry_box *box, ferry_role role, uint64_t *begin, uint64_t *end);

/* Keeps `count` indexes of one axis, from `start` on. */
void ferry_box_narrow(ferry_box *box, int axis, int64_t start, int64_t count);

/* Makes `part` the longest box of at most `most` elements from the `first` on, and counts it. */
int64_t ferry_box_take(const ferry_box *box, int64_t first, int64_t most, ferry_box *part);

/* A count of at most `most`, at whose multiples ferry_box_take() gives few and regular parts. */
int64_t ferry_box_granule(const ferry_box *box, int64_t most);

/* Replaces one end with dense memory. Unless it `casts`, the box then only moves the elements. */
void ferry_box_redirect(ferry_box *box, ferry_role role, uint64_t address, bool casts);

/*
 * Grows `extents`, which start at 1 or more, into a tile of at most `most` elements that is about
 * as long in the source as, divided by `dst_weight`, in the destination. The box is in the
 * destination's order.
 */
void ferry_box_tile(const ferry_box *box, int64_t most, int64_t dst_weight,
                    int64_t extents[FERRY_BOX_AXES]);

/* A place in a walk over the axes from some one outwards. */
typedef struct ferry_cursor {
    int64_t offsets[FERRY_ROLES];
    int64_t indexes[FERRY_BOX_AXES];
} ferry_cursor;

static inline void ferry_cursor_begin(ferry_cursor *cursor, const ferry_box *box)
{
    memcpy(cursor->offsets, box->offsets, sizeof(cursor->offsets));
    memset(cursor->indexes, 0, (size_t)box->rank * sizeof(int64_t));
}

/* False after the last place. */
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
