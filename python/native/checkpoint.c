/* Checkpoint: an open one, whose stored tensors are sources like any other. */
#include "views.h"

typedef struct checkpoint {
    PyObject ob_base;
    ferry_checkpoint *handle;
    PyObject *path; /* bytes; for messages only, if it is in memory */
    Py_buffer memory;
} checkpoint;

static PyObject *checkpoint_new(PyTypeObject *type, PyObject *arguments,
                                PyObject *Py_UNUSED(keywords))
{
    checkpoint *c = object_create(type);
    if (c == NULL || !PyArg_ParseTuple(arguments, "O&", PyUnicode_FSConverter, &c->path)) {
        Py_XDECREF((PyObject *)c);
        return NULL;
    }
    const char *path = PyBytes_AsString(c->path);
    blocking_call call;
    blocking_begin(&call, NULL);
    if (!blocking_end(&call, ferry_checkpoint_open(path, NULL, &c->handle, &call.err)))
        Py_CLEAR(c);
    return (PyObject *)c;
}

static PyObject *checkpoint_from_bytes(PyObject *type, PyObject *data)
{
    checkpoint *c = object_create((PyTypeObject *)type);
    if (c == NULL || PyObject_GetBuffer(data, &c->memory, PyBUF_SIMPLE) != 0 ||
        (c->path = PyBytes_FromString("the checkpoint in memory")) == NULL) {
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

static void checkpoint_dealloc(PyObject *self)
{
    checkpoint *c = (checkpoint *)self;
    ferry_checkpoint_close(c->handle);
    PyBuffer_Release(&c->memory);
    Py_XDECREF(c->path);
    object_free(c);
}

static PyObject *checkpoint_names(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    const size_t count = ferry_checkpoint_count(handle);
    PyObject *names = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; names != NULL && i < count; i++) {
        PyObject *name = PyUnicode_FromString(ferry_checkpoint_entry(handle, i)->name);
        if (name == NULL || PyList_SetItem(names, (Py_ssize_t)i, name) != 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *checkpoint_metadata(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ferry_checkpoint *handle = ((checkpoint *)self)->handle;
    if (!ferry_checkpoint_has_metadata(handle))
        return Py_NewRef(Py_None);
    const char *key = NULL;
    const char *text = NULL;
    PyObject *metadata = PyDict_New();
    for (size_t i = 0; metadata != NULL && ferry_checkpoint_metadata(handle, i, &key, &text); i++) {
        PyObject *value = PyUnicode_FromString(text);
        if (value == NULL || PyDict_SetItemString(metadata, key, value) != 0)
            Py_CLEAR(metadata);
        Py_XDECREF(value);
    }
    return metadata;
}

static bool read_entry(operand *o, const checkpoint *c, const char *name)
{
    const ferry_entry *entry = ferry_checkpoint_find(c->handle, name);
    if (entry == NULL)
        return fail(FERRY_E_INVALID, "%s has no tensor \"%s\"", PyBytes_AsString(c->path), name);
    const ferry_view *stored = &entry->view;
    o->view = (ferry_view){.data = stored->data,
                           .file = stored->file,
                           .offset = stored->offset,
                           .dtype = stored->dtype};
    o->is_read_only = true;
    o->device = device_at(-1);
    return o->device != NULL && operand_reshape(o, stored->rank, stored->shape, NULL);
}

static PyObject *checkpoint_views(PyObject *self, PyObject *names)
{
    views *v = views_create(PyList_Size(names), names);
    if (v != NULL)
        v->owner = Py_NewRef(self);
    for (Py_ssize_t i = 0; v != NULL && i < v->count; i++) {
        if (!read_entry(&v->items[i], (checkpoint *)self, views_name(v, i)))
            Py_CLEAR(v);
    }
    return (PyObject *)v;
}

static PyMethodDef methods[] = {
    {"from_bytes", checkpoint_from_bytes, METH_O | METH_CLASS, NULL},
    {"metadata", checkpoint_metadata, METH_NOARGS, NULL},
    {"names", checkpoint_names, METH_NOARGS, NULL},
    {"views", checkpoint_views, METH_O, NULL},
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
