/* The types Parking and Region, and what they share. */
#ifndef NATIVE_PARKING_H
#define NATIVE_PARKING_H

#include "native.h"

extern PyType_Spec parking_spec, region_spec;

/* Reads a list of (address, size, dtype). The caller frees the result with PyMem_Free(). */
ferry_buffer *buffers_of(PyObject *list);

bool read_addresses(PyObject *list, void **addresses, size_t count);

PyObject *park_stats_dict(const ferry_park_stats *stats);

#endif
