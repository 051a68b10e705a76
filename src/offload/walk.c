/* Walking the operands' segments in batches, and copying between the window and the tensors. */
#include "offload/operands.h"

#include <tensorferry/scratch.h>

#include "base/alloc.h"
#include "base/pages.h"
#include "copy/copy.h"
#include "direct/copy.h"

#define HOST_WINDOW_BYTES (128 * FERRY_MIB)
/* A GPU that is being offloaded is often nearly full. */
#define GPU_WINDOW_BYTES (32 * FERRY_MIB)

typedef struct window {
    void *memory;
    uint64_t bytes;
    ferry_stream stream; /* on a GPU: the walk's, or else one made for the window */
} window;

/* ---- Copying ---- */

/*
 * The largest box of `view` that starts at element `at` in row-major order, and has at most `most`
 * elements. Its sizes go into `shape`, and `*elements` counts it.
 */
static ferry_view take_box(const ferry_view *view, int64_t at, int64_t most, int64_t *shape,
                           int64_t *elements)
{
    int axis = view->rank - 1;
    int64_t inner = 1;
    while (axis > 0 && at % (inner * view->shape[axis]) == 0 && inner * view->shape[axis] <= most)
        inner *= view->shape[axis--];
    ferry_view box = *view;
    box.rank -= axis;
    box.strides += axis;
    box.shape = memcpy(shape, view->shape + axis, (size_t)box.rank * sizeof(*shape));
    shape[0] = ferry_least(shape[0] - at / inner % shape[0], most / inner);
    *elements = shape[0] * inner;

    uint64_t skipped = 0;
    for (axis = view->rank - 1; axis >= 0; at /= view->shape[axis--])
        skipped += (uint64_t)(at % view->shape[axis] * view->strides[axis]);
    if (view->file != NULL)
        box.offset += skipped;
    else
        box.data = ferry_pointer((uintptr_t)view->data + skipped);
    return box;
}

/* Plans the copy for `bytes` of one tensor, from segment `first` of the batch on. */
static ferry_status plan_range(const ferry_segment_walk *walk, ferry_planner *planner, size_t first,
                               uint64_t bytes, ferry_error *err)
{
    const ferry_stash *stash = walk->operands->stash;
    const size_t index = walk->indexes[first];
    const ferry_entry *entry = &stash->entries[stash->owners[index]];
    const ferry_view *view = &ferry_operand_of(walk->operands, walk->gpu, index)->view;
    const ferry_dtype stored =
        ferry_dtype_bits(entry->view.dtype) < 8 ? FERRY_U8 : entry->view.dtype;
    const int64_t unit = ferry_dtype_bits(stored) / 8;
    const int64_t start = (int64_t)stash->segments[index].values / unit;
    for (int64_t done = 0, count = 0; done < (int64_t)bytes / unit; done += count) {
        int64_t shape[FERRY_MAX_RANK];
        const ferry_view box =
            take_box(view, start + done, (int64_t)bytes / unit - done, shape, &count);
        const ferry_view dense = {.data = ferry_pointer(walk->segments[first].values),
                                  .offset = (uint64_t)(done * unit),
                                  .shape = shape,
                                  .rank = box.rank,
                                  .dtype = stored};
        const bool is_restore = walk->operands->are_written;
        FERRY_TRY(ferry_planner_add(planner, is_restore ? &box : &dense, is_restore ? &dense : &box,
                                    NULL, entry->name, err));
    }
    return FERRY_OK;
}

static ferry_status run_plan(const ferry_segment_walk *walk, const window *w, ferry_plan *plan,
                             ferry_error *err)
{
    const ferry_work work = {.plan = plan};
    const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                        .stream = FERRY_STREAM_NONE};
    if (walk->gpu == NULL)
        return ferry_work_run(&work, &at_once, NULL, err);
    FERRY_TRY(ferry_direct_queue_runs(&work, walk->gpu, w->stream, err));
    return walk->operands->are_written ? FERRY_OK
                                       : walk->gpu->backend->stream_sync(walk->gpu, w->stream, err);
}

static ferry_status copy_window(const ferry_segment_walk *walk, const window *w, ferry_error *err)
{
    /* Each range of one tensor makes at most two boxes for each axis. */
    size_t most_pairs = 0;
    for (size_t i = 0; i < walk->count; i++) {
        const ferry_operand *operand =
            ferry_operand_of(walk->operands, walk->gpu, walk->indexes[i]);
        most_pairs += walk->segments[i].joins_values ? 0 : 2 * (size_t)operand->view.rank;
    }
    ferry_planner planner;
    ferry_planner_begin(&planner, most_pairs, &ferry_this_machine);
    planner.prefers_kernels = walk->gpu != NULL;
    ferry_status status = FERRY_OK;
    for (size_t next = 0; status == FERRY_OK && next < walk->count;) {
        const size_t first = next;
        uint64_t bytes = walk->segments[next++].bytes;
        while (next < walk->count && walk->segments[next].joins_values)
            bytes += walk->segments[next++].bytes;
        status = plan_range(walk, &planner, first, bytes, err);
    }
    if (status == FERRY_OK)
        status = run_plan(walk, w, &planner.plan, err);
    ferry_plan_free(&planner.plan);
    return status;
}

