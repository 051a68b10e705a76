#include "stream_copy.h"

#include <unistd.h>

#include "ticket.h"

/* Up to here, the calling thread copies an upload's sources sooner than other threads can start. */
#define LARGEST_BRIEF_UPLOAD ((uint64_t)512 << 10)

/* Whether the library cannot queue these copies, but may be able to make them while we wait. */
static bool is_declined(ferry_status status)
{
    return status == FERRY_E_UNSUPPORTED || status == FERRY_E_NOMEM;
}

/* A lone tensor is not one: the library gives that to the driver itself. */
static bool is_brief_upload(const stream_copy *c)
{
    uint64_t total = 0;
    for (size_t i = 0; c->count > 1 && i < c->count && total <= LARGEST_BRIEF_UPLOAD; i++) {
        uint64_t bytes = 0;
        if (ferry_view_bytes(&c->pairs[i].src, &bytes, NULL) != FERRY_OK)
            return false;
        total += bytes;
    }
    return c->count > 1 && total <= LARGEST_BRIEF_UPLOAD;
}

static ferry_status copy_and_wait(const stream_copy *c, blocking_call *call)
{
    /* Ctrl-C could not interrupt the wait for the stream, so a busy one is left to the engine. */
    bool is_idle = false;
    if (is_brief_upload(c) &&
        ferry_stream_query(c->on.gpu, c->on.stream, &is_idle, NULL) == FERRY_OK && is_idle) {
        const ferry_status status =
            ferry_copy_many_on_stream(c->pairs, c->count, c->on.stream, &call->err);
        if (status == FERRY_OK)
            return ferry_stream_sync(c->on.gpu, c->on.stream, &call->err);
        if (!is_declined(status))
            return status;
    }
    return ferry_copy_many(c->pairs, c->count, &call->options, &call->err);
}

bool stream_copy_wait(const stream_copy *c)
{
    blocking_call call;
    blocking_begin(&call, c->on.stream);
    return blocking_end(&call, copy_and_wait(c, &call));
}

/* Leaves no mark if the stream is being captured into a graph, whose owner keeps the sources. */
static ferry_status mark_stream(stream_ref on, ferry_ticket **mark, ferry_error *err)
{
    const bool is_default = (uintptr_t)on.stream <= 1;
    ferry_status status = FERRY_OK;
    /* The default stream is never captured, but is refused while another thread captures. */
    while ((status = ferry_stream_mark(on.gpu, on.stream, mark, err)) == FERRY_E_UNSUPPORTED &&
           is_default)
        usleep(100);
    if (status == FERRY_OK || status == FERRY_E_UNSUPPORTED)
        return FERRY_OK;
    return ferry_stream_sync(on.gpu, on.stream, err);
}

bool stream_copy_queue(const stream_copy *c, PyObject *kept, PyObject *hold)
{
    ticket *passed = NULL;
    if (!ticket_prepare(kept != NULL, &passed))
        return false;
    blocking_call call;
    blocking_begin(&call, c->on.stream);
    ferry_status status = ferry_copy_many_on_stream(c->pairs, c->count, c->on.stream, &call.err);
    if (is_declined(status))
        status = ferry_copy_many(c->pairs, c->count, &call.options, &call.err);
    else if (status == FERRY_OK && passed != NULL)
        status = mark_stream(c->on, &passed->copy, &call.err);
    bool is_ok = blocking_end(&call, status);
    if (is_ok && kept != NULL && passed != NULL && passed->copy != NULL) {
        passed->held = Py_NewRef(kept);
        PyObject *none = PyObject_CallFunctionObjArgs(hold, passed, NULL);
        is_ok = none != NULL;
        Py_XDECREF(none);
    }
    Py_XDECREF((PyObject *)passed);
    return is_ok;
}

ferry_place source_place(const ferry_view *source)
{
    ferry_place place = FERRY_PLACE_PAGEABLE;
    if (source->data != NULL &&
        ferry_locate((char *)source->data + source->offset, &place, NULL, NULL) != FERRY_OK)
        return FERRY_PLACE_DEVICE; /* so that the source is kept */
    return place;
}
