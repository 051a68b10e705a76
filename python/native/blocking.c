/* Waiting without the GIL, while still noticing Ctrl-C. */
#include "native.h"

#include <pthread.h>

static unsigned long main_thread;

static void become_main_thread(void)
{
    main_thread = PyThread_get_thread_ident();
}

bool blocking_set_up(void)
{
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident != NULL)
        main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    pthread_atfork(NULL, NULL, become_main_thread);
    return !PyErr_Occurred();
}

/* Any other thread has no handlers to run, and at exit it would die on taking the GIL. */
static bool handles_signals(void)
{
    return PyThread_get_thread_ident() == main_thread;
}

bool blocking_should_continue(blocking_call *call)
{
    if (handles_signals() && !call->is_interrupted) {
        PyEval_RestoreThread(call->thread);
        call->is_interrupted = PyErr_CheckSignals() != 0;
        call->thread = PyEval_SaveThread();
    }
    return !call->is_interrupted;
}

static bool on_progress(void *call, uint64_t done, uint64_t total)
{
    progress_draw(&((blocking_call *)call)->progress, done, total);
    return done == total || blocking_should_continue(call);
}

void blocking_begin(blocking_call *call, ferry_stream stream)
{
    call->is_interrupted = false;
    call->progress = (progress_line){0};
    /* Every thread gives the callback, so on all of them a copy of over 1 MiB is a staged job. On
     * the main thread, Ctrl-C can then cancel it. */
    call->options = (ferry_copy_options){.struct_size = sizeof(call->options),
                                         .stream = stream,
                                         .progress = on_progress,
                                         .progress_context = call};
    call->thread = PyEval_SaveThread();
}

bool blocking_end(blocking_call *call, ferry_status status)
{
    progress_erase(&call->progress);
    PyEval_RestoreThread(call->thread);
    return !call->is_interrupted && succeeded(status, &call->err);
}

PyObject *call_retrying(PyCFunction function, PyObject *self, PyObject *arguments)
{
    PyObject *result = function(self, arguments);
    if (result != NULL || !PyErr_ExceptionMatches(PyExc_MemoryError))
        return result;
    PyErr_Clear();
    PyObject *frameworks = PyImport_ImportModule("tensorferry._frameworks");
    PyObject *emptied = frameworks ? PyObject_CallMethod(frameworks, "empty_caches", NULL) : NULL;
    result = emptied != NULL ? function(self, arguments) : NULL;
    Py_XDECREF(emptied);
    Py_XDECREF(frameworks);
    return result;
}

static int raise_saved(void *exception)
{
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)exception), exception);
    Py_DECREF((PyObject *)exception);
    return -1;
}

/*
 * Python prints and drops an exception from a weak reference's callback. The finalizer raises none
 * of its own, so any exception is from a signal handler, and is raised again after the callback.
 */
static PyObject *call_finalizer(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *function = NULL;
    PyObject *reference = NULL;
    if (!PyArg_UnpackTuple(arguments, "call_finalizer", 2, 2, &function, &reference))
        return NULL;
    PyObject *result = PyObject_CallNoArgs(function);
    if (result != NULL || !handles_signals())
        return result;
    PyObject *type = NULL;
    PyObject *exception = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (Py_AddPendingCall(raise_saved, exception) != 0) {
        PyErr_Restore(type, exception, traceback);
        return NULL;
    }
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return Py_NewRef(Py_None);
}

PyMethodDef blocking_functions[] = {
    {"call_finalizer", call_finalizer, METH_VARARGS, NULL},
    {0},
};
