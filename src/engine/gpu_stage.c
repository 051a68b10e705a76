/*
 * The stages that a GPU runs: a few DMAs, one kernel where the chunk is in many small parts, or for
 * a conversion, kernels that work to or from a dock.
 */
#include "engine/chunk_op.h"

#include <assert.h>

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
static ferry_run take_stretch(const ferry_flight *flight, size_t *next)
{
    const ferry_chunk *chunk = flight->chunk;
    ferry_run whole = chunk->runs[*next];
    while (++*next < chunk->run_count && continues(&chunk->runs[*next]))
        whole.bytes += chunk->runs[*next].bytes;
    return ferry_flight_slice(flight, &whole, chunk->begin, chunk->end);
}

static bool suits_kernel(const ferry_flight *flight)
{
    if (!flight->gpu->can_move || !ferry_slot_is_pinned(&flight->slot))
        return false;
    size_t stretches = 1;
    for (size_t i = 1; i < flight->chunk->run_count; i++)
        stretches += !continues(&flight->chunk->runs[i]);
    return stretches > FEW_DMAS && flight->chunk->bytes / stretches < SMALL_DMA_BYTES;
}

static ferry_status queue_kernel(const ferry_flight *flight, ferry_error *err)
{
    size_t count = 0;
    for (size_t next = 0; next < flight->chunk->run_count;) {
        const ferry_run stretch = take_stretch(flight, &next);
        for (uint64_t at = 0; at < stretch.bytes; at += FERRY_MOVE_MAX_BYTES)
            flight->slot.moves[count++] = (ferry_move){
                .dst = stretch.dst + at,
                .src = stretch.src + at,
                .bytes = ferry_min(stretch.bytes - at, FERRY_MOVE_MAX_BYTES),
            };
    }
    return flight->gpu->backend->move(flight->gpu, flight->stream, flight->slot.moves, count, err);
}

static ferry_status queue_dmas(const ferry_flight *flight, ferry_error *err)
{
    ferry_device *gpu = flight->gpu;
    ferry_device *to = flight->leg->dst.gpu;
    const bool is_to_peer = flight->leg->route == FERRY_ROUTE_DMA && to != NULL && to != gpu;
    for (size_t next = 0; next < flight->chunk->run_count;) {
        const ferry_run stretch = take_stretch(flight, &next);
        if (is_to_peer)
            FERRY_TRY(gpu->backend->copy_to_peer(gpu, flight->stream, to, stretch.dst, stretch.src,
                                                 stretch.bytes, err));
        else
            FERRY_TRY(gpu->backend->copy(gpu, flight->stream, stretch.dst, stretch.src,
                                         stretch.bytes, err));
    }
    return FERRY_OK;
}

static ferry_status choose_stream(ferry_flight *flight, bool uses_kernel, bool from_gpu,
                                  ferry_error *err)
{
    const ferry_plan *plan = flight->job->plan;
    const bool to_gpu = !from_gpu || (!flight->stage.writes_slot && flight->leg->dst.gpu != NULL);
    if (uses_kernel)
        flight->stream = ferry_rail_for_kernel(flight->gpu, (size_t)(flight->chunk - plan->chunks));
    else if (ferry_plan_is_small(plan))
        flight->stream = ferry_rail_express(flight->gpu, to_gpu, from_gpu);
    else
        return ferry_rail_paced(flight->gpu, to_gpu, from_gpu, flight->chunk->bytes,
                                &flight->stream, err);
    return FERRY_OK;
}

static ferry_status queue_bytes(ferry_flight *flight, bool from_gpu, ferry_error *err)
{
    const bool uses_kernel = suits_kernel(flight);
    FERRY_TRY(choose_stream(flight, uses_kernel, from_gpu, err));
    if (!uses_kernel)
        return queue_dmas(flight, err);
    const ferry_status status = queue_kernel(flight, err);
    return status == FERRY_E_NOMEM ? queue_dmas(flight, err) : status;
}

