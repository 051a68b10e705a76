/* Devices, dtypes, shapes and text, between Python and C. */
#include "native.h"

#include <stdio.h>

const char *text_of(PyObject *string, const char *what)
{
    if (!PyUnicode_Check(string)) {
        fail(FERRY_E_INVALID, "%s must be a string, not %.80R", what, string);
        return NULL;
    }
    Py_ssize_t bytes = 0;
    const char *text = PyUnicode_AsUTF8AndSize(string, &bytes);
    if (text != NULL && strlen(text) == (size_t)bytes)
        return text;
    PyErr_Clear();
    fail(FERRY_E_INVALID, "%s holds a NUL or a lone surrogate: %.80R", what, string);
    return NULL;
}

static ferry_device *device_called(const char *name)
{
    ferry_device *device = NULL;
    blocking_call call; /* a GPU's context may take a second */
    blocking_begin(&call, NULL);
    return blocking_end(&call, ferry_device_get(name, &device, &call.err)) ? device : NULL;
}

int parse_device(PyObject *name, void *device)
{
    const char *text = text_of(name, "a device");
    ferry_device **found = device;
    return text != NULL && (*found = device_called(text)) != NULL;
}

ferry_device *device_at(int gpu)
{
    static ferry_device *_Atomic known[1 + 64];
    const size_t at = gpu < 0 ? 0 : (size_t)gpu + 1;
    if (at < COUNT_OF(known) && known[at] != NULL)
        return known[at];
    char name[32] = "cpu";
    if (gpu >= 0)
        snprintf(name, sizeof(name), "cuda:%d", gpu);
    ferry_device *device = device_called(name);
    if (at < COUNT_OF(known))
        known[at] = device;
    return device;
}

int device_index(const ferry_device *device)
{
    const char *colon = strchr(ferry_device_describe(device)->name, ':');
    return colon != NULL ? (int)strtol(colon + 1, NULL, 10) : -1;
}

const char *element_name(element e)
{
    return e.is_complex128 ? "complex128" : ferry_dtype_name(e.dtype);
}

int parse_element(PyObject *name, void *parsed)
{
    const char *text = text_of(name, "a dtype");
    if (text == NULL)
        return false;
    element *e = parsed;
    *e = (element){.dtype = FERRY_F64, .is_complex128 = strcmp(text, "complex128") == 0};
    ferry_error err;
    return e->is_complex128 || succeeded(ferry_dtype_get(text, &e->dtype, &err), &err);
}

int parse_shape(PyObject *sizes, void *parsed)
{
    const Py_ssize_t rank = PyTuple_Size(sizes);
    if (rank >= FERRY_MAX_RANK)
        return fail(FERRY_E_INVALID, "a rank of %zd is too high", rank);
    dimensions *shape = parsed;
    shape->rank = (int)rank;
    for (int axis = 0; axis < rank && !PyErr_Occurred(); axis++)
        shape->sizes[axis] = PyLong_AsLongLong(PyTuple_GetItem(sizes, axis));
    return !PyErr_Occurred();
}

PyObject *tuple_of(const int64_t *numbers, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple != NULL && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (number == NULL || PyTuple_SetItem(tuple, i, number) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The product is unsigned, since the other sizes of an empty tensor may overflow it. */
void row_major_strides(const int64_t *shape, int rank, int64_t step, int64_t *strides)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        strides[axis] = step;
        step = (int64_t)((uint64_t)step * (uint64_t)(shape[axis] > 0 ? shape[axis] : 1));
    }
}
