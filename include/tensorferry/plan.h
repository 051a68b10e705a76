/**
 * Reusable plans: a list of pairs that is checked once and copied many times.
 *
 * Each run may add one offset to all the destinations and another to all the sources. So a plan
 * that lists page 0 of every layer of a key-value cache moves any page of the host's copy to any
 * page on the GPU.
 */
#ifndef TENSORFERRY_PLAN_H
#define TENSORFERRY_PLAN_H

#include <tensorferry/copy.h>

FERRY_BEGIN_DECLS

typedef struct ferry_copy_plan ferry_copy_plan;

/** The largest offsets, in bytes, that runs will use. */
typedef struct ferry_copy_plan_options {
    size_t struct_size;
    uint64_t max_dst_offset;
    uint64_t max_src_offset;
} ferry_copy_plan_options;

/**
 * Checks the pairs as ferry_copy_many() does, for every allowed offset, and copies nothing.
 *
 * Lifetime: the pairs are read during the call, and their files are retained. Their memory must
 *           stay allocated, and pinned if it is pinned now, for as long as the plan is run.
 * Errors:   FERRY_E_INVALID also if some offsets could make a destination meet a source.
 *           FERRY_E_UNSUPPORTED for an offset on a side that has a file.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_plan_create(
    const ferry_pair *pairs, size_t count, const ferry_copy_plan_options *options,
    ferry_copy_plan **plan, ferry_error *err);

/** Copies and blocks as ferry_copy_many() does. Runs of one plan may overlap in time. */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_plan_run(ferry_copy_plan *plan,
                                                           uint64_t dst_offset, uint64_t src_offset,
                                                           const ferry_copy_options *options,
                                                           ferry_error *err);

/** Starts a run as ferry_copy_many_async() does. See also ferry_lane_run(). */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_plan_run_async(
    ferry_copy_plan *plan, uint64_t dst_offset, uint64_t src_offset,
    const ferry_copy_options *options, ferry_ticket **ticket, ferry_error *err);

/** Runs that are under way go on. */
FERRY_API void ferry_copy_plan_release(ferry_copy_plan *plan);

FERRY_END_DECLS

#endif
