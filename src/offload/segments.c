#include "offload/segments.h"

#include "base/thread_pool.h"
#include "engine/engine.h"
#include "kernels/packing/host.h"

enum {
    MOST_SEGMENTS_IN_SLOT = 240,
    MOST_SLOT_BYTES = 16 << 20,
    SEGMENTS_PER_TASK = 1024, /* well within what it queues */
};

/* ---- On a GPU ---- */

typedef struct crossing {
    ferry_codec_pipeline pipeline;
    ferry_segment_step step;
    const ferry_segment *segments;
    size_t count;
} crossing;

typedef struct slot_load {
    ferry_segment_step step;
    ferry_segment segments[MOST_SEGMENTS_IN_SLOT]; /* with `packed` in the slot */
    size_t count;
    uint64_t host_address;
    uint64_t bytes;
} slot_load;

static ferry_status queue_dma(ferry_codec_pipeline *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    return ferry_pipeline_dma(c, l->segments->packed, l->host_address, l->bytes, err);
}

/* Measuring again costs far less than the link does, and saves keeping the directories. */
static ferry_status queue_kernels(ferry_codec_pipeline *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    const ferry_backend *backend = c->gpu->backend;
    if (l->step == FERRY_PACK)
        FERRY_TRY(backend->code_segments(c->gpu, c->kernel_stream, FERRY_MEASURE, l->segments,
                                         l->count, err));
    return backend->code_segments(c->gpu, c->kernel_stream, l->step, l->segments, l->count, err);
}

/* A large raw segment is worth a DMA of its own, and needs no slot. */
static bool goes_straight(const ferry_segment *segment)
{
    return segment->dtype == FERRY_U8 && segment->packed_bytes == FERRY_SEGMENT_BYTES &&
           segment->bytes == FERRY_SEGMENT_BYTES;
}

/* Both queue the first of the segments and as many more as they can, and count them. */
static ferry_status send_straight(ferry_codec_pipeline *c, const ferry_segment *segments,
                                  size_t *count, ferry_error *err)
{
    size_t taken = 1;
    while (taken < *count && segments[taken].joins_values && goes_straight(&segments[taken]))
        taken++;
    *count = taken;
    return ferry_pipeline_dma(c, segments->values, segments->packed, taken * FERRY_SEGMENT_BYTES,
                              err);
}

static ferry_status send_by_slot(crossing *x, const ferry_segment *segments, size_t *count,
                                 ferry_error *err)
{
    ferry_codec_pipeline *c = &x->pipeline;
    slot_load l;
    l.step = x->step;
    l.host_address = segments->packed;
    l.count = l.bytes = 0;
    const ferry_segment *const end = segments + ferry_min(*count, MOST_SEGMENTS_IN_SLOT);
    const ferry_segment *next = segments;
    do {
        l.segments[l.count] = *next;
        l.segments[l.count++].packed = ferry_pipeline_slot(c) + l.bytes;
        l.bytes += next->packed_bytes;
    } while (++next < end && next->joins_packed && !goes_straight(next) &&
             l.bytes + next->packed_bytes <= c->slot_bytes);
    *count = l.count;
    return ferry_pipeline_use_slot(c, queue_dma, queue_kernels, &l, err);
}

static ferry_status queue(ferry_codec_pipeline *c, ferry_error *err)
{
    crossing *x = (crossing *)c;
    for (size_t done = 0, count = 0; done < x->count; done += count) {
        const ferry_segment *next = x->segments + done;
        count = x->count - done;
        FERRY_TRY(goes_straight(next) ? send_straight(c, next, &count, err)
                                      : send_by_slot(x, next, &count, err));
    }
    return FERRY_OK;
}

static ferry_status size_slots(crossing *x, ferry_error *err)
{
    ferry_codec_pipeline *c = &x->pipeline;
    uint64_t total = 0;
    uint64_t largest = 0;
    for (const ferry_segment *b = x->segments; b < x->segments + x->count; b++) {
        total += goes_straight(b) ? 0 : b->packed_bytes;
        largest = ferry_max(largest, goes_straight(b) ? 0 : b->packed_bytes);
    }
    if (total > 0 && !ferry_has_kernels(c->gpu))
        return ferry_fail_for_kernels(c->gpu, "offloading and restoring", err);
    const uint64_t room = c->memory != NULL ? c->slot_bytes : UINT64_MAX;
    if (room < largest)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the workspace has %" PRIu64 " bytes, and needs %" PRIu64, room, largest);
    const uint64_t wanted = ferry_min(
        ferry_clamp(total / FERRY_WANTED_SLOT_USES, FERRY_SEGMENT_BYTES, MOST_SLOT_BYTES), total);
    /* Measuring sends little, and takes many turns only because a load lists so many segments. */
    const bool reuses_slots = total > ferry_min(wanted, room) || x->count > MOST_SEGMENTS_IN_SLOT;
    c->slots = reuses_slots && room / FERRY_RING_SLOTS >= largest ? FERRY_RING_SLOTS : 1;
    c->slot_bytes = ferry_align_down(ferry_min(wanted, room / c->slots), 16);
    return FERRY_OK;
}

ferry_status ferry_segments_queue(const ferry_codec_pipeline *pipeline, ferry_segment_step step,
                                  const ferry_segment *segments, size_t count,
                                  ferry_ticket **ticket, ferry_error *err)
{
    crossing x = {*pipeline, step, segments, count};
    x.pipeline.is_up = step == FERRY_UNPACK;
    x.pipeline.queue = queue;
    const ferry_status status = size_slots(&x, err);
    if (status == FERRY_OK)
        return ferry_pipeline_run(&x.pipeline, ticket, err);
    if (pipeline->release != NULL)
        pipeline->release(pipeline->context);
    return status;
}

/* ---- On the host ---- */

typedef struct lot {
    ferry_segment_step step;
    const ferry_segment *segments;
} lot;

static void code_one(void *context, size_t index)
{
    const lot *l = context;
    ferry_code_segment(ferry_isa_best(), l->step, &l->segments[index]);
}

ferry_status ferry_segments_code(ferry_device *gpu, ferry_segment_step step,
                                 const ferry_segment *segments, size_t count, ferry_error *err)
{
    if (gpu != NULL && count > 0)
        return ferry_segments_queue(
            &(ferry_codec_pipeline){gpu, .callers_stream = FERRY_STREAM_NONE}, step, segments,
            count, NULL, err);
    FERRY_TRY(ferry_engine_enter(&(ferry_needs){0}, err)); /* so that the team stays as it is */
    for (size_t done = 0; done < count; done += SEGMENTS_PER_TASK)
        ferry_threads_for_each(ferry_min(count - done, SEGMENTS_PER_TASK), code_one,
                               &(lot){step, segments + done});
    ferry_engine_leave();
    return FERRY_OK;
}
