/* Checkpoint: an open checkpoint. Its stored tensors become Views, as any other source does. */
#include "read_queue.h"
#include "views.h"

typedef struct checkpoint {
    PyObject ob_base;
    ferry_checkpoint *handle;
    Py_buffer memory;
    bool is_on_gpu;
} checkpoint;

static bool keep_waiting(void *call)
{
    return blocking_should_continue(call);
}

/* Opens `file` if it is not NULL, and otherwise `path`. */
static PyObject *open_checkpoint(PyTypeObject *type, const char *path, ferry_file *file)
{
    checkpoint *c = object_create(type);
    if (c == NULL)
        return NULL;
    blocking_call call;
    const ferry_checkpoint_options options = {
        .struct_size = sizeof(options), .keep_waiting = keep_waiting, .context = &call};
    blocking_begin(&call, NULL);
    const ferry_status status =
        file != NULL ? ferry_checkpoint_open_file(file, &options, &c->handle, &call.err)
                     : ferry_checkpoint_open(path, &options, &c->handle, &call.err);
    if (!blocking_end(&call, status))
        Py_CLEAR(c);
    return (PyObject *)c;
}

static PyObject *checkpoint_new(PyTypeObject *type, PyObject *arguments,
                                PyObject *Py_UNUSED(keywords))
{
    PyObject *path = NULL;
    if (!PyArg_ParseTuple(arguments, "O&", PyUnicode_FSConverter, &path))
        return NULL;
    PyObject *opened = open_checkpoint(type, PyBytes_AsString(path), NULL);
    Py_DECREF(path);
    return opened;
}

static PyObject *checkpoint_from_queue(PyObject *type, PyObject *arguments)
{
    PyObject *queue = NULL;
    unsigned long long size = 0;
    const char *name = NULL;
    ferry_file *file = NULL;
    if (!PyArg_ParseTuple(arguments, "O!Ky", read_queue_type, &queue, &size, &name) ||
        !read_queue_open_file(queue, size, name, &file))
        return NULL;
    PyObject *opened = open_checkpoint((PyTypeObject *)type, NULL, file);
    ferry_file_close(file);
    return opened;
}

static PyObject *checkpoint_from_bytes(PyObject *type, PyObject *data)
{
    checkpoint *c = object_create((PyTypeObject *)type);
    if (c == NULL || PyObject_GetBuffer(data, &c->memory, PyBUF_SIMPLE) != 0) {
        Py_XDECREF((PyObject *)c);
        return NULL;
    }
    blocking_call call;
    blocking_begin(&call, NULL);
    if (!blocking_end(&call, ferry_checkpoint_open_memory(c->memory.buf, (size_t)c->memory.len,
                                                          &c->handle, &call.err)))
        Py_CLEAR(c);
    return (PyObject *)c;
}

/* Freeing GPU memory waits for kernels, which may be waiting for Python. */
static void checkpoint_dealloc(PyObject *self)
{
    checkpoint *c = (checkpoint *)self;
    PyThreadState *thread = c->is_on_gpu ? PyEval_SaveThread() : NULL;
    ferry_checkpoint_close(c->handle);
    if (thread != NULL)
        PyEval_RestoreThread(thread);
    PyBuffer_Release(&c->memory);
    object_free(c);
}

static PyObject *checkpoint_name(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyUnicode_DecodeFSDefault(ferry_checkpoint_name(((checkpoint *)self)->handle));
}

static PyObject *checkpoint_check_unchanged(PyObject *self, PyObject *Py_UNUSED(unused))
{
    ferry_error err;
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    return succeeded(ferry_checkpoint_check_unchanged(handle, &err), &err) ? Py_NewRef(Py_None)
                                                                           : NULL;
}

static PyObject *checkpoint_readable_names(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    const size_t count = ferry_checkpoint_count(handle);
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names != NULL && i < count; i++) {
        if (!list_append(names, PyUnicode_FromString(ferry_checkpoint_entry(handle, i)->name)))
            Py_CLEAR(names);
    }
    return names;
}

static bool check_readable(const checkpoint *c, const char *name)
{
    ferry_error err;
    return succeeded(ferry_checkpoint_check_readable(c->handle, name, &err), &err);
}

static PyObject *checkpoint_names(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return check_readable((checkpoint *)self, NULL) ? checkpoint_readable_names(self, NULL) : NULL;
}

static PyObject *checkpoint_metadata(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return metadata_of(((checkpoint *)self)->handle);
}

static PyObject *checkpoint_block_types(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return block_types_of(((checkpoint *)self)->handle);
}

