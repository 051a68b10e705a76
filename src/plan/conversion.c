#include "plan/conversion.h"

ferry_status ferry_conversion_store(ferry_plan *plan, const ferry_conversion *c, uint32_t *record,
                                    ferry_error *err)
{
    return ferry_plan_add_aux(plan, c, offsetof(ferry_conversion, box) + ferry_box_size(&c->box),
                              record, err);
}

void ferry_conversion_load(ferry_conversion *c, const ferry_plan *plan, const ferry_run *run,
                           ferry_shift shift)
{
    const size_t head = offsetof(ferry_conversion, box.axes);
    const char *stored = (const char *)(plan->aux + run->conversion);
    memcpy(c, stored, head);
    memcpy(c->box.axes, stored + head, (size_t)c->box.rank * sizeof(ferry_axis));
    if (c->box.affines != NULL)
        c->box.affines = (const ferry_affine *)(plan->aux + c->affines_record);
    c->box.ends[FERRY_DST].base += shift.dst;
    c->box.ends[FERRY_SRC].base += shift.src;
}

ferry_parts ferry_parts_between(const ferry_conversion *c, const ferry_run *run, uint64_t begin,
                                uint64_t end)
{
    const ferry_run slice = ferry_run_slice(run, begin, end);
    const int64_t unit = ferry_conversion_unit(c);
    const int64_t first = (int64_t)(slice.position - run->position) / unit;
    return (ferry_parts){.conversion = c,
                         .half = FERRY_SRC_TO_DST,
                         .next = first,
                         .end = first + (int64_t)slice.bytes / unit};
}

bool ferry_parts_next(ferry_parts *parts, ferry_box *part)
{
    if (parts->next >= parts->end)
        return false;
    const ferry_conversion *c = parts->conversion;
    const int64_t count = ferry_box_take(&c->box, parts->next, parts->end - parts->next, part);
    if (parts->half == FERRY_SRC_TO_SLOT)
        ferry_box_redirect(part, FERRY_DST, parts->slot, c->casts_src);
    else if (parts->half == FERRY_SLOT_TO_DST)
        ferry_box_redirect(part, FERRY_SRC, parts->slot, !c->casts_src);
    parts->next += count;
    parts->slot += (uint64_t)(count * ferry_conversion_unit(c));
    return true;
}
