/* The handle of a copy or a save that is under way. */
#ifndef NATIVE_TICKET_H
#define NATIVE_TICKET_H

#include "native.h"

/* It is made before the work starts, so that nothing can fail after. Then one handle is set. */
typedef struct ticket {
    PyObject ob_base;
    ferry_ticket *copy;
    ferry_save *save;
    PyObject *held; /* the memory that a copy uses, until it ends */
} ticket;

/* Ends a call that may have started a copy: gives its ticket, None if it has none, or NULL. */
PyObject *ticket_finish(ticket *started, bool is_well, PyObject *held);

#endif
