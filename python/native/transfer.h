/* Running a Transfer from other files of the extension. */
#ifndef NATIVE_TRANSFER_H
#define NATIVE_TRANSFER_H

#include "views.h"

/* A new Transfer in which destination i gets source `order[i]`, or with None source i. */
PyObject *transfer_between(views *dst, views *src, PyObject *order);

/*
 * Copies, and returns once the data has arrived. A small upload on an idle stream is queued there
 * whole, which takes less time than handing it to the engine's threads.
 */
bool transfer_wait_briefly(PyObject *self);

/* Gives a new reference to an object that keeps the memory of these sources alive. */
typedef PyObject *(*source_keeper)(views *sources);

/*
 * Queues the copies on the stream of their tensors, or waits for them if that cannot be done.
 * If the stream reads any source in place, the Python function `hold` gets a ticket which has what
 * `keep` gave, and which ends once the stream has passed the copies.
 */
bool transfer_queue(PyObject *self, source_keeper keep, PyObject *hold);

#endif
