/* ReadQueue: how the library reads a Python file object. */
#ifndef NATIVE_READ_QUEUE_H
#define NATIVE_READ_QUEUE_H

#include "native.h"

extern PyType_Spec read_queue_spec;
extern PyTypeObject *read_queue_type;

/* Opens the one file whose reads go to `queue`. Closing the file closes the queue. */
bool read_queue_open_file(PyObject *queue, uint64_t size, const char *name, ferry_file **file);

#endif
