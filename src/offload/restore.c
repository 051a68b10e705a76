/* Unpacking a stash into its destinations. */
#include "base/alloc.h"
#include "base/options.h"
#include "engine/host_task.h"
#include "engine/user_streams.h"
#include "memory/tensor.h"
#include "offload/segments.h"
#include "offload/stash.h"
#include "quantize/dense.h"

typedef struct restoring {
    ferry_thread_task task;
    ferry_stash *stash;
    size_t first;
    size_t count;
    uint64_t gpus; /* that have any destinations */
    uint64_t pinning_gpus;
    bool has_host_destinations;
    ferry_use *uses;         /* of each destination, and then of the workspace */
    ferry_device **devices;  /* the GPU of each, or NULL */
    ferry_segment *segments; /* those of one device at a time */
} restoring;

static void discard(restoring *r)
{
    ferry_stash_release(r->stash);
    ferry_free(r->uses);
    ferry_free(r->devices);
    ferry_free(r->segments);
    ferry_free(r);
}

/* ---- Checking ---- */

static ferry_status read_request(const ferry_stash *s, size_t count,
                                 const ferry_restore_options *given, ferry_restore_options *options,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_restore_options, options, given, err));
    if (!s->has_ended)
        return ferry_fail(err, FERRY_E_BUSY, "the stash is still being filled");
    FERRY_TRY(ferry_error_forward(err, &s->outcome));
    if (options->first > s->count || count > s->count - options->first)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the stash has %zu tensors, so not %zu from number %zu on", s->count,
                          count, options->first);
    return FERRY_OK;
}

static void blame(const restoring *r, size_t index, ferry_error *err)
{
    ferry_error_blame_tensor(err, r->stash->entries[r->first + index].name, r->first + index);
}

static ferry_status locate(restoring *r, size_t index, const ferry_view *view, ferry_error *err)
{
    const ferry_entry *entry = &r->stash->entries[r->first + index];
    if (view->dtype != entry->view.dtype || !ferry_views_have_same_shape(view, &entry->view)) {
        ferry_view_blame(&entry->view, "was offloaded, and its destination differs", err);
        return FERRY_E_INVALID;
    }
    if (entry->bytes == 0)
        return FERRY_OK;
    ferry_region region;
    FERRY_TRY(ferry_dense_locate(view, &r->uses[index].extent, &region, err));
    r->uses[index].is_written = true;
    r->devices[index] = ferry_region_gpu(&region);
    r->has_host_destinations |= r->devices[index] == NULL;
    if (region.place != FERRY_PLACE_PAGEABLE)
        *(r->devices[index] != NULL ? &r->gpus : &r->pinning_gpus) |= UINT64_C(1) << region.gpu;
    return FERRY_OK;
}

/* NULL unless all the destinations are on one. */
static ferry_device *only_gpu(const restoring *r)
{
    uint64_t gpus = r->gpus;
    ferry_device *gpu = gpus != 0 && !r->has_host_destinations ? ferry_take_gpu(&gpus) : NULL;
    return gpus == 0 ? gpu : NULL;
}

