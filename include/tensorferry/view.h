/** Element types, and views: descriptions of tensors that own nothing. */
#ifndef TENSORFERRY_VIEW_H
#define TENSORFERRY_VIEW_H

#include <tensorferry/file.h>

FERRY_BEGIN_DECLS

#define FERRY_MAX_RANK 32

typedef enum ferry_dtype {
    FERRY_U8 = 0,
    FERRY_I8 = 1,
    FERRY_U16 = 2,
    FERRY_I16 = 3,
    FERRY_U32 = 4,
    FERRY_I32 = 5,
    FERRY_U64 = 6,
    FERRY_I64 = 7,
    FERRY_BOOL = 8,
    FERRY_F16 = 9,
    FERRY_BF16 = 10,
    FERRY_F32 = 11,
    FERRY_F64 = 12,
    FERRY_C64 = 13, /**< A pair of F32. */
    FERRY_F8_E4M3FN = 14,
    FERRY_F8_E5M2 = 15,
    FERRY_F8_E8M0 = 16,
    FERRY_F8_E4M3FNUZ = 17,
    FERRY_F8_E5M2FNUZ = 18,
    FERRY_F6_E2M3 = 19,
    FERRY_F6_E3M2 = 20,
    FERRY_F4_E2M1 = 21
} ferry_dtype;

typedef struct ferry_layout ferry_layout;

/**
 * The first element is `offset` bytes past `data`, or `offset` bytes into `file`. The library works
 * out whether `data` is pageable, pinned or on a GPU. An empty view needs neither.
 *
 * Strides may be negative or unaligned, and in a source zero.
 *
 * A dtype smaller than a byte is packed, and must fill whole bytes. With strides so must each row,
 * and the last stride is 0.
 */
typedef struct ferry_view {
    void *data;
    ferry_file *file;
    uint64_t offset;
    const int64_t *shape;   /**< `rank` sizes, counted in elements; NULL for a scalar. */
    const int64_t *strides; /**< `rank` steps, counted in bytes; NULL for dense row-major. */
    int rank;               /**< 0, for a scalar, to FERRY_MAX_RANK. */
    ferry_dtype dtype;
    const ferry_layout *layout; /**< In place of strides; see layout.h. May be NULL. */
} ferry_view;

/** A tensor with its name, as a checkpoint or a stash lists it. */
typedef struct ferry_entry {
    const char *name;
    ferry_view view;
    uint64_t bytes; /**< When stored densely. Calls that take entries do not read it. */
} ferry_entry;

/** The indexes of one axis from `start` up to, but not including, `stop`. */
typedef struct ferry_slice {
    int axis;
    int64_t start;
    int64_t stop;
} ferry_slice;

/**
 * A dense view of memory, which points to `shape` and does not copy it. `data` may point to const
 * if the view is only used as a source, which the library never writes.
 */
#if defined(__GNUC__) && __GNUC__ >= 11
__attribute__((access(none, 1))) /* or GCC would warn about a destination that is uninitialised */
#endif
FERRY_API ferry_view
ferry_view_of(const void *data, ferry_dtype dtype, int rank, const int64_t *shape);

/** A static name such as "bfloat16", or NULL if `dtype` is not one. */
FERRY_API const char *ferry_dtype_name(ferry_dtype dtype);

/** The static name that safetensors files use, such as "BF16", or NULL if `dtype` is not one. */
FERRY_API const char *ferry_dtype_safetensors_name(ferry_dtype dtype);

/** The size of one element in bits, or 0 if `dtype` is not one. */
FERRY_API int ferry_dtype_bits(ferry_dtype dtype);

/** Finds a dtype by that name or by the one in safetensors, such as "BF16", in either case. */
FERRY_API FERRY_NODISCARD ferry_status ferry_dtype_get(const char *name, ferry_dtype *dtype,
                                                       ferry_error *err);

/** True for the floats that can be cast: F16, BF16, F32, F64, F8_E4M3FN and F8_E5M2. */
FERRY_API bool ferry_dtype_is_float(ferry_dtype dtype);

/**
 * Checks the view's dtype, shape and layout, and gives its size in that layout, padding included,
 * or else when stored densely.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_view_bytes(const ferry_view *view, uint64_t *bytes,
                                                        ferry_error *err);

/**
 * Describes a part of a view that has no layout. `part` points to `shape` and `strides`, which need
 * room for the rank. It may be `view` itself, with the same arrays, to slice another axis.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_view_slice(const ferry_view *view,
                                                        const ferry_slice *slice, int64_t *shape,
                                                        int64_t *strides, ferry_view *part,
                                                        ferry_error *err);

FERRY_END_DECLS

#endif
