/*
 * What all files of the extension share. Those that return a pointer give NULL, and those that
 * return a bool give false, with a Python exception set.
 */
#ifndef NATIVE_H
#define NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include <tensorferry/ferry.h>

/*
 * One binary serves Python 3.11 and later, whichever built it. Newer headers ignore that twice.
 * From 3.12 these macros take no reference, which 3.11 still needs. From 3.13 a "#" format links to
 * functions that refuse it on 3.11 and 3.12, so no format here has one.
 */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Instances of our types come from C only, unless the type has a tp_new. */
#define SEALED_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)
#define OPAQUE_TYPE (SEALED_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)

extern PyType_Spec checkpoint_spec, stash_spec, tensor_spec, ticket_spec, transfer_spec, views_spec;
extern PyTypeObject *checkpoint_type, *stash_type, *tensor_type, *ticket_type, *transfer_type,
    *views_type;

extern PyMethodDef blocking_functions[], checkpoint_functions[], layout_functions[],
    numpy_functions[], quantize_functions[], save_functions[], settings_functions[],
    stash_functions[], tensor_functions[], transfer_functions[];

/* A zeroed instance, and the last step of its tp_dealloc. */
void *object_create(PyTypeObject *type);
void object_free(void *object);

/* Zeroed, for PyMem_Free(). */
void *allocate(Py_ssize_t count, size_t size);

/* Unlike PyObject_GetAttrString(), it hits the type's cache rather than filling it. */
PyObject *get_attribute(PyObject *object, const char *name);

/* ---- errors.c ---- */

/* Raises the ferry.Error for `status`, with a format as for PyUnicode_FromFormat(). */
bool fail(ferry_status status, const char *format, ...);

/* The same with an error that is also an IndexError. */
bool fail_index(const char *format, ...);

bool succeeded(ferry_status status, const ferry_error *err);

/* Puts the tensor's name, if it has one, before the message of a ferry.Error that is set. */
bool blame(const char *name);

/* ---- blocking.c ---- */

/* A call that runs without the GIL. On the main thread, a signal handler can cancel it. */
typedef struct blocking_call {
    PyThreadState *thread;
    bool is_interrupted;
    ferry_copy_options options;
    ferry_error err;
} blocking_call;

bool blocking_set_up(void);
void blocking_begin(blocking_call *call, ferry_stream stream);
bool blocking_is_wanted(blocking_call *call);
bool blocking_end(blocking_call *call, ferry_status status);

/*
 * Calls `function`. If the library runs out of memory, has the frameworks empty their caches of GPU
 * memory and calls it again. The library allocates before it writes, so that repeats no write.
 */
PyObject *call_with_room(PyCFunction function, PyObject *self, PyObject *arguments);

/* Defines `function`_with_room, for a table of methods. */
#define DEFINE_WITH_ROOM(function)                                                                 \
    static PyObject *function##_with_room(PyObject *self, PyObject *arguments)                     \
    {                                                                                              \
        return call_with_room(function, self, arguments);                                          \
    }

/* ---- values.c: the parsers are converters for "O&" ---- */

typedef struct dimensions {
    int rank;
    int64_t sizes[FERRY_MAX_RANK];
} dimensions;

/* A dense view that has no memory, and points to `shape`. */
static inline ferry_view view_of_shape(ferry_dtype dtype, const dimensions *shape)
{
    return (ferry_view){
        .shape = shape->rank > 0 ? shape->sizes : NULL, .rank = shape->rank, .dtype = dtype};
}

/* The library has no complex128, so here that is float64 with a last axis of 2. */
typedef struct element {
    ferry_dtype dtype;
    bool is_complex128;
} element;

int parse_device(PyObject *name, void *device);
int parse_element(PyObject *name, void *parsed);
int parse_shape(PyObject *sizes, void *parsed);

/* NULL for a string that holds a NUL, which C would take for its end. */
const char *text_of(PyObject *string, const char *what);

const char *element_name(element e);
PyObject *tuple_of(const int64_t *numbers, int count);
void row_major_strides(const int64_t *shape, int rank, int64_t step, int64_t *strides);

/* A negative index gives the CPU. */
ferry_device *device_at(int gpu);
int device_index(const ferry_device *device);

#endif
