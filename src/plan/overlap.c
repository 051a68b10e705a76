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

static const ferry_space *space_of(const ferry_plan *plan, uint16_t leg, ferry_role role)
{
    return role == FERRY_DST ? &plan->legs[leg].dst : &plan->legs[leg].src;
}

/* A shift of up to `slack` counts as that many bytes more in every unit. */
static inline ferry_lattice lattice_at(const accesses *a, size_t rank, uint64_t slack)
{
    const ferry_plan *plan = a->plan;
    const ferry_keyed *item = &a->items[rank];
    ferry_lattice lattice = {.begin = item->key};
    if (item->index < plan->run_count) {
        lattice.unit_bytes = plan->runs[item->index].bytes;
        lattice.end = lattice.begin + lattice.unit_bytes;
    } else {
        const ferry_claim *claim = &plan->claims[item->index - plan->run_count];
        lattice = claim->ends[a->role].lattice;
        if (lattice.term_count > 0)
            lattice.terms = (const ferry_term *)(plan->notes + claim->ends[a->role].terms_note);
    }
    lattice.end += slack;
    lattice.unit_bytes += slack;
    return lattice;
}

/* A lattice as rows of `width` bytes that are `pitch` apart. The pitch is 0 if it has no gaps. */
typedef struct columns {
    uint64_t pitch;
    uint64_t width;
} columns;

static columns columns_of(const ferry_lattice *lattice)
{
    if (lattice->term_count == 0)
        return (columns){0};
    const ferry_term *rows = &lattice->terms[lattice->term_count - 1];
    return (columns){(uint64_t)rows->stride,
                     lattice->end - lattice->begin - (uint64_t)(rows->stride * rows->most)};
}

static void collect(accesses *a, const ferry_space *space, ferry_keyed *spare)
{
    const ferry_plan *plan = a->plan;
    a->count = 0;
    for (size_t i = 0; i < plan->run_count; i++) {
        const ferry_run *run = &plan->runs[i];
        if (!run->is_claimed && ferry_space_is_same(space_of(plan, run->leg, a->role), space))
            a->items[a->count++] = (ferry_keyed){a->role == FERRY_DST ? run->dst : run->src, i};
    }
    for (size_t i = 0; i < plan->claim_count; i++) {
        const ferry_claim *claim = &plan->claims[i];
        if (ferry_space_is_same(&claim->ends[a->role].space, space))
            a->items[a->count++] =
                (ferry_keyed){claim->ends[a->role].lattice.begin, plan->run_count + i};
    }
    ferry_sort(a->items, spare, a->count);

    columns next = {0};
    for (size_t i = a->count; plan->claim_count > 0 && i-- > 0;) {
        const ferry_lattice lattice = lattice_at(a, i, 0);
        const columns own = columns_of(&lattice);
        const bool is_alike = own.pitch != 0 && own.pitch == next.pitch && own.width == next.width;
        a->likeness_ends[i] = is_alike ? a->likeness_ends[i + 1] : i + 1;
        next = own;
    }
}

static ferry_culprit culprit_at(const accesses *a, size_t rank)
{
    const ferry_plan *plan = a->plan;
    const size_t index = a->items[rank].index;
    if (index < plan->run_count)
        return (ferry_culprit){plan->runs[index].name, plan->runs[index].pair};
    const ferry_claim *claim = &plan->claims[index - plan->run_count];
    return (ferry_culprit){claim->name, claim->pair};
}

/*
 * The next item to test after one that was apart. Where a list fills a matrix column by column, all
 * bounds overlap, and testing every two would take the square of its length.
 */
static size_t next_suspect(const ferry_lattice *one, const accesses *a, size_t rank,
                           const ferry_lattice *apart)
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
static bool find_meeting(const accesses *outer, const accesses *inner, ferry_shift slack,
                         ferry_overlap *found)
{
    const uint64_t outer_slack = outer->role == FERRY_DST ? slack.dst : slack.src;
    const uint64_t inner_slack = inner->role == FERRY_DST ? slack.dst : slack.src;
    for (size_t i = 0, first = 0; i < outer->count; i++) {
        while (first < inner->count &&
               (inner == outer ? first <= i : inner->items[first].key < outer->items[i].key))
            first++;
        const ferry_lattice one = lattice_at(outer, i, outer_slack);
        for (size_t j = first; j < inner->count && inner->items[j].key < one.end;) {
            const ferry_lattice another = lattice_at(inner, j, inner_slack);
            const ferry_verdict verdict = ferry_lattices_meet(&one, &another);
            if (verdict == FERRY_APART) {
                j = next_suspect(&one, inner, j, &another);
                continue;
            }
            const ferry_culprit culprits[] = {culprit_at(outer, i), culprit_at(inner, j)};
            const bool inner_writes = inner->role == FERRY_DST;
            *found = (ferry_overlap){verdict, culprits[inner_writes], culprits[!inner_writes],
                                     inner != outer};
            return true;
        }
    }
    return false;
}

static bool is_first_to_write_there(const ferry_plan *plan, size_t leg)
{
    for (size_t i = 0; i < leg; i++) {
        if (ferry_space_is_same(&plan->legs[i].dst, &plan->legs[leg].dst))
            return false;
    }
    return true;
}

static bool is_read(const ferry_plan *plan, const ferry_space *space)
{
    for (size_t i = 0; i < plan->leg_count; i++) {
        if (ferry_space_is_same(&plan->legs[i].src, space))
            return true;
    }
    return false;
}

ferry_status ferry_find_overlap(const ferry_plan *plan, ferry_shift most_shift,
                                ferry_overlap *found, ferry_error *err)
{
    *found = (ferry_overlap){.verdict = FERRY_APART};
    const size_t most = plan->run_count + plan->claim_count;
    ferry_keyed *spare = ferry_malloc(most, 3 * sizeof(*spare) + 2 * sizeof(size_t), err);
    if (spare == NULL)
        return FERRY_E_NOMEM;
    size_t *ends = (size_t *)(spare + 3 * most);
    accesses writes = {plan, FERRY_DST, spare + most, ends, 0};
    accesses reads = {plan, FERRY_SRC, spare + 2 * most, ends + most, 0};

    for (size_t leg = 0; leg < plan->leg_count; leg++) {
        const ferry_space *space = &plan->legs[leg].dst;
        if (!is_first_to_write_there(plan, leg))
            continue;
        collect(&writes, space, spare);
        if (find_meeting(&writes, &writes, (ferry_shift){0}, found))
            break;
        if (!is_read(plan, space))
            continue;
        collect(&reads, space, spare);
        if (find_meeting(&writes, &reads, most_shift, found) ||
            find_meeting(&reads, &writes, most_shift, found))
            break;
    }
    ferry_free(spare);
    return FERRY_OK;
}
