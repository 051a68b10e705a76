/* Python's basic indexing, applied to a view. */
#include "operand.h"

typedef struct indexing {
    ferry_view view; /* keeps its rank, and points to the two arrays below */
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
    int axis;        /* the next to index */
    dimensions kept; /* the shape of the result so far */
    int64_t kept_strides[FERRY_MAX_RANK];
} indexing;

static bool narrow(indexing *x, int64_t start, int64_t stop)
{
    ferry_error err;
    return succeeded(ferry_view_slice(&x->view, &(ferry_slice){x->axis, start, stop}, x->shape,
                                      x->strides, &x->view, &err),
                     &err);
}

static bool keep(indexing *x, int64_t size, int64_t stride)
{
    if (x->kept.rank == FERRY_MAX_RANK)
        return fail(FERRY_E_INVALID, "the index makes too many axes");
    x->kept_strides[x->kept.rank] = stride;
    x->kept.sizes[x->kept.rank++] = size;
    return true;
}

static bool check_not_packed(const indexing *x)
{
    return ferry_dtype_bits(x->view.dtype) >= 8 || x->axis < x->view.rank - 1 ||
           fail(FERRY_E_UNSUPPORTED, "%s is packed, so its last axis takes a plain slice only",
                ferry_dtype_name(x->view.dtype));
}

static bool take_range(indexing *x, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t step)
{
    const Py_ssize_t count = PySlice_AdjustIndices(x->view.shape[x->axis], &start, &stop, step);
    start = count > 0 ? start : 0;
    step = count > 1 ? step : 1;
    if ((step != 1 && !check_not_packed(x)) || !narrow(x, start, start + (step == 1 ? count : 1)))
        return false;
    return keep(x, count, x->strides[x->axis++] * step);
}

static bool take_whole(indexing *x, Py_ssize_t axes)
{
    while (axes-- > 0) {
        if (!take_range(x, 0, PY_SSIZE_T_MAX, 1))
            return false;
    }
    return true;
}

/* PyTorch's tensors of one element have __index__, even masks and those that have an axis. */
static bool is_integer(PyObject *item)
{
    if (PyLong_Check(item) || !PyIndex_Check(item) || !PyObject_HasAttrString(item, "tolist"))
        return PyIndex_Check(item) && !PyBool_Check(item);
    PyObject *value = PyObject_CallMethod(item, "tolist", NULL);
    const bool is_so = value != NULL && PyLong_CheckExact(value);
    Py_XDECREF(value);
    return is_so;
}

static bool take_one(indexing *x, PyObject *item)
{
    if (!is_integer(item))
        return !PyErr_Occurred() &&
               fail_index("an index takes integers, slices, None and ..., not %.80R", item);
    const Py_ssize_t given = PyNumber_AsSsize_t(item, NULL);
    if (PyErr_Occurred())
        return false;
    const Py_ssize_t size = x->view.shape[x->axis];
    const Py_ssize_t at = given < 0 ? given + size : given;
    if (at < 0 || at >= size)
        return fail_index("index %zd is outside axis %d, whose size is %zd", given, x->axis, size);
    if (!check_not_packed(x) || !narrow(x, at, at + 1))
        return false;
    x->axis++;
    return true;
}

static bool take(indexing *x, PyObject *item, Py_ssize_t *unnamed_axes)
{
    if (item == Py_None)
        return keep(x, 1, 0);
    if (item == Py_Ellipsis) {
        const Py_ssize_t axes = *unnamed_axes;
        *unnamed_axes = 0;
        return take_whole(x, axes);
    }
    if (!PySlice_Check(item))
        return take_one(x, item);
    Py_ssize_t start = 0;
    Py_ssize_t stop = 0;
    Py_ssize_t step = 0;
    return PySlice_Unpack(item, &start, &stop, &step) == 0 && take_range(x, start, stop, step);
}

static bool apply(operand *o, PyObject *items)
{
    const Py_ssize_t count = PyTuple_Size(items);
    Py_ssize_t unnamed_axes = o->view.rank;
    for (Py_ssize_t i = 0; i < count; i++) {
        const PyObject *item = PyTuple_GetItem(items, i);
        unnamed_axes -= item != Py_None && item != Py_Ellipsis;
    }
    if (unnamed_axes < 0)
        return fail_index("the index %.80R is too long for a rank of %d", items, o->view.rank);

    indexing x = {.view = o->view};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!take(&x, PyTuple_GetItem(items, i), &unnamed_axes))
            return false;
    }
    if (!take_whole(&x, unnamed_axes))
        return false;
    o->view.data = x.view.data;
    o->view.offset = x.view.offset;
    return operand_reshape(o, x.kept.rank, x.kept.sizes, x.kept_strides);
}

bool operand_index(operand *o, PyObject *key)
{
    PyObject *items = PyTuple_Check(key) ? Py_NewRef(key) : PyTuple_Pack(1, key);
    const bool is_done = items != NULL && apply(o, items);
    Py_XDECREF(items);
    return is_done;
}
