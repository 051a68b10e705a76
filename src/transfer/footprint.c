#include "transfer/footprint.h"

static void widen(ferry_hull *hull, uint64_t begin, uint64_t end)
{
    if (end == 0)
        return;
    hull->begin = hull->end != 0 ? ferry_min(hull->begin, begin) : begin;
    hull->end = ferry_max(hull->end, end);
}

ferry_footprint ferry_footprint_of(const ferry_plan *plan, ferry_shift shift)
{
    ferry_footprint made = {0};
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        const ferry_leg *leg = &plan->legs[run->leg];
        made.reads_files |= leg->src.file != NULL;
        made.writes_files |= leg->dst.file != NULL;
        if (leg->src.file == NULL)
            widen(&made.read, run->src + shift.src, run->src + shift.src + run->bytes);
        if (leg->dst.file == NULL)
            widen(&made.written, run->dst + shift.dst, run->dst + shift.dst + run->bytes);
    }
    return made;
}

static bool meet(ferry_hull a, ferry_hull b)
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
