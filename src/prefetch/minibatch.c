#include "prefetch/minibatch.h"

#include <string.h>

#include "base/alloc.h"
#include "plan/planner.h"
#include "tensor/form.h"
#include "tensor/view.h"

ferry_status ferry_minibatch_init(ferry_minibatch *minibatch, ferry_device *device,
                                  uint64_t most_bytes, const atomic_bool *is_stopped,
                                  ferry_error *err)
{
    minibatch->device = device;
    minibatch->most_bytes = most_bytes;
    minibatch->is_stopped = is_stopped;
    minibatch->host_memory.pin_for = device->info.is_gpu ? device : NULL;
    minibatch->host_memory.wanted_bytes = most_bytes;
    FERRY_TRY(ferry_job_reserve(&minibatch->upload, err));
    if (most_bytes == 0 || !device->info.is_gpu)
        return FERRY_OK;
    return ferry_block_create(device, NULL, most_bytes, FERRY_DEVICE_ALIGNMENT, &minibatch->block,
                              err);
}

static void drop_tensors(ferry_minibatch *minibatch)
{
    for (size_t i = 0; i < minibatch->count; i++)
        ferry_file_close(minibatch->tensors[i].src.file);
    minibatch->count = 0;
}

static void await_use(ferry_device *gpu, ferry_event *use)
{
    if (*use != NULL && !ferry_device_is_lost(gpu)) {
        if (FERRY_WAITS(minibatch_for_last_use))
            gpu->backend->event_sync(gpu, *use);
        gpu->backend->event_destroy(gpu, *use);
    }
    *use = NULL;
}

static ferry_status reclaim_upload(ferry_minibatch *minibatch, ferry_lane *lane, ferry_error *err)
{
    ferry_job *upload = minibatch->upload;
    FERRY_TRY(ferry_ticket_wait(upload, FERRY_DONE, FERRY_FOREVER, err));
    await_use(minibatch->device, &minibatch->use_before_upload);
    ferry_lane_forget(lane, upload);
    ferry_job_reclaim(upload, &minibatch->plan);
    minibatch->is_uploading = false;
    return FERRY_OK;
}

ferry_status ferry_minibatch_clear(ferry_minibatch *minibatch, ferry_lane *lane, ferry_error *err)
{
    if (minibatch->is_uploading)
        FERRY_TRY(FERRY_WAITS(producer_for_upload) ? reclaim_upload(minibatch, lane, err)
                                                   : ferry_job_reserve(&minibatch->upload, err));
    drop_tensors(minibatch);
    ferry_arena_reset(&minibatch->descriptions);
    ferry_arena_reset(&minibatch->host_memory);
    minibatch->bytes = minibatch->padded_bytes = minibatch->room_needed = 0;
    minibatch->reads_callers_memory = false;
    return FERRY_OK;
}

void ferry_minibatch_free(ferry_minibatch *minibatch)
{
    await_use(minibatch->device, &minibatch->use_before_upload);
    await_use(minibatch->device, &minibatch->last_use);
    drop_tensors(minibatch);
    ferry_ticket_release(minibatch->upload);
    ferry_plan_free(&minibatch->plan);
    ferry_block_release(minibatch->block);
    ferry_arena_free(&minibatch->host_memory);
    ferry_arena_free(&minibatch->descriptions);
    ferry_free(minibatch->tensors);
}

uint64_t ferry_minibatch_device_bytes(const ferry_minibatch *minibatch)
{
    return minibatch->block != NULL ? minibatch->block->allocation.bytes : 0;
}

/* ---- Filling ---- */

/* Copies the data to `*next`, and advances that. Returns the copy, or NULL if there is no data. */
static const void *append(char **next, const void *data, size_t bytes)
{
    if (data == NULL || bytes == 0)
        return NULL;
    *next += bytes;
    return memcpy(*next - bytes, data, bytes);
}

