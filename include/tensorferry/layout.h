/**
 * Layouts: how a device stores a tensor, in blocks, with padding or packed into bits. A view that
 * has one keeps its logical shape, so it can be copied to or from any other view of that shape.
 * A copy into it also writes all its padding.
 */
#ifndef TENSORFERRY_LAYOUT_H
#define TENSORFERRY_LAYOUT_H

#include <tensorferry/view.h>

FERRY_BEGIN_DECLS

#define FERRY_MAX_LEVELS 32

/**
 * One digit of an element's position. The first level of an axis holds the index divided by its
 * `step`, the next one the remainder divided by its own, and so on to a step of 1. Each level has
 * room for all that the one before can leave it; the places that no element takes are padding.
 */
typedef struct ferry_level {
    int axis;   /**< Of the logical shape. The 8 past its rank can be used too, and have size 1. */
    bool joins; /**< It is part of the same physical axis as the level before. */
    int64_t step; /**< 0 means 1. */
    /** Nonzero: the physical axis that starts here is padded to a multiple of this. */
    int64_t multiple;
} ferry_level;

/**
 * Spreads a tensor along a diagonal, before the levels apply. `axis` is cut into groups of
 * `group_size`, and the later axis `across` is made `groups` times as long. Group g takes part
 * g % groups of it, and the other parts are padding.
 */
typedef struct ferry_diagonal {
    int axis;
    int across;
    int64_t group_size;
    int64_t groups; /**< 0 for no diagonal. */
} ferry_diagonal;

/**
 * Puts `size` places of padding before the index `at` of one axis, before the levels apply. The
 * part of the axis after the gap can then start a block of its own.
 */
typedef struct ferry_gap {
    int axis; /**< Of the logical shape, and neither merged with another nor on the diagonal. */
    int64_t at;
    int64_t size; /**< 0 for no gap. */
} ferry_gap;

/** Fill it in yourself, or by ferry_layout_get(). It points to nothing, so it may be copied. */
struct ferry_layout {
    size_t struct_size;
    int rank; /**< Of the logical shape. */
    int level_count;
    ferry_level levels[FERRY_MAX_LEVELS]; /**< Outermost first; stored row-major. */
    /** Bit N: axis N has no levels, and counts as the inner part of the axis before it. */
    uint32_t merged_axes;
    /**
     * 1, 2 or 4: each uint8, int8 or bool is stored as an integer of that width, the first element
     * in a byte's lowest bits. The default is the dtype's own width.
     */
    int bits;
    ferry_diagonal diagonal;
    /** What padding holds: an integer's value, or the bits of any other dtype. */
    int64_t fill;
    ferry_gap gap;
};

typedef struct ferry_layout_options {
    size_t struct_size;
    /**
     * For a shape of lower rank than the layout's: the letter of each of its axes, as in "CH". Only
     * FRACTAL_ZN_LSTM takes them out of order, as in "CN" or "HWCN".
     */
    const char *axes;
    int64_t groups;     /**< For FRACTAL_Z and NCHW4. The default is 1. */
    int64_t zero_point; /**< Of a quantised tensor. Some layouts pad with it, the rest with 0. */
    int bits;           /**< As in ferry_layout. */
    int split_axis;     /**< For IMAGE2D: the first axis of a row. The default is 1. */
    /** For IMAGE2D and NHWCD4I: rows start at multiples of both. Each is 0 or a power of two. */
    uint32_t pitch_alignment_bytes;
    uint32_t pitch_alignment_pixels;
    uint64_t pitch_bytes; /**< Nonzero: this pitch, rather than the least that is allowed. */
    int64_t input_size;   /**< For FRACTAL_ZN_RNN: the rows that are for the layer's input. */
    int64_t hidden_size;  /**< For FRACTAL_ZN_RNN and ND_RNN_BIAS: the columns of one gate. */
} ferry_layout_options;

/**
 * Fills `layout`, whose `struct_size` the caller sets, for tensors of the dtype and shape of
 * `like`. Upper and lower case are the same in `name`.
 *
 * Errors: FERRY_E_INVALID for an unknown name, or a shape, dtype or option that it cannot take.
 *         FERRY_E_UNSUPPORTED for FRACTAL_ZN_RNN of uint8 or int8, whose order is not defined.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_layout_get(const char *name, const ferry_view *like,
                                                        const ferry_layout_options *options,
                                                        ferry_layout *layout, ferry_error *err);

/** The static names that ferry_layout_get() knows. NULL past the last. */
FERRY_API const char *ferry_layout_name(size_t index);

/**
 * Gives the shape that the view is stored in, counted in elements and with its padding. For a view
 * with no layout that is its own. For the size, see ferry_view_bytes().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_view_physical_shape(const ferry_view *view, int *rank,
                                                                 int64_t shape[FERRY_MAX_LEVELS],
                                                                 ferry_error *err);

FERRY_END_DECLS

#endif
