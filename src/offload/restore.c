/*
 * Unpacking a stash. If the destinations are all on one GPU, the restore is direct work on the
 * caller's stream. Otherwise it is a host task that takes one device after another.
 */
#include "base/alloc.h"
#include "base/options.h"
#include "memory/tensor.h"
#include "offload/operands.h"
#include "offload/segments.h"

typedef struct restore_task {
    ferry_thread_task task; /* first, so that a pointer to it is one to this */
    ferry_operands destinations;
    ferry_restore_options options;
} restore_task;

/* The GPU that holds all the destinations, or NULL if no one GPU does. */
static ferry_device *only_gpu(const restore_task *r)
{
    uint64_t gpus = r->destinations.gpus;
    ferry_device *gpu =
        gpus != 0 && !r->destinations.are_any_on_host ? ferry_take_gpu(&gpus) : NULL;
    return gpus == 0 ? gpu : NULL;
}

/* ---- Checking ---- */

static ferry_status read_request(const ferry_stash *s, size_t count,
                                 const ferry_restore_options *given, ferry_restore_options *options,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_restore_options, options, given, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_restore_options, options->flags, FERRY_RESTORE_CAST,
                                options->reserved, err));
    if ((options->workspace == NULL) != (options->workspace_bytes == 0))
        return ferry_fail(err, FERRY_E_INVALID, "%s is set but %s is not: set both, or neither",
                          options->workspace != NULL ? "workspace" : "workspace_bytes",
                          options->workspace != NULL ? "workspace_bytes" : "workspace");
    if (!s->has_ended)
        return ferry_fail(err, FERRY_E_BUSY,
                          "the stash is still being filled: wait for its offload's ticket first");
    FERRY_TRY(ferry_error_forward(err, &s->outcome));
    if (options->first > s->count || count > s->count - options->first)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "cannot restore %zu tensors from index %zu on, since the stash has only %zu", count,
            options->first, s->count);
    return FERRY_OK;
}

static ferry_status add_workspace(const restore_task *r, ferry_planner *planner, ferry_error *err)
{
    if (r->options.workspace == NULL ||
        (r->destinations.gpus == 0 && !r->destinations.are_any_on_host))
        return FERRY_OK;
    const int64_t bytes = (int64_t)ferry_min(r->options.workspace_bytes, INT64_MAX);
    const ferry_view view = {.data = r->options.workspace, .shape = &bytes, .rank = 1};
    FERRY_TRY(ferry_planner_add_view(planner, &view, true, "the workspace", err));
    if (only_gpu(r) == NULL || planner->dst.space.gpu != only_gpu(r) ||
        (uintptr_t)view.data % 16 != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the workspace must be aligned to 16 bytes, and on the GPU that has all "
                          "the destinations");
    return FERRY_OK;
}

static ferry_status prepare(restore_task *r, ferry_stash *stash, const ferry_view *destinations,
                            size_t count, ferry_planner *planner, ferry_error *err)
{
    FERRY_TRY(
        ferry_operands_init(&r->destinations, stash, r->options.first, count, true, planner, err));
    r->destinations.may_cast = (r->options.flags & FERRY_RESTORE_CAST) != 0;
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(ferry_operands_add(&r->destinations, planner, &destinations[i], err));
    if (r->destinations.gpus != 0 && !stash->pin_for->info.is_gpu)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the stash is not pinned, so no GPU can read it: offload with pin_for set to a GPU");
    FERRY_TRY(add_workspace(r, planner, err));
    return ferry_planner_end(planner, err);
}

/* ---- To one GPU: all the batches are one piece of direct work ---- */

typedef struct gpu_restore {
    ferry_segment_pipeline segments; /* first, so that a pointer to its pipeline is one to this */
    const ferry_operands *destinations;
} gpu_restore;

static ferry_status queue_batch(ferry_segment_walk *walk, ferry_error *err)
{
    ferry_segment_pipeline *p = walk->context;
    p->segments = walk->segments;
    p->count = walk->count;
    return ferry_segments_queue(&p->pipeline, err);
}

