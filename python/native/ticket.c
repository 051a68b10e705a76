#include "ticket.h"

/* How long a wait goes on before it checks for Ctrl-C. */
#define SIGNAL_CHECK_NS UINT64_C(50000000)

static ticket all_tickets = {.previous = &all_tickets, .next = &all_tickets};

static ferry_status wait_for(const ticket *t, uint64_t timeout_ns, ferry_error *err)
{
    return t->save != NULL ? ferry_save_wait(t->save, timeout_ns, err)
                           : ferry_ticket_wait(t->copy, FERRY_DONE, timeout_ns, err);
}

static void release_memory(ticket *t)
{
    PyObject *held = NULL;
    BEGIN_EXCLUSIVE(ticket_type);
    held = t->held;
    t->held = NULL;
    END_EXCLUSIVE();
    Py_XDECREF(held);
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
        const uint64_t interval = left < SIGNAL_CHECK_NS ? left : SIGNAL_CHECK_NS;
        status = wait_for(t, interval, &call.err);
        left -= interval;
    } while (status == FERRY_E_TIMEOUT && left > 0 && blocking_should_continue(&call));

    const bool has_ended = status != FERRY_E_TIMEOUT;
    const bool is_ok = blocking_end(&call, has_ended ? status : FERRY_OK);
    if (has_ended)
        release_memory(t);
    return is_ok ? PyBool_FromLong(has_ended) : NULL;
}

/* Keeps the GIL, so that a thread can poll many tickets without waiting for its turn after each. */
static PyObject *ticket_has_ended(PyObject *self, PyObject *Py_UNUSED(unused))
{
    ticket *t = (ticket *)self;
    const bool has_ended = wait_for(t, 0, NULL) != FERRY_E_TIMEOUT;
    if (has_ended)
        release_memory(t);
    return PyBool_FromLong(has_ended);
}

bool ticket_prepare(bool is_async, ticket **started)
{
    *started = is_async ? object_create(ticket_type) : NULL;
    ticket *t = *started;
    if (t == NULL)
        return !is_async;
#ifdef RUNS_WITHOUT_GIL
    PyUnstable_EnableTryIncRef((PyObject *)t);
#endif
    BEGIN_EXCLUSIVE(ticket_type);
    t->previous = &all_tickets;
    t->next = all_tickets.next;
    t->previous->next = t->next->previous = t;
    END_EXCLUSIVE();
    return true;
}

PyObject *ticket_finish(ticket *started, bool is_ok, PyObject *held)
{
    if (!is_ok) {
        Py_XDECREF((PyObject *)started);
        return NULL;
    }
    if (started == NULL)
        Py_RETURN_NONE;
    BEGIN_EXCLUSIVE(ticket_type);
    started->held = Py_XNewRef(held);
    END_EXCLUSIVE();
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

/* Python usually waits before it drops a ticket. If not, the memory must outlast the copy. */
static void ticket_dealloc(PyObject *self)
{
    ticket *t = (ticket *)self;
    BEGIN_EXCLUSIVE(ticket_type);
    t->previous->next = t->next;
    t->next->previous = t->previous;
    END_EXCLUSIVE();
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

/* NULL if another thread has dropped the last reference, and is about to free the ticket. */
static PyObject *new_reference(ticket *t)
{
#ifdef RUNS_WITHOUT_GIL
    return PyUnstable_TryIncRef((PyObject *)t) ? (PyObject *)t : NULL;
#else
    return Py_NewRef((PyObject *)t);
#endif
}

/* The tickets that may still be using tensors' memory. */
static PyObject *unfinished_copies(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    bool is_ok = list != NULL;
    BEGIN_EXCLUSIVE(ticket_type);
    for (ticket *t = all_tickets.next; is_ok && t != &all_tickets;) {
        PyObject *reference = t->held != NULL ? new_reference(t) : NULL;
        t = t->next;
        is_ok = reference == NULL || list_append(list, reference);
    }
    END_EXCLUSIVE();
    if (!is_ok)
        Py_CLEAR(list);
    return list;
}

PyMethodDef ticket_functions[] = {
    {"unfinished_copies", unfinished_copies, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"cancel", ticket_cancel, METH_NOARGS, NULL},
    {"has_ended", ticket_has_ended, METH_NOARGS, NULL},
    {"wait", ticket_wait, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, ticket_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec ticket_spec = {"tensorferry._native.Ticket", sizeof(ticket), 0, OPAQUE_TYPE, slots};
