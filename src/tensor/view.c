#include "tensor/view.h"

#include "tensor/dtype.h"
#include "tensor/layout.h"

/* More than any address space has, and little enough to count in bits. */
#define LARGEST_REACH (UINT64_C(1) << 57)

ferry_view ferry_view_of(const void *data, ferry_dtype dtype, int rank, const int64_t *shape)
{
    ferry_view view = ferry_view_of_shape(dtype, rank, shape);
    view.data = (void *)data;
    return view;
}

ferry_status ferry_view_count(const ferry_view *view, int64_t *elements, ferry_error *err)
{
    int64_t bits = ferry_dtype_bits(view->dtype);
    if (bits == 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%d is not a dtype: use one of ferry_dtype, such as FERRY_F32",
                          (int)view->dtype);
    if (view->rank < 0 || view->rank > FERRY_MAX_RANK)
        return ferry_fail(err, FERRY_E_INVALID, "the rank is %d; it must be from 0 to %d",
                          view->rank, FERRY_MAX_RANK);
    if (view->rank > 0 && view->shape == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the rank is %d but the shape is NULL: give a size for each axis, or "
                          "rank 0 for a scalar",
                          view->rank);
    if (view->rank == 0 && view->shape != NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it has a shape but its rank is 0: set the rank, or for a scalar leave "
                          "the shape NULL");

    int64_t count = 1;
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t size = view->shape[axis];
        /* Sizes of 0 are left out, so that overflow does not depend on the order of the axes. */
        if (size < 0 || (size > 0 && __builtin_mul_overflow(bits, size, &bits)))
            return ferry_view_blame(
                view, size < 0 ? "has a negative size" : "is too large: its size overflows", err);
        count *= size;
    }
    *elements = count;
    return FERRY_OK;
}

static const char *packing_fault(const ferry_view *view, int64_t elements, int bits)
{
    if (elements * bits % 8 != 0)
        return "does not fill a whole number of bytes";
    if (elements > 0 && view->strides != NULL &&
        (view->shape[view->rank - 1] * bits % 8 != 0 || view->strides[view->rank - 1] != 0))
        return "is packed: with strides, its rows must fill whole bytes and its last stride be 0";
    return NULL;
}

ferry_status ferry_view_bytes(const ferry_view *view, uint64_t *bytes, ferry_error *err)
{
    FERRY_REQUIRE(view, err);
    FERRY_REQUIRE(bytes, err);
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(view, &elements, err));
    if (view->layout != NULL)
        return ferry_layout_bytes(view, bytes, err);
    const int bits = ferry_dtype_bits(view->dtype);
    const char *fault = bits < 8 ? packing_fault(view, elements, bits) : NULL;
    if (fault != NULL)
        return ferry_view_blame(view, fault, err);
    *bytes = (uint64_t)(elements * bits) / 8;
    return FERRY_OK;
}

ferry_status ferry_view_physical_shape(const ferry_view *view, int *rank,
                                       int64_t shape[FERRY_MAX_LEVELS], ferry_error *err)
{
    FERRY_REQUIRE(view, err);
    FERRY_REQUIRE(rank, err);
    FERRY_REQUIRE(shape, err);
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(view, &elements, err));
    ferry_geometry geometry;
    geometry.rank = view->rank;
    if (view->layout != NULL)
        FERRY_TRY(ferry_geometry_of(view, &geometry, err));
    for (int axis = 0; axis < geometry.rank; axis++)
        shape[axis] = view->layout != NULL ? geometry.axes[axis].size : view->shape[axis];
    *rank = geometry.rank;
    return FERRY_OK;
}

/* How far the elements reach below and above the first one. False on overflow. */
static bool measure_reach(const ferry_view *view, int64_t *below, int64_t *above)
{
    *above = ferry_view_unit_bytes(view);
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(view->strides[axis], view->shape[axis] - 1, &reach))
            return false;
        if (reach < 0 ? __builtin_sub_overflow(*below, reach, below)
                      : __builtin_add_overflow(*above, reach, above))
            return false;
    }
    return true;
}

ferry_status ferry_view_extent(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_error *err)
{
    if (view->data == NULL && view->file == NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "its data is NULL (is it a placeholder whose batch was not applied?)");
    if (view->data != NULL && view->file != NULL)
        return ferry_fail(err, FERRY_E_INVALID, "it has both data and a file: set only one");

    int64_t below = 0;
    int64_t above = (int64_t)bytes;
    if ((view->strides != NULL && !measure_reach(view, &below, &above)) ||
        __builtin_add_overflow((uintptr_t)view->data, view->offset, &extent->first) ||
        __builtin_sub_overflow(extent->first, below, &extent->begin) ||
        __builtin_add_overflow(extent->first, above, &extent->end) ||
        (view->strides != NULL && extent->end - extent->begin > LARGEST_REACH) ||
        (view->file != NULL && extent->end > INT64_MAX))
        return ferry_fail(err, FERRY_E_INVALID,
                          "its offset and strides reach outside %s: both are counted in bytes",
                          view->file != NULL ? "the file" : "the address space");
    return FERRY_OK;
}

static ferry_status measure(const ferry_view *view, const char *role, uint64_t *bytes,
                            ferry_error *err)
{
    const ferry_status status = ferry_view_bytes(view, bytes, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "%s", role);
    return status;
}

ferry_status ferry_views_match(const ferry_view *dst, const ferry_view *src,
                               ferry_pair_bytes *bytes, ferry_error *err)
{
    FERRY_TRY(measure(src, "source", &bytes->src, err));
    bytes->dst = bytes->src;
    const bool same_shape = ferry_views_have_same_shape(dst, src);
    if (same_shape && ferry_views_are_alike(dst, src))
        return FERRY_OK;

    FERRY_TRY(measure(dst, "destination", &bytes->dst, err));
    if (!same_shape) {
        ferry_view_text to;
        ferry_view_text from;
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the destination is %s but the source is %s: their shapes must be the same",
            ferry_view_describe(dst, &to), ferry_view_describe(src, &from));
    }
    if (dst->dtype == src->dtype ||
        (ferry_dtype_can_cast(dst->dtype) && ferry_dtype_can_cast(src->dtype)))
        return FERRY_OK;
    return ferry_fail(
        err, FERRY_E_UNSUPPORTED,
        "cannot cast %s to %s: %s only moves unchanged, so give both views that dtype",
        ferry_dtype_name(src->dtype), ferry_dtype_name(dst->dtype),
        ferry_dtype_name(ferry_dtype_can_cast(src->dtype) ? dst->dtype : src->dtype));
}
