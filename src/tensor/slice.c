/* A part of a view, as a view. */
#include "tensor/view.h"

static ferry_status check(const ferry_view *view, const ferry_slice *slice, ferry_error *err)
{
    if (view->layout != NULL)
        return ferry_fail(
            err, FERRY_E_UNSUPPORTED,
            "a view that has a layout cannot be sliced: copy it to a dense tensor first");
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(view, &bytes, err));
    if (slice->axis < 0 || slice->axis >= view->rank)
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot slice axis %d: the rank is %d, and the axis must be 0 or more "
                          "and less than that",
                          slice->axis, view->rank);
    const int64_t size = view->shape[slice->axis];
    if (slice->start < 0 || slice->start > slice->stop || slice->stop > size)
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot slice axis %d from %" PRId64 " to %" PRId64
                          ": its size is %" PRId64 ", and 0 <= start <= stop <= size must hold",
                          slice->axis, slice->start, slice->stop, size);
    return FERRY_OK;
}

ferry_status ferry_view_slice(const ferry_view *view, const ferry_slice *slice, int64_t *shape,
                              int64_t *strides, ferry_view *part, ferry_error *err)
{
    FERRY_REQUIRE(view, err);
    FERRY_REQUIRE(slice, err);
    FERRY_REQUIRE(shape, err);
    FERRY_REQUIRE(strides, err);
    FERRY_REQUIRE(part, err);
    FERRY_TRY(check(view, slice, err));

    const int last = view->rank - 1;
    const int bits = ferry_dtype_bits(view->dtype);
    const bool is_in_packed_row = bits < 8 && slice->axis == last;
    if (bits < 8 && (view->shape[last] * bits % 8 != 0 ||
                     (is_in_packed_row && (slice->start * bits | slice->stop * bits) % 8 != 0)))
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s is packed, so its rows and its slices must be whole bytes",
                          ferry_dtype_name(view->dtype));

    int64_t steps[FERRY_MAX_RANK];
    int64_t dense_bits = bits;
    for (int axis = last; axis >= 0; axis--) {
        steps[axis] = view->strides != NULL ? view->strides[axis] : dense_bits / 8;
        dense_bits *= view->shape[axis];
    }
    ferry_view made = *view;
    int64_t skipped = slice->start * bits / 8;
    if (!is_in_packed_row && __builtin_mul_overflow(slice->start, steps[slice->axis], &skipped))
        return ferry_fail(err, FERRY_E_INVALID,
                          "the slice starts outside the address space: check the view's strides");
    /* Negative strides may lead below `data`, which the unsigned offset cannot express. */
    if (skipped < 0 && made.data != NULL)
        made.data = (char *)made.data + skipped;
    else if (__builtin_add_overflow(made.offset, skipped, &made.offset))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the slice starts outside its file or memory: check the view's offset and strides");

    for (int axis = 0; axis <= last; axis++) {
        shape[axis] = axis == slice->axis ? slice->stop - slice->start : view->shape[axis];
        strides[axis] = steps[axis];
    }
    made.shape = shape;
    made.strides = strides;
    *part = made;
    return FERRY_OK;
}
