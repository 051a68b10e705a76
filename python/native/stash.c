/* Stash: offloaded tensors. */
#include "ticket.h"
#include "views.h"

typedef struct stash {
    PyObject ob_base;
    ferry_stash *handle;
} stash;

static void stash_dealloc(PyObject *self)
{
    ferry_stash_release(((stash *)self)->handle);
    object_free(self);
}

/* An asynchronous offload would find a full GPU only later, when no cache can be emptied for it. */
static bool check_room(const stream_set *streams)
{
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = FERRY_OK;
    for (int i = 0; i < streams->count && status == FERRY_OK; i++) {
        const stream_ref on = streams->items[i];
        void *scratch = NULL;
        status = ferry_scratch_alloc(on.gpu, 1, on.stream, &scratch, &call.err);
        if (status == FERRY_OK)
            status = ferry_scratch_free(on.gpu, scratch, on.stream, &call.err);
    }
    return blocking_end(&call, status);
}

static PyObject *run_offload(stash *s, views *v, const ferry_entry *entries,
                             ferry_offload_options *options, bool is_async)
{
    ticket *started = is_async ? object_create(ticket_type) : NULL;
    if (is_async && started == NULL)
        return NULL;
    const size_t count = (size_t)v->count;
    blocking_call call;
    blocking_begin(&call, NULL);
    options->progress = call.options.progress;
    options->progress_context = call.options.progress_context;
    const ferry_status status =
        is_async
            ? ferry_offload_async(entries, count, options, &s->handle, &started->copy, &call.err)
            : ferry_offload(entries, count, options, &s->handle, &call.err);
    return ticket_finish(started, blocking_end(&call, status), (PyObject *)v);
}

static PyObject *offload(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    views *v = NULL;
    PyObject *pin_for = NULL;
    int packs = false;
    int is_async = false;
    ferry_offload_options options = {.struct_size = sizeof(options)};
    if (!PyArg_ParseTuple(arguments, "O!pOp", views_type, &v, &packs, &pin_for, &is_async) ||
        (pin_for != Py_None && !parse_device(pin_for, &options.pin_for)))
        return NULL;
    options.flags = packs ? 0 : FERRY_OFFLOAD_RAW;
    stream_set streams = v->streams;
    if ((is_async && !check_room(&streams)) || !views_add_pinned_stream(v, &streams) ||
        !streams_join(&streams, &options.stream))
        return NULL;

    ferry_entry *entries = allocate(v->count, sizeof(*entries));
    stash *s = entries != NULL ? object_create(stash_type) : NULL;
    for (Py_ssize_t i = 0; s != NULL && i < v->count; i++) {
        const char *name = views_name(v, i);
        entries[i] =
            (ferry_entry){name != NULL && *name != '\0' ? name : NULL, v->items[i].view, 0};
    }
    PyObject *work = s != NULL ? run_offload(s, v, entries, &options, is_async) : NULL;
    PyObject *both = work != NULL ? PyTuple_Pack(2, s, work) : NULL;
    Py_XDECREF(work);
    Py_XDECREF((PyObject *)s);
    PyMem_Free(entries);
    return both;
}

static PyObject *stash_nbytes(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(ferry_stash_bytes(((stash *)self)->handle));
}

/* Room for a view of each tensor, and the range of those that were given. */
typedef struct targets {
    ferry_view *views;
    size_t room;
    size_t first;
    size_t end;
} targets;

/* A group is Views, and for each of those its index in the stash, or -1 to leave it out. */
static bool read_group(PyObject *group, targets *to, stream_set *streams)
{
    const views *v = NULL;
    PyObject *indexes = NULL;
    if (group == NULL || !PyArg_ParseTuple(group, "O!O!", views_type, &v, &PyList_Type, &indexes))
        return false;
    for (Py_ssize_t i = 0; i < v->count; i++) {
        PyObject *listed = PyList_GetItem(indexes, i);
        const Py_ssize_t index = listed != NULL ? PyLong_AsSsize_t(listed) : -1;
        if (PyErr_Occurred() || index >= (Py_ssize_t)to->room)
            return !PyErr_Occurred() && fail(FERRY_E_INVALID, "there is no tensor %zd", index);
        if (v->items[i].is_read_only) {
            fail(FERRY_E_INVALID, "the destination is read-only");
            return blame(views_name(v, i));
        }
        if (index < 0)
            continue;
        to->views[index] = v->items[i].view;
        to->first = Py_MIN(to->first, (size_t)index);
        to->end = Py_MAX(to->end, (size_t)index + 1);
    }
    return streams_add_all(streams, &v->streams) && views_add_pinned_stream(v, streams);
}

static PyObject *run_restore(PyObject *self, PyObject *arguments, targets *to)
{
    PyObject *groups = NULL;
    int is_async = false;
    stream_set streams = {0};
    ferry_restore_options options = {.struct_size = sizeof(options)};
    if (!PyArg_ParseTuple(arguments, "O!p|(kkk)", &PyTuple_Type, &groups, &is_async,
                          &options.stream, &options.workspace, &options.workspace_bytes))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(groups); i++) {
        if (!read_group(PyTuple_GetItem(groups, i), to, &streams))
            return NULL;
    }
    ticket *started = NULL;
    if ((options.stream == NULL && !streams_join(&streams, &options.stream)) ||
        (is_async && (started = object_create(ticket_type)) == NULL))
        return NULL;
    ferry_stash *handle = ((stash *)self)->handle;
    options.first = Py_MIN(to->first, to->end);
    const ferry_view *destinations = to->views + options.first;
    const size_t count = to->end - options.first;
    blocking_call call;
    blocking_begin(&call, NULL);
    const ferry_status status =
        is_async
            ? ferry_restore_async(handle, destinations, count, &options, &started->copy, &call.err)
            : ferry_restore(handle, destinations, count, &options, &call.err);
    return ticket_finish(started, blocking_end(&call, status), groups);
}

static PyObject *stash_restore(PyObject *self, PyObject *arguments)
{
    const size_t count = ferry_stash_count(((stash *)self)->handle);
    targets to = {allocate((Py_ssize_t)count, sizeof(ferry_view)), count, .first = count};
    PyObject *work = to.views != NULL ? run_restore(self, arguments, &to) : NULL;
    PyMem_Free(to.views);
    return work;
}

DEFINE_WITH_ROOM(offload)
DEFINE_WITH_ROOM(stash_restore)

PyMethodDef stash_functions[] = {
    {"offload", offload_with_room, METH_VARARGS, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"nbytes", stash_nbytes, METH_NOARGS, NULL},
    {"restore", stash_restore_with_room, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, stash_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec stash_spec = {"tensorferry._native.Stash", sizeof(stash), 0, OPAQUE_TYPE, slots};
