/* Reusable plans. */
#include <tensorferry/plan.h>

#include "base/alloc.h"
#include "base/options.h"
#include "copy/copy.h"
#include "engine/engine.h"

static ferry_status fill(ferry_copy_plan *shared, const ferry_pair *pairs, size_t count,
                         ferry_error *err)
{
    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, count, err));
    planner.is_exact = true;
    planner.most_shift = shared->most_shift;
    const ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    shared->plan = planner.plan;
    FERRY_TRY(status);
    return ferry_engine_cut_shared(shared, err);
}

ferry_status ferry_copy_plan_create(const ferry_pair *pairs, size_t count,
                                    const ferry_copy_plan_options *options, ferry_copy_plan **plan,
                                    ferry_error *err)
{
    if (count > 0)
        FERRY_REQUIRE(pairs, err);
    FERRY_REQUIRE(plan, err);
    ferry_copy_plan_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_plan_options, &chosen, options, err));

    ferry_copy_plan *created = ferry_calloc(1, sizeof(*created), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    atomic_init(&created->references, 1);
    created->most_shift = (ferry_shift){chosen.max_dst_offset, chosen.max_src_offset};
    const ferry_status status = fill(created, pairs, count, err);
    if (status == FERRY_OK)
        *plan = created;
    else
        ferry_copy_plan_release(created);
    return status;
}

void ferry_copy_plan_release(ferry_copy_plan *plan)
{
    if (plan == NULL || atomic_fetch_sub(&plan->references, 1) != 1)
        return;
    ferry_plan_free(&plan->plan);
    ferry_free(plan);
}

static ferry_status check_offset(const char *side, uint64_t offset, uint64_t most, ferry_error *err)
{
    if (offset <= most)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s_offset is %" PRIu64 "; the plan was checked for at most %" PRIu64, side,
                      offset, most);
}

ferry_status ferry_work_from_plan(ferry_work *work, ferry_copy_plan *plan, ferry_shift shift,
                                  ferry_error *err)
{
    FERRY_TRY(check_offset("dst", shift.dst, plan->most_shift.dst, err));
    FERRY_TRY(check_offset("src", shift.src, plan->most_shift.src, err));
    *work = (ferry_work){&plan->plan, plan, shift};
    return FERRY_OK;
}

ferry_status ferry_copy_plan_run(ferry_copy_plan *plan, uint64_t dst_offset, uint64_t src_offset,
                                 const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(plan, err);
    ferry_work work;
    FERRY_TRY(ferry_work_from_plan(&work, plan, (ferry_shift){dst_offset, src_offset}, err));
    return ferry_work_run(&work, options, err);
}

ferry_status ferry_copy_plan_run_async(ferry_copy_plan *plan, uint64_t dst_offset,
                                       uint64_t src_offset, const ferry_copy_options *options,
                                       ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(plan, err);
    FERRY_REQUIRE(ticket, err);
    ferry_work work;
    FERRY_TRY(ferry_work_from_plan(&work, plan, (ferry_shift){dst_offset, src_offset}, err));
    return ferry_work_start(&work, options, ticket, err);
}