/* ---- Batches. `w` is NULL for the operands that need no window. ---- */

static ferry_status end_batch(ferry_segment_walk *walk, const window *w, ferry_error *err)
{
    if (w != NULL && !walk->operands->are_written)
        FERRY_TRY(copy_window(walk, w, err));
    FERRY_TRY(walk->code(walk, err));
    if (w != NULL && walk->operands->are_written)
        FERRY_TRY(copy_window(walk, w, err));
    walk->count = 0;
    return FERRY_OK;
}

static ferry_status walk_batches(ferry_segment_walk *walk, const window *w, ferry_error *err)
{
    const ferry_stash *stash = walk->operands->stash;
    uint64_t used = 0;
    for (size_t i = 0; i < stash->segment_count; i++) {
        const ferry_operand *operand = ferry_operand_of(walk->operands, walk->gpu, i);
        if (operand == NULL || (operand->address == 0) != (w != NULL))
            continue;
        ferry_segment segment = stash->segments[i];
        if (used + segment.bytes > (w != NULL ? w->bytes : walk->most_bytes)) {
            FERRY_TRY(end_batch(walk, w, err));
            used = 0;
        }
        const bool follows_last = walk->count > 0 && walk->indexes[walk->count - 1] == i - 1;
        segment.joins_packed &= follows_last;
        segment.joins_values &= follows_last;
        segment.values =
            w != NULL ? (uintptr_t)w->memory + used : operand->address + segment.values;
        used += ferry_pad(segment.bytes);
        walk->indexes[walk->count] = i;
        walk->segments[walk->count++] = segment;
    }
    return walk->count > 0 ? end_batch(walk, w, err) : FERRY_OK;
}

static ferry_status walk_through_host_window(ferry_segment_walk *walk, window *w, ferry_error *err)
{
    FERRY_TRY(ferry_pages_map(w->bytes, -1, &w->memory, err));
    const ferry_status status = walk_batches(walk, w, err);
    ferry_pages_unmap(w->memory, w->bytes);
    return status;
}

static ferry_status walk_through_gpu_window(ferry_segment_walk *walk, window *w, ferry_error *err)
{
    ferry_device *gpu = walk->gpu;
    if (walk->stream == FERRY_STREAM_NONE)
        FERRY_TRY(gpu->backend->stream_create(gpu, &w->stream, err));
    ferry_status status = ferry_scratch_alloc(gpu, w->bytes, w->stream, &w->memory, err);
    if (status == FERRY_OK)
        status = walk_batches(walk, w, err);
    if (status == FERRY_OK)
        status = ferry_scratch_free(gpu, w->memory, w->stream, err);
    if (status != FERRY_OK) {
        (void)gpu->backend->stream_sync(gpu, w->stream, NULL);
        (void)ferry_scratch_free(gpu, w->memory, w->stream, NULL);
    }
    if (walk->stream == FERRY_STREAM_NONE)
        gpu->backend->stream_destroy(gpu, w->stream);
    return status;
}

ferry_status ferry_walk_segments(ferry_segment_walk *walk, ferry_error *err)
{
    const ferry_stash *stash = walk->operands->stash;
    window w = {.stream = walk->stream};
    size_t count = 1;
    for (size_t i = 0; i < stash->segment_count; i++) {
        const ferry_operand *operand = ferry_operand_of(walk->operands, walk->gpu, i);
        count += operand != NULL;
        w.bytes +=
            operand != NULL && operand->address == 0 ? ferry_pad(stash->segments[i].bytes) : 0;
    }
    w.bytes = ferry_min(w.bytes, walk->gpu != NULL ? GPU_WINDOW_BYTES : HOST_WINDOW_BYTES);
    walk->segments = ferry_malloc(count, sizeof(*walk->segments) + sizeof(*walk->indexes), err);
    if (walk->segments == NULL)
        return FERRY_E_NOMEM;
    walk->indexes = (size_t *)(void *)(walk->segments + count);
    walk->count = 0;

    ferry_status status = FERRY_OK;
    if (w.bytes > 0)
        status = walk->gpu != NULL ? walk_through_gpu_window(walk, &w, err)
                                   : walk_through_host_window(walk, &w, err);
    if (status == FERRY_OK)
        status = walk_batches(walk, NULL, err);
    ferry_free(walk->segments);
    return status;
}
