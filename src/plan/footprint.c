#include "plan/footprint.h"

static void widen(ferry_hull *hull, uint64_t begin, uint64_t end)
{
    if (end == 0)
        return;
    hull->begin = hull->end != 0 ? ferry_min(hull->begin, begin) : begin;
    hull->end = ferry_max(hull->end, end);
}

static void add_ends(ferry_footprint *f, const ferry_space *dst, ferry_hull written,
                     const ferry_space *src, ferry_hull read, ferry_shift shift)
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
        const ferry_leg *leg = &plan->legs[run->leg];
        if (!run->is_claimed)
            add_ends(&made, &leg->dst, (ferry_hull){run->dst, run->dst + run->bytes}, &leg->src,
                     (ferry_hull){run->src, run->src + run->bytes}, shift);
    }
    for (size_t i = 0; i < plan->claim_count; i++) {
        const ferry_claim *claim = &plan->claims[i];
        const ferry_lattice *to = &claim->ends[FERRY_DST].lattice;
        const ferry_lattice *from = &claim->ends[FERRY_SRC].lattice;
        add_ends(&made, &claim->ends[FERRY_DST].space, (ferry_hull){to->begin, to->end},
                 &claim->ends[FERRY_SRC].space, (ferry_hull){from->begin, from->end}, shift);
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
