#include "operand.h"

#include "elements.h"

bool operand_reshape(operand *o, int rank, const int64_t *shape, const int64_t *strides)
{
    int64_t *axes = NULL;
    if (rank > 0 && (axes = allocate(2 * (Py_ssize_t)rank, sizeof(*axes))) == NULL)
        return false;
    for (int axis = 0; axis < rank; axis++) {
        axes[axis] = shape[axis];
        axes[rank + axis] = strides != NULL ? strides[axis] : 0;
    }
    PyMem_Free((void *)o->view.shape);
    o->view.rank = rank;
    o->view.shape = axes;
    o->view.strides = strides != NULL && rank > 0 ? axes + rank : NULL;
    return true;
}

void operand_clear(operand *o)
{
    PyMem_Free((void *)o->view.shape);
    PyMem_Free((void *)o->view.layout);
    if (o->release == NULL)
        return;
    PyObject *pending[3] = {NULL}; /* a producer's deleter may run Python code */
    if (PyErr_Occurred())
        PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
    o->release(o->owner);
    if (pending[0] != NULL)
        PyErr_Restore(pending[0], pending[1], pending[2]);
}

bool operand_check_writable(const operand *o)
{
    return !o->is_read_only ||
           fail(FERRY_E_INVALID, "the destination is %s",
                o->is_swapped ? "a big-endian buffer, which can only be read" : "read-only");
}

static bool check_rank(int rank)
{
    return (rank >= 0 && rank < FERRY_MAX_RANK) ||
           fail(FERRY_E_UNSUPPORTED, "a rank of %d is too high", rank);
}

/* Sets the dtype, shape and strides. Both arrays need room for the extra axis of complex128. */
static bool describe(operand *o, element e, int rank, int64_t *shape, int64_t *strides)
{
    o->view.dtype = e.dtype;
    o->is_complex128 = e.is_complex128;
    shape[rank] = 2;
    if (strides != NULL)
        strides[rank] = sizeof(double);
    return operand_reshape(o, rank + e.is_complex128, shape, strides);
}

/* ---- DLPack ---- */

static void release_managed(void *owner)
{
    dl_managed *managed = owner;
    if (managed->deleter != NULL)
        managed->deleter(managed);
}

static void release_legacy(void *owner)
{
    dl_legacy *legacy = owner;
    if (legacy->deleter != NULL)
        legacy->deleter(legacy);
}

static bool is_on_gpu(int32_t device_type)
{
    return device_type == DL_CUDA || device_type == DL_CUDA_MANAGED;
}

static bool check_device(int32_t device_type)
{
    return is_on_gpu(device_type) || device_type == DL_CPU || device_type == DL_CUDA_HOST ||
           device_type == DL_ROCM_HOST ||
           fail(FERRY_E_UNSUPPORTED, "it is on neither the CPU nor CUDA, but DLPack's device %d",
                device_type);
}

/* With `is_exact`, even an axis that has no second element must have the usual stride. */
static bool is_row_major(const dl_tensor *t, bool is_exact)
{
    int64_t dense[FERRY_MAX_RANK];
    row_major_strides(t->shape, t->ndim, 1, dense);
    for (int axis = 0; t->strides != NULL && axis < t->ndim; axis++) {
        if ((is_exact || t->shape[axis] > 1) && t->strides[axis] != dense[axis])
            return false;
    }
    return true;
}

static bool read_tensor(operand *o, const dl_tensor *t, bool is_packed)
{
    element e;
    if (!check_device(t->device.device_type) || !check_rank(t->ndim) ||
        !element_from_dlpack(t->dtype, &e))
        return false;
    const int bits = t->dtype.bits * t->dtype.lanes;
    const int last = t->ndim - 1;
    const bool is_paired = t->dtype.lanes == 2 && bits == 8 && last >= 0 && /* as in PyTorch */
                           (t->strides == NULL || t->strides[last] == 1 || t->shape[last] < 2);
    if (!is_paired && (t->dtype.lanes != 1 || (bits < 8 && !(is_packed && is_row_major(t, false)))))
        return fail(FERRY_E_UNSUPPORTED, "its %s elements are not in dense, packed rows",
                    element_name(e));

    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
    /* The library plans a view that has no strides in a fraction of the time. */
    const bool has_strides = t->strides != NULL && bits >= 8 && !is_row_major(t, true);
    for (int axis = 0; axis <= last; axis++) {
        const bool holds_pairs = is_paired && axis == last;
        shape[axis] = t->shape[axis] * (holds_pairs ? 2 : 1);
        strides[axis] = has_strides && !holds_pairs ? t->strides[axis] * (bits / 8) : 0;
    }
    o->view.data = t->data;
    o->view.offset = t->byte_offset;
    o->device = device_at(is_on_gpu(t->device.device_type) ? t->device.device_id : -1);
    return o->device != NULL && describe(o, e, t->ndim, shape, has_strides ? strides : NULL);
}

