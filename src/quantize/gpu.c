/*
 * The quantizer on a GPU. A packed matrix that the kernels cannot reach goes by a pipeline.
 * Pageable memory has a stand-in from the pinned pool, since only the host can copy between the
 * two.
 */
#include <tensorferry/pinned.h>

#include "direct/codec_pipeline.h"
#include "plan/planner.h"
#include "quantize/runners.h"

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
    uint64_t pageable;     /* what that stands in for, or 0 */
} slice;

typedef struct slot_load {
    slice slices[MOST_SLICES_IN_SLOT];
    size_t count;
} slot_load;

typedef struct pipeline {
    ferry_codec_pipeline pipeline; /* which holds the stand-in */
    const ferry_quantize_request *request;
    size_t next_item;
    int64_t next_column;
    uint64_t staged_bytes;
    bool has_written;
} pipeline;

static ferry_status queue_columns(ferry_codec_pipeline *c, const ferry_columns *columns,
                                  ferry_error *err)
{
    pipeline *p = (pipeline *)c;
    ferry_status status = c->call.gpu->backend->code_columns(c->call.gpu, c->call.stream, columns,
                                                             (uintptr_t)c->memory, err);
    /* FERRY_E_NOMEM would invite a second call, which would update some residuals twice. */
    if (status == FERRY_E_NOMEM && p->has_written)
        status = ferry_fail(err, FERRY_E_DEVICE,
                            "%s ran out of memory with the quantizer's work half done",
                            c->call.gpu->info.name);
    p->has_written = true;
    return ferry_pipeline_step(c, status, err);
}

static ferry_status queue_kernels(ferry_codec_pipeline *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(queue_columns(c, &s->columns, err));
    return FERRY_OK;
}

static ferry_status queue_dmas(ferry_codec_pipeline *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(ferry_pipeline_dma(c, s->columns.packed, s->host_address,
                                     ferry_packed_bytes(&s->columns), err));
    return FERRY_OK;
}

/* Submits a host copy that starts once the DMAs so far are over. The call's end waits for it. */
static ferry_status copy_after_dmas(ferry_codec_pipeline *c, const ferry_pair *pairs, size_t count,
                                    ferry_error *err)
{
    ferry_plan plan;
    ferry_streams streams;
    ferry_one_stream(&streams, c->call.gpu, c->dma_stream);
    const ferry_job_spec spec = {.streams = FERRY_WAITS(host_copy_for_dmas) ? &streams : NULL,
                                 .previous = c->call.previous,
                                 .work = &(ferry_work){.plan = &plan}};
    FERRY_TRY(ferry_plan_pairs(&plan, pairs, count, &ferry_this_machine, err));
    const ferry_status status = ferry_submit(&spec, &c->call.previous, err);
    if (status == FERRY_OK)
        ferry_ticket_release(spec.previous);
    ferry_plan_free(&plan);
    return status;
}

/* Copies between a slot's pageable memory and the pinned memory that stands in for it. */
static ferry_status copy_stand_ins(ferry_codec_pipeline *c, const slot_load *l, ferry_error *err)
{
    ferry_pair pairs[MOST_SLICES_IN_SLOT];
    int64_t sizes[MOST_SLICES_IN_SLOT];
    size_t used = 0;
    for (const slice *s = l->slices; s < l->slices + l->count; s++) {
        if (s->pageable == 0)
            continue;
        FERRY_TRY(ferry_pair_of_bytes(&pairs[used], &sizes[used],
                                      ferry_pointer(c->is_up ? s->host_address : s->pageable),
                                      ferry_pointer(c->is_up ? s->pageable : s->host_address),
                                      ferry_packed_bytes(&s->columns), err));
        used++;
    }
    const ferry_copy_options at_once = {sizeof(at_once), .stream = FERRY_STREAM_NONE};
    if (used == 0)
        return FERRY_OK;
    return c->is_up || c->is_synchronous ? ferry_copy_many(pairs, used, &at_once, err)
                                         : copy_after_dmas(c, pairs, used, err);
}

