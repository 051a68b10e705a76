#include "tensor.h"

enum {
    ALIGNMENT = 256
};

storage *storage_retain(storage *s)
{
    atomic_fetch_add(&s->references, 1);
    return s;
}

void storage_release(storage *s)
{
    if (atomic_fetch_sub(&s->references, 1) != 1)
        return;
    ferry_tensor_release(s->own);
    ferry_pinned_free(s->pooled, NULL);
    free(s);
}

static ferry_status fill_storage(storage *s, ferry_device *device, int64_t bytes, bool is_pooled,
                                 ferry_error *err)
{
    if (is_pooled && ferry_pinned_alloc(device, (size_t)bytes, &s->pooled, err) == FERRY_OK)
        return FERRY_OK;
    return ferry_tensor_create(device, FERRY_U8, 1, &bytes, &s->own, err);
}

/* Sets the storage and the data of `like`. Past the pool's cap, the memory is not pooled. */
static bool allocate_for(tensor *like, uint64_t bytes, bool is_pooled)
{
    storage *s = calloc(1, sizeof(*s));
    if (s == NULL)
        return PyErr_NoMemory() != NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    if (!blocking_end(&call, fill_storage(s, like->device, (int64_t)bytes, is_pooled, &call.err))) {
        free(s);
        return false;
    }
    atomic_init(&s->references, 1);
    like->storage = s;
    like->data = s->own != NULL ? ferry_tensor_view(s->own)->data : s->pooled;
    return true;
}

static tensor *create_at(const tensor *like, uint64_t offset)
{
    tensor *t = object_create(tensor_type);
    if (t == NULL)
        return NULL;
    const PyObject header = t->ob_base;
    *t = *like;
    t->ob_base = header;
    t->data = offset > 0 ? (char *)like->data + offset : like->data;
    storage_retain(t->storage);
    return t;
}

tensor *tensor_clone(const tensor *t)
{
    tensor like = *t;
    if (!allocate_for(&like, t->bytes, false))
        return NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    const ferry_status status =
        ferry_copy_bytes(like.data, t->data, t->bytes, &call.options, &call.err);
    tensor *clone = blocking_end(&call, status) ? create_at(&like, 0) : NULL;
    storage_release(like.storage);
    return clone;
}

static bool measure(element e, const dimensions *shape, uint64_t *bytes)
{
    const ferry_view view = view_of_shape(e.dtype, shape);
    ferry_error err;
    if (!succeeded(ferry_view_bytes(&view, bytes, &err), &err))
        return false;
    *bytes <<= e.is_complex128;
    return true;
}

static PyObject *count_bytes(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    element e;
    dimensions shape;
    uint64_t bytes = 0;
    return PyArg_ParseTuple(arguments, "O&O&", parse_element, &e, parse_shape, &shape) &&
                   measure(e, &shape, &bytes)
               ? PyLong_FromUnsignedLongLong(bytes)
               : NULL;
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tensor like = {0};
    Py_ssize_t count = 0;
    int is_pooled = false;
    if (!PyArg_ParseTuple(arguments, "O&O&O&np", parse_device, &like.device, parse_element,
                          &like.element, parse_shape, &like.shape, &count, &is_pooled) ||
        !measure(like.element, &like.shape, &like.bytes))
        return NULL;
    const uint64_t pitch = (like.bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    int64_t bytes = 0;
    if (__builtin_mul_overflow(pitch, count, &bytes))
        return PyErr_NoMemory();
    if (!allocate_for(&like, (uint64_t)bytes, is_pooled))
        return NULL;
    PyObject *tensors = PyList_New(count);
    for (Py_ssize_t i = 0; tensors != NULL && i < count; i++) {
        PyObject *t = (PyObject *)create_at(&like, (uint64_t)i * pitch);
        if (t == NULL || PyList_SetItem(tensors, i, t) != 0)
            Py_CLEAR(tensors);
    }
    storage_release(like.storage);
    return tensors;
}

/* A tensor over host memory that the caller keeps alive. */
static PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tensor like = {.device = device_at(-1)};
    PyObject *address = NULL;
    if (like.device == NULL ||
        !PyArg_ParseTuple(arguments, "OO&O&", &address, parse_element, &like.element, parse_shape,
                          &like.shape) ||
        !measure(like.element, &like.shape, &like.bytes))
        return NULL;
    like.data = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    like.storage = calloc(1, sizeof(*like.storage));
    if (like.storage == NULL)
        return PyErr_NoMemory();
    atomic_init(&like.storage->references, 1);
    tensor *borrowed = create_at(&like, 0);
    storage_release(like.storage);
    return (PyObject *)borrowed;
}

/* Freeing GPU memory waits for kernels, which may be waiting for Python. */
static void tensor_dealloc(PyObject *self)
{
    const tensor *t = (tensor *)self;
    const bool may_wait = t->storage->references == 1 && ferry_device_describe(t->device)->is_gpu;
    PyThreadState *thread = may_wait ? PyEval_SaveThread() : NULL;
    storage_release(t->storage);
    if (may_wait)
        PyEval_RestoreThread(thread);
    object_free(self);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(unused))
{
    return tuple_of(((tensor *)self)->shape.sizes, ((tensor *)self)->shape.rank);
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(unused))
{
    return PyUnicode_FromString(element_name(((tensor *)self)->element));
}

static PyObject *get_device(PyObject *self, void *Py_UNUSED(unused))
{
    return PyUnicode_FromString(ferry_device_describe(((tensor *)self)->device)->name);
}

static PyObject *get_nbytes(PyObject *self, void *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(((tensor *)self)->bytes);
}

static PyObject *tensor_repr(PyObject *self)
{
    const tensor *t = (tensor *)self;
    PyObject *shape = get_shape(self, NULL);
    PyObject *text =
        shape
            ? PyUnicode_FromFormat("tensorferry.Tensor(shape=%R, dtype='%s', device='%s')", shape,
                                   element_name(t->element), ferry_device_describe(t->device)->name)
            : NULL;
    Py_XDECREF(shape);
    return text;
}

DEFINE_RETRYING(empty)

PyMethodDef tensor_functions[] = {
    {"borrow", borrow, METH_VARARGS, NULL},
    {"count_bytes", count_bytes, METH_VARARGS, NULL},
    {"empty", empty_retrying, METH_VARARGS, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"__dlpack__", (PyCFunction)(void (*)(void))tensor_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack_device__", tensor_dlpack_device, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"shape", .get = get_shape},
    {"dtype", .get = get_dtype},
    {"device", .get = get_device},
    {"nbytes", .get = get_nbytes},
    {"__cuda_array_interface__", .get = tensor_cuda_array_interface},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "A dense tensor that any framework can take over without a copy, by DLPack."},
    {Py_tp_dealloc, tensor_dealloc},
    {Py_tp_repr, tensor_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_bf_getbuffer, tensor_get_buffer},
    {Py_bf_releasebuffer, tensor_release_buffer},
    {0},
};

PyType_Spec tensor_spec = {"tensorferry.Tensor", sizeof(tensor), 0, OPAQUE_TYPE, slots};
