/* tensorferry._native: the library, on Python's stable ABI. _native.pyi describes it. */
#include "parking.h"
#include "read_queue.h"

PyTypeObject *checkpoint_type, *read_queue_type, *stash_type, *tensor_type, *ticket_type,
    *transfer_type, *views_type;

void *object_create(PyTypeObject *type)
{
    return PyType_GenericAlloc(type, 0);
}

void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

void *allocate(Py_ssize_t count, size_t size)
{
    void *memory = PyMem_Calloc((size_t)count, size);
    return memory != NULL ? memory : PyErr_NoMemory();
}

PyObject *get_attribute(PyObject *object, const char *name)
{
    PyObject *key = PyUnicode_InternFromString(name);
    PyObject *value = key != NULL ? PyObject_GetAttr(object, key) : NULL;
    Py_XDECREF(key);
    return value;
}

bool list_append(PyObject *list, PyObject *item)
{
    const bool is_done = item != NULL && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return is_done;
}

bool dict_put(PyObject *dict, const char *key, PyObject *item)
{
    const bool is_done = item != NULL && PyDict_SetItemString(dict, key, item) == 0;
    Py_XDECREF(item);
    return is_done;
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type != NULL && PyModule_AddType(module, *type) == 0;
}

static bool fill(PyObject *module)
{
    PyMethodDef *tables[] = {blocking_functions, checkpoint_functions, layout_functions,
                             numpy_functions,    plain_tree_functions, quantize_functions,
                             rows_functions,     save_functions,       settings_functions,
                             stash_functions,    tensor_functions,     ticket_functions,
                             transfer_functions};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) != 0)
            return false;
    }
    return add_type(module, &checkpoint_spec, &checkpoint_type) &&
           add_type(module, &parking_spec, &(PyTypeObject *){NULL}) &&
           add_type(module, &region_spec, &(PyTypeObject *){NULL}) &&
           add_type(module, &read_queue_spec, &read_queue_type) &&
           add_type(module, &stash_spec, &stash_type) &&
           add_type(module, &tensor_spec, &tensor_type) &&
           add_type(module, &ticket_spec, &ticket_type) &&
           add_type(module, &transfer_spec, &transfer_type) &&
           add_type(module, &views_spec, &views_type) &&
           PyModule_AddStringConstant(module, "VERSION", ferry_version()) == 0 &&
           blocking_set_up() && plain_tree_set_up();
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorferry._native",
                                     .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && !fill(module))
        Py_CLEAR(module);
#ifdef RUNS_WITHOUT_GIL
    if (module != NULL && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) != 0)
        Py_CLEAR(module);
#endif
    return module;
}
