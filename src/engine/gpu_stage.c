/*
 * The stages that a GPU runs. A plain chunk is a few DMAs, or one kernel if it is in many small
 * parts. A conversion is kernels that read or write a convert buffer, and a DMA for that buffer.
 */
#include "engine/chunk_op.h"

#include <assert.h>

#include "engine/decode_stage.h"
#include "engine/gpu_streams.h"
#include "plan/conversion.h"

enum {
    /* The kernel is a little slower than a DMA, and needs multiprocessors. */
    FEW_DMAS = 4,
    SMALL_DMA_BYTES = 512 << 10,
};

static_assert(FERRY_CHUNK_MAX_RUNS + FERRY_MAX_SLOT_BYTES / FERRY_MOVE_MAX_BYTES <=
                  FERRY_SLOT_MOVES,
              "a chunk's moves must fit its slot's table");

static bool continues(const ferry_run *run)
{
    return run->joins && run[-1].position + run[-1].bytes == run->position;
}

/* Takes from `*next` the longest stretch that one DMA could move. */
static ferry_run take_stretch(const ferry_chunk_op *op, size_t *next)
{
    const ferry_chunk *chunk = op->chunk;
    ferry_run whole = chunk->runs[*next];
    while (++*next < chunk->run_count && continues(&chunk->runs[*next]))
        whole.bytes += chunk->runs[*next].bytes;
    return ferry_op_slice(op, &whole, chunk->begin, chunk->end);
}

static bool suits_kernel(const ferry_chunk_op *op)
{
    if (!op->gpu->can_move || !ferry_slot_is_pinned(&op->slot))
        return false;
    size_t stretches = 1;
    for (size_t i = 1; i < op->chunk->run_count; i++)
        stretches += !continues(&op->chunk->runs[i]);
    return stretches > FEW_DMAS && op->chunk->bytes / stretches < SMALL_DMA_BYTES;
}

static ferry_status queue_kernel(const ferry_chunk_op *op, ferry_error *err)
{
    size_t count = 0;
    for (size_t next = 0; next < op->chunk->run_count;) {
        const ferry_run stretch = take_stretch(op, &next);
        for (uint64_t at = 0; at < stretch.bytes; at += FERRY_MOVE_MAX_BYTES)
            op->slot.moves[count++] = (ferry_move){
                .dst = stretch.dst + at,
                .src = stretch.src + at,
                .bytes = ferry_min(stretch.bytes - at, FERRY_MOVE_MAX_BYTES),
            };
    }
    return op->gpu->backend->move(op->gpu, op->stream, op->slot.moves, count, err);
}

static ferry_status queue_dmas(const ferry_chunk_op *op, ferry_error *err)
{
    ferry_device *gpu = op->gpu;
    ferry_device *to = op->group->dst.gpu;
    const bool is_to_peer = !op->stage.writes_slot && to != NULL && to != gpu;
    for (size_t next = 0; next < op->chunk->run_count;) {
        const ferry_run stretch = take_stretch(op, &next);
        if (is_to_peer)
            FERRY_TRY(gpu->backend->copy_to_peer(gpu, op->stream, to, stretch.dst, stretch.src,
                                                 stretch.bytes, err));
        else
            FERRY_TRY(
                gpu->backend->copy(gpu, op->stream, stretch.dst, stretch.src, stretch.bytes, err));
    }
    return FERRY_OK;
}

static ferry_status choose_stream(ferry_chunk_op *op, bool uses_kernel, bool from_gpu,
                                  ferry_error *err)
{
    const ferry_plan *plan = op->job->plan;
    const bool to_gpu = !from_gpu || (!op->stage.writes_slot && op->group->dst.gpu != NULL);
    const ferry_direction direction = ferry_direction_of(to_gpu, from_gpu);
    if (uses_kernel)
        op->stream = ferry_kernel_stream(op->gpu, (size_t)(op->chunk - plan->chunks));
    else if (ferry_plan_is_small(plan))
        op->stream = ferry_dma_stream(op->gpu, direction, FERRY_SMALL_STREAM);
    else
        return ferry_next_stream(op->gpu, direction, op->chunk->bytes, &op->stream, err);
    return FERRY_OK;
}

