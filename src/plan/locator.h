/*
 * Works out where the views of one list live. Asking the driver about 20,000 pointers takes four
 * times as long as moving their 40 MB, so a neighbour's answer is reused where that is sure.
 */
#ifndef FERRY_PLAN_LOCATOR_H
#define FERRY_PLAN_LOCATOR_H

#include "backend/backend.h"
#include "tensor/view.h"

typedef struct ferry_topology {
    ferry_status (*find_region)(uint64_t address, ferry_region *region, ferry_error *err);
    ferry_device *(*gpu)(int index);
    bool (*are_peers)(ferry_device *a, ferry_device *b);
    bool (*has_kernels)(ferry_device *gpu);
    bool (*has_convert_buffers)(ferry_device *gpu, bool from_gpu);
} ferry_topology;

typedef struct ferry_location {
    ferry_device *gpu;       /* NULL for host memory */
    ferry_device *pinned_by; /* NULL unless the range starts in pinned memory */
    uint64_t allocation;     /* its start, if the whole range is known to lie in one; else 0 */
    bool is_pinned;          /* all of it */
    bool is_pageable;        /* its first byte, for certain */
    uint64_t begin;          /* of the addresses for which this is also a right rough answer */
    uint64_t end;
} ferry_location;

enum {
    FERRY_LOCATOR_ENTRIES = 256
};

typedef struct ferry_locator {
    const ferry_topology *topology;
    uint64_t is_filled[FERRY_LOCATOR_ENTRIES / 64];
    struct {
        uint64_t granule;
        ferry_region region;
    } entries[FERRY_LOCATOR_ENTRIES];
} ferry_locator;

/* Refuses a range that starts in `region` and runs past it, if that is a GPU allocation. */
ferry_status ferry_region_check(const ferry_region *region, const ferry_extent *extent,
                                ferry_error *err);

void ferry_locator_init(ferry_locator *locator, const ferry_topology *topology);

/*
 * Refuses a range that runs past its GPU allocation. A `use_cached` answer may take pinned memory
 * for plain host memory, and checks a range only against the mapping that its allocation is in.
 */
ferry_status ferry_locator_find(ferry_locator *locator, const ferry_extent *extent, bool use_cached,
                                ferry_location *location, ferry_error *err);

#endif