static bool read_managed(operand *o, dl_managed *managed)
{
    o->owner = managed;
    o->release = release_managed;
    if (managed->version.major != DL_MAJOR)
        return fail(FERRY_E_UNSUPPORTED, "it has DLPack version %u", managed->version.major);
    o->is_read_only = (managed->flags & (DL_READ_ONLY | DL_IS_COPIED)) != 0;
    return read_tensor(o, &managed->tensor, (managed->flags & DL_IS_PADDED) == 0);
}

static bool read_capsule(operand *o, PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        dl_managed *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        PyCapsule_SetName(capsule, "used_dltensor_versioned");
        return read_managed(o, managed);
    }
    if (!PyCapsule_IsValid(capsule, "dltensor"))
        return fail(FERRY_E_INVALID, "%.80R is not an unused DLPack capsule", capsule);
    dl_legacy *legacy = PyCapsule_GetPointer(capsule, "dltensor");
    PyCapsule_SetName(capsule, "used_dltensor");
    o->owner = legacy;
    o->release = release_legacy;
    return read_tensor(o, &legacy->tensor, false);
}

static const dl_exchange *_Atomic borrowable_api;

static const dl_exchange *look_up_exchange(PyTypeObject *type)
{
    static PyObject *last_type;
    static const dl_exchange *last_api;
    if ((PyObject *)type == last_type)
        return last_api;

    PyObject *capsule = get_attribute((PyObject *)type, "__dlpack_c_exchange_api__");
    const dl_exchange *api = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    while (api != NULL && api->version.major != DL_MAJOR)
        api = api->older;
    PyObject *forgotten = last_type;
    last_type = Py_NewRef((PyObject *)type);
    last_api = api;
    Py_XDECREF(forgotten);
    return api;
}

/* NULL, with no exception, if the type has no exchange API of our major version. */
static const dl_exchange *exchange_of(PyTypeObject *type)
{
    const dl_exchange *api = NULL;
    BEGIN_EXCLUSIVE(views_type);
    api = look_up_exchange(type);
    END_EXCLUSIVE();
    return api;
}

PyObject *allow_borrowing(PyObject *Py_UNUSED(module), PyObject *type)
{
    borrowable_api = PyType_Check(type) ? exchange_of((PyTypeObject *)type) : NULL;
    Py_RETURN_NONE;
}

static void release_object(void *owner)
{
    Py_DECREF(owner);
}

static bool read_borrowed(operand *o, PyObject *object, const dl_exchange *api)
{
    dl_tensor borrowed;
    o->owner = Py_NewRef(object);
    o->release = release_object;
    return api->borrow(object, &borrowed) == 0 && read_tensor(o, &borrowed, true);
}

static bool read_by_exchange(operand *o, PyObject *object, const dl_exchange *api,
                             stream_set *streams)
{
    dl_managed *managed = NULL;
    if (api == borrowable_api && api->borrow != NULL
            ? !read_borrowed(o, object, api)
            : api->export_object(object, &managed) != 0 || !read_managed(o, managed))
        return false;
    if (!ferry_device_describe(o->device)->is_gpu)
        return true;
    stream_ref current = {.gpu = o->device};
    return api->current_stream(DL_CUDA, device_index(o->device), &current.stream) == 0 &&
           streams_add(streams, current);
}

static PyObject *call_with(PyObject *method, PyObject *keywords)
{
    PyObject *nothing = keywords != NULL ? PyTuple_New(0) : NULL;
    PyObject *result = nothing != NULL ? PyObject_Call(method, nothing, keywords) : NULL;
    Py_XDECREF(nothing);
    Py_XDECREF(keywords);
    return result;
}

/* The producer makes the default stream, which DLPack calls 1, wait for its own. */
static PyObject *export_capsule(PyObject *object, PyObject *method)
{
    int type = 0;
    int id = 0;
    PyObject *locate = get_attribute(object, "__dlpack_device__");
    PyObject *where = locate != NULL ? PyObject_CallNoArgs(locate) : NULL;
    Py_XDECREF(locate);
    const bool is_usable = where && PyArg_Parse(where, "(ii)", &type, &id) && check_device(type);
    Py_XDECREF(where);
    PyObject *stream = !is_usable ? NULL : is_on_gpu(type) ? PyLong_FromLong(1) : Py_BuildValue("");
    if (stream == NULL)
        return NULL;
    PyObject *capsule = call_with(
        method, Py_BuildValue("{sOs(ii)}", "stream", stream, "max_version", DL_MAJOR, DL_MINOR));
    if (capsule == NULL && PyErr_ExceptionMatches(PyExc_TypeError)) { /* from before version 1 */
        PyErr_Clear();
        capsule = call_with(method, Py_BuildValue("{sO}", "stream", stream));
    }
    Py_DECREF(stream);
    return capsule;
}

/* ---- Buffers ---- */

PyObject *exports_buffers(PyObject *Py_UNUSED(module), PyObject *type)
{
    return PyBool_FromLong(PyType_Check(type) &&
                           PyType_GetSlot((PyTypeObject *)type, Py_bf_getbuffer) != NULL);
}