static ferry_status locate_workspace(restoring *r, const ferry_restore_options *o, ferry_error *err)
{
    if ((o->workspace == NULL) != (o->workspace_bytes == 0))
        return ferry_fail(err, FERRY_E_INVALID, "workspace and workspace_bytes need each other");
    if (o->workspace == NULL || (r->gpus == 0 && !r->has_host_destinations))
        return FERRY_OK;
    const int64_t bytes = (int64_t)ferry_clamp(o->workspace_bytes, 1, INT64_MAX);
    ferry_use *use = &r->uses[r->count];
    ferry_region region;
    use->is_written = true;
    const ferry_status status = ferry_dense_locate(
        &(ferry_view){o->workspace, .shape = &bytes, .rank = 1}, &use->extent, &region, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "the workspace");
    else if (only_gpu(r) == NULL || ferry_region_gpu(&region) != only_gpu(r) ||
             use->extent.begin % 16 != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the workspace must be aligned, and on the GPU of all the destinations");
    return status;
}

static ferry_status prepare(restoring *r, const ferry_view *destinations,
                            const ferry_restore_options *options, ferry_error *err)
{
    const ferry_stash *s = r->stash;
    r->uses = ferry_calloc(r->count + 1, sizeof(*r->uses), err);
    r->devices = ferry_calloc(r->count + 1, sizeof(ferry_device *), err);
    r->segments = ferry_malloc(s->segment_count + 1, sizeof(*r->segments), err);
    if (r->uses == NULL || r->devices == NULL || r->segments == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < r->count; i++) {
        const ferry_status status = locate(r, i, &destinations[i], err);
        if (status != FERRY_OK) {
            blame(r, i, err);
            return status;
        }
    }
    if (r->gpus != 0 && !s->pin_for->info.is_gpu)
        return ferry_fail(err, FERRY_E_INVALID, "the stash is not pinned, so no GPU can read it");
    FERRY_TRY(locate_workspace(r, options, err));
    size_t clash[2];
    FERRY_TRY(ferry_find_clash(r->uses, r->count + 1, clash, err));
    if (clash[0] == clash[1])
        return FERRY_OK;
    ferry_error_set(err, FERRY_E_INVALID, "its destination overlaps %s",
                    ferry_max(clash[0], clash[1]) < r->count ? "another" : "the workspace");
    blame(r, ferry_min(clash[0], clash[1]), err);
    return FERRY_E_INVALID;
}

/* ---- Unpacking ---- */

/* Lists the segments for a GPU, or with NULL for the host, and counts them. */
static size_t list_segments(const restoring *r, const ferry_device *gpu)
{
    const ferry_stash *s = r->stash;
    size_t count = 0;
    bool follows_last = false;
    for (size_t i = 0; i < s->segment_count; i++) {
        const size_t index = s->owners[i] - r->first; /* huge for an earlier tensor */
        const bool is_wanted = index < r->count && r->devices[index] == gpu;
        if (is_wanted) {
            ferry_segment *segment = &r->segments[count++];
            *segment = s->segments[i];
            segment->values += r->uses[index].extent.begin;
            segment->joins_packed &= follows_last;
        }
        follows_last = is_wanted;
    }
    return count;
}

static ferry_status work(ferry_thread_task *task, ferry_error *err)
{
    const restoring *r = (restoring *)task;
    for (uint64_t gpus = r->gpus; gpus != 0;) {
        ferry_device *gpu = ferry_take_gpu(&gpus);
        FERRY_TRY(ferry_segments_code(gpu, FERRY_UNPACK, r->segments, list_segments(r, gpu), err));
    }
    return ferry_segments_code(NULL, FERRY_UNPACK, r->segments, list_segments(r, NULL), err);
}

static void end(ferry_thread_task *task, const ferry_error *outcome)
{
    (void)outcome;
    discard((restoring *)task);
}

static void release_stash(void *stash)
{
    ferry_stash_release(stash);
}

static ferry_status convey(const restoring *r, const ferry_restore_options *options,
                           ferry_ticket **ticket, ferry_error *err)
{
    const ferry_codec_pipeline pipeline = {.gpu = only_gpu(r),
                                           .callers_stream = options->stream,
                                           .memory = options->workspace,
                                           .slot_bytes = options->workspace_bytes,
                                           .release = release_stash,
                                           .context = ferry_stash_retain(r->stash)};
    return ferry_segments_queue(&pipeline, FERRY_UNPACK, r->segments,
                                list_segments(r, pipeline.gpu), ticket, err);
}

static ferry_status restore(ferry_stash *stash, const ferry_view *destinations, size_t count,
                            const ferry_restore_options *options, ferry_ticket **ticket,
                            ferry_error *err)
{
    ferry_restore_options chosen;
    FERRY_REQUIRE(stash, err);
    if (count > 0)
        FERRY_REQUIRE(destinations, err);
    FERRY_TRY(read_request(stash, count, options, &chosen, err));
    restoring *r = ferry_calloc(1, sizeof(*r), err);
    if (r == NULL)
        return FERRY_E_NOMEM;
    r->task.work = work;
    r->task.end = end;
    r->stash = ferry_stash_retain(stash);
    r->first = chosen.first;
    r->count = count;
    ferry_status status = prepare(r, destinations, &chosen, err);
    if (status == FERRY_OK && only_gpu(r) == NULL)
        return ferry_thread_task_run(&r->task, chosen.stream,
                                     r->gpus != 0 ? r->gpus : r->pinning_gpus, ticket, err);
    if (status == FERRY_OK)
        status = convey(r, &chosen, ticket, err);
    discard(r);
    return status;
}

ferry_status ferry_restore(ferry_stash *stash, const ferry_view *destinations, size_t count,
                           const ferry_restore_options *options, ferry_error *err)
{
    return restore(stash, destinations, count, options, NULL, err);
}

ferry_status ferry_restore_async(ferry_stash *stash, const ferry_view *destinations, size_t count,
                                 const ferry_restore_options *options, ferry_ticket **ticket,
                                 ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    return restore(stash, destinations, count, options, ticket, err);
}

/* ---- New tensors ---- */

static ferry_status create_tensors(const ferry_entry *entries, size_t count, ferry_device *device,
                                   ferry_tensor **tensors, ferry_view *views, ferry_error *err)
{
    uint64_t bytes = FERRY_DEVICE_ALIGNMENT;
    for (size_t i = 0; i < count; i++) {
        FERRY_TRY(ferry_lone_placeholder_create(device, &entries[i].view, &tensors[i], err));
        bytes += ferry_align_up(entries[i].bytes, FERRY_DEVICE_ALIGNMENT);
    }
    ferry_block *block = NULL;
    FERRY_TRY(ferry_block_create(device, NULL, bytes, FERRY_DEVICE_ALIGNMENT, &block, err));
    for (size_t i = 0, offset = 0; i < count; i++) {
        const bool is_empty = entries[i].bytes == 0;
        ferry_block_retain(block, !is_empty);
        ferry_placeholder_bind(tensors[i], is_empty ? NULL : block, offset);
        offset += ferry_align_up(entries[i].bytes, FERRY_DEVICE_ALIGNMENT);
        views[i] = tensors[i]->view;
    }
    ferry_block_release(block);
    return FERRY_OK;
}

ferry_status ferry_restore_new(ferry_stash *stash, ferry_device *device, size_t count,
                               const ferry_restore_options *options, ferry_tensor **tensors,
                               ferry_error *err)
{
    FERRY_REQUIRE(stash, err);
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(tensors, err);
    ferry_restore_options chosen;
    FERRY_TRY(read_request(stash, count, options, &chosen, err));
    ferry_tensor **made = ferry_calloc(count + 1, sizeof(ferry_tensor *), err);
    ferry_view *views = ferry_calloc(count + 1, sizeof(*views), err);
    ferry_status status =
        made != NULL && views != NULL
            ? create_tensors(stash->entries + chosen.first, count, device, made, views, err)
            : FERRY_E_NOMEM;
    if (status == FERRY_OK)
        status = ferry_restore(stash, views, count, options, err);
    for (size_t i = 0; made != NULL && i < count; i++) {
        if (status == FERRY_OK)
            tensors[i] = made[i];
        else
            ferry_tensor_release(made[i]);
    }
    ferry_free(views);
    ferry_free(made);
    return status;
}
