#include "plan/shared.h"

#include "base/alloc.h"

static ferry_status check_offset(const char *side, uint64_t offset, uint64_t most, ferry_error *err)
{
    if (offset <= most)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s_offset is %" PRIu64 "; the plan was checked for at most %" PRIu64
                      ": make it with a larger maximum",
                      side, offset, most);
}

ferry_status ferry_work_from_plan(ferry_work *work, ferry_copy_plan *plan, uint64_t dst_offset,
                                  uint64_t src_offset, ferry_error *err)
{
    FERRY_TRY(check_offset("dst", dst_offset, plan->most_shift.dst, err));
    FERRY_TRY(check_offset("src", src_offset, plan->most_shift.src, err));
    *work = (ferry_work){
        .plan = &plan->plan, .shared = plan, .shift = {.dst = dst_offset, .src = src_offset}};
    return FERRY_OK;
}

void ferry_copy_plan_release(ferry_copy_plan *plan)
{
    if (plan == NULL || atomic_fetch_sub(&plan->references, 1) != 1)
        return;
    ferry_plan_free(&plan->plan);
    ferry_free(plan);
}
