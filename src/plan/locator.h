/*
 * Works out where the views of one list live. Asking the driver about 20,000 pointers takes four
 * times as long as moving their 40 MB, so a neighbour's answer is reused where that is sure.
 */
#ifndef FERRY_PLAN_LOCATOR_H
#define FERRY_PLAN_LOCATOR_H

#include "backend/device.h"
#include "tensor/view.h"

/* All that the planner asks about the machine. Tests fill it in with an imaginary one. */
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
    uint64_t allocation; /* the start of the allocation that holds the whole range; 0 if unknown */
    bool is_pinned;      /* the whole range is pinned */
    bool is_pageable;    /* the first byte is known to be pageable */
    /* A cached lookup of any range between these two addresses may give this same location. */
    uint64_t begin;
    uint64_t end;
} ferry_location;

enum {
    FERRY_LOCATOR_ENTRIES = 256
};

typedef struct ferry_locator {
    const ferry_topology *topology;
    ferry_region last_on_gpu; /* a framework cuts many tensors from one allocation */
    uint64_t is_filled[FERRY_LOCATOR_ENTRIES / 64];
    struct {
        uint64_t granule;
        ferry_region region;
    } entries[FERRY_LOCATOR_ENTRIES];
} ferry_locator;

/*
 * Asks the driver where one view of memory starts. The view holds `bytes`, which is not 0. It is
 * refused if it runs past the end of a GPU allocation.
 */
ferry_status ferry_view_locate(const ferry_view *view, uint64_t bytes, ferry_extent *extent,
                               ferry_region *region, ferry_error *err);

void ferry_locator_init(ferry_locator *locator, const ferry_topology *topology);

/*
 * Refuses a range that runs past its GPU allocation. With `use_cached`, pinned memory may be
 * mistaken for plain host memory, and a range is checked only against the mapping that holds its
 * allocation.
 */
ferry_status ferry_locator_find(ferry_locator *locator, const ferry_extent *extent, bool use_cached,
                                ferry_location *location, ferry_error *err);

#endif
