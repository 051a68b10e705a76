/* Large host allocations, straight from the kernel. */
#ifndef FERRY_BASE_PAGES_H
#define FERRY_BASE_PAGES_H

#include "base/error.h"
#include "base/numbers.h"

#define FERRY_HUGE_PAGE (2 * FERRY_MIB)

size_t ferry_page_size(void);

/* What a request really takes: whole pages, or whole huge pages if it fills one. */
size_t ferry_pages_round(size_t bytes);

/* Maps untouched memory, on huge pages where it can, and near NUMA `node` unless that is -1. */
ferry_status ferry_pages_map(size_t bytes, int node, void **memory, ferry_error *err);

/* The same, but a forked child shares the pages and gets no copy. This call may fault them in. */
ferry_status ferry_pages_map_shared(size_t bytes, int node, void **memory, ferry_error *err);

/* Asks for the pages to be on NUMA `node`, and moves those that exist. A node of -1 is ignored. */
void ferry_pages_place(void *memory, size_t bytes, int node);

/* Faults the pages in on all copiers, keeping their contents. Pinning would do it on one thread. */
void ferry_pages_populate(void *memory, size_t bytes);

void ferry_pages_unmap(void *memory, size_t bytes);

#endif
