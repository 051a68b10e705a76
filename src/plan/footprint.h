/* A rough bound on what some copies touch, to tell when the next one can start beside them. */
#ifndef FERRY_PLAN_FOOTPRINT_H
#define FERRY_PLAN_FOOTPRINT_H

#include "plan/shared.h"

/* Empty if `end` is 0. Host and GPU addresses never coincide, so one range serves for both. */
typedef struct ferry_address_range {
    uint64_t begin;
    uint64_t end;
} ferry_address_range;

/* A zeroed footprint touches nothing. Any two uses of files are taken to share bytes. */
typedef struct ferry_footprint {
    ferry_address_range read;
    ferry_address_range written;
    bool reads_files;
    bool writes_files;
} ferry_footprint;

ferry_footprint ferry_footprint_of(const ferry_plan *plan, ferry_shift shift);

/* Whether the order of the two might matter. */
bool ferry_footprints_clash(const ferry_footprint *a, const ferry_footprint *b);

void ferry_footprint_add(ferry_footprint *sum, const ferry_footprint *more);

#endif
