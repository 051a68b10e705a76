#include "fuzz/invariants.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/view.h"

void breach(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

void check_refusal(ferry_status status, const ferry_error *error, const char *subject)
{
    HOLDS(error->status == status);
    HOLDS(strstr(error->message, subject) != NULL);
    for (const unsigned char *at = (const unsigned char *)error->message; *at != '\0'; at++)
        HOLDS(*at >= ' ' && *at != 0x7f && !(at[0] == 0xc2 && at[1] < 0xa0));
    json_t *as_utf8 = json_string(error->message);
    HOLDS(as_utf8 != NULL);
    json_decref(as_utf8);
}

static void check_entry(const ferry_checkpoint *checkpoint, const ferry_entry *entry)
{
    const ferry_view *view = &entry->view;
    HOLDS(ferry_checkpoint_find(checkpoint, entry->name) == entry);
    HOLDS(ferry_is_text(entry->name, strlen(entry->name)));
    HOLDS(view->rank >= 0 && view->rank <= FERRY_MAX_RANK);

    uint64_t bits = (uint64_t)ferry_dtype_bits(view->dtype);
    HOLDS(bits > 0);
    for (int axis = 0; axis < view->rank; axis++)
        HOLDS(view->shape[axis] >= 0 && !__builtin_mul_overflow(bits, view->shape[axis], &bits));
    HOLDS(bits % 8 == 0 && bits / 8 == entry->bytes);

    const uint64_t size = view->file != NULL ? view->file->size : checkpoint->in_memory.size;
    uint64_t reach = view->strides == NULL ? entry->bytes : (uint64_t)ferry_view_unit_bytes(view);
    for (int axis = 0; view->strides != NULL && axis < view->rank; axis++) {
        uint64_t step = 0;
        HOLDS(view->strides[axis] >= 0 &&
              !__builtin_mul_overflow(view->strides[axis], view->shape[axis] - 1, &step) &&
              !__builtin_add_overflow(reach, step, &reach));
    }
    HOLDS(view->offset <= size && reach <= size - view->offset);
}

void check_entries(const ferry_checkpoint *checkpoint)
{
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint); i++)
        check_entry(checkpoint, ferry_checkpoint_entry(checkpoint, i));
}

void check_alike(const ferry_checkpoint *a, const ferry_checkpoint *b)
{
    HOLDS(ferry_checkpoint_count(a) == ferry_checkpoint_count(b));
    for (size_t i = 0; i < ferry_checkpoint_count(a); i++) {
        const ferry_entry *one = ferry_checkpoint_entry(a, i);
        const ferry_entry *other = ferry_checkpoint_find(b, one->name);
        HOLDS(other != NULL);
        HOLDS(one->view.dtype == other->view.dtype && one->view.rank == other->view.rank);
        for (int axis = 0; axis < one->view.rank; axis++)
            HOLDS(one->view.shape[axis] == other->view.shape[axis]);
    }
    HOLDS(json_object_size(a->metadata) + json_object_size(b->metadata) == 0 ||
          json_equal(a->metadata, b->metadata));
}
