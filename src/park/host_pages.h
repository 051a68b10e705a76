/*
 * A parking's host memory. It is a row of equal mappings, and a *place* is an offset along that
 * row. Each park first claims the places that it leaves as they are, and then fills the gaps
 * between them in order. So a page is touched for the first time only if no page that is there
 * already has room.
 */
#ifndef FERRY_PARK_HOST_PAGES_H
#define FERRY_PARK_HOST_PAGES_H

#include "base/error.h"
#include "base/sort.h"

enum {
    FERRY_PLACE_ALIGNMENT = 256
};

typedef struct ferry_host_mapping {
    char *memory;
    uint64_t resident; /* a bit for each huge page that has been faulted in */
    uint64_t wanted;   /* a bit for each huge page that this park uses */
} ferry_host_mapping;

/* It starts as zeros. */
typedef struct ferry_host_pages {
    ferry_host_mapping *mappings;
    size_t count;
    size_t capacity;
    /* During a park: */
    const ferry_keyed *claims; /* those that `next` has not passed */
    size_t claim_count;
    uint64_t next;
} ferry_host_pages;

/*
 * Starts a park. Each claim has a place as its key and a size as its index. They are sorted, may
 * repeat, and must last until the park's last ferry_host_pages_take().
 */
void ferry_host_pages_begin(ferry_host_pages *pages, const ferry_keyed *claims, size_t count);

/* Finds a place for up to a segment's bytes. New mappings go near NUMA `node`, unless that is -1.
 */
ferry_status ferry_host_pages_take(ferry_host_pages *pages, size_t bytes, int node, uint64_t *place,
                                   ferry_error *err);

uint64_t ferry_host_pages_address(const ferry_host_pages *pages, uint64_t place);

/*
 * Faults in the pages of all the places that have been taken, if the host has room for them. So
 * that a small batch keeps all threads busy, it also does some of those for the bytes that are to
 * come.
 */
ferry_status ferry_host_pages_populate(ferry_host_pages *pages, uint64_t bytes_to_come,
                                       ferry_error *err);

/* Refuses `bytes` more than the host has free. Linux would map them, and later kill a process. */
ferry_status ferry_check_host_room(uint64_t bytes, ferry_error *err);

/* Ends a park, and gives back the pages that it has neither claimed nor taken. */
void ferry_host_pages_end(ferry_host_pages *pages);

uint64_t ferry_host_pages_bytes(const ferry_host_pages *pages);

/* Leaves `pages` as zeros. A forked child has none of the mappings, and frees only their list. */
void ferry_host_pages_free(ferry_host_pages *pages, bool is_inherited);

#endif
