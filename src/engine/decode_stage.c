#include "engine/decode_stage.h"

#include "base/alloc.h"
#include "kernels/decode.h"
#include "plan/decode_runs.h"

enum {
    /* A batch of blocks and a tile of their values stay in the core's own cache together. */
    BATCH_BYTES = 64 << 10,
    TILE_ELEMENTS = 8 << 10,
    /* A transposition needs many rows at once, and each write to a file is a system call. */
    LARGE_TILE_ELEMENTS = 64 << 10,
};

bool ferry_decode_chunk_is_cold(const ferry_plan *plan, const ferry_chunk *chunk)
{
    /* The chunk is judged by its first part. */
    ferry_decode_run d;
    ferry_decode_run_load(&d, plan, chunk->runs, (ferry_shift){0});
    const ferry_run slice = ferry_run_slice(chunk->runs, chunk->begin, chunk->end);
    ferry_decoding part;
    ferry_decode_run_take(&d, ferry_decode_run_index(&d, chunk->runs, slice.position),
                          (int64_t)slice.bytes / ferry_scheme_bytes(&d.decoding.scheme), &part);
    uint64_t begin = 0;
    uint64_t end = 0;
    ferry_box_extent(&part.blocks, FERRY_SRC, &begin, &end);
    return ferry_encoded_is_cold(d.tensor, (int64_t)begin, (int64_t)end - 1);
}

/* Blocks `first` to `end` of a run, as they lie in a slot or a buffer. */
typedef struct held_blocks {
    int64_t first;
    int64_t end;
    uint64_t address;
} held_blocks;

static uint64_t codes_of(const held_blocks *held, const ferry_scheme *scheme, int64_t block)
{
    return held->address + (uint64_t)((block - held->first) * scheme->code_bytes);
}

static uint64_t scales_of(const held_blocks *held, const ferry_scheme *scheme, int64_t block)
{
    return codes_of(held, scheme, held->end) +
           (uint64_t)((block - held->first) * scheme->scale_bytes);
}

/* The chunk's share of the run. `slot` is the address of the chunk's origin. */
static held_blocks find_in_slot(const ferry_chunk *chunk, const ferry_run *run,
                                const ferry_decode_run *d, uint64_t slot)
{
    const ferry_run slice = ferry_run_slice(run, chunk->begin, chunk->end);
    return (held_blocks){.first = ferry_decode_run_index(d, run, slice.position),
                         .end = ferry_decode_run_index(d, run, slice.position + slice.bytes),
                         .address = slot + (slice.position - chunk->origin)};
}

/* ---- Threads ---- */

/* The codes are a box of plain bytes. */
static ferry_status read_codes(ferry_converter *reader, const ferry_encoded *tensor,
                               const ferry_box *blocks, uint64_t codes, ferry_error *err)
{
    const int64_t block_bytes = tensor->scheme.code_bytes;
    ferry_box bytes;
    ferry_box_copy(&bytes, blocks);
    bytes.ends[FERRY_SRC].base = tensor->codes.at;
    bytes.offsets[FERRY_SRC] *= block_bytes;
    bytes.axes->size *= block_bytes;
    for (int i = 1; i < bytes.rank; i++)
        bytes.axes[i].strides[FERRY_SRC] *= block_bytes;
    ferry_box_redirect(&bytes, FERRY_DST, codes, false);
    ferry_box_merge(&bytes);
    return ferry_converter_read(reader, &bytes, err);
}

/* Reads the blocks of `part`, which starts at `block`, and points `part` to where they now are. */
static ferry_status read_part(ferry_converter *reader, ferry_encoded *tensor,
                              const held_blocks *held, int64_t block, ferry_decoding *part,
                              ferry_error *err)
{
    const uint64_t codes = codes_of(held, &part->scheme, block);
    const uint64_t scales = scales_of(held, &part->scheme, block);
    FERRY_TRY(read_codes(reader, tensor, &part->blocks, codes, err));
    FERRY_TRY(ferry_encoded_read_scales(tensor, &part->blocks, ferry_pointer(scales), err));
    part->scheme = ferry_encoded_scheme(tensor);
    ferry_decoding_redirect(part, codes, scales);
    return FERRY_OK;
}

