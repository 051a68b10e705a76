#include "views.h"

#include <sys/mman.h>

static bool set_names(views *v, PyObject *names, Py_ssize_t count)
{
    if (names == Py_None)
        return true;
    v->names = PySequence_Tuple(names);
    for (Py_ssize_t i = 0; v->names != NULL && i < count; i++) {
        PyObject *name = PyTuple_GetItem(v->names, i);
        if (name == NULL || text_of(name, "a tensor's name") == NULL)
            return false;
    }
    return v->names != NULL;
}

views *views_create(Py_ssize_t count, PyObject *names)
{
    views *v = count >= 0 ? object_create(views_type) : NULL;
    if (v == NULL)
        return NULL;
    v->items = allocate(count, sizeof(*v->items));
    if (v->items == NULL || !set_names(v, names, count)) {
        Py_DECREF(v);
        return NULL;
    }
    v->count = count;
    return v;
}

const char *views_name(const views *v, Py_ssize_t index)
{
    return v->names != NULL ? PyUnicode_AsUTF8AndSize(PyTuple_GetItem(v->names, index), NULL)
                            : NULL;
}

const char *views_nonempty_name(const views *v, Py_ssize_t index)
{
    const char *name = views_name(v, index);
    return name != NULL && *name != '\0' ? name : NULL;
}

static void views_dealloc(PyObject *self)
{
    views *v = (views *)self;
    for (Py_ssize_t i = 0; i < v->count; i++)
        operand_clear(&v->items[i]);
    PyMem_Free(v->items);
    Py_XDECREF(v->names);
    Py_XDECREF(v->owner);
    object_free(v);
}

static PyObject *views_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                           PyObject *Py_UNUSED(keywords))
{
    PyObject *objects = NULL;
    PyObject *names = Py_None;
    if (!PyArg_ParseTuple(arguments, "O!|O", &PyList_Type, &objects, &names))
        return NULL;
    views *v = views_create(PyList_Size(objects), names);
    for (Py_ssize_t i = 0; v != NULL && i < v->count; i++) {
        PyObject *object = PyList_GetItem(objects, i);
        if (object == NULL || !operand_read(&v->items[i], object, &v->streams)) {
            blame(views_name(v, i));
            Py_CLEAR(v);
        }
    }
    return (PyObject *)v;
}

static operand *item_at(const views *v, Py_ssize_t index)
{
    if (index >= 0 && index < v->count)
        return &v->items[index];
    PyErr_SetNone(PyExc_IndexError);
    return NULL;
}

static PyObject *outcome(bool is_done, const views *v, Py_ssize_t index)
{
    if (is_done)
        Py_RETURN_NONE;
    blame(views_name(v, index));
    return NULL;
}

static PyObject *describe(PyObject *self, PyObject *arguments)
{
    Py_ssize_t i = 0;
    const operand *o = PyArg_ParseTuple(arguments, "n", &i) ? item_at((views *)self, i) : NULL;
    return o != NULL ? Py_BuildValue("sN", element_name(operand_element(o)),
                                     tuple_of(o->view.shape, operand_rank(o)))
                     : NULL;
}

static PyObject *narrow(PyObject *self, PyObject *arguments)
{
    Py_ssize_t i = 0;
    PyObject *key = NULL;
    operand *o = PyArg_ParseTuple(arguments, "nO", &i, &key) ? item_at((views *)self, i) : NULL;
    return o != NULL ? outcome(operand_index(o, key), (views *)self, i) : NULL;
}

static PyObject *lay_out(PyObject *self, PyObject *arguments)
{
    Py_ssize_t i = 0;
    PyObject *layout = NULL;
    PyObject *shape = NULL;
    operand *o =
        PyArg_ParseTuple(arguments, "nOO", &i, &layout, &shape) ? item_at((views *)self, i) : NULL;
    return o != NULL ? outcome(operand_lay_out(o, layout, shape), (views *)self, i) : NULL;
}

static PyObject *follow(PyObject *self, PyObject *arguments)
{
    views *v = (views *)self;
    int gpu = 0;
    stream_ref ref = {0};
    int if_pinned = false;
    if (!PyArg_ParseTuple(arguments, "ik|p", &gpu, &ref.stream, &if_pinned))
        return NULL;
    ref.gpu = device_at(gpu);
    if (!if_pinned)
        return ref.gpu != NULL && streams_add(&v->streams, ref) ? Py_NewRef(Py_None) : NULL;
    PyErr_Clear(); /* a GPU that the library cannot use must not stop copies on the host */
    v->pinned_stream = ref;
    Py_RETURN_NONE;
}