/* ---- Conversions ---- */

/* A dock holds a chunk as a slot does. `dock` is unused for FERRY_SRC_TO_DST. */
static ferry_status queue_boxes(const ferry_flight *flight, ferry_half half, uint64_t dock,
                                ferry_error *err)
{
    const ferry_chunk *chunk = flight->chunk;
    for (const ferry_run *run = chunk->runs; run < chunk->runs + chunk->run_count; run++) {
        ferry_conversion conversion;
        ferry_conversion_load(&conversion, flight->job->plan, run, flight->job->shift);
        ferry_parts parts = ferry_parts_between(&conversion, run, chunk->begin, chunk->end);
        parts.half = half;
        parts.slot = dock + (ferry_max(run->position, chunk->begin) - chunk->origin);
        for (ferry_box part; ferry_parts_next(&parts, &part);)
            FERRY_TRY(flight->gpu->backend->convert(flight->gpu, flight->stream, &part, err));
    }
    return FERRY_OK;
}

/* Between the dock and the slot, or with no slot, the runs' own pinned memory. */
static ferry_status queue_crossing(const ferry_flight *flight, bool from_gpu, uint64_t dock,
                                   ferry_error *err)
{
    const ferry_chunk *chunk = flight->chunk;
    const bool has_slot = flight->stage.reads_slot || flight->stage.writes_slot;
    const ferry_run whole = {.bytes = chunk->end - chunk->begin, .position = chunk->begin};
    for (size_t i = 0; i < (has_slot ? 1 : chunk->run_count); i++) {
        ferry_run slice = ferry_flight_slice(flight, has_slot ? &whole : &chunk->runs[i],
                                             chunk->begin, chunk->end);
        *(from_gpu ? &slice.src : &slice.dst) = dock + (slice.position - chunk->origin);
        FERRY_TRY(flight->gpu->backend->copy(flight->gpu, flight->stream, slice.dst, slice.src,
                                             slice.bytes, err));
    }
    return FERRY_OK;
}

static ferry_status queue_conversions(ferry_flight *flight, bool from_gpu, ferry_error *err)
{
    if (flight->leg->route == FERRY_ROUTE_SHUFFLE) {
        flight->stream =
            ferry_rail_for_kernel(flight->gpu, (size_t)(flight->chunk - flight->job->plan->chunks));
        return queue_boxes(flight, FERRY_SRC_TO_DST, 0, err);
    }
    const ferry_dock dock = ferry_next_dock(flight->gpu, from_gpu);
    flight->stream = dock.stream;
    const uint64_t memory = (uintptr_t)dock.memory;
    if (from_gpu)
        FERRY_TRY(queue_boxes(flight, FERRY_SRC_TO_SLOT, memory, err));
    FERRY_TRY(queue_crossing(flight, from_gpu, memory, err));
    return from_gpu ? FERRY_OK : queue_boxes(flight, FERRY_SLOT_TO_DST, memory, err);
}

ferry_status ferry_gpu_stage_start(ferry_flight *flight, ferry_error *err)
{
    /* Between peers the source pushes, since writes cross the link faster than reads. */
    const ferry_leg *leg = flight->leg;
    const bool from_gpu = !flight->stage.reads_slot && leg->src.gpu != NULL;
    ferry_device *gpu = from_gpu ? leg->src.gpu : leg->dst.gpu;
    flight->gpu = gpu;

    flight->stream = FERRY_STREAM_NONE;
    ferry_status status = ferry_flight_converts(flight) ? queue_conversions(flight, from_gpu, err)
                                                        : queue_bytes(flight, from_gpu, err);
    if (status == FERRY_OK)
        status = gpu->backend->event_record(gpu, flight->stream, &flight->event, err);
    if (status != FERRY_OK && flight->stream != FERRY_STREAM_NONE)
        (void)gpu->backend->stream_sync(gpu, flight->stream, NULL);
    return status;
}
