/* Finding a byte that a plan would write twice, or both read and write. */
#ifndef FERRY_TRANSFER_OVERLAP_H
#define FERRY_TRANSFER_OVERLAP_H

#include "transfer/plan.h"

typedef struct ferry_overlap {
    const ferry_run *writer; /* NULL if there is no overlap */
    const ferry_run *other;
    bool other_reads;
} ferry_overlap;

/* Exact unless there are shifts, so interleaved views pass. Fails only for lack of memory. */
ferry_status ferry_find_overlap(const ferry_plan *plan, ferry_shift most_shift,
                                ferry_overlap *found, ferry_error *err);

#endif
