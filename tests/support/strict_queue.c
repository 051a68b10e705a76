/* The strict device's streams. Nothing runs until someone calls the device, and often not then. */
#include "support/strict.h"

#include <fenv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "kernels/convert.h"
#include "kernels/decode.h"
#include "kernels/hash.h"
#include "kernels/packing/host.h"
#include "kernels/quantizer/host.h"

bool strict_is_stalled;

static strict_stream default_streams[STRICT_GPUS] = {
    {.gpu = 0, .next = &default_streams[1]},
    {.gpu = 1, .next = &default_streams[2]},
    {.gpu = 2},
};
static strict_stream *streams = default_streams;
static size_t live_handles;
static uint64_t schedule = 1;

void strict_seed(uint64_t seed)
{
    strict_lock();
    schedule = seed;
    strict_unlock();
}

static bool one_in(unsigned odds)
{
    schedule = schedule * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (schedule >> 33) % odds == 0;
}

strict_stream *strict_stream_create(int gpu)
{
    static uint64_t created;
    strict_stream *stream = malloc(sizeof(*stream));
    *stream = (strict_stream){.gpu = gpu, .id = ++created, .next = streams};
    streams = stream;
    live_handles++;
    return stream;
}

void strict_stream_destroy(strict_stream *stream)
{
    strict_drain(stream);
    strict_stream **link = &streams;
    while (*link != NULL && *link != stream)
        link = &(*link)->next;
    *link = stream->next;
    free(stream);
    live_handles--;
}

strict_stream *strict_stream_of(int gpu, ferry_stream handle)
{
    strict_stream *stream = handle != NULL ? handle : &default_streams[gpu];
    strict_require(stream->gpu == gpu, "a stream was used on another GPU");
    return stream;
}

strict_event *strict_event_create(void)
{
    strict_event *event = malloc(sizeof(*event));
    *event = (strict_event){.references = 1};
    live_handles++;
    return event;
}

void strict_event_release(strict_event *event)
{
    if (event != NULL && --event->references == 0) {
        free(event);
        live_handles--;
    }
}

