/* Transfer: pairs that are gathered from any number of Views, and then copied as one batch. */
#include "ticket.h"
#include "views.h"

/* The arguments of one call of add(), which the pairs point into. */
typedef struct part {
    struct part *earlier;
    views *dst;
    views *src;
    ferry_scaling scaling;
} part;

typedef struct transfer {
    PyObject ob_base;
    part *last_part;
    ferry_pair *pairs;
    size_t count;
} transfer;

static void transfer_dealloc(PyObject *self)
{
    transfer *t = (transfer *)self;
    for (part *p = t->last_part; p != NULL; p = t->last_part) {
        t->last_part = p->earlier;
        Py_DECREF(p->dst);
        Py_DECREF(p->src);
        PyMem_Free((void *)p->scaling.scale);
        PyMem_Free((void *)p->scaling.bias);
        PyMem_Free(p);
    }
    PyMem_Free(t->pairs);
    object_free(t);
}

static bool make_pair(ferry_pair *pair, const operand *dst, const operand *src)
{
    *pair = (ferry_pair){.dst = dst->view, .src = src->view};
    if (!operand_check_writable(dst))
        return false;
    return dst->is_complex128 == src->is_complex128 ||
           fail(FERRY_E_UNSUPPORTED, "cannot cast %s to %s", element_name(operand_element(src)),
                element_name(operand_element(dst)));
}

static bool read_numbers(PyObject *list, const double **numbers, size_t *count)
{
    const Py_ssize_t size = PyList_Size(list);
    double *values = size > 0 ? allocate(size, sizeof(*values)) : NULL;
    for (Py_ssize_t i = 0; values != NULL && i < size && !PyErr_Occurred(); i++)
        values[i] = PyFloat_AsDouble(PyList_GetItem(list, i));
    *numbers = values;
    *count = (size_t)size;
    return !PyErr_Occurred();
}

static bool read_scaling(PyObject *given, ferry_scaling *scaling)
{
    PyObject *scale = NULL;
    PyObject *bias = NULL;
    scaling->struct_size = sizeof(*scaling);
    return PyArg_ParseTuple(given, "OOl", &scale, &bias, &scaling->channel_axis) &&
           read_numbers(scale, &scaling->scale, &scaling->scale_count) &&
           read_numbers(bias, &scaling->bias, &scaling->bias_count);
}

/* Destination i gets source `order[i]`, or with no order source i. */
static bool add_pairs(transfer *t, const part *p, PyObject *order)
{
    ferry_pair *pairs =
        PyMem_Realloc(t->pairs, (t->count + (size_t)p->dst->count) * sizeof(*pairs));
    if (pairs == NULL)
        return PyErr_NoMemory() != NULL;
    t->pairs = pairs;
    for (Py_ssize_t to = 0; to < p->dst->count; to++) {
        PyObject *listed = order != Py_None ? PyList_GetItem(order, to) : NULL;
        const Py_ssize_t from = listed != NULL ? PyLong_AsSsize_t(listed) : to;
        if (PyErr_Occurred() || from < 0 || from >= p->src->count)
            return !PyErr_Occurred() && fail(FERRY_E_INVALID, "there is no source %zd", from);
        ferry_pair *pair = &pairs[t->count];
        if (!make_pair(pair, &p->dst->items[to], &p->src->items[from]))
            return blame(views_name(p->src, from));
        pair->name = p->src->checkpoint != NULL ? views_name(p->src, from) /* "" may be stored */
                                                : views_nonempty_name(p->src, from);
        pair->scaling = p->scaling.struct_size != 0 ? &p->scaling : NULL;
        t->count++;
    }
    return true;
}

