/* Saving named Views. */
#include "ticket.h"
#include "views.h"

typedef struct request {
    const char *path;
    const views *tensors;
    ferry_entry *entries;
    ferry_save_options options;
    ferry_stream stream;
} request;

static bool read_entries(request *r)
{
    const views *v = r->tensors;
    r->entries = allocate(v->count, sizeof(*r->entries));
    for (Py_ssize_t i = 0; r->entries != NULL && i < v->count; i++) {
        r->entries[i] = (ferry_entry){.name = views_name(v, i), .view = v->items[i].view};
        if (v->items[i].is_complex128) {
            fail(FERRY_E_UNSUPPORTED, "safetensors has no complex128");
            return blame(r->entries[i].name);
        }
    }
    stream_set streams = {0};
    return r->entries != NULL && views_add_streams(v, &streams) &&
           streams_join(&streams, &r->stream);
}

/* `items` is None or a tuple of pairs, which owns the text. */
static bool read_metadata(request *r, PyObject *items)
{
    if (items == Py_None)
        return true;
    const Py_ssize_t count = PyTuple_Size(items);
    r->options.flags |= FERRY_SAVE_EMPTY_METADATA;
    if (count <= 0)
        return count == 0;
    ferry_metadata_item *metadata = allocate(count, sizeof(*metadata));
    r->options.metadata = metadata;
    r->options.metadata_count = (size_t)count;
    for (Py_ssize_t i = 0; metadata != NULL && i < count; i++) {
        PyObject *key = NULL;
        PyObject *value = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(items, i), "OO", &key, &value) ||
            (metadata[i].key = text_of(key, "a metadata key")) == NULL ||
            (metadata[i].value = text_of(value, "a metadata value")) == NULL)
            return false;
    }
    return metadata != NULL;
}

static bool read_float_dtype(request *r, PyObject *name)
{
    element e;
    if (name == Py_None || !parse_element(name, &e))
        return name == Py_None;
    r->options.float_dtype = e.dtype;
    return (ferry_dtype_is_float(e.dtype) && !e.is_complex128) ||
           fail(FERRY_E_INVALID, "a save casts floats to floats, not to %U", name);
}

static PyObject *run(request *r, bool is_async)
{
    ticket *started = NULL;
    if (!ticket_prepare(is_async, &started))
        return NULL;
    const size_t count = (size_t)r->tensors->count;
    blocking_call call;
    blocking_begin(&call, r->stream);
    ferry_save_options options = r->options;
    options.copy = &call.options;
    const ferry_status status =
        is_async ? ferry_checkpoint_save_async(r->path, r->entries, count, &options, &started->save,
                                               &call.err)
                 : ferry_checkpoint_save(r->path, r->entries, count, &options, &call.err);
    return ticket_finish(started, blocking_end(&call, status), NULL);
}

static PyObject *save(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *metadata = NULL;
    PyObject *dtype = NULL;
    int is_durable = false;
    int is_one_file = false;
    int is_async = false;
    if (!PyArg_ParseTuple(arguments, "O!yOkOppp", views_type, &r.tensors, &r.path, &metadata,
                          &r.options.max_shard_bytes, &dtype, &is_durable, &is_one_file, &is_async))
        return NULL;
    r.options.flags =
        (is_durable ? 0U : FERRY_SAVE_NOT_DURABLE) | (is_one_file ? FERRY_SAVE_ONE_FILE : 0U);
    PyObject *result =
        read_float_dtype(&r, dtype) && read_metadata(&r, metadata) && read_entries(&r)
            ? run(&r, is_async)
            : NULL;
    PyMem_Free(r.entries);
    PyMem_Free((void *)r.options.metadata);
    return result;
}

DEFINE_RETRYING(save)

static bool save_in_memory(const request *r, char *data, size_t capacity, size_t *bytes)
{
    blocking_call call;
    blocking_begin(&call, r->stream);
    ferry_save_options options = r->options;
    options.copy = &call.options;
    return blocking_end(&call, ferry_checkpoint_save_memory(data, capacity, r->entries,
                                                            (size_t)r->tensors->count, &options,
                                                            bytes, &call.err));
}

static PyObject *serialize(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *metadata = NULL;
    PyObject *result = NULL;
    size_t bytes = 0;
    if (PyArg_ParseTuple(arguments, "O!O", views_type, &r.tensors, &metadata) &&
        read_metadata(&r, metadata) && read_entries(&r) && save_in_memory(&r, NULL, 0, &bytes))
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    if (result != NULL && !save_in_memory(&r, PyBytes_AsString(result), bytes, &bytes))
        Py_CLEAR(result);
    PyMem_Free(r.entries);
    PyMem_Free((void *)r.options.metadata);
    return result;
}

PyMethodDef save_functions[] = {
    {"serialize", serialize, METH_VARARGS, NULL},
    {"save", save_retrying, METH_VARARGS, NULL},
    {0},
};
