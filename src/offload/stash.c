#include "offload/stash.h"

#include <tensorferry/pinned.h>

#include "base/alloc.h"
#include "base/numbers.h"

static ferry_status copy_entry(ferry_entry *copy, const ferry_entry *entry, ferry_dtype dtype,
                               ferry_error *err)
{
    const ferry_view *view = &entry->view;
    FERRY_TRY(ferry_view_bytes(view, &copy->bytes, err));
    int64_t *shape = NULL;
    if (view->rank > 0 && (shape = ferry_malloc((size_t)view->rank, sizeof(*shape), err)) == NULL)
        return FERRY_E_NOMEM;
    for (int axis = 0; axis < view->rank; axis++)
        shape[axis] = view->shape[axis];
    copy->view = (ferry_view){.shape = shape, .rank = view->rank, .dtype = dtype};
    if (dtype != view->dtype)
        FERRY_TRY(ferry_view_bytes(&copy->view, &copy->bytes, err));
    if (entry->name != NULL && (copy->name = ferry_format(err, "%s", entry->name)) == NULL)
        return FERRY_E_NOMEM;
    return FERRY_OK;
}

ferry_status ferry_stash_create(const ferry_entry *tensors, const ferry_dtype *dtypes, size_t count,
                                ferry_stash **stash, ferry_error *err)
{
    ferry_stash *s = *stash = ferry_calloc(1, sizeof(*s), err);
    if (s == NULL)
        return FERRY_E_NOMEM;
    atomic_init(&s->references, 1);
    if ((s->entries = ferry_calloc(count + 1, sizeof(*s->entries), err)) == NULL)
        return FERRY_E_NOMEM;
    s->count = count;
    size_t segments = 1;
    for (size_t i = 0; i < count; i++) {
        const ferry_status status = copy_entry(
            &s->entries[i], &tensors[i], dtypes != NULL ? dtypes[i] : tensors[i].view.dtype, err);
        if (status != FERRY_OK) {
            ferry_error_blame_tensor(err, tensors[i].name, i);
            return status;
        }
        segments += (size_t)ferry_divide_up((int64_t)s->entries[i].bytes, FERRY_SEGMENT_BYTES);
        segments = ferry_min(segments, SIZE_MAX / 2);
    }
    s->segments = ferry_malloc(segments, sizeof(*s->segments), err);
    s->owners = ferry_malloc(segments, sizeof(*s->owners), err);
    return s->segments != NULL && s->owners != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

void ferry_stash_release(ferry_stash *stash)
{
    if (stash == NULL || atomic_fetch_sub(&stash->references, 1) != 1)
        return;
    for (size_t i = 0; i < stash->part_count; i++)
        ferry_pinned_free(stash->parts[i], NULL);
    for (size_t i = 0; i < stash->count; i++) {
        ferry_free((void *)stash->entries[i].view.shape);
        ferry_free((void *)stash->entries[i].name);
    }
    ferry_free(stash->parts);
    ferry_free(stash->owners);
    ferry_free(stash->segments);
    ferry_free(stash->entries);
    ferry_free(stash);
}

size_t ferry_stash_count(const ferry_stash *stash)
{
    return stash != NULL ? stash->count : 0;
}

const ferry_entry *ferry_stash_entry(const ferry_stash *stash, size_t index)
{
    return index < ferry_stash_count(stash) ? &stash->entries[index] : NULL;
}

uint64_t ferry_stash_bytes(const ferry_stash *stash)
{
    return stash != NULL && stash->has_ended && stash->outcome.status == FERRY_OK ? stash->bytes
                                                                                  : 0;
}