static PyObject *transfer_add(PyObject *self, PyObject *arguments)
{
    transfer *t = (transfer *)self;
    views *dst = NULL;
    views *src = NULL;
    PyObject *order = Py_None;
    PyObject *scaling = Py_None;
    if (!PyArg_ParseTuple(arguments, "O!O!|OO", views_type, &dst, views_type, &src, &order,
                          &scaling))
        return NULL;
    if (t->last_part != NULL && t->last_part->src->checkpoint != src->checkpoint)
        return PyErr_Format(PyExc_ValueError, "a transfer from a checkpoint has no other sources");
    part *p = allocate(1, sizeof(*p));
    if (p == NULL)
        return NULL;
    *p = (part){.earlier = t->last_part, .dst = dst, .src = src};
    Py_INCREF((PyObject *)dst);
    Py_INCREF((PyObject *)src);
    t->last_part = p;
    if ((scaling != Py_None && !read_scaling(scaling, &p->scaling)) || !add_pairs(t, p, order))
        return NULL;
    Py_RETURN_NONE;
}

static bool find_stream(const transfer *t, ferry_stream *stream)
{
    stream_set all = {0};
    for (const part *p = t->last_part; p != NULL; p = p->earlier) {
        if (!streams_add_all(&all, &p->dst->streams) || !streams_add_all(&all, &p->src->streams))
            return false;
    }
    for (const part *p = t->last_part; p != NULL; p = p->earlier) {
        if (!views_add_pinned_stream(p->dst, &all) || !views_add_pinned_stream(p->src, &all))
            return false;
    }
    return streams_join(&all, stream);
}

/* `sources` may be NULL. */
static PyObject *run_pairs(const views *sources, const ferry_pair *pairs, size_t count,
                           ferry_stream stream)
{
    blocking_call call;
    blocking_begin(&call, stream);
    return blocking_end(&call, views_copy(sources, pairs, count, &call)) ? Py_NewRef(Py_None)
                                                                         : NULL;
}

static PyObject *transfer_run(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const transfer *t = (transfer *)self;
    ferry_stream stream = NULL;
    const views *sources = t->last_part != NULL ? t->last_part->src : NULL;
    return find_stream(t, &stream) ? run_pairs(sources, t->pairs, t->count, stream) : NULL;
}

static PyObject *transfer_start(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const transfer *t = (transfer *)self;
    ferry_stream stream = NULL;
    ticket *started = NULL;
    if (!find_stream(t, &stream) || !ticket_prepare(true, &started))
        return NULL;
    blocking_call call;
    blocking_begin(&call, stream);
    const ferry_status status =
        ferry_copy_many_async(t->pairs, t->count, &call.options, &started->copy, &call.err);
    return ticket_finish(started, blocking_end(&call, status), self);
}

/* A Transfer of one pair, for which making the objects would take longer than the copy. */
static PyObject *copy_one(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *to = NULL;
    PyObject *from = NULL;
    operand dst = {0};
    operand src = {0};
    stream_set streams = {0};
    ferry_stream stream = NULL;
    ferry_pair pair;
    PyObject *result = PyArg_UnpackTuple(arguments, "copy_one", 2, 2, &to, &from) &&
                               operand_read(&dst, to, &streams) &&
                               operand_read(&src, from, &streams) && make_pair(&pair, &dst, &src) &&
                               streams_join(&streams, &stream)
                           ? run_pairs(NULL, &pair, 1, stream)
                           : NULL;
    operand_clear(&dst);
    operand_clear(&src);
    return result;
}

DEFINE_RETRYING(transfer_run)
DEFINE_RETRYING(transfer_start)

PyMethodDef transfer_functions[] = {
    {"allow_borrowing", allow_borrowing, METH_O, NULL},
    {"exports_buffers", exports_buffers, METH_O, NULL},
    {"copy_one", copy_one, METH_VARARGS, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"add", transfer_add, METH_VARARGS, NULL},
    {"run", transfer_run_retrying, METH_NOARGS, NULL},
    {"start", transfer_start_retrying, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_dealloc, transfer_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec transfer_spec = {"tensorferry._native.Transfer", sizeof(transfer), 0, SEALED_TYPE,
                             slots};
