/** Gather and scatter: copying chosen rows of one tensor to chosen rows of another. */
#ifndef TENSORFERRY_ROWS_H
#define TENSORFERRY_ROWS_H

#include <tensorferry/copy.h>

FERRY_BEGIN_DECLS

/**
 * Copies row `src_index[i]` of `src` to row `dst_index[i]` of `dst`, for every i. A row is one
 * position on the first axis. Rows of `dst` that are not named keep their values.
 *
 * An index is a vector of FERRY_I32 or FERRY_I64. NULL stands for all of that view's rows, in
 * order. Each of the four views may be in any place, and may have strides. Rows are cast as
 * ferry_copy() casts. `dst` and `src` may be the same tensor, if no row is both read and written,
 * other than one that is copied onto itself.
 *
 * Order:    the indexes, like the rows, are read after the work now on `options->stream`.
 * Blocking: until all rows have arrived.
 * Errors:   FERRY_E_INVALID for an index that is negative or too large, or for a row of `dst` that
 *           is named twice; nothing has then been written. FERRY_E_UNSUPPORTED for a layout.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_copy_rows(const ferry_view *dst, const ferry_view *dst_index, const ferry_view *src,
                const ferry_view *src_index, const ferry_copy_options *options, ferry_error *err);

FERRY_END_DECLS

#endif
