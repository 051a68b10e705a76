/* Layouts. Python holds a tensor that has one as a dense tensor of its physical shape. */
#include "operand.h"

#include "elements.h"

/* `spec` is a ferry.Layout. */
static bool get_layout(PyObject *spec, ferry_dtype dtype, const dimensions *shape,
                       ferry_layout *layout)
{
    const char *name = NULL;
    ferry_layout_options o = {.struct_size = sizeof(o)};
    if (!PyArg_ParseTuple(spec, "szlliiIIkll", &name, &o.axes, &o.groups, &o.zero_point, &o.bits,
                          &o.split_axis, &o.pitch_alignment_bytes, &o.pitch_alignment_pixels,
                          &o.pitch_bytes, &o.input_size, &o.hidden_size))
        return false;
    const ferry_view like = view_of_shape(dtype, shape);
    layout->struct_size = sizeof(*layout);
    ferry_error err;
    return succeeded(ferry_layout_get(name, &like, &o, layout, &err), &err);
}

/* If the layout packs elements into bits, the stored shape is a vector of the bytes. */
static bool find_stored_shape(ferry_dtype dtype, const dimensions *shape,
                              const ferry_layout *layout, dimensions *stored, uint64_t *bytes)
{
    ferry_view view = view_of_shape(dtype, shape);
    view.layout = layout;
    ferry_error err;
    if (!succeeded(ferry_view_physical_shape(&view, &stored->rank, stored->sizes, &err), &err) ||
        !succeeded(ferry_view_bytes(&view, bytes, &err), &err))
        return false;
    if (layout->bits != 0 && layout->bits != ferry_dtype_bits(dtype))
        *stored = (dimensions){.rank = 1, .sizes = {(int64_t)*bytes}};
    return true;
}

static bool check_element(element e)
{
    return !e.is_complex128 || fail(FERRY_E_UNSUPPORTED, "complex128 cannot have a layout");
}

static PyObject *stored_shape(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *spec = NULL;
    element e;
    dimensions shape;
    dimensions stored;
    ferry_layout layout;
    if (!PyArg_ParseTuple(arguments, "OO&O&", &spec, parse_element, &e, parse_shape, &shape) ||
        !check_element(e) || !get_layout(spec, e.dtype, &shape, &layout) ||
        !find_stored_shape(e.dtype, &shape, &layout, &stored, &(uint64_t){0}))
        return NULL;
    return tuple_of(stored.sizes, stored.rank);
}

static bool is_permutation(const ferry_layout *layout)
{
    bool is_plain = layout->level_count == layout->rank && layout->merged_axes == 0;
    for (int i = 0; i < layout->level_count && is_plain; i++) {
        const ferry_level *level = &layout->levels[i];
        is_plain =
            level->axis < layout->rank && level->step <= 1 && level->multiple <= 1 && !level->joins;
    }
    return is_plain;
}

static PyObject *logical_shape(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *spec = NULL;
    element e;
    dimensions stored;
    ferry_layout layout;
    if (!PyArg_ParseTuple(arguments, "OO&O&", &spec, parse_element, &e, parse_shape, &stored))
        return NULL;
    if (!get_layout(spec, e.dtype, &stored, &layout) || !is_permutation(&layout)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    int64_t sizes[FERRY_MAX_RANK] = {0};
    for (int i = 0; i < stored.rank; i++)
        sizes[layout.levels[i].axis] = stored.sizes[i];
    return tuple_of(sizes, stored.rank);
}

/* Whether the view is dense, and has the stored shape or is a vector of as many bytes. */
static bool can_hold(const ferry_view *view, const dimensions *stored, uint64_t bytes)
{
    uint64_t own_bytes = 0;
    int64_t dense[FERRY_MAX_RANK];
    row_major_strides(view->shape, view->rank, ferry_dtype_bits(view->dtype) / 8, dense);
    bool fits = ferry_view_bytes(view, &own_bytes, NULL) == FERRY_OK && own_bytes == bytes &&
                (view->rank == 1 || view->rank == stored->rank);
    for (int axis = 0; axis < view->rank && fits; axis++)
        fits = (view->rank == 1 || view->shape[axis] == stored->sizes[axis]) &&
               (!view->strides || view->strides[axis] == dense[axis] || view->shape[axis] == 1 ||
                bytes == 0);
    return fits;
}

bool operand_lay_out(operand *o, PyObject *layout, PyObject *shape)
{
    dimensions logical;
    dimensions stored;
    uint64_t bytes = 0;
    ferry_layout made;
    if (!check_element(operand_element(o)) || !parse_shape(shape, &logical) ||
        !get_layout(layout, o->view.dtype, &logical, &made) ||
        !find_stored_shape(o->view.dtype, &logical, &made, &stored, &bytes))
        return false;
    if (!can_hold(&o->view, &stored, bytes)) {
        PyObject *wanted = tuple_of(stored.sizes, stored.rank);
        if (wanted != NULL)
            fail(FERRY_E_INVALID, "in layout %S, the shape %R needs a contiguous tensor of %R",
                 PyTuple_GetItem(layout, 0), shape, wanted);
        Py_XDECREF(wanted);
        return false;
    }
    ferry_layout *kept = allocate(1, sizeof(*kept));
    if (kept == NULL)
        return false;
    *kept = made;
    PyMem_Free((void *)o->view.layout);
    o->view.layout = kept;
    return operand_reshape(o, logical.rank, logical.sizes, NULL);
}

PyMethodDef layout_functions[] = {
    {"stored_shape", stored_shape, METH_VARARGS, NULL},
    {"logical_shape", logical_shape, METH_VARARGS, NULL},
    {0},
};
