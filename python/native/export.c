/* Handing a ferry.Tensor out: by DLPack, the CUDA array interface and the buffer protocol. */
#include "tensor.h"

#include "elements.h"

/* ---- DLPack ---- */

typedef struct loan {
    dl_managed managed; /* a consumer gets one of these two */
    dl_legacy legacy;
    storage *storage;
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
} loan;

static void end_loan(loan *l)
{
    storage_release(l->storage);
    free(l);
}

static void delete_managed(dl_managed *managed)
{
    end_loan(managed->manager_ctx);
}

static void delete_legacy(dl_legacy *legacy)
{
    end_loan(legacy->manager_ctx);
}

/* A consumer that takes the tensor over renames the capsule. */
static void delete_if_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        delete_managed(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    else if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_legacy(PyCapsule_GetPointer(capsule, "dltensor"));
}

static dl_device device_of(const tensor *t)
{
    const int gpu = device_index(t->device);
    return gpu < 0 ? (dl_device){DL_CPU, 0} : (dl_device){DL_CUDA, gpu};
}

/* PyTorch takes float4 only as pairs of lanes, which need rows of an even length. */
static void pair_float4(dl_tensor *t)
{
    const int last = t->ndim - 1;
    if (t->dtype.code == DL_F4_E2M1FN && last >= 0 && t->shape[last] % 2 == 0) {
        t->dtype.lanes = 2;
        t->shape[last] /= 2;
    }
}

static PyObject *lend(const tensor *t, bool is_versioned, uint64_t flags)
{
    loan *l = malloc(sizeof(*l));
    if (l == NULL)
        return PyErr_NoMemory();
    memcpy(l->shape, t->shape.sizes, sizeof(l->shape));
    dl_tensor described = {.data = t->data,
                           .device = device_of(t),
                           .ndim = t->shape.rank,
                           .dtype = element_to_dlpack(t->element),
                           .shape = l->shape,
                           .strides = l->strides};
    pair_float4(&described);
    row_major_strides(l->shape, t->shape.rank, 1, l->strides);
    l->managed = (dl_managed){.version = {DL_MAJOR, DL_MINOR},
                              .manager_ctx = l,
                              .deleter = delete_managed,
                              .flags = flags,
                              .tensor = described};
    l->legacy = (dl_legacy){.tensor = described, .manager_ctx = l, .deleter = delete_legacy};
    l->storage = storage_retain(t->storage);
    PyObject *capsule = is_versioned
                            ? PyCapsule_New(&l->managed, "dltensor_versioned", delete_if_unused)
                            : PyCapsule_New(&l->legacy, "dltensor", delete_if_unused);
    if (capsule == NULL)
        end_loan(l);
    return capsule;
}

/* The values have arrived before anyone gets the tensor, so no stream needs to wait. */
PyObject *tensor_dlpack(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    const tensor *t = (tensor *)self;
    PyObject *stream = NULL;
    PyObject *version = Py_None;
    PyObject *device = Py_None;
    int must_copy = false;
    int major = 0;
    const dl_device own = device_of(t);
    dl_device wanted = own;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$OOOp", names, &stream, &version,
                                     &device, &must_copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &(int){0})) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &wanted.device_type, &wanted.device_id)))
        return NULL;
    if (wanted.device_type != own.device_type || wanted.device_id != own.device_id)
        return PyErr_Format(PyExc_BufferError, "%R is on another device: use tensorferry.to", self);
    if (!must_copy)
        return lend(t, major >= DL_MAJOR, 0);
    tensor *clone = tensor_clone(t);
    PyObject *capsule = clone != NULL ? lend(clone, major >= DL_MAJOR, DL_IS_COPIED) : NULL;
    Py_XDECREF((PyObject *)clone);
    return capsule;
}

PyObject *tensor_dlpack_device(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const dl_device device = device_of((tensor *)self);
    return Py_BuildValue("ii", device.device_type, device.device_id);
}

/* ---- The CUDA array interface and buffers, which know only NumPy's own dtypes ---- */

static bool check_suits(PyObject *self, bool on_gpu, PyObject *refusal)
{
    const tensor *t = (tensor *)self;
    if (ferry_device_describe(t->device)->is_gpu != on_gpu)
        PyErr_Format(refusal, "%R is not on %s", self, on_gpu ? "a GPU" : "the CPU");
    else if (element_format(t->element) == NULL)
        PyErr_Format(refusal, "only DLPack can describe the dtype of %R", self);
    return !PyErr_Occurred();
}

PyObject *tensor_cuda_array_interface(PyObject *self, void *Py_UNUSED(unused))
{
    static const char letters[] = {
        [DL_INT] = 'i', [DL_UINT] = 'u', [DL_FLOAT] = 'f', [DL_COMPLEX] = 'c', [DL_BOOL] = 'b'};
    const tensor *t = (tensor *)self;
    if (!check_suits(self, true, PyExc_AttributeError))
        return NULL;
    const dl_dtype dtype = element_to_dlpack(t->element);
    return Py_BuildValue("{sN sN s(NO) sO sO si}", "shape", tuple_of(t->shape.sizes, t->shape.rank),
                         "typestr",
                         PyUnicode_FromFormat("%c%c%d", dtype.bits == 8 ? '|' : '<',
                                              letters[dtype.code], dtype.bits / 8),
                         "data", PyLong_FromVoidPtr(t->data), Py_False, "strides", Py_None,
                         "stream", Py_None, "version", 3);
}

int tensor_get_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
    static char nothing;
    tensor *t = (tensor *)self;
    buffer->obj = NULL;
    if (!check_suits(self, false, PyExc_BufferError))
        return -1;
    if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && t->shape.rank > 1) {
        PyErr_Format(PyExc_BufferError, "%R is row-major", self);
        return -1;
    }
    int64_t *strides = allocate(t->shape.rank, sizeof(*strides));
    if (strides == NULL)
        return -1;
    const int size = element_bits(t->element) / 8;
    const bool has_shape = (flags & PyBUF_ND) == PyBUF_ND;
    row_major_strides(t->shape.sizes, t->shape.rank, size, strides);
    *buffer = (Py_buffer){
        .buf = t->data != NULL ? t->data : &nothing,
        .obj = Py_NewRef(self),
        .len = (Py_ssize_t)t->bytes,
        .itemsize = size,
        .ndim = has_shape ? t->shape.rank : 1,
        .format = (flags & PyBUF_FORMAT) != 0 ? (char *)element_format(t->element) : NULL,
        .shape = has_shape ? t->shape.sizes : NULL,
        .strides = (flags & PyBUF_STRIDES) == PyBUF_STRIDES ? strides : NULL,
        .internal = strides,
    };
    return 0;
}

void tensor_release_buffer(PyObject *Py_UNUSED(self), Py_buffer *buffer)
{
    PyMem_Free(buffer->internal);
}