static ferry_status queue_bytes(ferry_chunk_op *op, bool from_gpu, ferry_error *err)
{
    const bool uses_kernel = suits_kernel(op);
    FERRY_TRY(choose_stream(op, uses_kernel, from_gpu, err));
    if (!uses_kernel)
        return queue_dmas(op, err);
    const ferry_status status = queue_kernel(op, err);
    return status == FERRY_E_NOMEM ? queue_dmas(op, err) : status;
}

/* ---- Conversions ---- */

/* A buffer holds a chunk as a slot does. `buffer` is unused for FERRY_SRC_TO_DST. */
static ferry_status queue_boxes(const ferry_chunk_op *op, ferry_half half, uint64_t buffer,
                                ferry_error *err)
{
    const ferry_chunk *chunk = op->chunk;
    for (const ferry_run *run = chunk->runs; run < chunk->runs + chunk->run_count; run++) {
        ferry_conversion conversion;
        ferry_conversion_load(&conversion, op->job->plan, run, op->job->shift);
        ferry_parts parts = ferry_parts_between(&conversion, run, chunk->begin, chunk->end);
        parts.half = half;
        parts.slot = buffer + (ferry_max(run->position, chunk->begin) - chunk->origin);
        for (ferry_box part; ferry_parts_next(&parts, &part);)
            FERRY_TRY(op->gpu->backend->convert(op->gpu, op->stream, &part, err));
    }
    return FERRY_OK;
}

/* Copies between the buffer and the slot or, if there is no slot, the runs' own pinned memory. */
static ferry_status queue_buffer_dmas(const ferry_chunk_op *op, bool from_gpu, uint64_t buffer,
                                      ferry_error *err)
{
    const ferry_chunk *chunk = op->chunk;
    const bool has_slot = op->stage.reads_slot || op->stage.writes_slot;
    const ferry_run whole = {.bytes = chunk->end - chunk->begin, .position = chunk->begin};
    for (size_t i = 0; i < (has_slot ? 1 : chunk->run_count); i++) {
        ferry_run slice =
            ferry_op_slice(op, has_slot ? &whole : &chunk->runs[i], chunk->begin, chunk->end);
        *(from_gpu ? &slice.src : &slice.dst) = buffer + (slice.position - chunk->origin);
        FERRY_TRY(
            op->gpu->backend->copy(op->gpu, op->stream, slice.dst, slice.src, slice.bytes, err));
    }
    return FERRY_OK;
}

static ferry_status queue_conversions(ferry_chunk_op *op, bool from_gpu, ferry_error *err)
{
    if ((op->group->facts & FERRY_WITHIN_GPU) != 0) {
        op->stream = ferry_kernel_stream(op->gpu, (size_t)(op->chunk - op->job->plan->chunks));
        return queue_boxes(op, FERRY_SRC_TO_DST, 0, err);
    }
    const ferry_convert_buffer buffer =
        ferry_next_convert_buffer(op->gpu, from_gpu ? FERRY_DOWNWARD : FERRY_UPWARD);
    op->stream = buffer.stream;
    const uint64_t memory = (uintptr_t)buffer.memory;
    if (from_gpu)
        FERRY_TRY(queue_boxes(op, FERRY_SRC_TO_SLOT, memory, err));
    FERRY_TRY(queue_buffer_dmas(op, from_gpu, memory, err));
    if (op->group->decoded != NULL)
        return ferry_decode_on_gpu(op, memory, err);
    return from_gpu ? FERRY_OK : queue_boxes(op, FERRY_SLOT_TO_DST, memory, err);
}

ferry_status ferry_gpu_stage_start(ferry_chunk_op *op, ferry_error *err)
{
    /* Between peers the source pushes, since writes cross the link faster than reads. */
    const ferry_route_group *group = op->group;
    const bool from_gpu = !op->stage.reads_slot && group->src.gpu != NULL;
    ferry_device *gpu = from_gpu ? group->src.gpu : group->dst.gpu;
    op->gpu = gpu;

    op->stream = FERRY_STREAM_NONE;
    ferry_status status = ferry_op_converts(op) ? queue_conversions(op, from_gpu, err)
                                                : queue_bytes(op, from_gpu, err);
    if (status == FERRY_OK)
        status = gpu->backend->event_record(gpu, op->stream, &op->event, err);
    if (status != FERRY_OK && op->stream != FERRY_STREAM_NONE)
        (void)gpu->backend->stream_sync(gpu, op->stream, NULL);
    return status;
}