static PyObject *checkpoint_left_out(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return left_out_of(((checkpoint *)self)->handle);
}

static const ferry_entry *find_entry(const checkpoint *c, const char *name)
{
    const ferry_entry *entry = ferry_checkpoint_find(c->handle, name);
    if (entry == NULL && check_readable(c, name))
        fail(FERRY_E_INVALID, "%s has no tensor \"%s\"", ferry_checkpoint_name(c->handle), name);
    return entry;
}

static bool read_entry(operand *o, const checkpoint *c, const char *name, bool is_decoded)
{
    const ferry_entry *entry = find_entry(c, name);
    if (entry == NULL)
        return false;
    if (is_decoded && (entry = ferry_checkpoint_decoded(c->handle, name)) == NULL)
        return fail(FERRY_E_INVALID, "tensor \"%s\" has no decoded values", name);
    const ferry_view *stored = &entry->view;
    o->view = (ferry_view){.data = stored->data,
                           .file = stored->file,
                           .offset = stored->offset,
                           .dtype = stored->dtype};
    o->is_read_only = true;
    o->device = device_at(-1);
    return o->device != NULL && operand_reshape(o, stored->rank, stored->shape, stored->strides);
}

static PyObject *checkpoint_views(PyObject *self, PyObject *arguments)
{
    PyObject *names = NULL;
    PyObject *decoded = NULL;
    if (!PyArg_ParseTuple(arguments, "O!|O!", &PyList_Type, &names, &PySet_Type, &decoded))
        return NULL;
    views *v = views_create(PyList_Size(names), names);
    if (v != NULL) {
        v->owner = Py_NewRef(self);
        v->checkpoint = ((checkpoint *)self)->handle;
    }
    for (Py_ssize_t i = 0; v != NULL && i < v->count; i++) {
        const int is_decoded =
            decoded != NULL ? PySet_Contains(decoded, PyTuple_GetItem(v->names, i)) : 0;
        if (is_decoded < 0 ||
            !read_entry(&v->items[i], (checkpoint *)self, views_name(v, i), is_decoded))
            Py_CLEAR(v);
    }
    return (PyObject *)v;
}

static PyObject *checkpoint_scales(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    PyObject *weights = PyDict_New();
    for (size_t i = 0; weights != NULL && i < ferry_checkpoint_count(handle); i++) {
        const char *name = ferry_checkpoint_entry(handle, i)->name;
        const ferry_entry *weight = ferry_checkpoint_weight_of(handle, name);
        if (weight != NULL && !dict_put(weights, name, PyUnicode_FromString(weight->name)))
            Py_CLEAR(weights);
    }
    return weights;
}

static PyObject *checkpoint_decodable(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    PyObject *weights = PyDict_New();
    for (size_t i = 0; weights != NULL && i < ferry_checkpoint_count(handle); i++) {
        const ferry_entry *stored = ferry_checkpoint_entry(handle, i);
        const ferry_entry *decoded = ferry_checkpoint_decoded(handle, stored->name);
        if (decoded != NULL &&
            !dict_put(weights, stored->name,
                      Py_BuildValue("ss", decoded->name, ferry_dtype_name(stored->view.dtype))))
            Py_CLEAR(weights);
    }
    return weights;
}

static PyObject *list_outcomes(const ferry_cast_outcome *outcomes, Py_ssize_t count)
{
    PyObject *dtypes = PyList_New(0);
    for (Py_ssize_t i = 0; dtypes != NULL && i < count; i++) {
        const char *name = outcomes[i].is_applied ? NULL : ferry_dtype_name(outcomes[i].dtype);
        if (!list_append(dtypes, Py_BuildValue("z", name)))
            Py_CLEAR(dtypes);
    }
    return dtypes;
}

static bool read_names(const checkpoint *c, PyObject *list, const char **names, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        names[i] = text_of(PyList_GetItem(list, i), "a tensor's name");
        if (names[i] == NULL || find_entry(c, names[i]) == NULL)
            return false;
    }
    return true;
}

static PyObject *checkpoint_plan_cast(PyObject *self, PyObject *arguments)
{
    const checkpoint *c = (checkpoint *)self;
    PyObject *list = NULL;
    element e;
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyList_Type, &list, parse_element, &e))
        return NULL;
    const Py_ssize_t count = PyList_Size(list);
    const char **names = allocate(count, sizeof(*names));
    ferry_cast_outcome *outcomes = names != NULL ? allocate(count, sizeof(*outcomes)) : NULL;
    ferry_error err;
    const bool is_planned = outcomes != NULL && read_names(c, list, names, count) &&
                            succeeded(ferry_checkpoint_plan_cast(c->handle, names, (size_t)count,
                                                                 e.dtype, outcomes, &err),
                                      &err);
    PyObject *dtypes = is_planned ? list_outcomes(outcomes, count) : NULL;
    PyMem_Free(outcomes);
    PyMem_Free(names);
    return dtypes;
}

