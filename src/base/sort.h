/* Sorting by address. With 10,000 tensors, qsort() would take as long as the transfer. */
#ifndef FERRY_BASE_SORT_H
#define FERRY_BASE_SORT_H

#include <stddef.h>
#include <stdint.h>

typedef struct ferry_keyed {
    uint64_t key;
    size_t index;
} ferry_keyed;

/* Stable and linear; input that is in order costs one pass. `spare` has room for `count` too. */
void ferry_sort(ferry_keyed *items, ferry_keyed *spare, size_t count);

/* The first item whose key is not below `key`. Each begins with its 64-bit key, in order. */
size_t ferry_lower_bound(const void *items, size_t count, size_t item_size, uint64_t key);

#endif