/* Takes the next columns that must cross, as many as fit the slot. False if there are none. */
static bool take_slices(pipeline *p, slot_load *l)
{
    const ferry_codec_pipeline *c = &p->pipeline;
    uint64_t used = 0;
    l->count = 0;
    while (p->next_item < p->request->count && l->count < MOST_SLICES_IN_SLOT) {
        const ferry_quantize_item *item = &p->request->items[p->next_item];
        if (item->reach == FERRY_REACH_DIRECT ||
            p->next_column >= ferry_column_count(&item->columns)) {
            p->next_item++;
            p->next_column = 0;
            continue;
        }
        const int64_t room = (int64_t)(c->slot_bytes - used) / ferry_column_bytes(&item->columns);
        if (room == 0)
            break;
        slice *s = &l->slices[l->count++];
        s->columns = ferry_columns_slice(&item->columns, p->next_column, room);
        s->pageable = item->reach == FERRY_REACH_BY_STAGING ? s->columns.packed : 0;
        s->host_address = s->pageable ? (uintptr_t)c->context + p->staged_bytes : s->columns.packed;
        s->columns.packed = ferry_pipeline_slot(c) + used;
        p->staged_bytes += s->pageable ? ferry_packed_bytes(&s->columns) : 0;
        p->next_column += room;
        used += ferry_align_up(ferry_packed_bytes(&s->columns), SLICE_ALIGNMENT);
    }
    return l->count > 0;
}

static ferry_status queue_items(ferry_codec_pipeline *c, ferry_error *err)
{
    pipeline *p = (pipeline *)c;
    for (const ferry_quantize_item *l = p->request->items;
         l < p->request->items + p->request->count; l++) {
        if (l->reach == FERRY_REACH_DIRECT)
            FERRY_TRY(queue_columns(c, &l->columns, err));
    }
    for (slot_load load; take_slices(p, &load);) {
        if (c->is_up)
            FERRY_TRY(copy_stand_ins(c, &load, err));
        FERRY_TRY(ferry_pipeline_use_slot(c, queue_dmas, queue_kernels, &load, err));
        if (!c->is_up)
            FERRY_TRY(copy_stand_ins(c, &load, err));
    }
    return FERRY_OK;
}

static ferry_status queue(ferry_codec_pipeline *c, ferry_error *err)
{
    return ferry_pipeline_overlap(c, queue_items, err);
}

static void free_stand_in(void *memory)
{
    ferry_pinned_free(memory, NULL);
}

static ferry_status size_buffers(ferry_codec_pipeline *c, const ferry_quantize_request *request,
                                 ferry_error *err)
{
    uint64_t crossing_bytes = 0;
    uint64_t pageable_bytes = 0;
    uint64_t column_bytes = 0;
    for (const ferry_quantize_item *l = request->items; l < request->items + request->count; l++) {
        c->workspace_bytes = ferry_max(
            c->workspace_bytes, c->call.gpu->backend->columns_workspace(c->call.gpu, &l->columns));
        if (l->reach == FERRY_REACH_DIRECT)
            continue;
        crossing_bytes += ferry_align_up(ferry_packed_bytes(&l->columns), SLICE_ALIGNMENT);
        pageable_bytes += l->reach == FERRY_REACH_BY_STAGING ? ferry_packed_bytes(&l->columns) : 0;
        column_bytes = ferry_max(column_bytes, (uint64_t)ferry_column_bytes(&l->columns));
    }
    const uint64_t wanted = ferry_clamp(crossing_bytes / FERRY_WANTED_SLOT_USES, LEAST_SLOT_BYTES,
                                        USUAL_MOST_SLOT_BYTES);
    c->slot_bytes = ferry_align_up(ferry_max(ferry_min(wanted, crossing_bytes), column_bytes),
                                   FERRY_DEVICE_ALIGNMENT);
    c->slots = crossing_bytes > c->slot_bytes ? FERRY_RING_SLOTS : 1;
    c->workspace_bytes = ferry_align_up(c->workspace_bytes, FERRY_DEVICE_ALIGNMENT);
    return ferry_pinned_alloc(c->call.gpu, pageable_bytes, &c->context, err);
}

ferry_status ferry_quantize_on_gpu(ferry_quantize_request *request, ferry_ticket **ticket,
                                   ferry_error *err)
{
    const unsigned flags = request->options.flags;
    pipeline p = {.request = request,
                  .pipeline = {.call = {.gpu = request->gpu},
                               .callers_stream = request->options.stream,
                               .is_dedicated = (flags & FERRY_QUANTIZE_DEDICATED_STREAM) != 0,
                               .is_synchronous = (flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0,
                               .is_up = request->is_decoding,
                               .queue = queue,
                               .release = free_stand_in}};
    if (!ferry_has_kernels(request->gpu))
        return ferry_fail_for_kernels(request->gpu, "the quantizer", err);
    FERRY_TRY(size_buffers(&p.pipeline, request, err));
    return ferry_pipeline_run(&p.pipeline, ticket, err);
}
