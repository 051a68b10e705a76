#include "ticket.h"

#define LOOK_UP_NS UINT64_C(50000000)

static ferry_status wait_for(const ticket *t, uint64_t timeout_ns, ferry_error *err)
{
    return t->save != NULL ? ferry_save_wait(t->save, timeout_ns, err)
                           : ferry_ticket_wait(t->copy, FERRY_DONE, timeout_ns, err);
}

static PyObject *ticket_wait(PyObject *self, PyObject *arguments)
{
    ticket *t = (ticket *)self;
    double seconds = 0;
    if (!PyArg_ParseTuple(arguments, "d", &seconds))
        return NULL;
    uint64_t left = seconds >= 1e9 ? FERRY_FOREVER : seconds > 0 ? (uint64_t)(seconds * 1e9) : 0;
    ferry_status status = FERRY_OK;
    blocking_call call;
    blocking_begin(&call, NULL);
    do {
        const uint64_t turn = left < LOOK_UP_NS ? left : LOOK_UP_NS;
        status = wait_for(t, turn, &call.err);
        left -= turn;
    } while (status == FERRY_E_TIMEOUT && left > 0 && blocking_is_wanted(&call));

    const bool has_ended = status != FERRY_E_TIMEOUT;
    const bool is_well = blocking_end(&call, has_ended ? status : FERRY_OK);
    if (has_ended)
        Py_CLEAR(t->held);
    return is_well ? PyBool_FromLong(has_ended) : NULL;
}

PyObject *ticket_finish(ticket *started, bool is_well, PyObject *held)
{
    if (!is_well) {
        Py_XDECREF((PyObject *)started);
        return NULL;
    }
    if (started == NULL)
        Py_RETURN_NONE;
    started->held = Py_NewRef(held);
    return (PyObject *)started;
}

static PyObject *ticket_cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const ticket *t = (ticket *)self;
    if (t->save != NULL)
        ferry_save_cancel(t->save);
    else
        ferry_ticket_cancel(t->copy);
    Py_RETURN_NONE;
}

/* Python waits before it lets go, but if it could not, the memory must still outlast the copy. */
static void ticket_dealloc(PyObject *self)
{
    ticket *t = (ticket *)self;
    if (t->held != NULL) {
        PyThreadState *thread = PyEval_SaveThread();
        (void)wait_for(t, FERRY_FOREVER, NULL);
        PyEval_RestoreThread(thread);
        Py_DECREF(t->held);
    }
    ferry_ticket_release(t->copy);
    ferry_save_release(t->save);
    object_free(t);
}

static PyMethodDef methods[] = {
    {"cancel", ticket_cancel, METH_NOARGS, NULL},
    {"wait", ticket_wait, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, ticket_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec ticket_spec = {"tensorferry._native.Ticket", sizeof(ticket), 0, OPAQUE_TYPE, slots};
