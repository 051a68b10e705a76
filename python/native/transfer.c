/* Transfer: pairs that are gathered from any number of Views, and then copied as one batch. */
#include "stream_copy.h"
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

static part *add_part(transfer *t, views *dst, views *src)
{
    part *p = allocate(1, sizeof(*p));
    if (p == NULL)
        return NULL;
    *p = (part){.earlier = t->last_part, .dst = dst, .src = src};
    Py_INCREF((PyObject *)dst);
    Py_INCREF((PyObject *)src);
    t->last_part = p;
    return p;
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
    part *p = add_part(t, dst, src);
    if (p == NULL)
        return NULL;
    if ((scaling != Py_None && !read_scaling(scaling, &p->scaling)) || !add_pairs(t, p, order))
        return NULL;
    Py_RETURN_NONE;
}

static bool list_streams(const transfer *t, stream_set *all)
{
    for (const part *p = t->last_part; p != NULL; p = p->earlier) {
        if (!streams_add_all(all, &p->dst->streams) || !streams_add_all(all, &p->src->streams))
            return false;
    }
    for (const part *p = t->last_part; p != NULL; p = p->earlier) {
        if (!views_add_pinned_stream(p->dst, all) || !views_add_pinned_stream(p->src, all))
            return false;
    }
    return true;
}

static bool find_stream(const transfer *t, ferry_stream *stream)
{
    stream_set all = {0};
    return list_streams(t, &all) && streams_join(&all, stream);
}

static PyObject *transfer_run(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const transfer *t = (transfer *)self;
    ferry_stream stream = NULL;
    if (!find_stream(t, &stream))
        return NULL;
    const views *sources = t->last_part != NULL ? t->last_part->src : NULL;
    blocking_call call;
    blocking_begin(&call, stream);
    const ferry_status status = views_copy(sources, t->pairs, t->count, &call);
    return blocking_end(&call, status) ? Py_NewRef(Py_None) : NULL;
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

DEFINE_RETRYING(transfer_run)
DEFINE_RETRYING(transfer_start)

/* ---- Copies in stream order ---- */

/*
 * Finds the stream that can take the whole transfer, or leaves `only->gpu` NULL. All destinations
 * must be on its GPU, and no tensor on another stream, which could write a source too soon.
 */
static bool find_only_stream(const transfer *t, stream_ref *only)
{
    stream_set all = {0};
    *only = (stream_ref){0};
    if (!list_streams(t, &all))
        return false;
    bool fits = all.count == 1 && t->count > 0;
    for (const part *p = t->last_part; fits && p != NULL; p = p->earlier) {
        fits = p->src->checkpoint == NULL;
        for (Py_ssize_t i = 0; fits && i < p->dst->count; i++)
            fits = p->dst->items[i].device == all.items[0].gpu;
    }
    if (fits)
        *only = all.items[0];
    return true;
}

static bool has_source_in_place(const transfer *t)
{
    for (size_t i = 0; i < t->count; i++) {
        if (source_place(&t->pairs[i].src) != FERRY_PLACE_PAGEABLE)
            return true;
    }
    return false;
}

static PyObject *list_sources(const transfer *t)
{
    PyObject *sources = PyList_New(0);
    for (const part *p = t->last_part; sources != NULL && p != NULL; p = p->earlier) {
        if (PyList_Append(sources, (PyObject *)p->src) != 0)
            Py_CLEAR(sources);
    }
    return sources;
}

static PyObject *transfer_queue(PyObject *self, PyObject *hold)
{
    const transfer *t = (transfer *)self;
    stream_copy c = {.pairs = t->pairs, .count = t->count};
    if (!find_only_stream(t, &c.on))
        return NULL;
    if (c.on.gpu == NULL)
        return transfer_run(self, NULL);
    PyObject *kept = NULL;
    if (has_source_in_place(t) && (kept = list_sources(t)) == NULL)
        return NULL;
    const bool is_ok = stream_copy_queue(&c, kept, hold);
    Py_XDECREF(kept);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}

DEFINE_RETRYING(transfer_queue)

PyMethodDef transfer_functions[] = {
    {"allow_borrowing", allow_borrowing, METH_O, NULL},
    {"exports_buffers", exports_buffers, METH_O, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"add", transfer_add, METH_VARARGS, NULL},
    {"queue", transfer_queue_retrying, METH_O, NULL},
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
