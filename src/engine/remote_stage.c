#include "engine/remote_stage.h"

#include "base/alloc.h"
#include "plan/conversion.h"
#include "plan/decode_runs.h"

/* A request for less than this spends nearly all its time waiting. */
enum {
    SMALLEST_REQUEST = 1 << 20
};

/* Where a conversion's elements, or the codes of a run that decodes, are in their file. */
typedef struct extent {
    uint64_t begin;
    uint64_t end;
    uint64_t wanted_bytes; /* without the gaps */
} extent;

static extent extent_of_codes(const ferry_chunk_op *op, const ferry_run *run)
{
    ferry_decode_run d;
    ferry_decode_run_load(&d, op->job->plan, run, op->job->shift);
    const ferry_box *blocks = &d.decoding.blocks;
    extent e = {.wanted_bytes =
                    (uint64_t)(ferry_box_elements(blocks) * d.decoding.scheme.code_bytes)};
    ferry_codes_extent(d.tensor, blocks, &e.begin, &e.end);
    return e;
}

static extent extent_of(const ferry_chunk_op *op, const ferry_run *run)
{
    if (op->group->decoded != NULL)
        return extent_of_codes(op, run);
    ferry_conversion c;
    ferry_conversion_load(&c, op->job->plan, run, op->job->shift);
    extent e = {.wanted_bytes = (uint64_t)(ferry_box_elements(&c.box) *
                                           ferry_end_bytes(&c.box.ends[FERRY_SRC]))};
    ferry_box_extent(&c.box, FERRY_SRC, &e.begin, &e.end);
    return e;
}

/* With enough chunks to fill the source's depth, each is one request. Fewer are cut, to fill it. */
uint64_t ferry_remote_piece_bytes(const ferry_chunk_op *op)
{
    const ferry_source *source = op->group->src.file->source;
    const uint64_t span = op->chunk->end - op->chunk->origin;
    const uint64_t pieces = ferry_max(source->depth / op->job->plan->chunk_count, 1);
    uint64_t smallest = SMALLEST_REQUEST;
    if (ferry_op_converts(op)) { /* a narrow slice reaches over far more of the file than it has */
        const extent e = extent_of(op, op->chunk->runs);
        smallest /= ferry_max((e.end - e.begin) / e.wanted_bytes, 1);
    }
    const uint64_t bytes =
        ferry_align_up(ferry_max((span + pieces - 1) / pieces, smallest), FERRY_DIRECT_ALIGNMENT);
    return ferry_min(bytes, source->cold_read_bytes);
}

ferry_status ferry_remote_fetch_runs(const ferry_chunk_op *op, const ferry_run *run, uint64_t begin,
                                     uint64_t end, ferry_error *err)
{
    const ferry_run *last = op->chunk->runs + op->chunk->run_count;
    ferry_file_range *ranges = ferry_malloc((size_t)(last - run), sizeof(*ranges), err);
    if (ranges == NULL)
        return FERRY_E_NOMEM;
    size_t count = 0;
    for (; run < last && run->position < end; run++) {
        const ferry_run slice = ferry_op_slice(op, run, begin, end);
        ranges[count++] = (ferry_file_range){
            .offset = slice.src, .memory = ferry_pointer(slice.dst), .bytes = slice.bytes};
    }
    const ferry_status status = ferry_file_fetch(op->group->src.file, ranges, count, err);
    ferry_free(ranges);
    return status;
}

static bool is_whole_within(const ferry_chunk_op *op, const ferry_run *run, uint64_t begin,
                            uint64_t end)
{
    return run < op->chunk->runs + op->chunk->run_count && run->position >= begin &&
           run->position + run->bytes <= end;
}

ferry_status ferry_remote_hold_neighbours(const ferry_chunk_op *op, ferry_converter *converter,
                                          const ferry_run *run, uint64_t begin, uint64_t end,
                                          ferry_error *err)
{
    const ferry_source *source = converter->from->source;
    extent all = extent_of(op, run);
    if (all.begin >= converter->held_begin && all.end <= converter->held_end)
        return FERRY_OK;
    all.end = all.begin;
    size_t count = 0;
    for (; is_whole_within(op, run + count, begin, end); count++) {
        const extent next = extent_of(op, run + count);
        if (next.begin < all.begin || next.begin > all.end + source->cold_gap_bytes ||
            next.end - next.begin > next.wanted_bytes + source->cold_gap_bytes ||
            next.end - all.begin > source->cold_read_bytes)
            break;
        all.end = ferry_max(all.end, next.end);
    }
    return count > 1 ? ferry_converter_hold(converter, all.begin, all.end, err) : FERRY_OK;
}
