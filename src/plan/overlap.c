#include "plan/overlap.h"

#include "base/alloc.h"
#include "base/sort.h"

/* The writes or the reads of one space, by address. Indexes count the runs, then the accesses. */
typedef struct range_list {
    const ferry_plan *plan;
    ferry_role role;
    ferry_keyed *items;
    size_t *next_unlike; /* for each item, the first later one whose pitch or width differs */
    size_t count;
} range_list;

static const ferry_space *space_of(const ferry_plan *plan, size_t group, ferry_role role)
{
    return role == FERRY_DST ? &plan->groups[group].dst : &plan->groups[group].src;
}

/* A shift of up to `slack` is allowed for by making each contiguous unit that much longer. */
static inline ferry_strided_range range_at(const range_list *list, size_t rank, uint64_t slack)
{
    const ferry_plan *plan = list->plan;
    const ferry_keyed *item = &list->items[rank];
    ferry_strided_range range = {.begin = item->key};
    if (item->index < plan->run_count) {
        range.unit_bytes = plan->runs[item->index].bytes;
        range.end = range.begin + range.unit_bytes;
    } else {
        const ferry_access *access = &plan->accesses[item->index - plan->run_count];
        range = access->ends[list->role].range;
        if (range.step_count > 0)
            range.steps = (const ferry_step *)(plan->aux + access->ends[list->role].steps_record);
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

static void collect(range_list *list, const ferry_space *space, ferry_keyed *spare)
{
    const ferry_plan *plan = list->plan;
    list->count = 0;
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        if (!run->has_access && ferry_space_is_same(space_of(plan, run->group, list->role), space))
            list->items[list->count++] =
                (ferry_keyed){list->role == FERRY_DST ? run->dst : run->src, i};
    }
    for (size_t i = 0; i < plan->access_count; i++) {
        const ferry_access *access = &plan->accesses[i];
        if (ferry_space_is_same(&access->ends[list->role].space, space))
            list->items[list->count++] =
                (ferry_keyed){access->ends[list->role].range.begin, plan->run_count + i};
    }
    ferry_sort(list->items, spare, list->count);

    columns next = {0};
    for (size_t i = list->count; plan->access_count > 0 && i-- > 0;) {
        const ferry_strided_range range = range_at(list, i, 0);
        const columns own = columns_of(&range);
        const bool is_alike = own.pitch != 0 && own.pitch == next.pitch && own.width == next.width;
        list->next_unlike[i] = is_alike ? list->next_unlike[i + 1] : i + 1;
        next = own;
    }
}

static ferry_offender offender_at(const range_list *list, size_t rank)
{
    const ferry_plan *plan = list->plan;
    const size_t index = list->items[rank].index;
    if (index < plan->run_count)
        return (ferry_offender){plan->runs[index].name, plan->runs[index].pair};
    const ferry_access *access = &plan->accesses[index - plan->run_count];
    return (ferry_offender){access->name, access->pair};
}

/*
 * The next item to test after one that was disjoint. When a list fills a matrix column by column,
 * the bounds of all its items overlap, and testing every two of them would take quadratic time.
 */
static size_t next_candidate(const ferry_strided_range *one, const range_list *list, size_t rank,
                             const ferry_strided_range *disjoint)
{
    const columns ours = columns_of(one);
    const columns theirs = columns_of(disjoint);
    if (ours.pitch == 0 || ours.pitch != theirs.pitch)
        return rank + 1;
    const uint64_t column = (disjoint->begin - one->begin) % ours.pitch;
    if (column < ours.width || column + theirs.width > ours.pitch)
        return rank + 1;
    const uint64_t first_to_wrap = disjoint->begin + (ours.pitch - column - theirs.width) + 1;
    return rank + ferry_lower_bound(list->items + rank, list->next_unlike[rank] - rank,
                                    sizeof(*list->items), first_to_wrap);
}

/* Tests each of `outer` against those of `inner` that begin within its bounds. */
static bool find_overlap(const range_list *outer, const range_list *inner, ferry_shift slack,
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
                j = next_candidate(&one, inner, j, &another);
                continue;
            }
            const bool inner_writes = inner->role == FERRY_DST;
            *found = (ferry_conflict){
                .overlap = overlap,
                .writer = inner_writes ? offender_at(inner, j) : offender_at(outer, i),
                .other = inner_writes ? offender_at(outer, i) : offender_at(inner, j),
                .other_reads = inner != outer};
            return true;
        }
    }
    return false;
}

/* Whether any of the first `count` groups has that end in `space`. */
static bool is_used(const ferry_plan *plan, size_t count, ferry_role role, const ferry_space *space)
{
    for (size_t i = 0; i < count; i++) {
        if (ferry_space_is_same(space_of(plan, i, role), space))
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
    struct {
        ferry_keyed items[3 * FERRY_SHORT_LIST];
        size_t ends[2 * FERRY_SHORT_LIST];
    } few;
    const bool is_short = most <= FERRY_SHORT_LIST;
    ferry_keyed *spare =
        is_short ? few.items : ferry_malloc(most, 3 * sizeof(*spare) + 2 * sizeof(size_t), err);
    if (spare == NULL)
        return FERRY_E_NOMEM;
    size_t *ends = is_short ? few.ends : (size_t *)(spare + 3 * most);
    range_list writes = {
        .plan = plan, .role = FERRY_DST, .items = spare + most, .next_unlike = ends};
    range_list reads = {
        .plan = plan, .role = FERRY_SRC, .items = spare + 2 * most, .next_unlike = ends + most};

    for (size_t group = 0; group < plan->group_count; group++) {
        const ferry_space *space = &plan->groups[group].dst;
        if (is_used(plan, group, FERRY_DST, space)) /* it has been searched already */
            continue;
        collect(&writes, space, spare);
        if (find_overlap(&writes, &writes, (ferry_shift){0}, found))
            break;
        if (!is_used(plan, plan->group_count, FERRY_SRC, space))
            continue;
        collect(&reads, space, spare);
        if (find_overlap(&writes, &reads, most_shift, found) ||
            find_overlap(&reads, &writes, most_shift, found))
            break;
    }
    if (!is_short)
        ferry_free(spare);
    return FERRY_OK;
}
