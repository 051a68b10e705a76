#include "offload/segments.h"

#include "kernels/packing/host.h"

enum {
    MOST_SEGMENTS_IN_SLOT = 240,
    MOST_SLOT_BYTES = 16 << 20,
};

void ferry_segment_set_size(ferry_segment *segment, const ferry_block_entry *directory)
{
    const uint32_t last = ferry_block_count(segment) - 1;
    const uint32_t raw = ferry_block_bytes(segment->dtype, FERRY_BLOCK_VALUES, FERRY_RAW_BLOCK);
    const uint32_t least = ferry_block_bytes(segment->dtype, FERRY_BLOCK_VALUES, 0);
    uint32_t bytes = ferry_directory_bytes(segment) +
                     ferry_block_bytes(segment->dtype, ferry_block_length(segment, last),
                                       directory[last].escapes);
    /* The link idles during this loop. A raw block needs no test: FERRY_RAW_BLOCK exceeds `raw`. */
    for (uint32_t block = 0; block < last; block++)
        bytes += (uint32_t)ferry_min(least + ferry_pad(directory[block].escapes), raw);
    if (bytes < segment->packed_bytes)
        segment->packed_bytes = bytes;
    else
        segment->dtype = FERRY_U8;
}

/* ---- On a GPU ---- */

typedef struct slot_load {
    ferry_segment_step step;
    ferry_segment segments[MOST_SEGMENTS_IN_SLOT]; /* with `packed` in the slot */
    size_t count;
    uint64_t host_address;
    uint64_t bytes;
} slot_load;

static ferry_status queue_dma(ferry_codec_pipeline *pipeline, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    return ferry_pipeline_dma(pipeline, l->segments->packed, l->host_address, l->bytes, err);
}

/* Measuring again costs far less than the link does, and saves keeping the directories. */
static ferry_status queue_kernels(ferry_codec_pipeline *pipeline, const void *load,
                                  ferry_error *err)
{
    const slot_load *l = load;
    ferry_device *gpu = pipeline->call.gpu;
    ferry_stream stream = pipeline->call.stream;
    if (l->step == FERRY_PACK)
        FERRY_TRY(
            gpu->backend->code_segments(gpu, stream, FERRY_MEASURE, l->segments, l->count, err));
    return gpu->backend->code_segments(gpu, stream, l->step, l->segments, l->count, err);
}

/* A large raw segment is worth a DMA of its own, and needs no slot. */
static bool goes_straight(const ferry_segment *segment)
{
    return segment->dtype == FERRY_U8 && segment->packed_bytes == FERRY_SEGMENT_BYTES &&
           segment->bytes == FERRY_SEGMENT_BYTES;
}

/* These two queue the first of `*count` segments and as many more as they can, and set `*count`. */
static ferry_status send_straight(ferry_codec_pipeline *pipeline, const ferry_segment *segments,
                                  size_t *count, ferry_error *err)
{
    size_t taken = 1;
    while (taken < *count && segments[taken].joins_values && goes_straight(&segments[taken]))
        taken++;
    *count = taken;
    return ferry_pipeline_dma(pipeline, segments->values, segments->packed,
                              taken * FERRY_SEGMENT_BYTES, err);
}

static ferry_status send_by_slot(ferry_segment_pipeline *p, const ferry_segment *segments,
                                 size_t *count, ferry_error *err)
{
    ferry_codec_pipeline *pipeline = &p->pipeline;
    slot_load l;
    l.step = p->step;
    l.host_address = segments->packed;
    l.count = l.bytes = 0;
    const ferry_segment *const end = segments + ferry_min(*count, MOST_SEGMENTS_IN_SLOT);
    const ferry_segment *next = segments;
    do {
        l.segments[l.count] = *next;
        l.segments[l.count++].packed = ferry_pipeline_slot(pipeline) + l.bytes;
        l.bytes += next->packed_bytes;
    } while (++next < end && next->joins_packed && !goes_straight(next) &&
             l.bytes + next->packed_bytes <= pipeline->slot_bytes);
    *count = l.count;
    return ferry_pipeline_use_slot(pipeline, queue_dma, queue_kernels, &l, err);
}