static ferry_status check_room(const ferry_minibatch *minibatch, uint64_t padded, ferry_error *err)
{
    const uint64_t limit = minibatch->most_bytes != 0 ? minibatch->most_bytes : INT64_MAX;
    if (padded <= limit - minibatch->padded_bytes)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "it would bring the minibatch to %" PRIu64 " bytes, and the most is %" PRIu64
                      ": raise max_minibatch_bytes",
                      minibatch->padded_bytes + padded, limit);
}

/* If `data` is given, the source is new host memory, and `src` gives only its dtype and shape. */
static ferry_status add(ferry_minibatch *minibatch, const char *name, const ferry_view *src,
                        const ferry_form *form, void **data, ferry_error *err)
{
    if (!ferry_minibatch_is_wanted(minibatch))
        return ferry_fail(err, FERRY_E_CANCELLED, "the prefetcher was stopped");
    ferry_conversion_spec spec;
    FERRY_TRY(ferry_conversion_spec_read(&spec, src, form, err));
    const uint64_t bytes = spec.bytes;
    uint64_t host_bytes = 0;
    if (data != NULL)
        FERRY_TRY(ferry_view_bytes(src, &host_bytes, err));
    const uint64_t padded = ferry_align_up(ferry_max(bytes, host_bytes), FERRY_DEVICE_ALIGNMENT);
    FERRY_TRY(check_room(minibatch, padded, err));
    FERRY_TRY(FERRY_RESERVE(minibatch->tensors, minibatch->capacity, minibatch->count + 1, err));

    const size_t axes_bytes = (size_t)src->rank * sizeof(int64_t);
    const size_t name_bytes = name != NULL ? strlen(name) + 1 : 0;
    const size_t spec_bytes = ferry_conversion_spec_size(&spec);
    void *description = NULL; /* the spec, shape, strides and name; never 0 bytes */
    FERRY_TRY(ferry_arena_take(&minibatch->descriptions,
                               spec_bytes + 2 * axes_bytes + name_bytes + 1, sizeof(int64_t),
                               &description, err));
    ferry_conversion_spec_keep(&spec, description);
    char *next = (char *)description + spec_bytes;
    ferry_view kept = *src;
    kept.shape = append(&next, src->shape, axes_bytes);
    kept.strides = append(&next, src->strides, axes_bytes);
    kept.layout = spec.src_layout;
    const bool converts = spec.dtype != src->dtype || spec.layout != NULL || spec.scaling != NULL;
    ferry_minibatch_tensor tensor = {
        .name = append(&next, name, name_bytes),
        .src = kept,
        .view = {.shape = kept.shape,
                 .rank = src->rank,
                 .dtype = spec.dtype,
                 .layout = spec.layout},
        .scaling = spec.scaling,
        .offset = minibatch->room_needed,
        /* The CPU device's consumer gets the very memory that the producer wrote. */
        .needs_room = bytes > 0 && (data == NULL || converts || minibatch->device->info.is_gpu),
    };
    if (data != NULL && bytes > 0) {
        FERRY_TRY(ferry_arena_take(&minibatch->host_memory,
                                   ferry_align_up(host_bytes, FERRY_DEVICE_ALIGNMENT),
                                   FERRY_DEVICE_ALIGNMENT, &tensor.src.data, err));
        tensor.view.data = tensor.src.data;
    }
    if (data != NULL)
        *data = tensor.src.data;

    ferry_file_retain(tensor.src.file);
    minibatch->tensors[minibatch->count++] = tensor;
    minibatch->bytes += bytes;
    minibatch->padded_bytes += padded;
    minibatch->room_needed += tensor.needs_room ? ferry_align_up(bytes, FERRY_DEVICE_ALIGNMENT) : 0;
    minibatch->reads_callers_memory |= data == NULL;
    return FERRY_OK;
}

static ferry_status add_or_blame(ferry_minibatch *minibatch, const char *name,
                                 const ferry_view *src, const ferry_form *form, void **data,
                                 ferry_error *err)
{
    const ferry_status status = add(minibatch, name, src, form, data, err);
    if (status != FERRY_OK)
        ferry_error_blame_tensor(err, name, minibatch->count);
    return status;
}

