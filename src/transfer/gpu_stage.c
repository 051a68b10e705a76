/* The stages that a GPU runs: a few DMAs, or one kernel where the chunk is in many small parts. */
#include "transfer/flight.h"

#include <assert.h>

#include "transfer/rails.h"

enum {
    /*
     * The kernel is a little slower than a DMA and needs multiprocessors, so it must earn its use.
     */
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
    if (!flight->gpu->can_move || flight->slot.moves == NULL)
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
    for (size_t next = 0; next < flight->chunk->run_count;) {
        const ferry_run stretch = take_stretch(flight, &next);
        FERRY_TRY(flight->gpu->backend->copy(flight->gpu, flight->stream, stretch.dst, stretch.src,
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

ferry_status ferry_gpu_stage_start(ferry_flight *flight, ferry_error *err)
{
    /* Between peers the source pushes, since writes cross the link faster than reads. */
    const ferry_leg *leg = flight->leg;
    const bool from_gpu = !flight->stage.reads_slot && leg->src.gpu != NULL;
    ferry_device *gpu = from_gpu ? leg->src.gpu : leg->dst.gpu;
    flight->gpu = gpu;

    const bool uses_kernel = suits_kernel(flight);
    FERRY_TRY(choose_stream(flight, uses_kernel, from_gpu, err));
    ferry_status status = uses_kernel ? queue_kernel(flight, err) : queue_dmas(flight, err);
    if (status == FERRY_OK)
        status = gpu->backend->event_record(gpu, flight->stream, &flight->event, err);
    if (status != FERRY_OK)
        (void)gpu->backend->stream_sync(gpu, flight->stream, NULL);
    return status;
}
