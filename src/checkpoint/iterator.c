/* A window of asynchronous copies that slides over a checkpoint's tensors. */
#include <tensorferry/iterator.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/options.h"
#include "checkpoint/checkpoint.h"

enum {
    DEFAULT_BUDGET_BYTES = 1 << 30,
    /* More would only make the first tensor share the link with more of the others. */
    MOST_IN_FLIGHT = 16,
};

typedef struct item {
    const char *name;
    ferry_view source;
    ferry_dtype dtype;    /* of the result */
    uint64_t bytes;       /* of the result */
    int64_t *axes;        /* the shape and strides of a slice; NULL for a whole tensor */
    ferry_tensor *tensor; /* with `ticket`, while the item is in flight */
    ferry_ticket *ticket;
} item;

struct ferry_load_iterator {
    const ferry_checkpoint *checkpoint;
    ferry_device *device;
    ferry_copy_options copy;
    uint64_t budget_bytes;
    uint64_t bytes_in_flight;
    size_t given; /* the items from `given` up to `started` are in flight */
    size_t started;
    size_t count;
    item *items;
};

/* ---- Planning ---- */

static ferry_status plan_item(item *it, const ferry_slice *slice, ferry_error *err)
{
    if (slice != NULL) {
        const size_t rank = (size_t)it->source.rank;
        const ferry_view whole = it->source;
        if ((it->axes = ferry_calloc(2 * rank, sizeof(*it->axes), err)) == NULL)
            return FERRY_E_NOMEM;
        FERRY_TRY(ferry_view_slice(&whole, slice, it->axes, it->axes + rank, &it->source, err));
    }
    const ferry_view result = {
        .dtype = it->dtype, .rank = it->source.rank, .shape = it->source.shape};
    return ferry_view_bytes(&result, &it->bytes, err);
}

static ferry_status plan_items(ferry_load_iterator *iterator, const char *const *names,
                               size_t count, const ferry_load_options *options,
                               ferry_cast_outcome *outcomes, ferry_error *err)
{
    const ferry_checkpoint *checkpoint = iterator->checkpoint;
    FERRY_TRY(
        ferry_checkpoint_plan_cast(checkpoint, names, count, options->float_dtype, outcomes, err));
    for (size_t i = 0; i < count; i++) {
        if (outcomes[i].is_applied)
            continue;
        const ferry_entry *entry =
            names != NULL ? ferry_checkpoint_find(checkpoint, names[i]) : &checkpoint->entries[i];
        const ferry_entry *decoded = ferry_checkpoint_decoded(checkpoint, entry->name);
        if (decoded != NULL && outcomes[i].dtype != entry->view.dtype)
            entry = decoded;
        item *it = &iterator->items[iterator->count++];
        *it = (item){.name = entry->name, .source = entry->view, .dtype = outcomes[i].dtype};
        const ferry_status status =
            plan_item(it, options->slices != NULL ? options->slices[i] : NULL, err);
        if (status != FERRY_OK) {
            ferry_error_blame_tensor(err, entry->name, 0);
            return status;
        }
    }
    return FERRY_OK;
}

static ferry_status plan(ferry_load_iterator *iterator, const char *const *names, size_t count,
                         const ferry_load_options *options, ferry_error *err)
{
    ferry_load_options chosen;
    ferry_copy_options copy;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_load_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_load_options, 0, 0, chosen.reserved, err));
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &copy, chosen.copy, err));
    if (chosen.batch != NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "an iterator allocates each tensor alone, so it takes no batch options: "
                          "set batch to NULL");
    iterator->copy = (ferry_copy_options){.struct_size = sizeof(copy), .stream = copy.stream};

    if ((iterator->items = ferry_calloc(count, sizeof(item), err)) == NULL)
        return FERRY_E_NOMEM;
    ferry_cast_outcome *outcomes = ferry_malloc(count, sizeof(*outcomes), err);
    if (outcomes == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = plan_items(iterator, names, count, &chosen, outcomes, err);
    ferry_free(outcomes);
    return status;
}