ferry_status ferry_minibatch_alloc(ferry_minibatch *minibatch, const char *name, ferry_dtype dtype,
                                   int rank, const int64_t *shape, const ferry_form *form,
                                   void **data, ferry_error *err)
{
    FERRY_REQUIRE(minibatch, err);
    FERRY_REQUIRE(data, err);
    const ferry_view like = ferry_view_of_shape(dtype, rank, shape);
    return add_or_blame(minibatch, name, &like, form, data, err);
}

ferry_status ferry_minibatch_add(ferry_minibatch *minibatch, const char *name,
                                 const ferry_view *src, const ferry_form *form, ferry_error *err)
{
    FERRY_REQUIRE(minibatch, err);
    FERRY_REQUIRE(src, err);
    return add_or_blame(minibatch, name, src, form, NULL, err);
}

bool ferry_minibatch_is_wanted(const ferry_minibatch *minibatch)
{
    return minibatch != NULL && !*minibatch->is_stopped;
}

/* ---- Uploading ---- */

static ferry_status make_room(ferry_minibatch *minibatch, ferry_error *err)
{
    const uint64_t held = ferry_minibatch_device_bytes(minibatch);
    if (minibatch->room_needed <= held)
        return FERRY_OK;
    await_use(minibatch->device, &minibatch->last_use);
    ferry_block_release(minibatch->block);
    minibatch->block = NULL;
    const uint64_t bytes = minibatch->most_bytes != 0
                               ? minibatch->most_bytes
                               : ferry_grown_size(held, minibatch->room_needed);
    return ferry_block_create(minibatch->device, NULL, bytes, FERRY_DEVICE_ALIGNMENT,
                              &minibatch->block, err);
}

ferry_status ferry_minibatch_upload(ferry_minibatch *minibatch, ferry_lane *lane, ferry_error *err)
{
    FERRY_TRY(make_room(minibatch, err));
    ferry_planner planner;
    ferry_planner_begin(&planner, minibatch->count, &ferry_this_machine);
    ferry_planner_recycle(&planner, &minibatch->plan);
    /* The destinations are ours and lie side by side, so there is no overlap to look for. */
    ferry_status status = FERRY_OK;
    for (size_t i = 0; status == FERRY_OK && i < minibatch->count; i++) {
        ferry_minibatch_tensor *tensor = &minibatch->tensors[i];
        if (tensor->needs_room)
            tensor->view.data = minibatch->block->data + tensor->offset;
        status = ferry_planner_add(&planner, &tensor->view, &tensor->src, tensor->scaling,
                                   tensor->name, err);
    }
    minibatch->plan = planner.plan;
    FERRY_TRY(status);

    minibatch->use_before_upload = minibatch->last_use;
    minibatch->last_use = NULL;
    const ferry_job_spec spec = {
        .event_gpu = minibatch->device,
        .event = FERRY_WAITS(upload_for_last_use) ? minibatch->use_before_upload : NULL,
        .work = &(ferry_work){.plan = &minibatch->plan},
        .storage = minibatch->upload};
    FERRY_TRY(ferry_lane_submit(lane, spec, &minibatch->upload, err));
    minibatch->is_uploading = true;
    return FERRY_OK;
}

/* ---- Reading ---- */

size_t ferry_minibatch_count(const ferry_minibatch *minibatch)
{
    return minibatch != NULL ? minibatch->count : 0;
}

const ferry_view *ferry_minibatch_view(const ferry_minibatch *minibatch, size_t index)
{
    return index < ferry_minibatch_count(minibatch) ? &minibatch->tensors[index].view : NULL;
}

const char *ferry_minibatch_name(const ferry_minibatch *minibatch, size_t index)
{
    return index < ferry_minibatch_count(minibatch) ? minibatch->tensors[index].name : NULL;
}

const ferry_view *ferry_minibatch_find(const ferry_minibatch *minibatch, const char *name)
{
    for (size_t i = 0; name != NULL && i < ferry_minibatch_count(minibatch); i++) {
        const ferry_minibatch_tensor *tensor = &minibatch->tensors[i];
        if (tensor->name != NULL && strcmp(tensor->name, name) == 0)
            return &tensor->view;
    }
    return NULL;
}