static ferry_status queue_batch(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    ferry_segment_pipeline *p = (ferry_segment_pipeline *)pipeline;
    for (size_t done = 0, count = 0; done < p->count; done += count) {
        const ferry_segment *next = p->segments + done;
        count = p->count - done;
        FERRY_TRY(goes_straight(next) ? send_straight(pipeline, next, &count, err)
                                      : send_by_slot(p, next, &count, err));
    }
    return FERRY_OK;
}

ferry_status ferry_segments_queue(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    return ferry_pipeline_overlap(pipeline, queue_batch, err);
}

void ferry_segments_expect(ferry_segment_pipeline *p, const ferry_segment *segment)
{
    const uint64_t bytes = goes_straight(segment) ? 0 : segment->packed_bytes;
    p->segment_count++;
    p->bytes_by_slot += bytes;
    p->largest_by_slot = ferry_max(p->largest_by_slot, bytes);
}

ferry_status ferry_segments_size_slots(ferry_segment_pipeline *p, uint64_t memory_bytes,
                                       ferry_error *err)
{
    ferry_codec_pipeline *pipeline = &p->pipeline;
    const uint64_t total = p->bytes_by_slot;
    const uint64_t largest = p->largest_by_slot;
    pipeline->is_up = p->step == FERRY_UNPACK;
    if (total > 0 && !ferry_has_kernels(pipeline->call.gpu))
        return ferry_fail_for_kernels(pipeline->call.gpu, "offloading and restoring", err);
    const uint64_t room = pipeline->memory != NULL ? memory_bytes : UINT64_MAX;
    if (room < largest)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the workspace has %" PRIu64 " bytes, but these tensors need %" PRIu64
                          ": give a larger one, or none",
                          room, largest);
    const uint64_t wanted = ferry_min(
        ferry_clamp(total / FERRY_WANTED_SLOT_USES, FERRY_SEGMENT_BYTES, MOST_SLOT_BYTES), total);
    /* Measuring sends few bytes, but a slot holds only so many segments. */
    const bool reuses_slots =
        total > ferry_min(wanted, room) || p->segment_count > MOST_SEGMENTS_IN_SLOT;
    pipeline->slots = reuses_slots && room / FERRY_RING_SLOTS >= largest ? FERRY_RING_SLOTS : 1;
    pipeline->slot_bytes = ferry_align_down(ferry_min(wanted, room / pipeline->slots), 16);
    return FERRY_OK;
}

/* ---- On the host ---- */

typedef struct host_batch {
    ferry_segment_step step;
    const ferry_segment *segments;
} host_batch;

static void code_one(void *context, size_t index)
{
    const host_batch *l = context;
    ferry_code_segment(ferry_isa_best(), l->step, &l->segments[index]);
}

ferry_status ferry_segments_code(ferry_device *gpu, ferry_segment_step step,
                                 const ferry_segment *segments, size_t count, ferry_error *err)
{
    if (gpu != NULL && count > 0) {
        ferry_segment_pipeline p = {.pipeline = {.call.gpu = gpu,
                                                 .callers_stream = FERRY_STREAM_NONE,
                                                 .queue = ferry_segments_queue},
                                    .step = step,
                                    .segments = segments,
                                    .count = count};
        for (size_t i = 0; i < count; i++)
            ferry_segments_expect(&p, &segments[i]);
        FERRY_TRY(ferry_segments_size_slots(&p, 0, err));
        return ferry_pipeline_run(&p.pipeline, NULL, err);
    }
    return ferry_engine_for_each(count, code_one, &(host_batch){.step = step, .segments = segments},
                                 err);
}
