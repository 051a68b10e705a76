/*
 * Two elements overlap if some sum of strides falls in a range. The search goes stride by stride.
 */
#include "tensor/strided_range.h"

#include <stdlib.h>

#include "base/numbers.h"

enum {
    MOST_STEPS = 2 * FERRY_MAX_RANK,
    MOST_TRIALS = 1 << 22,
};

/* Larger than any memory or file, and small enough that no sum here overflows. */
#define LARGEST_REACH (INT64_C(1) << 59)

typedef struct search {
    ferry_step steps[MOST_STEPS];
    int count;
    /* At index i, the largest sum of the first i steps, and the GCD of their strides: */
    int64_t reaches[MOST_STEPS + 1];
    int64_t divisors[MOST_STEPS + 1];
    int64_t trials_left;
} search;

static int insert(ferry_step *steps, int count, ferry_step step)
{
    int at = count;
    for (; at > 0 && steps[at - 1].stride > step.stride; at--)
        steps[at] = steps[at - 1];
    steps[at] = step;
    return count + 1;
}

/* Makes a step for each axis that has more than one index. A packed row is one unit. */
static int find_steps(const ferry_view *view, ferry_step *steps)
{
    int count = 0;
    for (int axis = 0; axis < view->rank - (ferry_dtype_bits(view->dtype) < 8); axis++) {
        if (view->shape[axis] > 1)
            count = insert(
                steps, count,
                (ferry_step){.stride = llabs(view->strides[axis]), .most = view->shape[axis] - 1});
    }
    return count;
}

ferry_strided_range ferry_strided_range_of(const ferry_view *view, const ferry_extent *extent,
                                           ferry_step steps[FERRY_MAX_RANK])
{
    ferry_strided_range made = {.begin = extent->begin,
                                .end = extent->end,
                                .unit_bytes = extent->end - extent->begin,
                                .steps = steps};
    if (view->strides == NULL)
        return made;
    made.unit_bytes = (uint64_t)ferry_view_unit_bytes(view);
    const int count = find_steps(view, steps);
    int first = 0;
    for (; first < count && (uint64_t)steps[first].stride <= made.unit_bytes; first++)
        made.unit_bytes += (uint64_t)(steps[first].stride * steps[first].most);
    made.steps = steps + first;
    made.step_count = count - first;
    return made;
}

/* Whether some sum of the first `count` steps is from `low` to `high`. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool can_reach(search *s, int count, int64_t low, int64_t high)
{
    low = low > 0 ? low : 0;
    high = ferry_least(high, s->reaches[count]);
    if (low > high || count == 0)
        return low <= high;
    if (high - high % s->divisors[count] < low)
        return false;

    const ferry_step *step = &s->steps[count - 1];
    const int64_t missing = low - s->reaches[count - 1];
    const int64_t last = ferry_least(step->most, high / step->stride);
    for (int64_t times = missing > 0 ? ferry_divide_up(missing, step->stride) : 0;
         times <= last && s->trials_left-- > 0; times++) {
        if (can_reach(s, count - 1, low - times * step->stride, high - times * step->stride))
            return true;
    }
    return false;
}

static ferry_overlap decide(search *s, int64_t low, int64_t high)
{
    /* A step whose gaps the previous step can fill is merged into that one. */
    int kept = 0;
    for (int i = 0; i < s->count; i++) {
        const ferry_step step = s->steps[i];
        ferry_step *before = &s->steps[kept > 0 ? kept - 1 : 0];
        if (kept > 0 && step.stride % before->stride == 0 &&
            step.stride / before->stride <= before->most + 1)
            before->most += step.stride / before->stride * step.most;
        else
            s->steps[kept++] = step;
    }
    s->reaches[0] = s->divisors[0] = 0;
    for (int i = 0; i < kept; i++) {
        s->reaches[i + 1] = s->reaches[i] + s->steps[i].stride * s->steps[i].most;
        s->divisors[i + 1] = ferry_gcd(s->divisors[i], s->steps[i].stride);
    }
    s->trials_left = MOST_TRIALS;
    if (can_reach(s, kept, low, high))
        return FERRY_OVERLAPS;
    return s->trials_left < 0 ? FERRY_UNDECIDED : FERRY_DISJOINT;
}

ferry_overlap ferry_ranges_overlap(const ferry_strided_range *a, const ferry_strided_range *b)
{
    if (a->begin >= b->end || b->begin >= a->end)
        return FERRY_DISJOINT;
    if (a->step_count == 0 && b->step_count == 0)
        return FERRY_OVERLAPS;
    if (a->end - a->begin > LARGEST_REACH || b->end - b->begin > LARGEST_REACH)
        return FERRY_UNDECIDED;

    /* Going up from the first unit of `a` and down from the last of `b` must close the gap. */
    search s;
    s.count = 0;
    for (int i = 0; i < a->step_count; i++)
        s.count = insert(s.steps, s.count, a->steps[i]);
    for (int i = 0; i < b->step_count; i++)
        s.count = insert(s.steps, s.count, b->steps[i]);
    const int64_t gap = (int64_t)(b->end - b->unit_bytes - a->begin);
    return decide(&s, gap - (int64_t)a->unit_bytes + 1, gap + (int64_t)b->unit_bytes - 1);
}

ferry_overlap ferry_view_overlaps_itself(const ferry_view *view)
{
    if (view->strides == NULL)
        return FERRY_DISJOINT;
    ferry_step steps[FERRY_MAX_RANK];
    const int count = find_steps(view, steps);
    const int64_t unit = ferry_view_unit_bytes(view);

    /*
     * Take the axis of the longest stride along which two elements differ. They may differ by any
     * amount along the axes of shorter strides.
     */
    int64_t reach = 0;
    for (int top = 0; top < count; top++) {
        const int64_t stride = steps[top].stride;
        if (stride < unit)
            return FERRY_OVERLAPS;
        if (stride < reach + unit) {
            search s = {.count = top + 1};
            for (int i = 0; i < top; i++)
                s.steps[i] = (ferry_step){.stride = steps[i].stride, .most = 2 * steps[i].most};
            s.steps[top] = (ferry_step){.stride = stride, .most = steps[top].most - 1};
            const ferry_overlap overlap =
                decide(&s, reach - stride - unit + 1, reach - stride + unit - 1);
            if (overlap != FERRY_DISJOINT)
                return overlap;
        }
        reach += stride * steps[top].most;
    }
    return FERRY_DISJOINT;
}
