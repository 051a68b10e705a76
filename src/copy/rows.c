/*
 * ferry_copy_rows(). The host must check the indexes, which the caller's kernels may still be
 * writing. So the call waits for the caller's streams once, first, and no later step follows them.
 */
#include <tensorferry/rows.h>

#include "base/alloc.h"
#include "base/options.h"
#include "copy/copy.h"
#include "copy/row_index.h"
#include "copy/row_move.h"
#include "memory/pinned_pool.h"

typedef struct request {
    ferry_row_move move;
    ferry_row_index dst_index;
    ferry_row_index src_index;
} request;

/* ---- Waiting for the caller's streams ---- */

static ferry_status find_streams(const request *r, ferry_streams *streams, ferry_error *err)
{
    const ferry_side *sides[] = {&r->move.rows.dst.side, &r->move.rows.src.side, &r->dst_index.side,
                                 &r->src_index.side};
    uint64_t gpus = 0;
    uint64_t pinning_gpus = 0;
    for (size_t i = 0; i < FERRY_COUNT_OF(sides); i++) {
        gpus |= ferry_gpu_bit(sides[i]->space.gpu);
        pinning_gpus |= ferry_gpu_bit(sides[i]->location.pinned_by);
    }
    return ferry_streams_find(streams, r->move.options.stream, gpus != 0 ? gpus : pinning_gpus,
                              err);
}

static ferry_status await_streams(const request *r, const ferry_streams *streams, ferry_error *err)
{
    bool are_idle = true;
    for (size_t i = 0; i < streams->count && are_idle; i++) {
        ferry_device *gpu = streams->items[i].gpu;
        are_idle = gpu->backend->stream_is_idle(gpu, streams->items[i].stream);
    }
    if (are_idle)
        return FERRY_OK;

    /* Unlike a wait in the driver, a job with no work can be cancelled. */
    ferry_job *job = NULL;
    const ferry_job_spec spec = {.kind = FERRY_JOB_STAGED, .streams = streams, .defers_wake = true};
    FERRY_TRY(ferry_submit(&spec, &job, err));
    const uint64_t bytes = r->move.rows.count * r->move.rows.src.row_bytes;
    return ferry_wait_with_progress(job, &r->move.options, bytes, err);
}

/* ---- Copying ---- */

/* Reads the table's index, if it has one, into `*room`, and moves `*room` past it. */
static ferry_status read_index(ferry_row_table *table, const ferry_row_index *index, int64_t **room,
                               ferry_error *err)
{
    if (index->view == NULL)
        return FERRY_OK;
    int64_t *values = *room;
    *room += index->view->shape[0];
    table->index = values;
    return ferry_row_index_read(index, table->view->shape[0], values, err);
}

/* `room` is for the values of the indexes. */
static ferry_status read_and_move(request *r, int64_t *room, ferry_error *err)
{
    FERRY_TRY(read_index(&r->move.rows.src, &r->src_index, &room, err));
    FERRY_TRY(read_index(&r->move.rows.dst, &r->dst_index, &room, err));
    return ferry_row_move_run(&r->move, err);
}

static ferry_status copy_rows(request *r, ferry_error *err)
{
    const size_t indexes = r->dst_index.view != NULL && r->src_index.view != NULL ? 2 : 1;
    const size_t room_bytes = indexes * r->move.rows.count * sizeof(int64_t);
    ferry_device *gpu = ferry_row_move_gpu(&r->move.rows);
    void *room = NULL;
    if (gpu != NULL &&
        ferry_pool_alloc(gpu, room_bytes, FERRY_INHERIT_NONE, &room, NULL) == FERRY_OK) {
        r->move.are_indexes_pinned = true;
        const ferry_status status = read_and_move(r, room, err);
        ferry_pinned_free(room, NULL);
        return status;
    }
    room = ferry_malloc(room_bytes, 1, err);
    const ferry_status status = room != NULL ? read_and_move(r, room, err) : FERRY_E_NOMEM;
    ferry_free(room);
    return status;
}

ferry_status ferry_copy_rows(const ferry_view *dst, const ferry_view *dst_index,
                             const ferry_view *src, const ferry_view *src_index,
                             const ferry_copy_options *options, ferry_error *err)
{
    FERRY_REQUIRE(dst, err);
    FERRY_REQUIRE(src, err);
    request r = {.dst_index = {.view = dst_index, .name = "dst_index", .is_dst = true},
                 .src_index = {.view = src_index, .name = "src_index"}};
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_copy_options, &r.move.options, options, err));
    FERRY_TRY(ferry_rows_describe(&r.move.rows, dst, dst_index, src, src_index, &ferry_this_machine,
                                  err));
    FERRY_TRY(ferry_row_index_locate(&r.src_index, err));
    FERRY_TRY(ferry_row_index_locate(&r.dst_index, err));

    ferry_streams streams;
    FERRY_TRY(find_streams(&r, &streams, err));
    if (r.move.rows.count == 0) {
        if (r.move.options.progress != NULL)
            r.move.options.progress(r.move.options.progress_context, 0, 0);
        return FERRY_OK;
    }
    r.move.streams = &streams;
    FERRY_TRY(FERRY_WAIT(rows_for_streams, await_streams(&r, &streams, err)));
    return copy_rows(&r, err);
}
