/* Statuses as the exceptions of _errors.py. */
#include "native.h"

static PyObject *error_class(const char *status_name)
{
    PyObject *errors = PyImport_ImportModule("tensorferry._errors");
    PyObject *find = errors != NULL ? get_attribute(errors, "class_for") : NULL;
    PyObject *found = find != NULL ? PyObject_CallFunction(find, "s", status_name) : NULL;
    Py_XDECREF(find);
    Py_XDECREF(errors);
    return found;
}

static void raise_as(const char *class_key, const char *format, va_list arguments)
{
    PyObject *type = error_class(class_key);
    if (type != NULL)
        PyErr_FormatV(type, format, arguments);
    Py_XDECREF(type);
}

bool fail(ferry_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    raise_as(ferry_status_name(status), format, arguments);
    va_end(arguments);
    return false;
}

bool fail_index(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    raise_as("index", format, arguments);
    va_end(arguments);
    return false;
}

bool succeeded(ferry_status status, const ferry_error *err)
{
    return status == FERRY_OK || fail(status, "%s", err->message);
}

bool blame(const char *name)
{
    if (name == NULL || *name == '\0')
        return false;
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *ours = error_class("");
    if (ours != NULL && PyErr_GivenExceptionMatches(type, ours)) {
        PyErr_Format(type, "tensor \"%s\": %S", name, value);
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    } else {
        PyErr_Restore(type, value, traceback);
    }
    Py_XDECREF(ours);
    return false;
}
