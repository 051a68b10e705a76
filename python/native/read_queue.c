/*
 * The library's threads never take the GIL. They leave each read here for a Python thread, which
 * answers it. So a cancelled read need not wait for a file object that is stuck.
 */
#include "read_queue.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define POLL_NS 50000000L
#define SECOND_NS 1000000000L

typedef struct request {
    uint64_t offset;
    void *memory;
    size_t bytes;
    ferry_error *err;
    bool is_taken; /* by the Python thread */
    bool is_answered;
    ferry_status status;
} request;

/* The file may outlive the Python object, and be closed on any thread. */
typedef struct shared {
    atomic_int references;
    pid_t process; /* a forked child has no Python thread to answer, and must not take the lock */
    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    request *current; /* there is one at a time; NULL once it is abandoned */
    bool is_closed;
} shared;

typedef struct read_queue {
    PyObject ob_base;
    shared *shared;
} read_queue;

static void release(shared *s)
{
    if (s != NULL && atomic_fetch_sub(&s->references, 1) == 1)
        free(s);
}

static void mark_closed(shared *s)
{
    if (s->process != getpid())
        return;
    pthread_mutex_lock(&s->lock);
    s->is_closed = true;
    pthread_cond_broadcast(&s->has_changed);
    pthread_mutex_unlock(&s->lock);
}

/* ---- The library's side ---- */

static bool await_answer(shared *s, const request *r)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += (until.tv_nsec + POLL_NS) / SECOND_NS;
    until.tv_nsec = (until.tv_nsec + POLL_NS) % SECOND_NS;
    pthread_mutex_lock(&s->lock);
    while (!r->is_answered && pthread_cond_timedwait(&s->has_changed, &s->lock, &until) == 0) {
    }
    const bool is_answered = r->is_answered;
    pthread_mutex_unlock(&s->lock);
    return is_answered;
}

static void set_current(shared *s, request *r)
{
    pthread_mutex_lock(&s->lock);
    s->current = r;
    pthread_cond_broadcast(&s->has_changed);
    pthread_mutex_unlock(&s->lock);
}

static ferry_status read_file(void *context, uint64_t offset, void *memory, size_t bytes,
                              ferry_error *err)
{
    shared *s = context;
    if (s->process != getpid()) {
        snprintf(err->message, sizeof(err->message),
                 "a file object belongs to the process that this one was forked from");
        return FERRY_E_IO;
    }
    request r = {.offset = offset,
                 .memory = memory,
                 .bytes = bytes,
                 .err = err,
                 .status = FERRY_E_CANCELLED};
    set_current(s, &r);
    while (!await_answer(s, &r) && !ferry_read_is_cancelled()) {
    }
    set_current(s, NULL);
    return r.status;
}

static void close_file(void *context)
{
    mark_closed(context);
    release(context);
}

bool read_queue_open_file(PyObject *queue, uint64_t size, const char *name, ferry_file **file)
{
    shared *s = ((read_queue *)queue)->shared;
    const ferry_file_reader reader = {.struct_size = sizeof(reader),
                                      .size = size,
                                      .read = read_file,
                                      .close = close_file,
                                      .context = s,
                                      .name = name};
    ferry_error err;
    const ferry_status status = ferry_file_open_reader(&reader, file, &err);
    s->references += status == FERRY_OK;
    return succeeded(status, &err);
}

/* ---- Python's side ---- */

static PyObject *queue_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                           PyObject *Py_UNUSED(keywords))
{
    read_queue *q = object_create(type);
    if (q == NULL)
        return NULL;
    shared *s = q->shared = calloc(1, sizeof(*s));
    if (s == NULL) {
        Py_DECREF((PyObject *)q);
        return PyErr_NoMemory();
    }
    s->references = 1;
    s->process = getpid();
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&s->has_changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&s->lock, NULL);
    return (PyObject *)q;
}

static void queue_dealloc(PyObject *self)
{
    release(((read_queue *)self)->shared);
    object_free(self);
}

static PyObject *queue_take(PyObject *self, PyObject *Py_UNUSED(unused))
{
    shared *s = ((read_queue *)self)->shared;
    request taken = {0};
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&s->lock);
    while (!s->is_closed && (s->current == NULL || s->current->is_taken))
        pthread_cond_wait(&s->has_changed, &s->lock);
    if (!s->is_closed) {
        s->current->is_taken = true;
        taken = *s->current;
    }
    pthread_mutex_unlock(&s->lock);
    PyEval_RestoreThread(thread);
    return taken.is_taken
               ? Py_BuildValue("Kn", (unsigned long long)taken.offset, (Py_ssize_t)taken.bytes)
               : Py_NewRef(Py_None);
}

/* A request that is current but not taken came after the one that this answers was abandoned. */
static void answer(shared *s, const Py_buffer *data, const char *failure)
{
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&s->lock);
    request *r = s->current;
    if (r != NULL && r->is_taken && !r->is_answered) {
        r->is_answered = true;
        r->status = data != NULL && (size_t)data->len == r->bytes ? FERRY_OK : FERRY_E_IO;
        if (r->status == FERRY_OK)
            memcpy(r->memory, data->buf, r->bytes);
        else
            snprintf(r->err->message, sizeof(r->err->message), "%s", failure);
        pthread_cond_broadcast(&s->has_changed);
    }
    pthread_mutex_unlock(&s->lock);
    PyEval_RestoreThread(thread);
}

static PyObject *queue_give(PyObject *self, PyObject *bytes)
{
    Py_buffer data;
    if (PyObject_GetBuffer(bytes, &data, PyBUF_SIMPLE) != 0)
        return NULL;
    answer(((read_queue *)self)->shared, &data,
           "it gave another number of bytes than was asked for");
    PyBuffer_Release(&data);
    Py_RETURN_NONE;
}

static PyObject *queue_fail(PyObject *self, PyObject *message)
{
    const char *text = PyBytes_AsString(message);
    if (text == NULL)
        return NULL;
    answer(((read_queue *)self)->shared, NULL, text);
    Py_RETURN_NONE;
}

static PyObject *queue_close(PyObject *self, PyObject *Py_UNUSED(unused))
{
    mark_closed(((read_queue *)self)->shared);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"close", queue_close, METH_NOARGS, NULL},
    {"fail", queue_fail, METH_O, NULL},
    {"give", queue_give, METH_O, NULL},
    {"take", queue_take, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, queue_new},
    {Py_tp_dealloc, queue_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec read_queue_spec = {"tensorferry._native.ReadQueue", sizeof(read_queue), 0, SEALED_TYPE,
                               slots};
