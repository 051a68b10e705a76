/*
 * The quantizer on a GPU. A packed matrix that the kernels cannot reach goes through the slots of a
 * codec pipeline. A DMA cannot reach pageable memory, so the host copies such a matrix to or from a
 * bounce buffer in pinned memory.
 */
#include <tensorferry/pinned.h>

#include "direct/codec_pipeline.h"
#include "plan/planner.h"
#include "quantize/request.h"

enum {
    MOST_SLICES_IN_SLOT = 32,
    SLICE_ALIGNMENT = 16,
    LEAST_SLOT_BYTES = 256 << 10,
    USUAL_MOST_SLOT_BYTES = 8 << 20, /* unless one column is larger */
};

/* Columns whose `packed` is in a slot. */
typedef struct slice {
    ferry_columns columns;
    uint64_t host_address; /* where the DMA finds or leaves the bytes */
    uint64_t pageable;     /* the matrix's own address if that is in the bounce buffer, or 0 */
} slice;

typedef struct slot_load {
    slice slices[MOST_SLICES_IN_SLOT];
    size_t count;
} slot_load;

typedef struct gpu_quantize {
    ferry_codec_pipeline pipeline; /* first; its `context` is the bounce buffer */
    const ferry_quantize_request *request;
    size_t next_item;
    int64_t next_column;
    uint64_t bounced_bytes;
    bool has_written;
} gpu_quantize;

static ferry_status queue_columns(ferry_codec_pipeline *p, const ferry_columns *columns,
                                  ferry_error *err)
{
    gpu_quantize *work = (gpu_quantize *)p;
    ferry_status status = p->call.gpu->backend->code_columns(p->call.gpu, p->call.stream, columns,
                                                             (uintptr_t)p->memory, err);
    /* FERRY_E_NOMEM would invite a second call, which would update some residuals twice. */
    if (status == FERRY_E_NOMEM && work->has_written)
        status = ferry_fail(err, FERRY_E_DEVICE,
                            "%s ran out of memory with the quantizer's work half done",
                            p->call.gpu->info.name);
    work->has_written = true;
    return ferry_pipeline_step(p, status, err);
}

static ferry_status queue_kernels(ferry_codec_pipeline *p, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(queue_columns(p, &s->columns, err));
    return FERRY_OK;
}

static ferry_status queue_dmas(ferry_codec_pipeline *p, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(ferry_pipeline_dma(p, s->columns.packed, s->host_address,
                                     ferry_packed_bytes(&s->columns), err));
    return FERRY_OK;
}

/* Submits a host copy that starts once the DMAs so far are over. The call's end waits for it. */
static ferry_status copy_after_dmas(ferry_codec_pipeline *p, const ferry_pair *pairs, size_t count,
                                    ferry_error *err)
{
    ferry_plan plan;
    ferry_streams streams;
    ferry_one_stream(&streams, p->call.gpu, p->dma_stream);
    const ferry_job_spec spec = {.streams = FERRY_WAITS(host_copy_for_dmas) ? &streams : NULL,
                                 .previous = p->call.previous,
                                 .work = &(ferry_work){.plan = &plan}};
    FERRY_TRY(ferry_plan_pairs(&plan, pairs, count, &ferry_this_machine, err));
    const ferry_status status = ferry_submit(&spec, &p->call.previous, err);
    if (status == FERRY_OK)
        ferry_ticket_release(spec.previous);
    ferry_plan_free(&plan);
    return status;
}

/* Copies between a slot's pageable memory and the bounce buffer. */
static ferry_status copy_pageable(ferry_codec_pipeline *p, const slot_load *l, ferry_error *err)
{
    ferry_pair pairs[MOST_SLICES_IN_SLOT];
    int64_t sizes[MOST_SLICES_IN_SLOT];
    size_t used = 0;
    for (const slice *s = l->slices; s < l->slices + l->count; s++) {
        if (s->pageable == 0)
            continue;
        FERRY_TRY(ferry_pair_of_bytes(&pairs[used], &sizes[used],
                                      ferry_pointer(p->is_up ? s->host_address : s->pageable),
                                      ferry_pointer(p->is_up ? s->pageable : s->host_address),
                                      ferry_packed_bytes(&s->columns), err));
        used++;
    }
    const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                        .stream = FERRY_STREAM_NONE};
    if (used == 0)
        return FERRY_OK;
    return p->is_up || p->is_synchronous ? ferry_copy_many(pairs, used, &at_once, err)
                                         : copy_after_dmas(p, pairs, used, err);
}

