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

bool fail(ferry_status status, const char *format, ...)
{
    PyObject *type = error_class(ferry_status_name(status));
    if (type != NULL) {
        va_list arguments;
        va_start(arguments, format);
        PyErr_FormatV(type, format, arguments);
        va_end(arguments);
        Py_DECREF(type);
    }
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
