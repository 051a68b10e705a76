#include "direct/rows.h"

#include "direct/direct.h"
#include "engine/gpu_streams.h"

static bool is_reachable(const ferry_device *gpu, const ferry_row_table *table)
{
    const uint64_t all_bits = table->side.extent.first | (uint64_t)table->stride | table->row_bytes;
    return (table->side.space.gpu == gpu || table->side.location.is_pinned) &&
           all_bits % FERRY_ROW_ALIGNMENT == 0;
}

ferry_device *ferry_direct_rows_gpu(const ferry_rows *rows)
{
    ferry_device *gpu =
        rows->dst.side.space.gpu != NULL ? rows->dst.side.space.gpu : rows->src.side.space.gpu;
    const bool suits = gpu != NULL && ferry_rows_are_raw(rows) && is_reachable(gpu, &rows->dst) &&
                       is_reachable(gpu, &rows->src) && !ferry_rows_may_overlap(rows);
    return suits && ferry_has_kernels(gpu) && gpu->can_move ? gpu : NULL;
}

typedef struct rows_call {
    ferry_direct_call call; /* first, so that a pointer to it is one to this */
    ferry_row_copy copy;
} rows_call;

static ferry_status queue(ferry_direct_call *call, ferry_error *err)
{
    /* Gathers and scatters take different streams, so that one of each can run at once. */
    const ferry_row_copy *copy = &((rows_call *)call)->copy;
    call->stream = ferry_kernel_stream(call->gpu, copy->src.index == NULL);
    return call->gpu->backend->copy_rows(call->gpu, call->stream, copy, err);
}

static ferry_row_end end_from(const ferry_row_table *table, size_t first)
{
    ferry_row_end end = {.base = table->side.extent.first, .stride = table->stride};
    if (table->index != NULL)
        end.index = table->index + first;
    else
        end.base += (uint64_t)((int64_t)first * table->stride);
    return end;
}

ferry_status ferry_direct_rows(ferry_device *gpu, const ferry_rows *rows, size_t first,
                               size_t count, ferry_error *err)
{
    const bool crosses_link = rows->dst.side.space.gpu != rows->src.side.space.gpu;
    const ferry_route route = crosses_link ? FERRY_ROUTE_DMA : FERRY_ROUTE_SHUFFLE;
    rows_call c = {.call = {.gpu = gpu,
                            .queue = queue,
                            .uses_engine_streams = true,
                            .stream = FERRY_STREAM_NONE,
                            .bytes = count * rows->src.row_bytes,
                            .routes = UINT64_C(1) << route},
                   .copy = {.dst = end_from(&rows->dst, first),
                            .src = end_from(&rows->src, first),
                            .count = count,
                            .row_bytes = rows->src.row_bytes,
                            .crosses_link = crosses_link}};
    return ferry_direct_run(&c.call, NULL, err);
}