static bool fill_extract(checkpoint *extract, const checkpoint *c, ferry_device *device,
                         const char *const *names, size_t count)
{
    extract->is_on_gpu = ferry_device_describe(device)->is_gpu;
    blocking_call call;
    blocking_begin(&call, FERRY_STREAM_NONE);
    progress_follow(&call.progress, c->handle);
    return blocking_end(&call,
                        ferry_checkpoint_extract(c->handle, device, names, count, &call.options,
                                                 &extract->handle, &call.err));
}

static PyObject *checkpoint_extract(PyObject *self, PyObject *arguments)
{
    const checkpoint *c = (checkpoint *)self;
    PyObject *list = NULL;
    ferry_device *device = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyList_Type, &list, parse_device, &device))
        return NULL;
    const Py_ssize_t count = PyList_Size(list);
    const char **names = allocate(count, sizeof(*names));
    checkpoint *extract =
        names != NULL && read_names(c, list, names, count) ? object_create(Py_TYPE(self)) : NULL;
    if (extract != NULL && !fill_extract(extract, c, device, names, (size_t)count))
        Py_CLEAR(extract);
    PyMem_Free(names);
    return (PyObject *)extract;
}

static PyMethodDef methods[] = {
    {"block_types", checkpoint_block_types, METH_NOARGS, NULL},
    {"check_unchanged", checkpoint_check_unchanged, METH_NOARGS, NULL},
    {"decodable", checkpoint_decodable, METH_NOARGS, NULL},
    {"extract", checkpoint_extract, METH_VARARGS, NULL},
    {"from_bytes", checkpoint_from_bytes, METH_O | METH_CLASS, NULL},
    {"left_out", checkpoint_left_out, METH_NOARGS, NULL},
    {"from_queue", checkpoint_from_queue, METH_VARARGS | METH_CLASS, NULL},
    {"metadata", checkpoint_metadata, METH_NOARGS, NULL},
    {"name", checkpoint_name, METH_NOARGS, NULL},
    {"names", checkpoint_names, METH_NOARGS, NULL},
    {"readable_names", checkpoint_readable_names, METH_NOARGS, NULL},
    {"plan_cast", checkpoint_plan_cast, METH_VARARGS, NULL},
    {"scales", checkpoint_scales, METH_NOARGS, NULL},
    {"views", checkpoint_views, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, checkpoint_new},
    {Py_tp_dealloc, checkpoint_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec checkpoint_spec = {"tensorferry._native.Checkpoint", sizeof(checkpoint), 0, SEALED_TYPE,
                               slots};

/* Takes a list of (name, dtype, rank), and gives the indexes of the scales. */
static PyObject *find_scales(PyObject *Py_UNUSED(module), PyObject *list)
{
    const Py_ssize_t count = PyList_Size(list);
    ferry_entry *entries = count >= 0 ? allocate(count, sizeof(*entries)) : NULL;
    bool *is_scale = entries != NULL ? allocate(count, sizeof(*is_scale)) : NULL;
    bool is_read = is_scale != NULL;
    for (Py_ssize_t i = 0; is_read && i < count; i++) {
        PyObject *name = NULL;
        element e = {0};
        is_read = PyArg_ParseTuple(PyList_GetItem(list, i), "OO&i", &name, parse_element, &e,
                                   &entries[i].view.rank) &&
                  (entries[i].name = text_of(name, "a tensor's name")) != NULL;
        entries[i].view.dtype = e.dtype;
    }
    ferry_error err;
    is_read = is_read &&
              succeeded(ferry_entries_find_scales(entries, (size_t)count, is_scale, &err), &err);
    PyObject *indexes = is_read ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; indexes != NULL && i < count; i++) {
        if (is_scale[i] && !list_append(indexes, PyLong_FromSsize_t(i)))
            Py_CLEAR(indexes);
    }
    PyMem_Free(is_scale);
    PyMem_Free(entries);
    return indexes;
}

PyMethodDef checkpoint_functions[] = {
    {"find_scales", find_scales, METH_O, NULL},
    {0},
};
