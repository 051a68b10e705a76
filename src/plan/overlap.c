#include "plan/overlap.h"

#include "base/alloc.h"
#include "base/sort.h"

/* The writes or the reads of one space, by address. An index past the runs is that of a claim. */
typedef struct accesses {
    const ferry_plan *plan;
    ferry_role role;
    ferry_keyed *items;
    size_t *likeness_ends; /* for each item, the first after it with other columns */
    size_t count;
} accesses;

static const ferry_space *space_of(const ferry_plan *plan, uint16_t group, ferry_role role)
{
    return role == FERRY_DST ? &plan->groups[group].dst : &plan->groups[group].src;
}

/* A shift of up to `slack` counts as that many bytes more in every unit. */
static inline ferry_strided_range range_at(const accesses *a, size_t rank, uint64_t slack)
{
    const ferry_plan *plan = a->plan;
    const ferry_keyed *item = &a->items[rank];
    ferry_strided_range range = {.begin = item->key};
    if (item->index < plan->run_count) {
        range.unit_bytes = plan->runs[item->index].bytes;
        range.end = range.begin + range.unit_bytes;
    } else {
        const ferry_access *access = &plan->accesses[item->index - plan->run_count];
        range = access->ends[a->role].range;
        if (range.step_count > 0)
            range.steps = (const ferry_step *)(plan->aux + access->ends[a->role].steps_record);
    }
    range.end += slack;
    range.unit_bytes += slack;
    return range;
}

/* A range as rows of `width` bytes that are `pitch` apart. The pitch is 0 if it has no gaps. */
typedef struct columns {
    uint64_t pitch;
    uint64_t width;
} columns;

static columns columns_of(const ferry_strided_range *range)
{
    if (range->step_count == 0)
        return (columns){0};
    const ferry_step *rows = &range->steps[range->step_count - 1];
    return (columns){(uint64_t)rows->stride,
                     range->end - range->begin - (uint64_t)(rows->stride * rows->most)};
}

static void collect(accesses *a, const ferry_space *space, ferry_keyed *spare)
{
    const ferry_plan *plan = a->plan;
    a->count = 0;
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        if (!run->has_access && ferry_space_is_same(space_of(plan, run->group, a->role), space))
            a->items[a->count++] = (ferry_keyed){a->role == FERRY_DST ? run->dst : run->src, i};
    }
    for (size_t i = 0; i < plan->access_count; i++) {
        const ferry_access *access = &plan->accesses[i];
        if (ferry_space_is_same(&access->ends[a->role].space, space))
            a->items[a->count++] =
                (ferry_keyed){access->ends[a->role].range.begin, plan->run_count + i};
    }
    ferry_sort(a->items, spare, a->count);

    columns next = {0};
    for (size_t i = a->count; plan->access_count > 0 && i-- > 0;) {
        const ferry_strided_range range = range_at(a, i, 0);
        const columns own = columns_of(&range);
        const bool is_alike = own.pitch != 0 && own.pitch == next.pitch && own.width == next.width;
        a->likeness_ends[i] = is_alike ? a->likeness_ends[i + 1] : i + 1;
        next = own;
    }
}

static ferry_offender offender_at(const accesses *a, size_t rank)
{
    const ferry_plan *plan = a->plan;
    const size_t index = a->items[rank].index;
    if (index < plan->run_count)
        return (ferry_offender){plan->runs[index].name, plan->runs[index].pair};
    const ferry_access *access = &plan->accesses[index - plan->run_count];
    return (ferry_offender){access->name, access->pair};
}

/*
 * The next item to test after one that was apart. Where a list fills a matrix column by column, all
 * bounds overlap, and testing every two would take the square of its length.
 */
static size_t next_suspect(const ferry_strided_range *one, const accesses *a, size_t rank,
                           const ferry_strided_range *apart)
{
    const columns ours = columns_of(one);
    const columns theirs = columns_of(apart);
    if (ours.pitch == 0 || ours.pitch != theirs.pitch)
        return rank + 1;
    const uint64_t column = (apart->begin - one->begin) % ours.pitch;
    if (column < ours.width || column + theirs.width > ours.pitch)
        return rank + 1;
    const uint64_t first_to_wrap = apart->begin + (ours.pitch - column - theirs.width) + 1;
    return rank + ferry_lower_bound(a->items + rank, a->likeness_ends[rank] - rank,
                                    sizeof(*a->items), first_to_wrap);
}

/* Tests each of `outer` against those of `inner` that begin within its bounds. */
static bool find_overlap(const accesses *outer, const accesses *inner, ferry_shift slack,
                         ferry_conflict *found)
{
    const uint64_t outer_slack = outer->role == FERRY_DST ? slack.dst : slack.src;
    const uint64_t inner_slack = inner->role == FERRY_DST ? slack.dst : slack.src;
    for (size_t i = 0, first = 0; i < outer->count; i++) {
        while (first < inner->count &&
               (inner == outer ? first <= i : inner->items[first].key < outer->items[i].key))
            first++;
        const ferry_strided_range one = range_at(outer, i, outer_slack);
        for (size_t j = first; j < inner->count && inner->items[j].key < one.end;) {
            const ferry_strided_range another = range_at(inner, j, inner_slack);
            const ferry_overlap overlap = ferry_ranges_overlap(&one, &another);
            if (overlap == FERRY_DISJOINT) {
                j = next_suspect(&one, inner, j, &another);
                continue;
            }
            const ferry_offender offenders[] = {offender_at(outer, i), offender_at(inner, j)};
            const bool inner_writes = inner->role == FERRY_DST;
            *found = (ferry_conflict){overlap, offenders[inner_writes], offenders[!inner_writes],
                                      inner != outer};
            return true;
        }
    }
    return false;
}

static bool is_first_to_write_there(const ferry_plan *plan, size_t group)
{
    for (size_t i = 0; i < group; i++) {
        if (ferry_space_is_same(&plan->groups[i].dst, &plan->groups[group].dst))
            return false;
    }
    return true;
}

static bool is_read(const ferry_plan *plan, const ferry_space *space)
{
    for (size_t i = 0; i < plan->group_count; i++) {
        if (ferry_space_is_same(&plan->groups[i].src, space))
            return true;
    }
    return false;
}

ferry_status ferry_find_conflict(const ferry_plan *plan, ferry_shift most_shift,
                                 ferry_conflict *found, ferry_error *err)
{
    *found = (ferry_conflict){.overlap = FERRY_DISJOINT};
    const size_t most = plan->run_count + plan->access_count;
    if (most == 0)
        return FERRY_OK;
    ferry_keyed *spare = ferry_malloc(most, 3 * sizeof(*spare) + 2 * sizeof(size_t), err);
    if (spare == NULL)
        return FERRY_E_NOMEM;
    size_t *ends = (size_t *)(spare + 3 * most);
    accesses writes = {plan, FERRY_DST, spare + most, ends, 0};
    accesses reads = {plan, FERRY_SRC, spare + 2 * most, ends + most, 0};

    for (size_t group = 0; group < plan->group_count; group++) {
        const ferry_space *space = &plan->groups[group].dst;
        if (!is_first_to_write_there(plan, group))
            continue;
        collect(&writes, space, spare);
        if (find_overlap(&writes, &writes, (ferry_shift){0}, found))
            break;
        if (!is_read(plan, space))
            continue;
        collect(&reads, space, spare);
        if (find_overlap(&writes, &reads, most_shift, found) ||
            find_overlap(&reads, &writes, most_shift, found))
            break;
    }
    ferry_free(spare);
    return FERRY_OK;
}
