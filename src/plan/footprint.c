#include "plan/footprint.h"

static void widen(ferry_address_range *range, uint64_t begin, uint64_t end)
{
    if (end == 0)
        return;
    range->begin = range->end != 0 ? ferry_min(range->begin, begin) : begin;
    range->end = ferry_max(range->end, end);
}

static void add_ends(ferry_footprint *f, const ferry_space *dst, ferry_address_range written,
                     const ferry_space *src, ferry_address_range read, ferry_shift shift)
{
    f->reads_files |= src->file != NULL;
    f->writes_files |= dst->file != NULL;
    if (src->file == NULL)
        widen(&f->read, read.begin + shift.src, read.end + shift.src);
    if (dst->file == NULL)
        widen(&f->written, written.begin + shift.dst, written.end + shift.dst);
}

ferry_footprint ferry_footprint_of(const ferry_plan *plan, ferry_shift shift)
{
    ferry_footprint made = {0};
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        const ferry_route_group *group = &plan->groups[run->group];
        if (!run->has_access)
            add_ends(&made, &group->dst, (ferry_address_range){run->dst, run->dst + run->bytes},
                     &group->src, (ferry_address_range){run->src, run->src + run->bytes}, shift);
    }
    for (size_t i = 0; FERRY_WAITS(lane_for_strided_writes) && i < plan->access_count; i++) {
        const ferry_access *access = &plan->accesses[i];
        const ferry_strided_range *to = &access->ends[FERRY_DST].range;
        const ferry_strided_range *from = &access->ends[FERRY_SRC].range;
        add_ends(&made, &access->ends[FERRY_DST].space, (ferry_address_range){to->begin, to->end},
                 &access->ends[FERRY_SRC].space, (ferry_address_range){from->begin, from->end},
                 shift);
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
