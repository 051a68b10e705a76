/*
 * A run that decodes is a box of blocks of one quantized tensor. Its bytes are those blocks' codes
 * and scales, which is all that is read and all that crosses a link. A slot holds a part of the run
 * as the codes of all its blocks, in the order of the box's axes, and then their scales.
 */
#ifndef FERRY_PLAN_DECODE_RUNS_H
#define FERRY_PLAN_DECODE_RUNS_H

#include "plan/encoded.h"
#include "plan/plan.h"

typedef struct ferry_decode_run {
    ferry_encoded *tensor;   /* the run's group retains the file that owns it */
    ferry_decoding decoding; /* with no addresses: its source counts the tensor's blocks */
} ferry_decode_run;

/*
 * Describes a box of the decoded file `file` as blocks. False unless it takes float32 rows of one
 * tensor, with no steps in them and no scaling, that all start at the same place in a block.
 */
bool ferry_decode_run_make(ferry_decode_run *made, const ferry_file *file, const ferry_box *values);

ferry_status ferry_decode_run_store(ferry_plan *plan, const ferry_decode_run *d, uint32_t *record,
                                    ferry_error *err);

void ferry_decode_run_load(ferry_decode_run *d, const ferry_plan *plan, const ferry_run *run,
                           ferry_shift shift);

/* The index in the run of the block at a position. */
static inline int64_t ferry_decode_run_index(const ferry_decode_run *d, const ferry_run *run,
                                             uint64_t position)
{
    return (int64_t)(position - run->position) / ferry_scheme_bytes(&d->decoding.scheme);
}

/* The bytes of their file that the codes of these blocks reach, from `*begin` to before `*end`. */
void ferry_codes_extent(const ferry_encoded *tensor, const ferry_box *blocks, uint64_t *begin,
                        uint64_t *end);

/* ferry_box_granule(), measured in the run's bytes. */
uint64_t ferry_decode_run_granule(const ferry_plan *plan, const ferry_run *run,
                                  uint64_t most_bytes);

/*
 * Sets `part` to the largest decoding that starts at block `first` of the run, and has at
 * most `most` consecutive blocks. Returns how many it has.
 */
int64_t ferry_decode_run_take(const ferry_decode_run *d, int64_t first, int64_t most,
                              ferry_decoding *part);

#endif
