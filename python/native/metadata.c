/* What a checkpoint holds besides its tensors, as Python objects. */
#include "native.h"

static PyObject *number_at(const ferry_value *value, size_t index)
{
#define AT(type) (((const type *)value->data)[index])
    switch (value->dtype) {
    case FERRY_BOOL:
        return PyBool_FromLong(AT(bool));
    case FERRY_U8:
        return PyLong_FromLong(AT(uint8_t));
    case FERRY_I8:
        return PyLong_FromLong(AT(int8_t));
    case FERRY_U16:
        return PyLong_FromLong(AT(uint16_t));
    case FERRY_I16:
        return PyLong_FromLong(AT(int16_t));
    case FERRY_U32:
        return PyLong_FromUnsignedLong(AT(uint32_t));
    case FERRY_I32:
        return PyLong_FromLong(AT(int32_t));
    case FERRY_U64:
        return PyLong_FromUnsignedLongLong(AT(uint64_t));
    case FERRY_I64:
        return PyLong_FromLongLong(AT(int64_t));
    case FERRY_F32:
        return PyFloat_FromDouble(AT(float));
    default:
        return PyFloat_FromDouble(AT(double));
    }
#undef AT
}

/* Some vocabularies have tokens that are parts of characters. */
static PyObject *text_or_bytes(const ferry_value *value)
{
    PyObject *text = PyUnicode_FromStringAndSize(value->data, (Py_ssize_t)value->count);
    if (text != NULL || !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError))
        return text;
    PyErr_Clear();
    return PyBytes_FromStringAndSize(value->data, (Py_ssize_t)value->count);
}

static PyObject *object_of(const ferry_value *value) // NOLINT(misc-no-recursion): at most 64 deep
{
    if (value->kind == FERRY_VALUE_STRING)
        return text_or_bytes(value);
    if (value->kind == FERRY_VALUE_NUMBER)
        return number_at(value, 0);
    const bool is_list = value->kind == FERRY_VALUE_LIST;
    const ferry_value *items = value->data;
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list != NULL && i < value->count; i++) {
        if (!list_append(list, is_list ? object_of(&items[i]) : number_at(value, i)))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *read_object(const ferry_checkpoint *checkpoint, const char *key)
{
    ferry_value *value = NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    const bool is_read =
        blocking_end(&call, ferry_checkpoint_read_value(checkpoint, key, &value, &call.err));
    PyObject *object = is_read ? object_of(value) : NULL;
    ferry_value_free(value);
    return object;
}

PyObject *metadata_of(const ferry_checkpoint *checkpoint)
{
    if (!ferry_checkpoint_has_metadata(checkpoint))
        Py_RETURN_NONE;
    const char *key = NULL;
    PyObject *items = PyDict_New();
    for (size_t i = 0; items != NULL && ferry_checkpoint_metadata(checkpoint, i, &key, NULL); i++) {
        if (!dict_put(items, key, read_object(checkpoint, key)))
            Py_CLEAR(items);
    }
    return items;
}

PyObject *block_types_of(const ferry_checkpoint *checkpoint)
{
    PyObject *types = PyDict_New();
    for (size_t i = 0; types != NULL && i < ferry_checkpoint_count(checkpoint); i++) {
        const char *name = ferry_checkpoint_entry(checkpoint, i)->name;
        const char *type = ferry_checkpoint_block_type_name(checkpoint, name);
        if (type != NULL && !dict_put(types, name, PyUnicode_FromString(type)))
            Py_CLEAR(types);
    }
    return types;
}

PyObject *left_out_of(const ferry_checkpoint *checkpoint)
{
    const char *name = NULL;
    const char *what = NULL;
    PyObject *objects = PyDict_New();
    for (size_t i = 0; objects != NULL && ferry_checkpoint_left_out(checkpoint, i, &name, &what);
         i++) {
        if (!dict_put(objects, name, PyUnicode_FromString(what)))
            Py_CLEAR(objects);
    }
    return objects;
}
