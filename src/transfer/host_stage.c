/* The stages that threads run: packing, unpacking, and copies among host memory and files. */
#include "transfer/flight.h"

#include "base/pages.h"
#include "kernels/copy.h"

enum {
    /* Staged pieces are small, so that the whole team works on the oldest chunk. */
    PIECES_PER_CHUNK = 16,
    SMALLEST_PIECE = 64 << 10,
    LARGEST_STAGED_PIECE = 256 << 10,
    PIECES_PER_TRANSFER = 64,
    DISK_PIECE = 2 << 20,
    /* A larger result would not stay in the cache, so it had better not pass through it. */
    LARGEST_CACHED_RESULT = 4 << 20,
    LARGE_TEAM = 12,
};

bool ferry_chunk_is_cold(const ferry_chunk *chunk, const ferry_leg *leg)
{
    const ferry_file *file = leg->src.file;
    return file != NULL && (file->read_mode == FERRY_READ_DIRECT ||
                            !ferry_file_is_cached(file, chunk->begin, chunk->end - chunk->begin));
}

/* The first of the chunk's runs that ends after `position`. */
static const ferry_run *first_run_after(const ferry_chunk *chunk, uint64_t position)
{
    size_t low = 0;
    for (size_t high = chunk->run_count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (chunk->runs[middle].position + chunk->runs[middle].bytes <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return chunk->runs + low;
}

/*
 * A GPU fetches lines that are still in a core's own cache at under half the link's rate. Only with
 * full slots is so much in flight that they have left it by then without being told to.
 */
static bool ages_in_flight(const ferry_chunk *chunk)
{
    return chunk->end - chunk->origin == FERRY_MAX_SLOT_BYTES;
}

ferry_store ferry_guess_store(const ferry_chunk *chunk)
{
    /* Streaming asks least of a core, but a large team fills the memory bus with it. */
    return ferry_can_demote() && ages_in_flight(chunk) && ferry_running_copiers() >= LARGE_TEAM
               ? FERRY_STORE_CACHED
               : FERRY_STORE_STREAMED;
}

static ferry_store store_for(const ferry_flight *flight)
{
    if (flight->stage.writes_slot)
        return flight->job->store;
    return flight->job->plan->bytes > LARGEST_CACHED_RESULT ? FERRY_STORE_STREAMED
                                                            : FERRY_STORE_CACHED;
}

static ferry_status read_window(const ferry_flight *flight, uint64_t begin, uint64_t end,
                                ferry_error *err)
{
    ferry_file *file = flight->leg->src.file;
    char *memory = flight->slot.data + (begin - flight->chunk->origin);
    if (flight->reads_direct)
        return ferry_file_read_direct(file, begin, memory, end - begin, err);
    FERRY_TRY(ferry_file_read(file, begin, memory, end - begin, err));
    if (flight->leg->dst.gpu != NULL && !ages_in_flight(flight->chunk) && ferry_can_demote())
        ferry_demote(memory, end - begin);
    return FERRY_OK;
}

static ferry_status copy_runs(const ferry_flight *flight, uint64_t begin, uint64_t end,
                              ferry_error *err)
{
    const ferry_file *from = flight->stage.reads_slot ? NULL : flight->leg->src.file;
    const ferry_file *to = flight->stage.writes_slot ? NULL : flight->leg->dst.file;
    const ferry_isa isa = ferry_isa_best();
    const ferry_store store = store_for(flight);

    const ferry_run *last = flight->chunk->runs + flight->chunk->run_count;
    for (const ferry_run *run = first_run_after(flight->chunk, begin);
         run < last && run->position < end; run++) {
        const ferry_run slice = ferry_flight_slice(flight, run, begin, end);
        if (from != NULL)
            FERRY_TRY(ferry_file_read(from, slice.src, ferry_pointer(slice.dst), slice.bytes, err));
        else if (to != NULL)
            FERRY_TRY(ferry_file_write(to, slice.dst, ferry_pointer(slice.src), slice.bytes, err));
        else
            ferry_host_copy(isa, store, ferry_pointer(slice.dst), ferry_pointer(slice.src),
                            slice.bytes);
    }
    ferry_copy_fence();
    return FERRY_OK;
}

static void run_piece(ferry_task *task, size_t piece)
{
    const ferry_flight *flight = (ferry_flight *)task;
    if (flight->job->has_failed)
        return;
    const uint64_t start = flight->chunk->origin + piece * flight->piece_bytes;
    const uint64_t begin = ferry_max(start, flight->chunk->begin);
    const uint64_t end = ferry_min(start + flight->piece_bytes, flight->chunk->end);

    ferry_error failure;
    const ferry_status status = flight->stage.writes_slot && flight->leg->src.file != NULL
                                    ? read_window(flight, begin, end, &failure)
                                    : copy_runs(flight, begin, end, &failure);
    if (status != FERRY_OK)
        ferry_job_fail(flight->job, &failure);
}

static uint64_t piece_bytes(const ferry_flight *flight, uint64_t span, bool waits_for_disk)
{
    if (waits_for_disk)
        return DISK_PIECE;
    /* A fresh destination wants one thread for each huge page, or several clear it in vain. */
    const uint64_t bytes =
        flight->leg->route == FERRY_ROUTE_HOST
            ? ferry_min(flight->job->plan->bytes / PIECES_PER_TRANSFER, FERRY_HUGE_PAGE)
            : ferry_min(span / PIECES_PER_CHUNK, LARGEST_STAGED_PIECE);
    return ferry_align_up(ferry_max(bytes, SMALLEST_PIECE), FERRY_DIRECT_ALIGNMENT);
}

void ferry_host_stage_start(ferry_flight *flight, void (*on_copier)(ferry_task *),
                            void (*on_disk_thread)(ferry_task *))
{
    ferry_file *source = flight->leg->src.file;
    const bool reads_cold = flight->is_cold && !flight->stage.reads_slot;
    const bool writes_file = flight->leg->dst.file != NULL && !flight->stage.writes_slot;
    const bool waits_for_disk = reads_cold || writes_file;
    if (reads_cold)
        flight->reads_direct =
            source->read_mode != FERRY_READ_BUFFERED && ferry_file_can_read_direct(source);

    const uint64_t span = flight->chunk->end - flight->chunk->origin;
    flight->piece_bytes = piece_bytes(flight, span, waits_for_disk);
    flight->task.pieces = (span + flight->piece_bytes - 1) / flight->piece_bytes;
    flight->task.run = run_piece;
    flight->task.finish = waits_for_disk ? on_disk_thread : on_copier;
    if (!waits_for_disk && ferry_plan_is_small(flight->job->plan))
        ferry_team_post_first(&flight->task);
    else
        ferry_team_post(waits_for_disk ? FERRY_DISK_TEAM : FERRY_COPIERS, &flight->task);
}