static void release_buffer(void *owner)
{
    PyBuffer_Release(owner);
    PyMem_Free(owner);
}

static void swap_bytes(void *data, size_t bytes, int bits)
{
    for (uint16_t *at = data, *end = at + bytes / 2; bits == 16 && at < end; at++)
        *at = __builtin_bswap16(*at);
    for (uint32_t *at = data, *end = at + bytes / 4; bits == 32 && at < end; at++)
        *at = __builtin_bswap32(*at);
    for (uint64_t *at = data, *end = at + bytes / 8; bits == 64 && at < end; at++)
        *at = __builtin_bswap64(*at);
}

/* The library is little-endian, so a big-endian buffer is replaced by a swapped, dense copy. */
static bool swap_buffer(operand *o, element e, int64_t *shape)
{
    Py_buffer *buffer = o->owner;
    const int rank = buffer->ndim;
    void *copy = allocate(buffer->len, 1);
    if (copy == NULL || PyBuffer_ToContiguous(copy, buffer, buffer->len, 'C') != 0) {
        PyMem_Free(copy);
        return false;
    }
    swap_bytes(copy, (size_t)buffer->len, e.dtype == FERRY_C64 ? 32 : ferry_dtype_bits(e.dtype));
    release_buffer(buffer);
    o->view.data = o->owner = copy;
    o->release = PyMem_Free;
    o->is_read_only = o->is_swapped = true;
    return describe(o, e, rank, shape, NULL);
}

static bool read_buffer(operand *o, PyObject *object)
{
    Py_buffer *buffer = allocate(1, sizeof(*buffer));
    if (buffer == NULL || PyObject_GetBuffer(object, buffer, PyBUF_RECORDS_RO) != 0) {
        PyMem_Free(buffer);
        return false;
    }
    o->owner = buffer;
    o->release = release_buffer;
    element e;
    if (!check_rank(buffer->ndim) ||
        !element_from_format(buffer->format != NULL ? buffer->format : "B", buffer->itemsize, &e))
        return false;
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
    for (int axis = 0; axis < buffer->ndim; axis++) {
        shape[axis] = buffer->shape[axis];
        strides[axis] = buffer->strides != NULL ? buffer->strides[axis] : 0;
    }
    o->view.data = buffer->buf;
    o->is_read_only = buffer->readonly != 0;
    o->device = device_at(-1);
    if (o->device == NULL)
        return false;
    const bool is_big_endian = buffer->format != NULL && strspn(buffer->format, ">!") > 0;
    if (is_big_endian && buffer->itemsize > 1)
        return swap_buffer(o, e, shape);
    return describe(o, e, buffer->ndim, shape, buffer->strides != NULL ? strides : NULL);
}

/* ---- Any object ---- */

static bool read_object(operand *o, PyObject *object, stream_set *streams)
{
    if (PyCapsule_CheckExact(object))
        return read_capsule(o, object);
    const dl_exchange *api = exchange_of(Py_TYPE(object));
    if (api != NULL)
        return read_by_exchange(o, object, api, streams);

    PyObject *method = get_attribute(object, "__dlpack__");
    PyObject *capsule = method != NULL ? export_capsule(object, method) : NULL;
    Py_XDECREF(method);
    if (capsule == NULL) {
        /* A buffer can say more than DLPack, such as strides that are not whole elements. */
        if (!PyObject_CheckBuffer(object) ||
            (method != NULL && !PyErr_ExceptionMatches(PyExc_BufferError)))
            return false;
        PyErr_Clear();
        return read_buffer(o, object);
    }
    const bool is_read = read_capsule(o, capsule);
    Py_DECREF(capsule);
    return is_read &&
           (device_index(o->device) < 0 || streams_add(streams, (stream_ref){.gpu = o->device}));
}

/* Reinterprets each byte as two elements along the last axis. */
static bool split_pairs(operand *o, element e)
{
    const int last = o->view.rank - 1;
    int64_t *shape = (int64_t *)o->view.shape;
    int64_t *strides = (int64_t *)o->view.strides;
    if (last < 0 || (strides != NULL && strides[last] != 1 && shape[last] > 1))
        return fail(FERRY_E_UNSUPPORTED, "its %s elements are not in dense, packed rows",
                    element_name(e));
    shape[last] *= 2;
    if (strides != NULL)
        strides[last] = 0;
    return true;
}

bool operand_read(operand *o, PyObject *object, stream_set *streams)
{
    if (!PyTuple_CheckExact(object))
        return read_object(o, object, streams);
    element e;
    int is_paired = false;
    if (!PyArg_ParseTuple(object, "OO&|p", &object, parse_element, &e, &is_paired) ||
        !read_object(o, object, streams))
        return false;
    if (element_bits(e) << is_paired != element_bits(operand_element(o)))
        return fail(FERRY_E_UNSUPPORTED, "its %s elements are not packed", element_name(e));
    o->view.dtype = e.dtype;
    return !is_paired || split_pairs(o, e);
}
