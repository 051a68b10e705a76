/*
 * A run that converts is a box. Its bytes are the box's elements, dense and in the order of its
 * axes, as they would lie in a slot. Either end may have to convert to or from that.
 */
#ifndef FERRY_PLAN_CONVERSION_H
#define FERRY_PLAN_CONVERSION_H

#include "plan/plan.h"
#include "tensor/box.h"

typedef struct ferry_conversion {
    uint32_t affines_record;
    bool casts_src; /* so that a slot holds the destination's dtype, rather than the source's */
    ferry_box box;  /* last, since only the axes that it uses are stored */
} ferry_conversion;

typedef enum ferry_half {
    FERRY_SRC_TO_DST,
    FERRY_SRC_TO_SLOT,
    FERRY_SLOT_TO_DST,
} ferry_half;

/* A walk over some of the elements, as boxes. */
typedef struct ferry_parts {
    const ferry_conversion *conversion;
    ferry_half half;
    uint64_t slot; /* where the next element is, in a slot or whatever stands for one */
    int64_t next;
    int64_t end;
} ferry_parts;

/* The bytes of one element in a slot. */
static inline int64_t ferry_conversion_unit(const ferry_conversion *c)
{
    return ferry_end_bytes(&c->box.ends[c->casts_src ? FERRY_DST : FERRY_SRC]);
}

/* ferry_box_granule() in a slot's bytes. */
static inline uint64_t ferry_conversion_granule(const ferry_conversion *c, uint64_t most_bytes)
{
    const int64_t unit = ferry_conversion_unit(c);
    return (uint64_t)(ferry_box_granule(&c->box, (int64_t)most_bytes / unit) * unit);
}

ferry_status ferry_conversion_store(ferry_plan *plan, const ferry_conversion *c, uint32_t *record,
                                    ferry_error *err);

void ferry_conversion_load(ferry_conversion *c, const ferry_plan *plan, const ferry_run *run,
                           ferry_shift shift);

/* The run's elements between two positions, which reach into it and split no element. */
ferry_parts ferry_parts_between(const ferry_conversion *c, const ferry_run *run, uint64_t begin,
                                uint64_t end);

/* False after the last. */
bool ferry_parts_next(ferry_parts *parts, ferry_box *part);

#endif
