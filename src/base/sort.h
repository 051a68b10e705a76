/* Sorting by address. With 10,000 tensors, qsort() would take as long as the transfer. */
#ifndef FERRY_BASE_SORT_H
#define FERRY_BASE_SORT_H

#include <stddef.h>
#include <stdint.h>

typedef struct ferry_keyed {
    uint64_t key;
    size_t index;
} ferry_keyed;

/* A stable radix sort. Input that is in order costs one pass. `temp` has room for `count` items. */
void ferry_sort(ferry_keyed *items, ferry_keyed *temp, size_t count);

/*
 * The index of the first item whose key is not below `key`. Each item must begin with a 64-bit key,
 * and the items must be sorted by it.
 */
size_t ferry_lower_bound(const void *items, size_t count, size_t item_size, uint64_t key);

#endif
