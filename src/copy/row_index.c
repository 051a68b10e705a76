#include "copy/row_index.h"

#include <string.h>

#include "base/alloc.h"
#include "engine/submit.h"

static ferry_status blame(const ferry_row_index *index, ferry_status status, ferry_error *err)
{
    if (status != FERRY_OK)
        ferry_error_prefix(err, "%s", index->name);
    return status;
}

ferry_status ferry_row_index_locate(ferry_row_index *index, ferry_error *err)
{
    if (index->view == NULL)
        return FERRY_OK;
    return blame(index, ferry_side_find(&index->side, index->view, false, &ferry_this_machine, err),
                 err);
}

static int64_t load(const char *at, ferry_dtype dtype)
{
    int32_t narrow = 0;
    int64_t wide = 0;
    if (dtype == FERRY_I32) {
        memcpy(&narrow, at, sizeof(narrow));
        return narrow;
    }
    memcpy(&wide, at, sizeof(wide));
    return wide;
}

static ferry_status read_in_range(const ferry_row_index *index, int64_t row_count, int64_t *values,
                                  ferry_error *err)
{
    const ferry_view *view = index->view;
    const ferry_dtype dtype = view->dtype;
    const int64_t count = view->shape[0];
    const int64_t width = ferry_view_unit_bytes(view);
    const char *first = ferry_pointer(index->side.extent.first);
    int64_t stride = view->strides != NULL ? view->strides[0] : width;
    if (index->side.space.gpu != NULL || view->file != NULL) {
        /* At the end of `values`, each int32 is read before a widened value overwrites it. */
        ferry_view fetched = ferry_view_of_shape(dtype, 1, view->shape);
        fetched.data = (char *)(values + count) - count * width;
        const ferry_copy_options now = {.struct_size = sizeof(now), .stream = FERRY_STREAM_NONE};
        FERRY_TRY(blame(index, ferry_copy(&fetched, view, &now, err), err));
        first = fetched.data;
        stride = width;
    }
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = load(first + i * stride, dtype);
        if (row < 0 || row >= row_count)
            return ferry_fail(err, FERRY_E_INVALID,
                              "%s[%" PRId64 "] is %" PRId64 ", which is out of range for %" PRId64
                              " rows",
                              index->name, i, row, row_count);
        values[i] = row;
    }
    return FERRY_OK;
}

static ferry_status refuse_repeats(const ferry_row_index *index, int64_t row_count,
                                   const int64_t *values, ferry_error *err)
{
    uint64_t *seen = ferry_calloc((size_t)row_count / 64 + 1, sizeof(*seen), err);
    if (seen == NULL)
        return FERRY_E_NOMEM;
    const int64_t count = index->view->shape[0];
    int64_t i = 0;
    for (; i < count && (seen[values[i] / 64] >> values[i] % 64 & 1) == 0; i++)
        seen[values[i] / 64] |= UINT64_C(1) << values[i] % 64;
    ferry_free(seen);
    if (i == count)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s[%" PRId64 "] names row %" PRId64 " again: a row cannot be written twice",
                      index->name, i, values[i]);
}

ferry_status ferry_row_index_read(const ferry_row_index *index, int64_t row_count, int64_t *values,
                                  ferry_error *err)
{
    FERRY_TRY(read_in_range(index, row_count, values, err));
    return index->is_dst ? refuse_repeats(index, row_count, values, err) : FERRY_OK;
}