/* Takes the next columns that need a DMA, as many as fit a slot. Returns false if none are left. */
static bool take_slices(gpu_quantize *work, slot_load *l)
{
    const ferry_codec_pipeline *p = &work->pipeline;
    uint64_t used = 0;
    l->count = 0;
    while (work->next_item < work->request->count && l->count < MOST_SLICES_IN_SLOT) {
        const ferry_quantize_item *item = &work->request->items[work->next_item];
        if (item->reach == FERRY_REACH_DIRECT ||
            work->next_column >= ferry_column_count(&item->columns)) {
            work->next_item++;
            work->next_column = 0;
            continue;
        }
        const int64_t room = (int64_t)(p->slot_bytes - used) / ferry_column_bytes(&item->columns);
        if (room == 0)
            break;
        slice *s = &l->slices[l->count++];
        s->columns = ferry_columns_slice(&item->columns, work->next_column, room);
        s->pageable = item->reach == FERRY_REACH_BY_STAGING ? s->columns.packed : 0;
        s->host_address =
            s->pageable ? (uintptr_t)p->context + work->bounced_bytes : s->columns.packed;
        s->columns.packed = ferry_pipeline_slot(p) + used;
        work->bounced_bytes += s->pageable ? ferry_packed_bytes(&s->columns) : 0;
        work->next_column += room;
        used += ferry_align_up(ferry_packed_bytes(&s->columns), SLICE_ALIGNMENT);
    }
    return l->count > 0;
}

static ferry_status queue_items(ferry_codec_pipeline *p, ferry_error *err)
{
    gpu_quantize *work = (gpu_quantize *)p;
    for (size_t i = 0; i < work->request->count; i++) {
        const ferry_quantize_item *item = &work->request->items[i];
        if (item->reach == FERRY_REACH_DIRECT)
            FERRY_TRY(queue_columns(p, &item->columns, err));
    }
    for (slot_load load; take_slices(work, &load);) {
        if (p->is_up)
            FERRY_TRY(copy_pageable(p, &load, err));
        FERRY_TRY(ferry_pipeline_use_slot(p, queue_dmas, queue_kernels, &load, err));
        if (!p->is_up)
            FERRY_TRY(copy_pageable(p, &load, err));
    }
    return FERRY_OK;
}

static ferry_status queue(ferry_codec_pipeline *p, ferry_error *err)
{
    return ferry_pipeline_overlap(p, queue_items, err);
}

static void free_bounce_buffer(void *memory)
{
    ferry_pinned_free(memory, NULL);
}

static ferry_status size_buffers(ferry_codec_pipeline *p, const ferry_quantize_request *request,
                                 ferry_error *err)
{
    uint64_t crossing_bytes = 0;
    uint64_t pageable_bytes = 0;
    uint64_t column_bytes = 0;
    ferry_device *gpu = request->gpu;
    for (size_t i = 0; i < request->count; i++) {
        const ferry_columns *columns = &request->items[i].columns;
        const ferry_reach reach = request->items[i].reach;
        p->workspace_bytes =
            ferry_max(p->workspace_bytes, gpu->backend->columns_workspace(gpu, columns));
        if (reach == FERRY_REACH_DIRECT)
            continue;
        crossing_bytes += ferry_align_up(ferry_packed_bytes(columns), SLICE_ALIGNMENT);
        pageable_bytes += reach == FERRY_REACH_BY_STAGING ? ferry_packed_bytes(columns) : 0;
        column_bytes = ferry_max(column_bytes, (uint64_t)ferry_column_bytes(columns));
    }
    const uint64_t wanted = ferry_clamp(crossing_bytes / FERRY_WANTED_SLOT_USES, LEAST_SLOT_BYTES,
                                        USUAL_MOST_SLOT_BYTES);
    p->slot_bytes = ferry_align_up(ferry_max(ferry_min(wanted, crossing_bytes), column_bytes),
                                   FERRY_DEVICE_ALIGNMENT);
    p->slots = crossing_bytes > p->slot_bytes ? FERRY_RING_SLOTS : 1;
    p->workspace_bytes = ferry_align_up(p->workspace_bytes, FERRY_DEVICE_ALIGNMENT);
    return ferry_pinned_alloc(p->call.gpu, pageable_bytes, &p->context, err);
}

ferry_status ferry_quantize_on_gpu(ferry_quantize_request *request, ferry_ticket **ticket,
                                   ferry_error *err)
{
    const unsigned flags = request->options.flags;
    gpu_quantize work = {
        .request = request,
        .pipeline = {.call = {.gpu = request->gpu},
                     .callers_stream = request->options.stream,
                     .is_dedicated = (flags & FERRY_QUANTIZE_DEDICATED_STREAM) != 0,
                     .is_synchronous = (flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0,
                     .is_up = request->is_decoding,
                     .queue = queue,
                     .release = free_bounce_buffer}};
    if (!ferry_has_kernels(request->gpu))
        return ferry_fail_for_kernels(request->gpu, "the quantizer", err);
    FERRY_TRY(size_buffers(&work.pipeline, request, err));
    return ferry_pipeline_run(&work.pipeline, ticket, err);
}
