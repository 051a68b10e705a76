/* Two elements meet if some sum of strides falls in a range. The search goes stride by stride. */
#include "tensor/strided_range.h"

#include <stdlib.h>

#include "base/numbers.h"

enum {
    MOST_TERMS = 2 * FERRY_MAX_RANK,
    MOST_STEPS = 1 << 22,
};

/* Larger than any memory or file, and small enough that no sum here overflows. */
#define LARGEST_REACH (INT64_C(1) << 59)

typedef struct search {
    ferry_term terms[MOST_TERMS];
    int count;
    /* Of the terms before each: */
    int64_t reaches[MOST_TERMS + 1];
    int64_t divisors[MOST_TERMS + 1];
    int64_t steps_left;
} search;

static int insert(ferry_term *terms, int count, ferry_term term)
{
    int at = count;
    for (; at > 0 && terms[at - 1].stride > term.stride; at--)
        terms[at] = terms[at - 1];
    terms[at] = term;
    return count + 1;
}

/* Those of the axes that have more than one index. A packed row is one unit. */
static int find_terms(const ferry_view *view, ferry_term *terms)
{
    int count = 0;
    for (int axis = 0; axis < view->rank - (ferry_dtype_bits(view->dtype) < 8); axis++) {
        if (view->shape[axis] > 1)
            count = insert(terms, count,
                           (ferry_term){llabs(view->strides[axis]), view->shape[axis] - 1});
    }
    return count;
}

ferry_lattice ferry_lattice_of(const ferry_view *view, const ferry_extent *extent,
                               ferry_term terms[FERRY_MAX_RANK])
{
    ferry_lattice made = {extent->begin, extent->end, extent->end - extent->begin, terms, 0};
    if (view->strides == NULL)
        return made;
    made.unit_bytes = (uint64_t)ferry_view_unit_bytes(view);
    const int count = find_terms(view, terms);
    int first = 0;
    for (; first < count && (uint64_t)terms[first].stride <= made.unit_bytes; first++)
        made.unit_bytes += (uint64_t)(terms[first].stride * terms[first].most);
    made.terms = terms + first;
    made.term_count = count - first;
    return made;
}

/* Whether some sum of the first `count` terms is from `low` to `high`. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool can_reach(search *s, int count, int64_t low, int64_t high)
{
    low = low > 0 ? low : 0;
    high = ferry_least(high, s->reaches[count]);
    if (low > high || count == 0)
        return low <= high;
    if (high - high % s->divisors[count] < low)
        return false;

    const ferry_term *term = &s->terms[count - 1];
    const int64_t missing = low - s->reaches[count - 1];
    const int64_t last = ferry_least(term->most, high / term->stride);
    for (int64_t times = missing > 0 ? ferry_divide_up(missing, term->stride) : 0;
         times <= last && s->steps_left-- > 0; times++) {
        if (can_reach(s, count - 1, low - times * term->stride, high - times * term->stride))
            return true;
    }
    return false;
}

static ferry_verdict decide(search *s, int64_t low, int64_t high)
{
    /* A term that the one before it can bridge only extends that. */
    int kept = 0;
    for (int i = 0; i < s->count; i++) {
        const ferry_term term = s->terms[i];
        ferry_term *before = &s->terms[kept > 0 ? kept - 1 : 0];
        if (kept > 0 && term.stride % before->stride == 0 &&
            term.stride / before->stride <= before->most + 1)
            before->most += term.stride / before->stride * term.most;
        else
            s->terms[kept++] = term;
    }
    s->reaches[0] = s->divisors[0] = 0;
    for (int i = 0; i < kept; i++) {
        s->reaches[i + 1] = s->reaches[i] + s->terms[i].stride * s->terms[i].most;
        s->divisors[i + 1] = ferry_gcd(s->divisors[i], s->terms[i].stride);
    }
    s->steps_left = MOST_STEPS;
    if (can_reach(s, kept, low, high))
        return FERRY_MEETING;
    return s->steps_left < 0 ? FERRY_UNDECIDED : FERRY_APART;
}

ferry_verdict ferry_lattices_meet(const ferry_lattice *a, const ferry_lattice *b)
{
    if (a->begin >= b->end || b->begin >= a->end)
        return FERRY_APART;
    if (a->term_count == 0 && b->term_count == 0)
        return FERRY_MEETING;
    if (a->end - a->begin > LARGEST_REACH || b->end - b->begin > LARGEST_REACH)
        return FERRY_UNDECIDED;

    /* Going up from the first unit of `a` and down from the last of `b` must close the gap. */
    search s;
    s.count = 0;
    for (int i = 0; i < a->term_count; i++)
        s.count = insert(s.terms, s.count, a->terms[i]);
    for (int i = 0; i < b->term_count; i++)
        s.count = insert(s.terms, s.count, b->terms[i]);
    const int64_t gap = (int64_t)(b->end - b->unit_bytes - a->begin);
    return decide(&s, gap - (int64_t)a->unit_bytes + 1, gap + (int64_t)b->unit_bytes - 1);
}

ferry_verdict ferry_view_meets_itself(const ferry_view *view)
{
    if (view->strides == NULL)
        return FERRY_APART;
    ferry_term terms[FERRY_MAX_RANK];
    const int count = find_terms(view, terms);
    const int64_t unit = ferry_view_unit_bytes(view);

    /* Two elements differ last along some axis, and by any amount along those below it. */
    int64_t reach = 0;
    for (int top = 0; top < count; top++) {
        const int64_t stride = terms[top].stride;
        if (stride < unit)
            return FERRY_MEETING;
        if (stride < reach + unit) {
            search s = {.count = top + 1};
            for (int i = 0; i < top; i++)
                s.terms[i] = (ferry_term){terms[i].stride, 2 * terms[i].most};
            s.terms[top] = (ferry_term){stride, terms[top].most - 1};
            const ferry_verdict verdict =
                decide(&s, reach - stride - unit + 1, reach - stride + unit - 1);
            if (verdict != FERRY_APART)
                return verdict;
        }
        reach += stride * terms[top].most;
    }
    return FERRY_APART;
}