static ferry_status queue_batches(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    ferry_segment_walk walk = {.operands = ((gpu_restore *)pipeline)->destinations,
                               .gpu = pipeline->call.gpu,
                               .stream = pipeline->call.stream,
                               .most_bytes = UINT64_MAX,
                               .code = queue_batch,
                               .context = pipeline};
    return ferry_walk_segments(&walk, err);
}

static void release_stash(void *stash)
{
    ferry_stash_release(stash);
}

static ferry_status restore_to_gpu(const restore_task *r, ferry_device *gpu, ferry_stream stream,
                                   ferry_ticket **ticket, ferry_error *err)
{
    ferry_stash *stash = r->destinations.stash;
    gpu_restore g = {.segments = {.pipeline = {.call.gpu = gpu,
                                               .callers_stream = stream,
                                               .memory = r->options.workspace,
                                               .queue = queue_batches,
                                               .release = release_stash},
                                  .step = FERRY_UNPACK},
                     .destinations = &r->destinations};
    for (size_t i = 0; i < stash->segment_count; i++) {
        if (ferry_operand_of(&r->destinations, gpu, i) != NULL)
            ferry_segments_expect(&g.segments, &stash->segments[i]);
    }
    FERRY_TRY(ferry_segments_size_slots(&g.segments, r->options.workspace_bytes, err));
    g.segments.pipeline.context = ferry_stash_retain(stash);
    return ferry_pipeline_run(&g.segments.pipeline, ticket, err);
}

/* ---- To the host, or to several devices ---- */

static ferry_status unpack_on_host(ferry_segment_walk *walk, ferry_error *err)
{
    FERRY_TRY(ferry_job_check(walk->context, err));
    return ferry_segments_code(NULL, FERRY_UNPACK, walk->segments, walk->count, err);
}

static ferry_status work(ferry_thread_task *task, ferry_error *err)
{
    restore_task *r = (restore_task *)task;
    for (uint64_t gpus = r->destinations.gpus; gpus != 0;) {
        FERRY_TRY(ferry_job_check(task->job, err));
        FERRY_TRY(restore_to_gpu(r, ferry_take_gpu(&gpus), FERRY_STREAM_NONE, NULL, err));
    }
    ferry_segment_walk walk = {.operands = &r->destinations,
                               .most_bytes = FERRY_BATCH_BYTES,
                               .code = unpack_on_host,
                               .context = task->job};
    return ferry_walk_segments(&walk, err);
}

static void end(ferry_thread_task *task, const ferry_error *outcome)
{
    (void)outcome;
    ferry_operands_free(&((restore_task *)task)->destinations);
    ferry_free(task);
}

/* ---- The calls ---- */

static ferry_status restore(ferry_stash *stash, const ferry_view *destinations, size_t count,
                            const ferry_restore_options *options, ferry_ticket **ticket,
                            ferry_error *err)
{
    ferry_restore_options chosen;
    FERRY_REQUIRE(stash, err);
    if (count > 0)
        FERRY_REQUIRE(destinations, err);
    FERRY_TRY(read_request(stash, count, options, &chosen, err));
    restore_task *r = ferry_malloc(1, sizeof(*r), err);
    if (r == NULL)
        return FERRY_E_NOMEM;
    *r = (restore_task){.task = {.work = work, .end = end}, .options = chosen};
    ferry_planner planner;
    ferry_status status = prepare(r, stash, destinations, count, &planner, err);
    ferry_plan_free(&planner.plan);

    if (status == FERRY_OK && only_gpu(r) == NULL)
        return ferry_thread_task_run(&r->task, chosen.stream, ferry_operands_gpus(&r->destinations),
                                     ticket, err);
    if (status == FERRY_OK)
        status = restore_to_gpu(r, only_gpu(r), chosen.stream, ticket, err);
    end(&r->task, NULL);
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
