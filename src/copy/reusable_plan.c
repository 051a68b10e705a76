/* Plans that are checked and cut once, and then run many times. */
#include <tensorferry/plan.h>

#include "base/alloc.h"
#include "base/options.h"
#include "copy/copy.h"
#include "engine/engine.h"

ferry_status ferry_copy_plan_create(const ferry_pair *pairs, size_t count,
                                    const ferry_copy_plan_options *options, ferry_copy_plan **plan,
                                    ferry_error *err)
{
    FERRY_REQUIRE(plan, err);
    ferry_copy_plan_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_plan_options, &chosen, options, err));

    ferry_copy_plan *created = ferry_malloc(1, sizeof(*created), err);
    if (created == NULL)
        return FERRY_E_NOMEM;
    ferry_planner planner;
    ferry_planner_begin(&planner, count, &ferry_this_machine);
    planner.is_exact = true;
    planner.most_shift = (ferry_shift){.dst = chosen.max_dst_offset, .src = chosen.max_src_offset};
    ferry_status status = ferry_planner_add_all(&planner, pairs, err);
    *created =
        (ferry_copy_plan){.references = 1, .most_shift = planner.most_shift, .plan = planner.plan};
    if (status == FERRY_OK)
        status = ferry_engine_cut_shared(created, err);
    if (status == FERRY_OK)
        *plan = created;
    else
        ferry_copy_plan_release(created);
    return status;
}

ferry_status ferry_copy_plan_run(ferry_copy_plan *plan, uint64_t dst_offset, uint64_t src_offset,
                                 const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(plan, err);
    ferry_work work;
    FERRY_TRY(ferry_work_from_plan(&work, plan, dst_offset, src_offset, err));
    return ferry_work_run(&work, options, NULL, err);
}

ferry_status ferry_copy_plan_run_async(ferry_copy_plan *plan, uint64_t dst_offset,
                                       uint64_t src_offset, const ferry_copy_options *options,
                                       ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(plan, err);
    FERRY_REQUIRE(ticket, err);
    ferry_work work;
    FERRY_TRY(ferry_work_from_plan(&work, plan, dst_offset, src_offset, err));
    return ferry_work_run(&work, options, ticket, err);
}
