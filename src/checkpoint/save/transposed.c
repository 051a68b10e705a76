#include "checkpoint/save/transposed.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

enum {
    /* A copy between files has a buffer of at least this size, within which order is no matter. */
    SMALL_BYTES = 64 << 10
};

typedef struct writer {
    const ferry_copy_options *callers;
    ferry_copy_options options; /* the same, but with report() */
    uint64_t done;
    uint64_t total;
    bool is_filling; /* which is no progress yet, but can be cancelled */
} writer;

static bool report(void *context, uint64_t done, uint64_t total)
{
    (void)total;
    const writer *w = context;
    return w->callers->progress(w->callers->progress_context, w->done + (w->is_filling ? 0 : done),
                                w->total);
}

static uint64_t bytes_of(const ferry_view *view)
{
    uint64_t bytes = 0;
    return ferry_view_bytes(view, &bytes, NULL) == FERRY_OK ? bytes : 0;
}

static bool is_transposed(const ferry_pair *pair)
{
    const ferry_view *src = &pair->src;
    if (src->file == NULL || src->strides == NULL || pair->scaling != NULL ||
        ferry_dtype_bits(src->dtype) < 8 || bytes_of(src) <= SMALL_BYTES)
        return false;
    int64_t bytes = ferry_dtype_bits(src->dtype) / 8;
    int64_t widest = 0; /* of the strides of the inner axes */
    for (int axis = src->rank - 1; axis >= 0; axis--) {
        const int64_t stride = src->shape[axis] > 1 ? llabs(src->strides[axis]) : 0;
        bytes *= src->shape[axis];
        if (stride > 0 && stride < widest && bytes > SMALL_BYTES)
            return true;
        widest = stride > widest ? stride : widest;
    }
    return false;
}

/* `pair` is the part of a tensor that is still to be cut, from `axis` inwards. */
// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static ferry_status write_parts(writer *w, const ferry_pair *pair, int axis, void *window,
                                uint64_t window_bytes, ferry_error *err)
{
    const uint64_t bytes = bytes_of(&pair->dst);
    if (bytes <= window_bytes) {
        ferry_pair fill = *pair;
        fill.dst.file = NULL;
        fill.dst.offset = 0;
        fill.dst.data = window;
        const ferry_pair empty = {.dst = pair->dst, .src = fill.dst, .name = pair->name};
        w->is_filling = true;
        FERRY_TRY(ferry_copy_many(&fill, 1, &w->options, err));
        w->is_filling = false;
        FERRY_TRY(ferry_copy_many(&empty, 1, &w->options, err));
        w->done += bytes;
        return FERRY_OK;
    }
    const int64_t size = pair->src.shape[axis];
    const uint64_t row_bytes = bytes / (uint64_t)size;
    const int64_t step = (int64_t)ferry_max(window_bytes / row_bytes, 1);
    int64_t shape[FERRY_MAX_RANK];
    memcpy(shape, pair->src.shape, (size_t)pair->src.rank * sizeof(*shape));
    for (int64_t start = 0; start < size; start += step) {
        ferry_pair part = *pair;
        shape[axis] = ferry_least(step, size - start);
        part.src.shape = part.dst.shape = shape;
        part.src.offset += (uint64_t)(start * pair->src.strides[axis]);
        part.dst.offset += (uint64_t)start * row_bytes;
        FERRY_TRY(write_parts(w, &part, axis + 1, window, window_bytes, err));
    }
    return FERRY_OK;
}

static ferry_status write_apart(const ferry_pair *pairs, size_t count, ferry_pair *others,
                                void *window, uint64_t window_bytes,
                                const ferry_copy_options *options, ferry_error *err)
{
    writer w = {.callers = options, .options = {.struct_size = sizeof(w.options)}};
    if (options != NULL)
        w.options = *options;
    w.options.progress = w.options.progress != NULL ? report : NULL;
    w.options.progress_context = &w;
    size_t other_count = 0;
    uint64_t other_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        w.total += bytes_of(&pairs[i].dst);
        if (!is_transposed(&pairs[i])) {
            others[other_count++] = pairs[i];
            other_bytes += bytes_of(&pairs[i].dst);
        }
    }
    FERRY_TRY(ferry_copy_many(others, other_count, &w.options, err));
    w.done = other_bytes;
    for (size_t i = 0; i < count; i++) {
        if (is_transposed(&pairs[i]))
            FERRY_TRY(write_parts(&w, &pairs[i], 0, window, window_bytes, err));
    }
    return FERRY_OK;
}

ferry_status ferry_write_pairs(const ferry_pair *pairs, size_t count, uint64_t window_bytes,
                               const ferry_copy_options *options, ferry_error *err)
{
    uint64_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = is_transposed(&pairs[i]) ? ferry_max(largest, bytes_of(&pairs[i].dst)) : largest;
    if (largest == 0)
        return ferry_copy_many(pairs, count, options, err);

    window_bytes = ferry_min(window_bytes, largest);
    void *window = ferry_malloc(1, window_bytes, err);
    ferry_pair *others = ferry_malloc(count, sizeof(*others), err);
    const ferry_status status =
        window != NULL && others != NULL
            ? write_apart(pairs, count, others, window, window_bytes, options, err)
            : FERRY_E_NOMEM;
    ferry_free(others);
    ferry_free(window);
    return status;
}
