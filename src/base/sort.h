/* Sorting by address. With 10,000 tensors, qsort() would take as long as the transfer. */
#ifndef FERRY_BASE_SORT_H
#define FERRY_BASE_SORT_H

#include "base/error.h"

typedef struct ferry_keyed {
    uint64_t key;
    size_t index;
} ferry_keyed;

/* Stable, and linear in `count`. Input that is already in order costs one pass. */
ferry_status ferry_sort(ferry_keyed *items, size_t count, ferry_error *err);

#endif