void strict_push(strict_stream *stream, strict_op op)
{
    strict_require(!stream->is_capturing || (op.kind == STRICT_COPY && op.staged == NULL) ||
                       op.kind == STRICT_CONVERT,
                   "a graph captured work that cannot be repeated");
    strict_op *queued = malloc(sizeof(*queued));
    *queued = op;
    if (op.event != NULL)
        op.event->references++;
    *(stream->first != NULL ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    live_handles++;
}

static void *touch(uint64_t address, size_t bytes)
{
    void *memory = strict_resolve(address, bytes, false);
    strict_require(memory != NULL, "queued work ran outside one live allocation or pinned range");
    strict_require(!strict_is_early(address), "pool memory was used before it was allocated");
    return memory;
}

static void run_copy(uint64_t dst, uint64_t src, size_t bytes)
{
    void *to = touch(dst, bytes);
    const void *from = touch(src, bytes);
    if (to != NULL && from != NULL)
        memcpy(to, from, bytes);
}

static void run_fill(const strict_op *op)
{
    void *to = touch(op->dst, op->count);
    if (to != NULL)
        memset(to, (int)op->src, op->count);
}

static void run_moves(const strict_op *op)
{
    const ferry_move *table = strict_resolve(op->src, op->count * sizeof(*table), false);
    strict_require(table != NULL, "a table of moves is not pinned");
    for (size_t i = op->count; table != NULL && i-- > 0;) {
        strict_require(table[i].bytes <= FERRY_MOVE_MAX_BYTES, "a move is too large");
        run_copy(table[i].dst, table[i].src, table[i].bytes);
    }
}

static uint64_t row_address(const ferry_row_end *end, uint64_t position)
{
    const int64_t *row =
        end->index != NULL ? touch((uintptr_t)(end->index + position), sizeof(*row)) : NULL;
    return end->base + (uint64_t)((row != NULL ? *row : (int64_t)position) * end->stride);
}

static void run_rows(const ferry_row_copy *rows)
{
    for (uint64_t i = rows->count; i-- > 0;)
        run_copy(row_address(&rows->dst, i), row_address(&rows->src, i), rows->row_bytes);
}

static void run_conversion(ferry_box *box)
{
    for (ferry_role role = FERRY_DST; role <= (box->is_fill ? FERRY_DST : FERRY_SRC); role++) {
        uint64_t begin = 0;
        uint64_t end = 0;
        ferry_box_extent(box, role, &begin, &end);
        const void *memory = touch(begin, end - begin);
        if (memory == NULL)
            return;
        box->ends[role].base += (uintptr_t)memory - begin;
    }
    ferry_host_convert(FERRY_ISA_PORTABLE, FERRY_STORE_CACHED, box);
}

/* Puts the real address in place of one that is not 0. */
static bool resolve(uint64_t *address, int64_t bytes)
{
    return *address == 0 || (*address = (uintptr_t)touch(*address, (size_t)bytes)) != 0;
}

static void run_decoding(ferry_decoding *d)
{
    const int64_t blocks = ferry_box_elements(&d->blocks);
    ferry_box values;
    uint64_t begin = 0;
    uint64_t end = 0;
    ferry_decoding_values(d, 0, &values);
    ferry_box_extent(&values, FERRY_DST, &begin, &end);
    const void *memory = touch(begin, end - begin);
    d->blocks.ends[FERRY_DST].base += (uintptr_t)memory - begin;
    if (memory != NULL && resolve(&d->codes, blocks * d->scheme.code_bytes) &&
        (d->scheme.scale_bytes == 0 || resolve(&d->scales, blocks * d->scheme.scale_bytes)))
        ferry_host_decode_to_memory(FERRY_ISA_PORTABLE, d);
}

static void run_coding(strict_op *op)
{
    ferry_columns *c = &op->columns;
    const int64_t residual_bytes = c->count * ferry_word_bytes(c->dtype);
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    if (op->count > 0)
        run_fill(op);
    if (resolve(&c->values, c->count * ferry_value_bytes(c->dtype)) &&
        resolve(&c->residual, residual_bytes) && resolve(&c->new_residual, residual_bytes) &&
        resolve(&c->packed, ferry_column_count(c) * ferry_column_bytes(c)))
        ferry_column_loops_for(ferry_isa_best(), c->dtype)->code(c);
    fesetenv(&callers);
}

static void run_segment(ferry_segment_step what, ferry_segment *segment)
{
    if (resolve(&segment->values, segment->bytes) &&
        resolve(&segment->packed, segment->packed_bytes))
        ferry_code_segment(ferry_isa_best(), what, segment);
}

static void run_hash(uint64_t key, ferry_segment *segment)
{
    if (resolve(&key, FERRY_HASH_KEY_BYTES) && resolve(&segment->values, segment->bytes) &&
        resolve(&segment->packed, sizeof(ferry_digest)))
        ferry_hash_segment(segment, ferry_pointer(key));
}

static void run_staged_copy(strict_op *op)
{
    if (resolve(&op->dst, (int64_t)op->count))
        memcpy(ferry_pointer(op->dst), op->staged, op->count);
}

static void step(strict_stream *stream)
{
    strict_op *op = stream->first;
    if (op == NULL || stream->is_capturing || (op->kind == STRICT_STALL && strict_is_stalled) ||
        (op->kind == STRICT_WAIT && !op->event->has_happened))
        return;
    if (op->kind == STRICT_COPY && op->staged != NULL)
        run_staged_copy(op);
    else if (op->kind == STRICT_COPY)
        run_copy(op->dst, op->src, op->count);
    else if (op->kind == STRICT_MOVE)
        run_moves(op);
    else if (op->kind == STRICT_ROWS)
        run_rows(&op->rows);
    else if (op->kind == STRICT_CONVERT)
        run_conversion(op->box);
    else if (op->kind == STRICT_DECODE)
        run_decoding(op->decoding);
    else if (op->kind == STRICT_CODE)
        run_coding(op);
    else if (op->kind == STRICT_SEGMENT)
        run_segment((ferry_segment_step)op->src, &op->segment);
    else if (op->kind == STRICT_HASH)
        run_hash(op->src, &op->segment);
    else if (op->kind == STRICT_FILL)
        run_fill(op);
    else if (op->kind == STRICT_ALLOC)
        strict_set_early(op->dst, false);
    else if (op->kind == STRICT_FREE)
        strict_free(ferry_pointer(op->dst));
    else if (op->kind == STRICT_RECORD)
        op->event->has_happened = true;
    stream->first = op->next;
    strict_event_release(op->event);
    free(op->box);
    free(op->decoding);
    free(op->staged);
    free(op);
    live_handles--;
}

void strict_tick(void)
{
    for (strict_stream *stream = streams; stream != NULL; stream = stream->next) {
        if (!one_in(8))
            continue;
        do
            step(stream);
        while (stream->first != NULL && !one_in(4));
    }
}

static void let_others_in(void)
{
    strict_unlock();
    usleep(50);
    strict_lock();
}

/* Its own work runs first, so whatever it fails to wait for is as late as can be. */
void strict_drain(strict_stream *stream)
{
    if (!strict_require(!stream->is_capturing, "a stream was waited for during its capture"))
        return;
    while (stream->first != NULL) {
        const size_t before = live_handles;
        step(stream);
        if (live_handles == before)
            strict_tick();
        if (live_handles == before && strict_is_stalled)
            let_others_in();
    }
}

/* Each turn searches afresh, since streams may come and go while a stall has the lock released. */
void strict_drain_all(int gpu)
{
    for (;;) {
        strict_stream *busy = streams;
        while (busy != NULL && (busy->gpu != gpu || busy->first == NULL))
            busy = busy->next;
        if (busy == NULL ||
            !strict_require(!busy->is_capturing, "a GPU was waited for during a capture"))
            return;
        strict_tick();
        if (strict_is_stalled)
            let_others_in();
    }
}

void strict_await(const strict_event *event)
{
    while (!event->has_happened) {
        strict_tick();
        if (strict_is_stalled)
            let_others_in();
    }
}

size_t strict_live_handles(void)
{
    return live_handles;
}
