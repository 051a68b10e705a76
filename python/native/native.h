/*
 * What all files of the extension share. A function that fails sets a Python exception, and returns
 * NULL or false.
 */
#ifndef NATIVE_H
#define NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include <tensorferry/ferry.h>

/*
 * One binary serves Python 3.11 and later, whichever version's headers built it. Newer headers
 * break that in two ways. From 3.12 these macros take no reference, which 3.11 still needs. And
 * from 3.13, a "#" format links to functions that refuse it on 3.11 and 3.12, so none is used here.
 */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

/*
 * Free-threaded Python runs the extension without the GIL from 3.14 on; 3.13 turns the GIL on for
 * it. Between these two macros, no other thread runs a section for the same object. As with the
 * GIL, others may run while the section waits.
 */
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
#define RUNS_WITHOUT_GIL
#define BEGIN_EXCLUSIVE(object) Py_BEGIN_CRITICAL_SECTION(object)
#define END_EXCLUSIVE() Py_END_CRITICAL_SECTION()
#else
#define BEGIN_EXCLUSIVE(object) {
#define END_EXCLUSIVE() }
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Instances of our types come from C only, unless the type has a tp_new. */
#define SEALED_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE)
#define OPAQUE_TYPE (SEALED_TYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)

extern PyType_Spec checkpoint_spec, stash_spec, tensor_spec, ticket_spec, transfer_spec, views_spec;
extern PyTypeObject *checkpoint_type, *stash_type, *tensor_type, *ticket_type, *transfer_type,
    *views_type;

extern PyMethodDef blocking_functions[], checkpoint_functions[], layout_functions[],
    numpy_functions[], plain_tree_functions[], quantize_functions[], rows_functions[],
    save_functions[], settings_functions[], stash_functions[], tensor_functions[],
    ticket_functions[], transfer_functions[];

/* Makes a zeroed instance. */
void *object_create(PyTypeObject *type);

/* The last step of every tp_dealloc. */
void object_free(void *object);

/* Gives zeroed memory, to be freed with PyMem_Free(). */
void *allocate(Py_ssize_t count, size_t size);

/* Unlike PyObject_GetAttrString(), this interns the name, so it hits the type's cache. */
PyObject *get_attribute(PyObject *object, const char *name);

/* These take over the reference to `item`. If it is NULL, its exception is passed on. */
bool list_append(PyObject *list, PyObject *item);
bool dict_put(PyObject *dict, const char *key, PyObject *item);

/* ---- errors.c ---- */

/* Raises the ferry.Error for `status`, with a format as for PyUnicode_FromFormat(). */
bool fail(ferry_status status, const char *format, ...);

/* The same with an error that is also an IndexError. */
bool fail_index(const char *format, ...);

/* Raises the library's error unless `status` is FERRY_OK. */
bool succeeded(ferry_status status, const ferry_error *err);

/* Puts the tensor's name, if any, before the message of a pending ferry.Error. Returns false. */
bool blame(const char *name);

/* ---- progress.c ---- */

typedef struct progress_line {
    double began; /* 0 if nothing is to be shown */
    bool is_drawn;
} progress_line;

/* Starts the line if `checkpoint`, which may be NULL, is remote and stderr is a terminal. */
void progress_follow(progress_line *line, const ferry_checkpoint *checkpoint);
void progress_draw(progress_line *line, uint64_t done, uint64_t total);
void progress_erase(const progress_line *line);

/* ---- blocking.c ---- */

/* A call that runs without the GIL. On the main thread, a signal handler can cancel it. */
typedef struct blocking_call {
    PyThreadState *thread;
    bool is_interrupted;
    progress_line progress;
    ferry_copy_options options;
    ferry_error err;
} blocking_call;

bool blocking_set_up(void);

/* Releases the GIL, and fills in `options` for a copy that follows `stream`. */
void blocking_begin(blocking_call *call, ferry_stream stream);

/* Runs pending signal handlers. False once one of them has raised an exception. */
bool blocking_should_continue(blocking_call *call);

/* Takes the GIL back. False if the call was interrupted, or if `status` is a failure. */
bool blocking_end(blocking_call *call, ferry_status status);

/*
 * Calls `function`. If the library runs out of memory, the frameworks empty their caches of GPU
 * memory and `function` is called again. The library allocates before it writes, so the call that
 * failed has written nothing.
 */
PyObject *call_retrying(PyCFunction function, PyObject *self, PyObject *arguments);

/* Defines `function`_retrying, for a table of methods. */
#define DEFINE_RETRYING(function)                                                                  \
    static PyObject *function##_retrying(PyObject *self, PyObject *arguments)                      \
    {                                                                                              \
        return call_retrying(function, self, arguments);                                           \
    }

/* ---- metadata.c ---- */

/* A dict of typed values, or None. */
PyObject *metadata_of(const ferry_checkpoint *checkpoint);

PyObject *block_types_of(const ferry_checkpoint *checkpoint);
PyObject *left_out_of(const ferry_checkpoint *checkpoint);

/* ---- plain_tree.c ---- */

bool plain_tree_set_up(void);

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

/* Fails for a string that holds a NUL, which C would take for its end. `what` is for messages. */
const char *text_of(PyObject *string, const char *what);

const char *element_name(element e);
PyObject *tuple_of(const int64_t *numbers, int count);
void row_major_strides(const int64_t *shape, int rank, int64_t step, int64_t *strides);

/* In both of these, a negative index stands for the CPU. */
ferry_device *device_at(int gpu);
int device_index(const ferry_device *device);

#endif
