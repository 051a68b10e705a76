/*
 * A run that converts is a box. The run's bytes are the box's elements as they would lie in a slot:
 * dense, and in the order of the box's axes. The source may need converting into that form, the
 * destination may need converting out of it, or both.
 */
#ifndef FERRY_PLAN_CONVERSION_H
#define FERRY_PLAN_CONVERSION_H

#include "plan/plan.h"
#include "tensor/box.h"

typedef struct ferry_conversion {
    uint32_t affines_record; /* the aux record of the box's scales and biases, if it has any */
    bool casts_src; /* the cast comes before the slot, which then holds the destination's dtype */
    ferry_box box;  /* last, since only the axes that it uses are stored */
} ferry_conversion;

/* How much of a conversion one stage does: all of it, or the half on one side of the slot. */
typedef enum ferry_half {
    FERRY_SRC_TO_DST,
    FERRY_SRC_TO_SLOT,
    FERRY_SLOT_TO_DST,
} ferry_half;

/* A walk over a range of a conversion's elements, which gives them as boxes. */
typedef struct ferry_parts {
    const ferry_conversion *conversion;
    ferry_half half;
    uint64_t slot; /* the address of the next element in a slot or a convert buffer */
    int64_t next;
    int64_t end;
} ferry_parts;

/* The bytes of one element in a slot. */
static inline int64_t ferry_conversion_unit(const ferry_conversion *c)
{
    return ferry_end_bytes(&c->box.ends[c->casts_src ? FERRY_DST : FERRY_SRC]);
}

/* ferry_box_granule(), measured in bytes of a slot instead of in elements. */
static inline uint64_t ferry_conversion_granule(const ferry_conversion *c, uint64_t most_bytes)
{
    const int64_t unit = ferry_conversion_unit(c);
    return (uint64_t)(ferry_box_granule(&c->box, (int64_t)most_bytes / unit) * unit);
}

ferry_status ferry_conversion_store(ferry_plan *plan, const ferry_conversion *c, uint32_t *record,
                                    ferry_error *err);

void ferry_conversion_load(ferry_conversion *c, const ferry_plan *plan, const ferry_run *run,
                           ferry_shift shift);

/* The run's elements between two positions. The range must meet the run, and split no element. */
ferry_parts ferry_parts_between(const ferry_conversion *c, const ferry_run *run, uint64_t begin,
                                uint64_t end);

/* Gives the next box, or returns false if none is left. */
bool ferry_parts_next(ferry_parts *parts, ferry_box *part);

#endif
