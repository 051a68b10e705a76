/* What DLPack, the buffer protocol and the array interfaces call each dtype. */
#ifndef NATIVE_ELEMENTS_H
#define NATIVE_ELEMENTS_H

#include "dlpack.h"
#include "native.h"

int element_bits(element e);

/* The caller must check `dtype.lanes`. */
bool element_from_dlpack(dl_dtype dtype, element *e);
dl_dtype element_to_dlpack(element e);

bool element_from_format(const char *format, Py_ssize_t bytes, element *e);

/* NULL, with no exception, for a dtype that the buffer protocol has no format for. */
const char *element_format(element e);

#endif