ferry_status ferry_load_iterator_create(const ferry_checkpoint *checkpoint, ferry_device *device,
                                        const char *const *names, size_t count,
                                        const ferry_load_options *options, uint64_t budget_bytes,
                                        ferry_load_iterator **iterator, ferry_error *err)
{
    FERRY_REQUIRE(checkpoint, err);
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(iterator, err);
    ferry_load_iterator *made = ferry_calloc(1, sizeof(*made), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->checkpoint = checkpoint;
    made->device = device;
    made->budget_bytes = budget_bytes != 0 ? budget_bytes : DEFAULT_BUDGET_BYTES;
    const ferry_status status = plan(made, names, count, options, err);
    if (status == FERRY_OK)
        *iterator = made;
    else
        ferry_load_iterator_destroy(made);
    return status;
}

/* ---- Reading ---- */

static ferry_status start_one(ferry_load_iterator *iterator, ferry_error *err)
{
    item *it = &iterator->items[iterator->started];
    FERRY_TRY(ferry_tensor_create(iterator->device, it->dtype, it->source.rank, it->source.shape,
                                  &it->tensor, err));
    const ferry_pair pair = {
        .dst = *ferry_tensor_view(it->tensor), .src = it->source, .name = it->name};
    const ferry_status status = ferry_copy_many_async(&pair, 1, &iterator->copy, &it->ticket, err);
    if (status != FERRY_OK) {
        ferry_tensor_release(it->tensor);
        return status;
    }
    iterator->bytes_in_flight += it->bytes;
    iterator->started++;
    return FERRY_OK;
}

static bool has_room_for_another(const ferry_load_iterator *iterator)
{
    const uint64_t budget = iterator->budget_bytes;
    const uint64_t room = budget - ferry_min(iterator->bytes_in_flight, budget);
    return iterator->started < iterator->count &&
           iterator->started - iterator->given < MOST_IN_FLIGHT &&
           iterator->items[iterator->started].bytes <= room;
}

static void abandon_reads(ferry_load_iterator *iterator)
{
    for (size_t i = iterator->given; i < iterator->started; i++)
        ferry_ticket_cancel(iterator->items[i].ticket);
    while (iterator->started > iterator->given) {
        const item *it = &iterator->items[--iterator->started];
        (void)!ferry_ticket_wait(it->ticket, FERRY_DONE, FERRY_FOREVER, NULL);
        ferry_ticket_release(it->ticket);
        ferry_tensor_release(it->tensor);
    }
    iterator->bytes_in_flight = 0;
}

static ferry_status await_first(ferry_load_iterator *iterator, ferry_error *err)
{
    if (iterator->started == iterator->given)
        FERRY_TRY(start_one(iterator, err));
    /* A tensor that cannot start early is tried again, and its failure reported, in its turn. */
    while (has_room_for_another(iterator) && start_one(iterator, NULL) == FERRY_OK)
        continue;
    ferry_ticket *first = iterator->items[iterator->given].ticket;
    FERRY_TRY(ferry_ticket_wait(first, FERRY_DONE, FERRY_FOREVER, err));
    return ferry_checkpoint_check_unchanged(iterator->checkpoint, err);
}

ferry_status ferry_load_iterator_next(ferry_load_iterator *iterator, const char **name,
                                      ferry_tensor **tensor, ferry_error *err)
{
    FERRY_REQUIRE(iterator, err);
    FERRY_REQUIRE(name, err);
    FERRY_REQUIRE(tensor, err);
    if (iterator->given == iterator->count)
        return FERRY_END;
    const ferry_status status = await_first(iterator, err);
    if (status != FERRY_OK) {
        abandon_reads(iterator);
        return status;
    }
    const item *it = &iterator->items[iterator->given++];
    ferry_ticket_release(it->ticket);
    iterator->bytes_in_flight -= it->bytes;
    *name = it->name;
    *tensor = it->tensor;
    return FERRY_OK;
}

void ferry_load_iterator_destroy(ferry_load_iterator *iterator)
{
    if (iterator == NULL)
        return;
    abandon_reads(iterator);
    for (size_t i = 0; i < iterator->count; i++)
        ferry_free(iterator->items[i].axes);
    ferry_free(iterator->items);
    ferry_free(iterator);
}
