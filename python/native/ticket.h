/* The handle of a copy or a save that is under way. */
#ifndef NATIVE_TICKET_H
#define NATIVE_TICKET_H

#include "native.h"

/* Starting the work sets either `copy` or `save`. */
typedef struct ticket {
    PyObject ob_base;
    ferry_ticket *copy;
    ferry_save *save;
    PyObject *held; /* the memory that a copy uses, until it ends */
    /* All the tickets that exist are in one ring, which a section for their type guards. It
     * guards `held` too. */
    struct ticket *previous;
    struct ticket *next;
} ticket;

/*
 * Makes the ticket of an asynchronous call, and gives NULL for a blocking one. Call it before the
 * work starts, so that nothing can fail afterwards.
 */
bool ticket_prepare(bool is_async, ticket **started);

/*
 * Gives the call's result: `started`, None if the call was blocking, or NULL if it failed. The
 * ticket keeps `held`, which may be NULL, until its work has ended.
 */
PyObject *ticket_finish(ticket *started, bool is_ok, PyObject *held);

#endif
