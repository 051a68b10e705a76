/*
 * Region: a GPU region, and the two functions through which PyTorch's allocator uses it.
 *
 * PyTorch passes those functions no context, and calls them on any thread with its allocator
 * locked, so they cannot take the GIL. Each region therefore has a row in a table, with functions
 * of its own. The row outlives the Python object until PyTorch has freed the last of its memory.
 */
#include "parking.h"

#include <stdatomic.h>

typedef struct table_row {
    ferry_gpu_region *handle;
    int gpu;
    atomic_size_t references; /* the Python object's, and one for each allocation */
    atomic_bool is_taken;
} table_row;

/* clang-format off */
#define EIGHT(X, high) \
    X(high##0) X(high##1) X(high##2) X(high##3) X(high##4) X(high##5) X(high##6) X(high##7)
#define EACH_ROW(X) /* in octal */ \
    EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) \
    EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
/* clang-format on */

static table_row table[64];

static void release_row(table_row *row)
{
    if (--row->references > 0)
        return;
    ferry_gpu_region_destroy(row->handle);
    row->is_taken = false;
}

static void *alloc_in(table_row *row, size_t bytes, int gpu)
{
    void *memory = NULL;
    if (row->references > 0 && gpu == row->gpu &&
        ferry_gpu_region_alloc(row->handle, bytes, FERRY_U8, &memory, NULL) == FERRY_OK)
        row->references += memory != NULL;
    return memory;
}

static void free_in(table_row *row, void *memory)
{
    if (memory != NULL && ferry_gpu_region_free(row->handle, memory, NULL) == FERRY_OK)
        release_row(row);
}

#define DEFINE_FUNCTIONS(number)                                                                   \
    static void *alloc_##number(size_t bytes, int gpu, ferry_stream Py_UNUSED(stream))             \
    {                                                                                              \
        return alloc_in(&table[number], bytes, gpu);                                               \
    }                                                                                              \
    static void free_##number(void *memory, size_t Py_UNUSED(bytes), int Py_UNUSED(gpu),           \
                              ferry_stream Py_UNUSED(stream))                                      \
    {                                                                                              \
        free_in(&table[number], memory);                                                           \
    }
EACH_ROW(DEFINE_FUNCTIONS)

#define LIST_FUNCTIONS(number) {alloc_##number, free_##number},
static void *const functions[COUNT_OF(table)][2] = {EACH_ROW(LIST_FUNCTIONS)};

/* ---- The type ---- */

typedef struct region {
    PyObject ob_base;
    table_row *row;
} region;

static ferry_gpu_region *handle_of(PyObject *self)
{
    return ((region *)self)->row->handle;
}

static table_row *take_row(ferry_device *gpu)
{
    table_row *row = table;
    while (row < table + COUNT_OF(table) && atomic_exchange(&row->is_taken, true))
        row++;
    if (row == table + COUNT_OF(table)) {
        fail(FERRY_E_BUSY, "%zu regions are in use, which is the most: drop one, with its tensors",
             COUNT_OF(table));
        return NULL;
    }
    blocking_call call;
    blocking_begin(&call, NULL);
    if (!blocking_end(&call, ferry_gpu_region_create(gpu, &row->handle, &call.err))) {
        row->is_taken = false;
        return NULL;
    }
    row->gpu = device_index(gpu);
    row->references = 1;
    return row;
}

static PyObject *region_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    ferry_device *gpu = NULL;
    region *r = PyArg_ParseTuple(arguments, "O&", parse_device, &gpu) ? object_create(type) : NULL;
    if (r != NULL && (r->row = take_row(gpu)) == NULL)
        Py_CLEAR(r);
    return (PyObject *)r;
}

static void region_dealloc(PyObject *self)
{
    table_row *row = ((region *)self)->row;
    if (row != NULL) {
        ferry_gpu_region_trim(row->handle);
        release_row(row);
    }
    object_free(self);
}

static PyObject *region_functions(PyObject *self, PyObject *Py_UNUSED(unused))
{
    void *const *own = functions[((region *)self)->row - table];
    return Py_BuildValue("kk", own[0], own[1]);
}

static PyObject *region_park(PyObject *self, PyObject *arguments)
{
    PyObject *kept = NULL;
    PyObject *staying = NULL;
    int keeps = false;
    if (!PyArg_ParseTuple(arguments, "O!O!p", &PyList_Type, &kept, &PyList_Type, &staying, &keeps))
        return NULL;
    ferry_buffer *buffers = buffers_of(kept);
    void **addresses = buffers != NULL ? allocate(PyList_Size(staying), sizeof(void *)) : NULL;
    const ferry_gpu_region_park_options options = {.struct_size = sizeof(options),
                                                   .flags = FERRY_PARK_DISCARD |
                                                            (keeps ? FERRY_PARK_KEEP : 0),
                                                   .kept = buffers,
                                                   .kept_count = (size_t)PyList_Size(kept),
                                                   .staying = addresses,
                                                   .staying_count = (size_t)PyList_Size(staying)};
    bool is_ok = addresses != NULL && read_addresses(staying, addresses, options.staying_count);
    if (is_ok) {
        blocking_call call;
        blocking_begin(&call, NULL);
        is_ok = blocking_end(&call, ferry_gpu_region_park(handle_of(self), &options, &call.err));
    }
    PyMem_Free(addresses);
    PyMem_Free(buffers);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *region_resume(PyObject *self, PyObject *Py_UNUSED(unused))
{
    blocking_call call;
    blocking_begin(&call, NULL);
    return blocking_end(&call, ferry_gpu_region_resume(handle_of(self), &call.err))
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *region_trim(PyObject *self, PyObject *Py_UNUSED(unused))
{
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_gpu_region_trim(handle_of(self));
    return blocking_end(&call, FERRY_OK) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *region_stats(PyObject *self, PyObject *Py_UNUSED(unused))
{
    ferry_park_stats stats = {.struct_size = sizeof(stats)};
    blocking_call call;
    blocking_begin(&call, NULL);
    return blocking_end(&call, ferry_gpu_region_get_stats(handle_of(self), &stats, &call.err))
               ? park_stats_dict(&stats)
               : NULL;
}

static PyMethodDef methods[] = {
    {"functions", region_functions, METH_NOARGS, NULL}, {"park", region_park, METH_VARARGS, NULL},
    {"resume", region_resume, METH_NOARGS, NULL},       {"stats", region_stats, METH_NOARGS, NULL},
    {"trim", region_trim, METH_NOARGS, NULL},           {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, region_new},
    {Py_tp_dealloc, region_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec region_spec = {"tensorferry._native.Region", sizeof(region), 0, SEALED_TYPE, slots};
