/* ferry.Tensor: dense and row-major, in memory that the library owns. */
#ifndef NATIVE_TENSOR_H
#define NATIVE_TENSOR_H

#include <stdatomic.h>

#include "native.h"

/* Any thread may release a storage, without the GIL and even after the interpreter has gone. */
typedef struct storage {
    atomic_size_t references;
    ferry_tensor *own;
    void *pooled;
} storage;

typedef struct tensor {
    PyObject ob_base;
    storage *storage;
    ferry_device *device;
    void *data;
    uint64_t bytes;
    element element;
    dimensions shape;
} tensor;

storage *storage_retain(storage *s);
void storage_release(storage *s);

tensor *tensor_clone(const tensor *t);

/* ---- export.c ---- */

PyObject *tensor_dlpack(PyObject *self, PyObject *arguments, PyObject *keywords);
PyObject *tensor_dlpack_device(PyObject *self, PyObject *unused);
PyObject *tensor_cuda_array_interface(PyObject *self, void *unused);
int tensor_get_buffer(PyObject *self, Py_buffer *buffer, int flags);
void tensor_release_buffer(PyObject *self, Py_buffer *buffer);

#endif