bool views_add_pinned_stream(const views *v, stream_set *streams)
{
    if (v->pinned_stream.gpu == NULL || streams_have(streams, v->pinned_stream))
        return true;
    for (const operand *o = v->items; o < v->items + v->count; o++) {
        ferry_place place = FERRY_PLACE_PAGEABLE;
        if (o->view.data != NULL && ferry_locate(o->view.data, &place, NULL, NULL) == FERRY_OK &&
            place == FERRY_PLACE_PINNED)
            return streams_add(streams, v->pinned_stream);
    }
    return true;
}

/* Small pages take several times as long to fault in as the copy takes to fill them. */
static void ask_for_huge_pages(const operand *o)
{
    const uint64_t huge_page = 2 << 20;
    uint64_t bytes = 0;
    if (ferry_device_describe(o->device)->is_gpu ||
        ferry_view_bytes(&o->view, &bytes, NULL) != FERRY_OK || bytes < 2 * huge_page)
        return;
    char *begin = (char *)o->view.data + o->view.offset;
    const uint64_t lead = -(uintptr_t)begin % huge_page;
    madvise(begin + lead, (bytes - lead) / huge_page * huge_page, MADV_HUGEPAGE);
}

static PyObject *treat_as_new(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *v = (views *)self;
    for (operand *o = v->items; o < v->items + v->count; o++) {
        o->is_read_only = false;
        ask_for_huge_pages(o);
    }
    Py_RETURN_NONE;
}

static PyObject *prefault(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *v = (views *)self;
    PyThreadState *thread = PyEval_SaveThread();
    for (const operand *o = v->items; o < v->items + v->count; o++) {
        uint64_t bytes = 0;
        if (ferry_view_bytes(&o->view, &bytes, NULL) == FERRY_OK)
            ferry_host_prefault((char *)o->view.data + o->view.offset, bytes);
    }
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static bool take_row(operand *row, const operand *stack, int64_t index)
{
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
    const ferry_slice slice = {.axis = 0, .start = index, .stop = index + 1};
    ferry_view one;
    ferry_error err;
    if (!succeeded(ferry_view_slice(&stack->view, &slice, shape, strides, &one, &err), &err))
        return false;
    *row = (operand){.device = stack->device, .is_complex128 = stack->is_complex128};
    row->view = (ferry_view){.data = one.data, .offset = one.offset, .dtype = one.dtype};
    return operand_reshape(row, one.rank - 1, shape + 1,
                           stack->view.strides != NULL ? strides + 1 : NULL);
}

static PyObject *unstack(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *stacks = (views *)self;
    const operand *end = stacks->items + stacks->count;
    Py_ssize_t count = 0;
    for (const operand *stack = stacks->items; stack < end; stack++) {
        if (stack->view.rank == 0)
            return PyErr_Format(PyExc_ValueError, "a stack needs an axis");
        count += stack->view.shape[0];
    }
    views *rows = views_create(count, Py_None);
    if (rows == NULL)
        return NULL;
    rows->owner = Py_NewRef(self);
    rows->streams = stacks->streams;
    operand *row = rows->items;
    for (const operand *stack = stacks->items; stack < end; stack++) {
        for (int64_t index = 0; index < stack->view.shape[0]; index++) {
            if (!take_row(row++, stack, index)) {
                Py_DECREF(rows);
                return NULL;
            }
        }
    }
    return (PyObject *)rows;
}

static PyObject *has_complex(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *v = (views *)self;
    for (const operand *o = v->items; o < v->items + v->count; o++) {
        if (o->is_complex128 || o->view.dtype == FERRY_C64)
            Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

static PyMethodDef methods[] = {
    {"aliases", views_aliases, METH_NOARGS, NULL},
    {"are_equal", views_are_equal, METH_O, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"follow", follow, METH_VARARGS, NULL},
    {"has_complex", has_complex, METH_NOARGS, NULL},
    {"kinds", views_kinds, METH_NOARGS, NULL},
    {"lay_out", lay_out, METH_VARARGS, NULL},
    {"merge_overlaps", views_merge_overlaps, METH_VARARGS, NULL},
    {"narrow", narrow, METH_VARARGS, NULL},
    {"prefault", prefault, METH_NOARGS, NULL},
    {"treat_as_new", treat_as_new, METH_NOARGS, NULL},
    {"unstack", unstack, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, views_new},
    {Py_tp_dealloc, views_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec views_spec = {"tensorferry._native.Views", sizeof(views), 0, SEALED_TYPE, slots};
