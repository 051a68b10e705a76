#include "plan/footprint.h"

static void widen(ferry_address_range *range, uint64_t begin, uint64_t end)
{
    if (end == 0)
        return;
    range->begin = range->end != 0 ? ferry_min(range->begin, begin) : begin;
    range->end = ferry_max(range->end, end);
}

static void add_end(ferry_footprint *f, ferry_role role, const ferry_space *space, uint64_t begin,
                    uint64_t end, ferry_shift shift)
{
    if (space->file != NULL)
        *(role == FERRY_DST ? &f->writes_files : &f->reads_files) = true;
    else if (role == FERRY_DST)
        widen(&f->written, begin + shift.dst, end + shift.dst);
    else
        widen(&f->read, begin + shift.src, end + shift.src);
}

ferry_footprint ferry_footprint_of(const ferry_plan *plan, ferry_shift shift)
{
    ferry_footprint made = {0};
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        if (run->has_access)
            continue;
        const ferry_route_group *group = &plan->groups[run->group];
        add_end(&made, FERRY_DST, &group->dst, run->dst, run->dst + run->bytes, shift);
        add_end(&made, FERRY_SRC, &group->src, run->src, run->src + run->bytes, shift);
    }
    for (size_t i = 0; FERRY_WAITS(lane_for_strided_writes) && i < plan->access_count; i++) {
        const ferry_access *access = &plan->accesses[i];
        for (ferry_role role = FERRY_DST; role <= FERRY_SRC; role++)
            add_end(&made, role, &access->ends[role].space, access->ends[role].range.begin,
                    access->ends[role].range.end, shift);
    }
    return made;
}

static bool meet(ferry_address_range a, ferry_address_range b)
{
    return a.begin < b.end && b.begin < a.end;
}

static bool disturbs(const ferry_footprint *writer, const ferry_footprint *other)
{
    return meet(writer->written, other->written) || meet(writer->written, other->read) ||
           (writer->writes_files && (other->writes_files || other->reads_files));
}

bool ferry_footprints_clash(const ferry_footprint *a, const ferry_footprint *b)
{
    return disturbs(a, b) || disturbs(b, a);
}

void ferry_footprint_add(ferry_footprint *sum, const ferry_footprint *more)
{
    widen(&sum->read, more->read.begin, more->read.end);
    widen(&sum->written, more->written.begin, more->written.end);
    sum->reads_files |= more->reads_files;
    sum->writes_files |= more->writes_files;
}
