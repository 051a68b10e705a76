/**
 * Conversions. A copy between views of different dtypes casts each element, to the same bits on
 * every device:
 *
 *  - To a float it is rounded once, to nearest even. Too large a value gives infinity, or NaN in
 *    float8_e4m3fn, which has none.
 *  - A float to an integer is truncated and saturates, and NaN gives 0.
 *  - An integer to an integer keeps its low bits.
 *  - To bool it is "not zero".
 *
 * The dtypes that cast are bool, the integers, and those of ferry_dtype_is_float().
 */
#ifndef TENSORFERRY_CONVERT_H
#define TENSORFERRY_CONVERT_H

#include <tensorferry/layout.h>

FERRY_BEGIN_DECLS

/**
 * Makes each element `x * scale + bias` before it is cast. The product and the sum are each rounded
 * to float32, or to float64 if either dtype is that or an integer of 32 or 64 bits.
 */
typedef struct ferry_scaling {
    size_t struct_size;
    const double *scale;
    size_t scale_count; /**< 0 for none, 1 for the whole tensor, or the number of channels. */
    const double *bias;
    size_t bias_count;    /**< Likewise. */
    int64_t channel_axis; /**< Of the logical shape. Unused unless a count is over 1. */
    /**
     * In place of channels: the size of a block along each axis. A count over 1 is then the number
     * of blocks, whose values are in row-major order. The last block of an axis may be cut short.
     */
    const int64_t *block_shape;
    /** For a slice of a tensor: where along each axis of its first block it starts. NULL for 0s. */
    const int64_t *block_offsets;
} ferry_scaling;

/** What a tensor that the library allocates is to become. All that it points to is copied. */
typedef struct ferry_form {
    size_t struct_size;
    const ferry_dtype *dtype;     /**< NULL for the source's. */
    const ferry_layout *layout;   /**< NULL for dense row-major. */
    const ferry_scaling *scaling; /**< May be NULL. */
} ferry_form;

FERRY_END_DECLS

#endif
