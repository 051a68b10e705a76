/* From a pair of views to boxes: those that hold its elements, and those that fill its padding. */
#ifndef FERRY_TENSOR_MAPPING_H
#define FERRY_TENSOR_MAPPING_H

#include "tensor/box.h"

/* Views with no layouts and no blocks make exactly one box. */
ferry_status ferry_map(const ferry_mapping *mapping, ferry_error *err);

#endif
