/*
 * NumPy arrays that own memory from the pool. An array over a buffer could not be resized, so the
 * memory is given to NumPy through a memory handler (NEP 49), of which each array has its own.
 */
#include "native.h"

/* PyDataMem_Handler at version 1. It is declared here so that building needs no NumPy. */
typedef struct numpy_handler {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *context, size_t bytes);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *memory, size_t bytes);
    void (*free)(void *context, void *memory, size_t bytes);
} numpy_handler;

typedef PyObject *set_handler_function(PyObject *handler);

enum {
    SET_HANDLER_SLOT = 304 /* of PyDataMem_SetHandler in NumPy's C API, from 1.22 on */
};

/* The first request for `bytes` gets `pooled`, and any other goes to malloc(). */
typedef struct array_memory {
    numpy_handler handler;
    void *pooled; /* NULL once it is back in the pool */
    size_t bytes;
    bool is_taken;
} array_memory;

static void *handle_malloc(void *context, size_t bytes)
{
    array_memory *memory = context;
    if (memory->is_taken || bytes != memory->bytes)
        return malloc(bytes);
    memory->is_taken = true;
    return memory->pooled;
}

static void *handle_calloc(void *Py_UNUSED(context), size_t count, size_t size)
{
    return calloc(count, size);
}

static void return_to_pool(array_memory *memory)
{
    ferry_pinned_free(memory->pooled, NULL);
    memory->pooled = NULL;
}

static void *handle_realloc(void *context, void *old, size_t bytes)
{
    array_memory *memory = context;
    if (old == NULL || old != memory->pooled)
        return realloc(old, bytes);
    void *moved = malloc(bytes);
    if (moved != NULL) {
        memcpy(moved, old, bytes < memory->bytes ? bytes : memory->bytes);
        return_to_pool(memory);
    }
    return moved;
}

static void handle_free(void *context, void *old, size_t Py_UNUSED(bytes))
{
    array_memory *memory = context;
    if (old == memory->pooled)
        return_to_pool(memory);
    else
        free(old);
}

static void destroy_handler(PyObject *capsule)
{
    array_memory *memory = PyCapsule_GetPointer(capsule, "mem_handler");
    return_to_pool(memory);
    free(memory);
}

/* Gives None if the pool has no room. */
static PyObject *create_handler(ferry_device *cpu, size_t bytes)
{
    array_memory *memory = malloc(sizeof(*memory));
    if (memory == NULL)
        return PyErr_NoMemory();
    *memory = (array_memory){.handler = {.name = "tensorferry",
                                         .version = 1,
                                         .context = memory,
                                         .malloc = handle_malloc,
                                         .calloc = handle_calloc,
                                         .realloc = handle_realloc,
                                         .free = handle_free},
                             .bytes = bytes};
    PyThreadState *thread = PyEval_SaveThread();
    const ferry_status status = ferry_pinned_alloc(cpu, bytes, &memory->pooled, NULL);
    PyEval_RestoreThread(thread);
    PyObject *capsule =
        status == FERRY_OK ? PyCapsule_New(memory, "mem_handler", destroy_handler) : NULL;
    if (capsule != NULL)
        return capsule;
    return_to_pool(memory);
    free(memory);
    return status == FERRY_OK ? NULL : Py_NewRef(Py_None);
}

/* The handler stays set in the current context, which the caller has copied for this call. */
static PyObject *call_with_handler(void **api, PyObject *handler, PyObject *create)
{
    PyObject *previous = ((set_handler_function *)api[SET_HANDLER_SLOT])(handler);
    if (previous == NULL)
        return NULL;
    Py_DECREF(previous);
    return PyObject_CallNoArgs(create);
}

static PyObject *pooled_array(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *api_capsule = NULL;
    Py_ssize_t bytes = 0;
    PyObject *create = NULL;
    if (!PyArg_ParseTuple(arguments, "OnO", &api_capsule, &bytes, &create))
        return NULL;
    void **api = PyCapsule_GetPointer(api_capsule, NULL);
    ferry_device *cpu = api != NULL ? device_at(-1) : NULL;
    PyObject *handler = cpu != NULL ? create_handler(cpu, (size_t)bytes) : NULL;
    if (handler == NULL)
        return NULL;
    PyObject *array =
        handler == Py_None ? PyObject_CallNoArgs(create) : call_with_handler(api, handler, create);
    Py_DECREF(handler);
    return array;
}

PyMethodDef numpy_functions[] = {
    {"pooled_array", pooled_array, METH_VARARGS, NULL},
    {0},
};
