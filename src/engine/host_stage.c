/* The stages that threads run: into a slot, out of one, and among host memory and files. */
#include "engine/chunk_op.h"

#include "base/interrupt.h"
#include "base/pages.h"
#include "engine/decode_stage.h"
#include "engine/file_convert.h"
#include "engine/remote_stage.h"
#include "plan/conversion.h"
#include "plan/decode_runs.h"

enum {
    /* Staged pieces are small, so that the copiers all work on the oldest chunk. */
    PIECES_PER_CHUNK = 16,
    SMALLEST_PIECE = 64 << 10,
    LARGEST_STAGED_PIECE = 256 << 10,
    PIECES_PER_TRANSFER = 64,
    WRITTEN_PIECE = 2 << 20,
    /* A larger result would not stay in the cache, so it had better not pass through it. */
    LARGEST_CACHED_RESULT = 4 << 20,
    MANY_COPIERS = 12,
    /* Until a job has filled its slots once, and near its end, the host's time is not hidden. */
    UNPACED_CHUNKS = 8,
};

bool ferry_chunk_is_cold(const ferry_plan *plan, const ferry_chunk *chunk)
{
    const ferry_route_group *group = &plan->groups[chunk->runs->group];
    const ferry_file *file = group->src.file;
    if (group->decoded != NULL)
        return ferry_decode_chunk_is_cold(plan, chunk);
    if (file == NULL || file->source->is_cached == NULL)
        return false;
    if (file->read_mode == FERRY_READ_DIRECT)
        return true;
    uint64_t begin = chunk->begin;
    uint64_t end = chunk->end;
    if (ferry_group_converts(group)) { /* the chunk is judged by its first part */
        ferry_conversion conversion;
        ferry_conversion_load(&conversion, plan, chunk->runs, (ferry_shift){0});
        ferry_parts parts = ferry_parts_between(&conversion, chunk->runs, begin, end);
        ferry_box part;
        if (ferry_parts_next(&parts, &part))
            ferry_box_extent(&part, FERRY_SRC, &begin, &end);
    }
    return !file->source->is_cached(file, begin, end - begin);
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
 * full slots is so much in flight that the lines have been evicted by the time that they are
 * fetched.
 */
static bool leaves_cache_in_flight(const ferry_chunk *chunk)
{
    return chunk->end - chunk->origin == FERRY_MAX_SLOT_BYTES;
}

ferry_store ferry_guess_store(const ferry_chunk *chunk)
{
    /* Streaming stores cost a core the least, but on many cores they saturate the memory bus. */
    return ferry_can_demote() && leaves_cache_in_flight(chunk) &&
                   ferry_running_copiers() >= MANY_COPIERS
               ? FERRY_STORE_CACHED
               : FERRY_STORE_STREAMED;
}

static ferry_store store_for(const ferry_chunk_op *op)
{
    const ferry_fill_method method = op->job->fill.method;
    if (op->stage.writes_slot)
        return method == FERRY_FILL_PACED ? FERRY_STORE_STREAMED : (ferry_store)method;
    return op->job->plan->bytes > LARGEST_CACHED_RESULT ? FERRY_STORE_STREAMED : FERRY_STORE_CACHED;
}

/* The first direct read of a file opens it again, which may block. */
static bool reads_direct(ferry_chunk_op *op)
{
    ferry_file *file = op->group->src.file;
    const bool is_direct =
        op->is_cold && !op->stage.reads_slot && file->read_mode != FERRY_READ_BUFFERED &&
        file->source->can_read_direct != NULL && file->source->can_read_direct(file);
    if (is_direct)
        op->has_read_direct = true;
    return is_direct;
}

static ferry_status read_span(ferry_chunk_op *op, uint64_t begin, uint64_t end, ferry_error *err)
{
    ferry_file *file = op->group->src.file;
    char *memory = op->slot.data + (begin - op->chunk->origin);
    if (reads_direct(op))
        return file->source->read_direct(file, begin, memory, end - begin, err);
    if (op->is_cold)
        ferry_file_fill_cache(file, begin, end - begin);
    FERRY_TRY(ferry_file_read(file, begin, memory, end - begin, err));
    if (op->group->dst.gpu != NULL && !leaves_cache_in_flight(op->chunk) && ferry_can_demote())
        ferry_demote(memory, end - begin);
    return FERRY_OK;
}

/* Runs that lie close together in the file share a read. */
static ferry_status read_runs(ferry_chunk_op *op, uint64_t begin, uint64_t end, ferry_error *err)
{
    const ferry_run *last = op->chunk->runs + op->chunk->run_count;
    for (const ferry_run *run = first_run_after(op->chunk, begin);
         run < last && run->position < end;) {
        const uint64_t first = ferry_max(run->position, begin);
        uint64_t reached = run->position + run->bytes;
        while (++run < last && run->position < end &&
               ferry_gap_is_worth_reading(op->group->src.file, op->is_cold, run->position - reached,
                                          run->bytes))
            reached = run->position + run->bytes;
        FERRY_TRY(read_span(op, first, ferry_min(reached, end), err));
    }
    return FERRY_OK;
}

/* Where the bytes that follow a slice of `run` come from. Rows by index may be anywhere. */
static uint64_t source_after(const ferry_chunk_op *op, const ferry_run *run, const ferry_run *slice)
{
    const bool is_run_over = slice->position + slice->bytes == run->position + run->bytes;
    return is_run_over && !op->stage.reads_slot && run + 1 < op->chunk->runs + op->chunk->run_count
               ? run[1].src + op->job->shift.src
               : slice->src + slice->bytes;
}

static ferry_status copy_runs(const ferry_chunk_op *op, uint64_t begin, uint64_t end,
                              ferry_error *err)
{
    const ferry_file *from = op->stage.reads_slot ? NULL : op->group->src.file;
    ferry_writer to = {.file = op->stage.writes_slot ? NULL : op->group->dst.file};
    const ferry_isa isa = ferry_isa_best();
    const ferry_store store = store_for(op);

    ferry_status status = FERRY_OK;
    const ferry_run *last = op->chunk->runs + op->chunk->run_count;
    for (const ferry_run *run = first_run_after(op->chunk, begin);
         status == FERRY_OK && run < last && run->position < end; run++) {
        const ferry_run slice = ferry_op_slice(op, run, begin, end);
        if (from != NULL)
            status = ferry_file_read(from, slice.src, ferry_pointer(slice.dst), slice.bytes, err);
        else if (to.file != NULL)
            status = ferry_writer_put(&to, slice.dst, ferry_pointer(slice.src), slice.bytes, err);
        else
            ferry_host_copy_before(isa, store, ferry_pointer(slice.dst), ferry_pointer(slice.src),
                                   slice.bytes, source_after(op, run, &slice));
    }
    ferry_copy_fence();
    return ferry_writer_finish(&to, status, err);
}

/* Rounds a piece's bound down to a whole granule of the run, but keeps it within the chunk. */
static uint64_t round_bound(const ferry_chunk *chunk, const ferry_run *run, uint64_t granule,
                            uint64_t position)
{
    const ferry_run slice = ferry_run_slice(run, chunk->begin, chunk->end);
    if (position >= slice.position + slice.bytes)
        return slice.position + slice.bytes;
    const uint64_t into_run = ferry_max(position, run->position) - run->position;
    return ferry_max(run->position + into_run / granule * granule, slice.position);
}

static ferry_status convert_run(const ferry_chunk_op *op, ferry_converter *converter,
                                const ferry_run *run, uint64_t begin, uint64_t end,
                                ferry_error *err)
{
    ferry_conversion conversion;
    ferry_conversion_load(&conversion, op->job->plan, run, op->job->shift);
    const uint64_t granule = ferry_conversion_granule(&conversion, op->piece_bytes);
    begin = round_bound(op->chunk, run, granule, begin);
    end = round_bound(op->chunk, run, granule, end);

    ferry_parts parts = ferry_parts_between(&conversion, run, begin, end);
    if (op->stage.reads_slot || op->stage.writes_slot) {
        parts.half = op->stage.reads_slot ? FERRY_SLOT_TO_DST : FERRY_SRC_TO_SLOT;
        parts.slot = (uintptr_t)op->slot.data + (begin - op->chunk->origin);
    }
    for (ferry_box part; ferry_parts_next(&parts, &part);)
        FERRY_TRY(ferry_converter_run(converter, &part, err));
    return FERRY_OK;
}

static ferry_status decode_run(const ferry_chunk_op *op, ferry_converter *converter,
                               const ferry_run *run, uint64_t begin, uint64_t end, ferry_error *err)
{
    const uint64_t granule = ferry_decode_run_granule(op->job->plan, run, op->piece_bytes);
    return ferry_decode_on_host(op, converter, run, round_bound(op->chunk, run, granule, begin),
                                round_bound(op->chunk, run, granule, end), err);
}

static ferry_status convert_runs(ferry_chunk_op *op, uint64_t begin, uint64_t end, ferry_error *err)
{
    ferry_converter converter = {
        .isa = ferry_isa_best(),
        .store = store_for(op),
        .to = {.file = op->stage.writes_slot ? NULL : op->group->dst.file},
        .from = op->stage.reads_slot ? NULL : op->group->src.file,
        .reads_direct = reads_direct(op),
        .is_cold = op->is_cold,
    };
    ferry_status status = FERRY_OK;
    const ferry_run *last = op->chunk->runs + op->chunk->run_count;
    for (const ferry_run *run = first_run_after(op->chunk, begin);
         status == FERRY_OK && run < last && run->position < end; run++) {
        if (ferry_op_reads_remote(op))
            status = ferry_remote_hold_neighbours(op, &converter, run, begin, end, err);
        if (status == FERRY_OK)
            status = op->group->decoded != NULL ? decode_run(op, &converter, run, begin, end, err)
                                                : convert_run(op, &converter, run, begin, end, err);
    }
    ferry_copy_fence();
    return ferry_converter_finish(&converter, status, err);
}

static ferry_status move_piece(ferry_chunk_op *op, uint64_t begin, uint64_t end, ferry_error *err)
{
    if (ferry_op_converts(op))
        return convert_runs(op, begin, end, err);
    if (ferry_op_reads_remote(op))
        return ferry_remote_fetch_runs(op, first_run_after(op->chunk, begin), begin, end, err);
    return op->stage.writes_slot && op->group->src.file != NULL ? read_runs(op, begin, end, err)
                                                                : copy_runs(op, begin, end, err);
}

static bool is_wanted(void *op)
{
    const ferry_job *job = ((ferry_chunk_op *)op)->job;
    return !job->has_failed && !job->is_cancelled;
}

/* On a slow link, with many chunks in flight, the first may take minutes to complete. */
static void count_received(void *context, size_t bytes)
{
    ferry_chunk_op *op = context;
    const uint64_t before = atomic_fetch_add(&op->bytes_received, bytes);
    op->job->bytes_done +=
        ferry_op_early_bytes(op, before + bytes) - ferry_op_early_bytes(op, before);
}

static void run_piece(ferry_task *task, size_t piece)
{
    ferry_chunk_op *op = FERRY_OWNER(task, ferry_chunk_op, call.task);
    if (op->job->has_failed)
        return;
    const uint64_t start = op->chunk->origin + piece * op->piece_bytes;
    const uint64_t begin = ferry_max(start, op->chunk->begin);
    const uint64_t end = ferry_min(start + op->piece_bytes, op->chunk->end);

    ferry_error failure;
    ferry_interrupt interrupt = {
        .keep_waiting = is_wanted, .on_bytes = count_received, .context = op};
    ferry_interrupt_begin(&interrupt);
    if (move_piece(op, begin, end, &failure) != FERRY_OK)
        ferry_job_fail(op->job, &failure);
    ferry_interrupt_end(&interrupt);
}

static uint64_t piece_bytes(const ferry_chunk_op *op, uint64_t span)
{
    /* One thread for each huge page: if several fault on a fresh one, they all zero a page. */
    const uint64_t bytes =
        ferry_group_gpu(op->group) == NULL
            ? ferry_min(op->job->plan->bytes / PIECES_PER_TRANSFER, FERRY_HUGE_PAGE)
            : ferry_min(span / PIECES_PER_CHUNK, LARGEST_STAGED_PIECE);
    return ferry_align_up(ferry_max(bytes, SMALLEST_PIECE), FERRY_DIRECT_ALIGNMENT);
}

/* Only an upload that is timed is paced, since only then is a loss of speed seen. */
static bool is_paced_by_link(const ferry_chunk_op *op)
{
    return op->job->tuner != NULL && op->job->fill.method == FERRY_FILL_PACED &&
           op->chunk - op->job->plan->chunks >= UNPACED_CHUNKS &&
           op->link->end - op->chunk > UNPACED_CHUNKS;
}

void ferry_host_stage_prepare(ferry_chunk_op *op)
{
    const bool reads_cold = op->is_cold && !op->stage.reads_slot;
    const bool writes_file = op->group->dst.file != NULL && !op->stage.writes_slot;
    const bool waits_for_disk = reads_cold || writes_file;
    const uint64_t span = op->chunk->end - op->chunk->origin;
    if (ferry_op_reads_remote(op))
        op->piece_bytes = ferry_remote_piece_bytes(op);
    else if (reads_cold)
        op->piece_bytes = op->group->src.file->source->cold_read_bytes;
    else
        op->piece_bytes = writes_file ? WRITTEN_PIECE : piece_bytes(op, span);
    op->call = (ferry_pool_call){
        .task = {.run = run_piece,
                 .pieces = (span + op->piece_bytes - 1) / op->piece_bytes,
                 .is_paced = is_paced_by_link(op)},
        .pool = waits_for_disk ? FERRY_DISK_THREADS : FERRY_COPIERS,
        .is_remote = ferry_op_reads_remote(op),
        .is_urgent = !waits_for_disk && ferry_plan_is_small(op->job->plan),
    };
}
