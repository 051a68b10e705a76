#include "plan/strided.h"

#include "base/alloc.h"
#include "plan/runs.h"
#include "tensor/form.h"
#include "tensor/layout.h"
#include "tensor/mapping.h"

typedef struct strided_pair {
    ferry_planner *planner;
    const ferry_view *views[2]; /* by ferry_role */
} strided_pair;

/* The source view is NULL if nothing is read. */
static ferry_status add_access(ferry_planner *p, const ferry_view *const views[2], ferry_error *err)
{
    const ferry_overlap overlap = ferry_view_overlaps_itself(views[FERRY_DST]);
    if (overlap == FERRY_OVERLAPS)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the destination overlaps itself: its strides must give each element bytes of its own");
    if (overlap == FERRY_UNDECIDED)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "the destination's strides are too intricate to rule out an overlap: "
                          "copy into a dense tensor, or split the copy");

    ferry_plan *plan = &p->plan;
    FERRY_TRY(FERRY_RESERVE(plan->accesses, plan->access_capacity, plan->access_count + 1, err));
    ferry_access *made = &plan->accesses[plan->access_count];
    *made = (ferry_access){.name = p->name, .pair = (uint32_t)p->pairs_added};
    for (int role = FERRY_DST; role <= FERRY_SRC && views[role] != NULL; role++) {
        const ferry_side *side = role == FERRY_DST ? &p->dst : &p->src;
        ferry_step steps[FERRY_MAX_RANK];
        ferry_extent unshifted = side->extent;
        unshifted.end -= role == FERRY_DST ? p->most_shift.dst : p->most_shift.src;
        ferry_strided_range range = ferry_strided_range_of(views[role], &unshifted, steps);
        FERRY_TRY(ferry_plan_add_aux(plan, range.steps, (size_t)range.step_count * sizeof(*steps),
                                     &made->ends[role].steps_record, err));
        range.steps = NULL;
        made->ends[role].range = range;
        made->ends[role].space = side->space;
    }
    plan->access_count++;
    ferry_record_write(p, p->dst.extent.begin, p->dst.extent.end);
    p->has_access = true;
    return FERRY_OK;
}

ferry_status ferry_plan_written_view(ferry_planner *p, const ferry_view *dst, ferry_error *err)
{
    /* The search for overlaps visits the spaces that groups write to, so the view needs a group. */
    uint16_t group = 0;
    FERRY_TRY(ferry_open_group(p, &(ferry_route_group){.dst = p->dst.space}, 0, &group, err));
    return add_access(p, (const ferry_view *[]){dst, NULL}, err);
}

static bool is_in_place(const ferry_planner *p, const ferry_box *box)
{
    bool is_same = ferry_planner_stays_in_place(p) && ferry_box_is_raw(box) &&
                   ferry_box_address(box, FERRY_DST) == ferry_box_address(box, FERRY_SRC);
    for (int i = 0; i < box->rank; i++)
        is_same &= box->axes[i].strides[FERRY_DST] == box->axes[i].strides[FERRY_SRC];
    return is_same;
}

static ferry_status take_box(void *context, const ferry_box *box, ferry_error *err)
{
    const strided_pair *pair = context;
    ferry_planner *p = pair->planner;
    if (is_in_place(p, box))
        return FERRY_OK;
    ferry_decode_run run;
    const bool decodes = ferry_box_decodes(p, box, &run);
    if (!p->has_access && (decodes || !ferry_box_makes_runs(p, box)))
        FERRY_TRY(add_access(p, pair->views, err));
    FERRY_TRY(decodes ? ferry_route_decoding(p, &run, err) : ferry_route_box(p, box, err));
    return ferry_planner_check_total(p, err);
}

static bool is_same_stored_tensor(const ferry_planner *p, const ferry_view *dst,
                                  const ferry_view *src)
{
    if (!ferry_planner_stays_in_place(p) || p->dst.extent.first != p->src.extent.first ||
        dst->dtype != src->dtype)
        return false;
    if (dst->layout == NULL || src->layout == NULL)
        return false;
    ferry_geometry geometries[2];
    return ferry_geometry_of(dst, &geometries[0], NULL) == FERRY_OK &&
           ferry_geometry_of(src, &geometries[1], NULL) == FERRY_OK &&
           ferry_layouts_are_equal(&geometries[0].layout, &geometries[1].layout);
}

static ferry_status store_affines(ferry_planner *p, const ferry_scaling *scaling, ferry_error *err)
{
    const size_t count = ferry_scaling_count(scaling);
    FERRY_TRY(
        ferry_plan_add_aux(&p->plan, NULL, count * sizeof(ferry_affine), &p->affines_record, err));
    for (size_t i = 0; i < count; i++) {
        const ferry_affine affine = ferry_scaling_affine(scaling, i);
        memcpy((ferry_affine *)(p->plan.aux + p->affines_record) + i, &affine, sizeof(affine));
    }
    return FERRY_OK;
}

ferry_status ferry_plan_strided_pair(ferry_planner *p, const ferry_view *dst, const ferry_view *src,
                                     const ferry_scaling *scaling, ferry_error *err)
{
    /* Aux records move as they grow, so a box gets the real address only when it is loaded. */
    static const ferry_affine placeholder;
    const size_t channels = ferry_scaling_count(scaling);
    if (channels == 0 && is_same_stored_tensor(p, dst, src))
        return FERRY_OK;
    const bool has_blocks = channels > 1 && scaling->block_shape != NULL;
    strided_pair pair = {.planner = p, .views = {dst, src}};
    const ferry_mapping mapping = {
        .views = {dst, src},
        .bases = {p->dst.extent.first, p->src.extent.first},
        .affines = channels > 0 ? &placeholder : NULL,
        .channel_axis = channels > 1 && !has_blocks ? (int)scaling->channel_axis : -1,
        .blocks = has_blocks ? scaling : NULL,
        .take = take_box,
        .context = &pair,
    };
    const size_t runs_before = p->plan.run_count;
    ferry_status status = store_affines(p, scaling, err);
    if (status == FERRY_OK && (dst->layout != NULL || src->layout != NULL))
        status = add_access(p, pair.views, err);
    if (status == FERRY_OK)
        status = ferry_map(&mapping, err);
    if (p->has_access && p->plan.run_count == runs_before) /* it was all in place */
        p->plan.access_count--;
    p->has_access = false;
    return status;
}
