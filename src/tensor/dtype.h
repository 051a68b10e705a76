/* The table of element types. */
#ifndef FERRY_TENSOR_DTYPE_H
#define FERRY_TENSOR_DTYPE_H

#include <tensorferry/view.h>

/* Finds the type that safetensors calls `name`. */
bool ferry_dtype_from_safetensors(const char *name, ferry_dtype *dtype);

#endif