static ferry_status fill_slot(ferry_converter *reader, const ferry_decode_run *d,
                              const held_blocks *slot, int64_t first, int64_t end, ferry_error *err)
{
    for (int64_t block = first, count = 0; block < end; block += count) {
        ferry_decoding part;
        count = ferry_decode_run_take(d, block, end - block, &part);
        FERRY_TRY(read_part(reader, d->tensor, slot, block, &part, err));
    }
    return FERRY_OK;
}

static ferry_status store_values(void *writer, const ferry_box *values, ferry_error *err)
{
    return ferry_converter_run(writer, values, err);
}

static ferry_status decode_blocks(ferry_converter *reader, ferry_converter *writer,
                                  const ferry_decode_run *d, int64_t first, int64_t end,
                                  ferry_error *err)
{
    const ferry_decoding *whole = &d->decoding;
    const bool is_large = writer->to.file != NULL || ferry_decoding_densest_axis(whole) != 0;
    const bool takes_all = is_large || reader->is_cold; /* slow reads should be few */
    const int64_t block_bytes = ferry_scheme_bytes(&whole->scheme);
    const int64_t batch =
        takes_all ? end - first : ferry_least(end - first, BATCH_BYTES / block_bytes);
    const int64_t tile_elements =
        ferry_least(is_large ? LARGE_TILE_ELEMENTS : TILE_ELEMENTS, batch * whole->scheme.elements);
    const size_t tile_bytes = (size_t)tile_elements * sizeof(float);
    char *memory =
        ferry_malloc(1, FERRY_CACHE_LINE + tile_bytes + (size_t)(batch * block_bytes), err);
    if (memory == NULL)
        return FERRY_E_NOMEM;
    const uint64_t tile = ferry_align_up((uintptr_t)memory, FERRY_CACHE_LINE);
    const ferry_decoder decoder = {.isa = writer->isa,
                                   .tile = ferry_pointer(tile),
                                   .tile_elements = tile_elements,
                                   .store = store_values,
                                   .context = writer};

    ferry_status status = FERRY_OK;
    for (int64_t block = first, count = 0; block < end && status == FERRY_OK; block += count) {
        ferry_decoding part;
        count = ferry_decode_run_take(d, block, ferry_least(batch, end - block), &part);
        const held_blocks held = {
            .first = block, .end = block + count, .address = tile + tile_bytes};
        status = read_part(reader, d->tensor, &held, block, &part, err);
        if (status == FERRY_OK)
            status = ferry_host_decode(&decoder, &part, err);
    }
    ferry_free(memory);
    return status;
}

ferry_status ferry_decode_on_host(const ferry_chunk_op *op, ferry_converter *converter,
                                  const ferry_run *run, uint64_t begin, uint64_t end,
                                  ferry_error *err)
{
    if (begin >= end)
        return FERRY_OK;
    ferry_decode_run d;
    ferry_decode_run_load(&d, op->job->plan, run, op->job->shift);
    const int64_t first = ferry_decode_run_index(&d, run, begin);
    const int64_t last = ferry_decode_run_index(&d, run, end);
    if (op->stage.writes_slot) {
        const held_blocks slot = find_in_slot(op->chunk, run, &d, (uintptr_t)op->slot.data);
        return fill_slot(converter, &d, &slot, first, last, err);
    }
    ferry_converter writer = {
        .isa = converter->isa, .store = converter->store, .to = {.file = converter->to.file}};
    return ferry_converter_finish(&writer, decode_blocks(converter, &writer, &d, first, last, err),
                                  err);
}

/* ---- A GPU ---- */

ferry_status ferry_decode_on_gpu(const ferry_chunk_op *op, uint64_t buffer, ferry_error *err)
{
    const ferry_chunk *chunk = op->chunk;
    for (const ferry_run *run = chunk->runs; run < chunk->runs + chunk->run_count; run++) {
        ferry_decode_run d;
        ferry_decode_run_load(&d, op->job->plan, run, op->job->shift);
        d.decoding.scheme = ferry_encoded_scheme(d.tensor);
        const held_blocks held = find_in_slot(chunk, run, &d, buffer);
        for (int64_t block = held.first, count = 0; block < held.end; block += count) {
            ferry_decoding part;
            count = ferry_decode_run_take(&d, block, held.end - block, &part);
            ferry_decoding_redirect(&part, codes_of(&held, &part.scheme, block),
                                    scales_of(&held, &part.scheme, block));
            FERRY_TRY(op->gpu->backend->decode(op->gpu, op->stream, &part, err));
        }
    }
    return FERRY_OK;
}
