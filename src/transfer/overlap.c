#include "transfer/overlap.h"

#include "base/alloc.h"
#include "base/sort.h"

/* The runs that write to one space, by address. */
typedef struct writes {
    const ferry_plan *plan;
    const ferry_space *space;
    ferry_keyed *items; /* with room to sort them */
    size_t count;
} writes;

static void collect(writes *w)
{
    const ferry_plan *plan = w->plan;
    w->count = 0;
    for (size_t i = 0; i < plan->run_count; i++) {
        if (ferry_space_is_same(&plan->legs[plan->runs[i].leg].dst, w->space))
            w->items[w->count++] = (ferry_keyed){plan->runs[i].dst, i};
    }
    ferry_sort(w->items, w->items + plan->run_count, w->count);
}

static const ferry_run *writer_at(const writes *w, size_t rank)
{
    return &w->plan->runs[w->items[rank].index];
}

static bool find_double_write(const writes *w, ferry_overlap *found)
{
    for (size_t i = 1; i < w->count; i++) {
        const ferry_run *before = writer_at(w, i - 1);
        if (before->dst + before->bytes > w->items[i].key) {
            *found = (ferry_overlap){writer_at(w, i), before, false};
            return true;
        }
    }
    return false;
}

/* The last write that starts below `end`, or NULL. */
static const ferry_run *last_writer_below(const writes *w, uint64_t end)
{
    const size_t low = ferry_lower_bound(w->items, w->count, sizeof(*w->items), end);
    return low > 0 ? writer_at(w, low - 1) : NULL;
}

static bool find_written_source(const writes *w, ferry_shift most_shift, ferry_overlap *found)
{
    const ferry_plan *plan = w->plan;
    bool is_read = false;
    for (size_t i = 0; i < plan->leg_count; i++)
        is_read |= ferry_space_is_same(&plan->legs[i].src, w->space);

    for (size_t i = 0; is_read && i < plan->run_count; i++) {
        const ferry_run *reader = &plan->runs[i];
        if (!ferry_space_is_same(&plan->legs[reader->leg].src, w->space))
            continue;
        const ferry_run *writer =
            last_writer_below(w, reader->src + reader->bytes + most_shift.src);
        if (writer != NULL && writer->dst + writer->bytes + most_shift.dst > reader->src) {
            *found = (ferry_overlap){writer, reader, true};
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

ferry_status ferry_find_overlap(const ferry_plan *plan, ferry_shift most_shift,
                                ferry_overlap *found, ferry_error *err)
{
    *found = (ferry_overlap){0};
    writes w = {.plan = plan, .items = ferry_malloc(plan->run_count, 2 * sizeof(*w.items), err)};
    if (w.items == NULL)
        return FERRY_E_NOMEM;

    for (size_t leg = 0; leg < plan->leg_count; leg++) {
        if (!is_first_to_write_there(plan, leg))
            continue;
        w.space = &plan->legs[leg].dst;
        collect(&w);
        if (find_double_write(&w, found) || find_written_source(&w, most_shift, found))
            break;
    }
    ferry_free(w.items);
    return FERRY_OK;
}
