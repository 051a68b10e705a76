/* Transfer: pairs that are gathered from any number of Views, and then copied as one batch. */
#include "transfer.h"

#include <unistd.h>

#include "ticket.h"

/* Up to here, the calling thread copies an upload's sources sooner than other threads can start. */
#define LARGEST_BRIEF_UPLOAD ((uint64_t)1 << 20)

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

PyObject *transfer_between(views *dst, views *src, PyObject *order)
{
    transfer *t = object_create(transfer_type);
    const part *p = t != NULL ? add_part(t, dst, src) : NULL;
    if (p == NULL || !add_pairs(t, p, order))
        Py_CLEAR(t);
    return (PyObject *)t;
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

DEFINE_RETRYING(transfer_run)
DEFINE_RETRYING(transfer_start)

static bool transfer_wait(PyObject *self)
{
    PyObject *none = transfer_run_retrying(self, NULL);
    Py_XDECREF(none);
    return none != NULL;
}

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

/* Whether the library cannot queue these copies, but may be able to make them while we wait. */
static bool is_declined(ferry_status status)
{
    return status == FERRY_E_UNSUPPORTED || status == FERRY_E_NOMEM;
}

/* A lone tensor is not one: the library gives that to the driver itself. */
static bool is_brief_upload(const transfer *t)
{
    uint64_t total = 0;
    for (size_t i = 0; i < t->count && total <= LARGEST_BRIEF_UPLOAD; i++) {
        uint64_t bytes = 0;
        if (ferry_view_bytes(&t->pairs[i].src, &bytes, NULL) != FERRY_OK)
            return false;
        total += bytes;
    }
    return t->count > 1 && total <= LARGEST_BRIEF_UPLOAD;
}

bool transfer_wait_briefly(PyObject *self)
{
    const transfer *t = (transfer *)self;
    stream_ref only = {0};
    if (is_brief_upload(t) && !find_only_stream(t, &only))
        return false;
    if (only.gpu == NULL)
        return transfer_wait(self);

    /* Ctrl-C could not interrupt this wait, so a busy stream is left to the engine. */
    bool is_idle = false;
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = ferry_stream_query(only.gpu, only.stream, &is_idle, &call.err);
    if (status == FERRY_OK && is_idle) {
        status = ferry_copy_many_on_stream(t->pairs, t->count, only.stream, &call.err);
        if (status == FERRY_OK)
            status = ferry_stream_sync(only.gpu, only.stream, &call.err);
    }
    const bool is_left = is_declined(status) || (status == FERRY_OK && !is_idle);
    return blocking_end(&call, is_left ? FERRY_OK : status) && (!is_left || transfer_wait(self));
}

/* The library has read a pageable source by the time that its copy is queued. */
static bool has_source_in_place(const transfer *t)
{
    for (const ferry_pair *pair = t->pairs; pair < t->pairs + t->count; pair++) {
        ferry_place place = FERRY_PLACE_PAGEABLE;
        if (pair->src.data != NULL && (ferry_locate((char *)pair->src.data + pair->src.offset,
                                                    &place, NULL, NULL) != FERRY_OK ||
                                       place != FERRY_PLACE_PAGEABLE))
            return true;
    }
    return false;
}

static PyObject *keep_sources(const transfer *t, source_keeper keep)
{
    PyObject *kept = PyList_New(0);
    for (const part *p = t->last_part; kept != NULL && p != NULL; p = p->earlier) {
        if (!list_append(kept, keep(p->src)))
            Py_CLEAR(kept);
    }
    return kept;
}

/*
 * Queues the pairs, and then a mark in `passed` unless that is NULL. It leaves no mark if the
 * stream is being captured into a graph, whose owner keeps the sources, or if it had to wait.
 */
static ferry_status queue_and_mark(const transfer *t, stream_ref on, ticket *passed,
                                   ferry_error *err)
{
    ferry_status status = ferry_copy_many_on_stream(t->pairs, t->count, on.stream, err);
    if (status != FERRY_OK || passed == NULL)
        return status;
    /* The default stream (0 or 1) is never captured, but is refused while another thread captures.
     */
    while ((status = ferry_stream_mark(on.gpu, on.stream, &passed->copy, err)) ==
               FERRY_E_UNSUPPORTED &&
           (uintptr_t)on.stream <= 1)
        usleep(100);
    if (status == FERRY_OK || status == FERRY_E_UNSUPPORTED)
        return FERRY_OK;
    return ferry_stream_sync(on.gpu, on.stream, err);
}

bool transfer_queue(PyObject *self, source_keeper keep, PyObject *hold)
{
    const transfer *t = (transfer *)self;
    stream_ref only;
    if (!find_only_stream(t, &only))
        return false;
    if (only.gpu == NULL)
        return transfer_wait(self);

    ticket *passed = NULL;
    if (!ticket_prepare(has_source_in_place(t), &passed))
        return false;
    PyObject *kept = passed != NULL ? keep_sources(t, keep) : Py_NewRef(Py_None);
    bool is_ok = kept != NULL;
    if (is_ok) {
        blocking_call call;
        blocking_begin(&call, NULL);
        const ferry_status status = queue_and_mark(t, only, passed, &call.err);
        is_ok = blocking_end(&call, is_declined(status) ? FERRY_OK : status) &&
                (!is_declined(status) || transfer_wait(self));
    }
    if (is_ok && passed != NULL && passed->copy != NULL) {
        passed->held = Py_NewRef(kept);
        PyObject *none = PyObject_CallFunctionObjArgs(hold, passed, NULL);
        is_ok = none != NULL;
        Py_XDECREF(none);
    }
    Py_XDECREF((PyObject *)passed);
    Py_XDECREF(kept);
    return is_ok;
}

static PyObject *keep_views(views *sources)
{
    return Py_NewRef((PyObject *)sources);
}

static PyObject *transfer_queue_method(PyObject *self, PyObject *hold)
{
    return transfer_queue(self, keep_views, hold) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef transfer_functions[] = {
    {"allow_borrowing", allow_borrowing, METH_O, NULL},
    {"exports_buffers", exports_buffers, METH_O, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"add", transfer_add, METH_VARARGS, NULL},
    {"queue", transfer_queue_method, METH_O, NULL},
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
