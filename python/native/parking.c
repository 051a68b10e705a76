/* Parking: the host's copy of parked memory. */
#include "parking.h"

typedef struct parking {
    PyObject ob_base;
    ferry_parking *handle;
} parking;

ferry_buffer *buffers_of(PyObject *list)
{
    const Py_ssize_t count = PyList_Size(list);
    ferry_buffer *buffers = allocate(count, sizeof(*buffers));
    for (Py_ssize_t i = 0; buffers != NULL && i < count; i++) {
        element e;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "kkO&", &buffers[i].data, &buffers[i].bytes,
                              parse_element, &e)) {
            PyMem_Free(buffers);
            return NULL;
        }
        buffers[i].dtype = e.dtype;
    }
    return buffers;
}

bool read_addresses(PyObject *list, void **addresses, size_t count)
{
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i);
        addresses[i] = item != NULL ? PyLong_AsVoidPtr(item) : NULL;
    }
    return !PyErr_Occurred();
}

PyObject *park_stats_dict(const ferry_park_stats *stats)
{
    return Py_BuildValue("{sksksksksksk}", "unpacked", stats->unpacked_bytes, "packed",
                         stats->packed_bytes, "copied", stats->copied_bytes, "host",
                         stats->host_bytes, "region", stats->region_bytes, "parked",
                         stats->parked_bytes);
}

static PyObject *parking_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                             PyObject *Py_UNUSED(keywords))
{
    parking *p = object_create(type);
    ferry_error err;
    if (p != NULL && !succeeded(ferry_parking_create(&p->handle, &err), &err))
        Py_CLEAR(p);
    return (PyObject *)p;
}

static void parking_dealloc(PyObject *self)
{
    ferry_parking_destroy(((parking *)self)->handle);
    object_free(self);
}

static PyObject *parking_park(PyObject *self, PyObject *arguments)
{
    PyObject *list = NULL;
    int keeps = false;
    ferry_park_options options = {.struct_size = sizeof(options)};
    if (!PyArg_ParseTuple(arguments, "O!pk", &PyList_Type, &list, &keeps, &options.stream))
        return NULL;
    const size_t count = (size_t)PyList_Size(list);
    ferry_buffer *buffers = buffers_of(list);
    if (buffers == NULL)
        return NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    options.flags = keeps ? FERRY_PARK_KEEP : 0;
    options.progress = call.options.progress;
    options.progress_context = call.options.progress_context;
    const bool is_ok = blocking_end(
        &call, ferry_park(((parking *)self)->handle, buffers, count, &options, &call.err));
    PyMem_Free(buffers);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}

/* A resume, and the exception that its Python function last raised. */
typedef struct provider {
    blocking_call call;
    PyObject *function;
    PyObject *type;
    PyObject *value;
    PyObject *traceback;
} provider;

static void forget_exception(provider *p)
{
    Py_CLEAR(p->type);
    Py_CLEAR(p->value);
    Py_CLEAR(p->traceback);
}

static ferry_status provide(void *context, size_t first, size_t count, void **destinations,
                            ferry_error *Py_UNUSED(err))
{
    provider *p = context;
    PyEval_RestoreThread(p->call.thread);
    forget_exception(p);
    PyObject *list = PyObject_CallFunction(p->function, "kk", first, first + count);
    ferry_status status = FERRY_OK;
    if (list == NULL || !read_addresses(list, destinations, count)) {
        status = PyErr_ExceptionMatches(PyExc_MemoryError) ? FERRY_E_NOMEM : FERRY_E_CANCELLED;
        PyErr_Fetch(&p->type, &p->value, &p->traceback);
    }
    Py_XDECREF(list);
    p->call.thread = PyEval_SaveThread();
    return status;
}

static PyObject *parking_resume(PyObject *self, PyObject *arguments)
{
    provider p = {0};
    size_t count = 0;
    ferry_resume_options options = {
        .struct_size = sizeof(options), .provide = provide, .provide_context = &p};
    if (!PyArg_ParseTuple(arguments, "kOk", &count, &p.function, &options.stream))
        return NULL;
    blocking_begin(&p.call, NULL);
    options.progress = p.call.options.progress;
    options.progress_context = p.call.options.progress_context;
    const ferry_status status =
        ferry_resume(((parking *)self)->handle, NULL, count, &options, &p.call.err);
    if (blocking_end(&p.call, status))
        Py_RETURN_NONE;
    if (p.type != NULL && !p.call.is_interrupted && status != FERRY_E_DEVICE)
        PyErr_Restore(p.type, p.value, p.traceback);
    else
        forget_exception(&p);
    return NULL;
}

static PyObject *parking_stats(PyObject *self, PyObject *Py_UNUSED(unused))
{
    ferry_park_stats stats = {.struct_size = sizeof(stats)};
    ferry_error err;
    return succeeded(ferry_parking_get_stats(((parking *)self)->handle, &stats, &err), &err)
               ? park_stats_dict(&stats)
               : NULL;
}

static PyMethodDef methods[] = {
    {"park", parking_park, METH_VARARGS, NULL},
    {"resume", parking_resume, METH_VARARGS, NULL},
    {"stats", parking_stats, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, parking_new},
    {Py_tp_dealloc, parking_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec parking_spec = {"tensorferry._native.Parking", sizeof(parking), 0, SEALED_TYPE, slots};
