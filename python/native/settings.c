/* The engine's settings and counters, and the library's names for things. */
#include "native.h"

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    ferry_config config = {.struct_size = sizeof(config)};
    if (!PyArg_ParseTuple(arguments, "kkk", &config.threads, &config.staging_bytes,
                          &config.pinned_cap_bytes))
        return NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    return blocking_end(&call, ferry_configure(&config, &call.err)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *call_for_device(ferry_status (*function)(ferry_device *, ferry_error *),
                                 PyObject *name)
{
    ferry_device *device = NULL;
    if (!parse_device(name, &device))
        return NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    return blocking_end(&call, function(device, &call.err)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *warm_up(PyObject *Py_UNUSED(module), PyObject *name)
{
    return call_for_device(ferry_warm_up, name);
}

static PyObject *trim_pool(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyThreadState *thread = PyEval_SaveThread();
    ferry_pinned_trim(0);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *stats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    ferry_stats engine = {.struct_size = sizeof(engine)};
    ferry_pinned_stats pool = {.struct_size = sizeof(pool)};
    ferry_error err;
    if (!succeeded(ferry_get_stats(&engine, &err), &err) ||
        !succeeded(ferry_pinned_get_stats(&pool, &err), &err))
        return NULL;
    return Py_BuildValue("{sk sk sk sk sk sk sk sk sk sk sk sk sk}", "threads", engine.threads,
                         "staging_bytes", engine.staging_bytes, "staged_bytes", engine.staged_bytes,
                         "unstaged_bytes", engine.unstaged_bytes, "host_bytes", engine.host_bytes,
                         "direct_read_bytes", engine.direct_read_bytes, "thread_moves",
                         engine.thread_moves, "pool_used_bytes", pool.used_bytes,
                         "pool_cached_bytes", pool.cached_bytes, "pool_peak_bytes", pool.peak_bytes,
                         "pool_cap_bytes", pool.cap_bytes, "pool_allocations", pool.allocations,
                         "pool_reuses", pool.reuses);
}

static PyObject *device_name(PyObject *Py_UNUSED(module), PyObject *name)
{
    ferry_device *device = NULL;
    return parse_device(name, &device) ? PyUnicode_FromString(ferry_device_describe(device)->name)
                                       : NULL;
}

static PyObject *dtype_name(PyObject *Py_UNUSED(module), PyObject *name)
{
    element e;
    return parse_element(name, &e) ? PyUnicode_FromString(element_name(e)) : NULL;
}

static PyObject *stored_dtype_name(PyObject *Py_UNUSED(module), PyObject *name)
{
    element e;
    return parse_element(name, &e) ? PyUnicode_FromString(ferry_dtype_safetensors_name(e.dtype))
                                   : NULL;
}

static PyObject *is_float(PyObject *Py_UNUSED(module), PyObject *name)
{
    element e;
    return parse_element(name, &e)
               ? PyBool_FromLong(!e.is_complex128 && ferry_dtype_is_float(e.dtype))
               : NULL;
}

static PyObject *parse_size(PyObject *Py_UNUSED(module), PyObject *size)
{
    const char *text = text_of(size, "a size");
    uint64_t bytes = 0;
    ferry_error err;
    return text != NULL && succeeded(ferry_size_parse(text, &bytes, &err), &err)
               ? PyLong_FromUnsignedLongLong(bytes)
               : NULL;
}

static PyObject *trim_scratch(PyObject *Py_UNUSED(module), PyObject *name)
{
    ferry_device *device = NULL;
    if (!parse_device(name, &device))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    ferry_scratch_trim(device);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* Makes a stream that lasts as long as the process: that of a lane which is never destroyed. */
static PyObject *lasting_stream(PyObject *Py_UNUSED(module), PyObject *name)
{
    ferry_device *device = NULL;
    ferry_transferer *transferer = NULL;
    ferry_stream stream = NULL;
    if (!parse_device(name, &device))
        return NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = ferry_transferer_create(device, &transferer, &call.err);
    if (status == FERRY_OK)
        status = ferry_lane_stream(ferry_transferer_uploads(transferer), &stream, &call.err);
    if (status != FERRY_OK)
        ferry_transferer_destroy(transferer);
    return blocking_end(&call, status) ? PyLong_FromVoidPtr(stream) : NULL;
}

static PyObject *relax_capture_mode(PyObject *Py_UNUSED(module), PyObject *name)
{
    return call_for_device(ferry_thread_relax_capture_mode, name);
}

PyMethodDef settings_functions[] = {
    {"relax_capture_mode", relax_capture_mode, METH_O, NULL},
    {"lasting_stream", lasting_stream, METH_O, NULL},
    {"trim_scratch", trim_scratch, METH_O, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {"device_name", device_name, METH_O, NULL},
    {"dtype_name", dtype_name, METH_O, NULL},
    {"is_float", is_float, METH_O, NULL},
    {"parse_size", parse_size, METH_O, NULL},
    {"stats", stats, METH_NOARGS, NULL},
    {"stored_dtype_name", stored_dtype_name, METH_O, NULL},
    {"trim_pool", trim_pool, METH_NOARGS, NULL},
    {"warm_up", warm_up, METH_O, NULL},
    {0},
};
