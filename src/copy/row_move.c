#include "copy/row_move.h"

#include <string.h>

#include <tensorferry/scratch.h>

#include "copy/copy.h"
#include "direct/rows.h"

enum {
    /* A kernel cannot be cancelled, so each gets about what a link moves between two reports. */
    MOST_KERNEL_BYTES = 1 << 30,
    WINDOW_BYTES = 32 << 20,
    /* Converting a row by itself costs a microsecond or a launch, which few or long rows can bear.
     */
    FEW_ROWS = 8,
    LONG_ROW_BYTES = 1 << 20,
    /* Planning more rows than this takes long enough that the first had better move meanwhile. */
    MOST_ROWS_AT_ONCE = 8192,
    MOST_HEAD_BYTES = 32 << 20,
};

static const ferry_copy_options unordered = {.struct_size = sizeof(unordered),
                                             .stream = FERRY_STREAM_NONE};

/* Says that `done` rows have arrived. It fails if the callback cancels before the end. */
static ferry_status report_progress(const ferry_row_move *m, size_t done, ferry_error *err)
{
    const uint64_t row_bytes = m->rows.src.row_bytes;
    if (m->options.progress == NULL ||
        m->options.progress(m->options.progress_context, done * row_bytes,
                            m->rows.count * row_bytes) ||
        done == m->rows.count)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_CANCELLED, "the transfer was cancelled");
}

/* ---- Straight from the source to the destination ---- */

static ferry_status move_by_kernel(const ferry_row_move *m, ferry_device *gpu, ferry_error *err)
{
    const size_t most = ferry_max(MOST_KERNEL_BYTES / m->rows.src.row_bytes, 1);
    for (size_t done = 0; done < m->rows.count;) {
        const size_t count = ferry_min(most, m->rows.count - done);
        FERRY_TRY(ferry_direct_rows(gpu, &m->rows, done, count, err));
        done += count;
        FERRY_TRY(report_progress(m, done, err));
    }
    return FERRY_OK;
}

static ferry_status run_rows(const ferry_rows *rows, size_t first, size_t end,
                             const ferry_copy_options *options, ferry_ticket **ticket,
                             ferry_error *err)
{
    ferry_plan plan;
    FERRY_TRY(ferry_plan_rows(&plan, rows, first, end, err));
    const ferry_status status = ferry_work_run(&(ferry_work){.plan = &plan}, options, ticket, err);
    ferry_plan_free(&plan);
    return status;
}

/* The first rows of a long list, which move while the others are planned. */
typedef struct head {
    const ferry_row_move *move;
    ferry_ticket *ticket;
    size_t count;
} head;

/* Only raw rows that cannot overlap are split, since no check of the later ones can fail. */
static size_t count_head(const ferry_rows *rows)
{
    const bool is_split = rows->count > MOST_ROWS_AT_ONCE && rows->src.row_bytes > 0 &&
                          ferry_rows_are_raw(rows) && !ferry_rows_may_overlap(rows);
    return is_split ? ferry_min(rows->count / 4, MOST_HEAD_BYTES / rows->src.row_bytes) : 0;
}

/* The end is reported only once the head has arrived too. */
static bool report_with_head(void *context, uint64_t done, uint64_t total)
{
    const head *h = context;
    const ferry_copy_options *options = &h->move->options;
    return done == total ||
           options->progress(options->progress_context, ferry_ticket_progress(h->ticket) + done,
                             h->count * h->move->rows.src.row_bytes + total);
}

static ferry_status move_by_plan(const ferry_row_move *m, ferry_error *err)
{
    head h = {.move = m, .count = count_head(&m->rows)};
    ferry_copy_options options = unordered;
    options.progress = m->options.progress;
    options.progress_context = m->options.progress_context;
    if (h.count == 0)
        return run_rows(&m->rows, 0, m->rows.count, &options, NULL, err);

    FERRY_TRY(run_rows(&m->rows, 0, h.count, &unordered, &h.ticket, err));
    options.progress = options.progress != NULL ? report_with_head : NULL;
    options.progress_context = &h;
    const ferry_status status = run_rows(&m->rows, h.count, m->rows.count, &options, NULL, err);
    if (status != FERRY_OK) {
        ferry_ticket_cancel(h.ticket);
        (void)ferry_job_join(h.ticket, NULL);
        return status;
    }
    FERRY_TRY(ferry_job_join(h.ticket, err));
    return report_progress(m, m->rows.count, err);
}

static ferry_status move_straight(const ferry_row_move *m, ferry_error *err)
{
    ferry_device *gpu = m->are_indexes_pinned ? ferry_direct_rows_gpu(&m->rows) : NULL;
    if (gpu != NULL) {
        /* A GPU that is too full to start a kernel can still do DMAs. */
        ferry_error failure = {0};
        if (move_by_kernel(m, gpu, &failure) != FERRY_E_NOMEM)
            return ferry_error_forward(err, &failure);
    }
    return move_by_plan(m, err);
}

/*
 * ---- Through windows ----
 *
 * A window is scratch memory that holds some rows of an indexed table side by side, in its dtype.
 * The rows are gathered into the source's window, converted as one tensor, and scattered from the
 * destination's window. A table with no index needs no window.
 */

static ferry_device *gpu_of(const ferry_rows *rows)
{
    return rows->dst.side.space.gpu != NULL ? rows->dst.side.space.gpu : rows->src.side.space.gpu;
}

static bool suits_window(const ferry_row_table *table)
{
    return table->index == NULL || (table->has_dense_rows && table->row_bytes < LONG_ROW_BYTES);
}

static bool suit_windows(const ferry_rows *rows)
{
    return rows->count > FEW_ROWS && rows->src.row_bytes > 0 && !ferry_rows_are_raw(rows) &&
           (rows->dst.index != NULL || rows->src.index != NULL) && suits_window(&rows->dst) &&
           suits_window(&rows->src) && !ferry_rows_may_overlap(rows);
}

/* The bytes that each row takes in the table's window. */
static uint64_t window_row_bytes(const ferry_row_table *table)
{
    return table->index != NULL ? table->row_bytes : 0;
}

/* Where the conversion finds or leaves `count` rows from position `first`. */
static ferry_status view_window(ferry_row_range *range, const ferry_row_table *table, void *window,
                                size_t first, size_t count, ferry_error *err)
{
    const ferry_view *view = table->view;
    if (table->index == NULL)
        return ferry_row_range_take(range, view, (int64_t)first, (int64_t)count, err);
    memcpy(range->shape, view->shape, (size_t)view->rank * sizeof(*view->shape));
    range->shape[0] = (int64_t)count;
    range->view = ferry_view_of_shape(view->dtype, view->rank, range->shape);
    range->view.data = window;
    return FERRY_OK;
}

/* Gathers the source's window, or scatters the destination's, if that table has an index. */
static ferry_status move_window(const ferry_row_move *m, ferry_role role, const ferry_view *window,
                                size_t first, ferry_error *err)
{
    ferry_row_move step = {.rows = m->rows, .are_indexes_pinned = m->are_indexes_pinned};
    ferry_row_table *table = role == FERRY_DST ? &step.rows.dst : &step.rows.src;
    ferry_row_table *other = role == FERRY_DST ? &step.rows.src : &step.rows.dst;
    if (table->index == NULL)
        return FERRY_OK;
    table->index += first;
    step.rows.count = (size_t)window->shape[0];
    *other = (ferry_row_table){.view = window,
                               .stride = (int64_t)table->row_bytes,
                               .row_bytes = table->row_bytes,
                               .has_dense_rows = true};
    FERRY_TRY(ferry_side_find(&other->side, window, role == FERRY_SRC, m->rows.topology, err));
    return move_straight(&step, err);
}

/* `memory` has room for `most` rows of both windows, with the destination's at `dst_offset`. */
static ferry_status move_through(const ferry_row_move *m, char *memory, size_t dst_offset,
                                 size_t most, ferry_error *err)
{
    for (size_t done = 0; done < m->rows.count;) {
        const size_t count = ferry_min(most, m->rows.count - done);
        ferry_row_range dst;
        ferry_row_range src;
        FERRY_TRY(view_window(&dst, &m->rows.dst, memory + dst_offset, done, count, err));
        FERRY_TRY(view_window(&src, &m->rows.src, memory, done, count, err));
        FERRY_TRY(move_window(m, FERRY_SRC, &src.view, done, err));
        FERRY_TRY(ferry_copy(&dst.view, &src.view, &unordered, err));
        FERRY_TRY(move_window(m, FERRY_DST, &dst.view, done, err));
        done += count;
        FERRY_TRY(report_progress(m, done, err));
    }
    return FERRY_OK;
}

/* FERRY_STREAM_NONE if the caller has no stream on the GPU, which then gives no scratch memory. */
static ferry_stream stream_on(const ferry_streams *streams, const ferry_device *gpu)
{
    for (size_t i = 0; i < streams->count; i++) {
        if (streams->items[i].gpu == gpu)
            return streams->items[i].stream;
    }
    return FERRY_STREAM_NONE;
}

static ferry_status move_by_windows(const ferry_row_move *m, ferry_error *err)
{
    const uint64_t dst_bytes = window_row_bytes(&m->rows.dst);
    const uint64_t src_bytes = window_row_bytes(&m->rows.src);
    const size_t most =
        ferry_min(WINDOW_BYTES / ferry_max(dst_bytes + src_bytes, 1), m->rows.count);
    const size_t dst_offset = ferry_align_up(most * src_bytes, FERRY_DEVICE_ALIGNMENT);
    ferry_device *gpu = gpu_of(&m->rows);
    ferry_device *device = gpu != NULL ? gpu : ferry_cpu();
    ferry_stream stream = stream_on(m->streams, gpu);
    void *memory = NULL;
    if ((gpu != NULL && !ferry_has_kernels(gpu)) ||
        ferry_scratch_alloc(device, dst_offset + most * dst_bytes, stream, &memory, NULL) !=
            FERRY_OK)
        return move_straight(m, err);

    /* The memory is ours only once the stream has reached the allocation. */
    ferry_status status = FERRY_OK;
    if (gpu != NULL)
        status = FERRY_WAIT(rows_for_window, gpu->backend->stream_sync(gpu, stream, err));
    if (status == FERRY_OK)
        status = move_through(m, memory, dst_offset, most, err);
    if (status == FERRY_OK)
        status = ferry_scratch_free(device, memory, stream, err);
    if (status != FERRY_OK)
        (void)ferry_scratch_free(device, memory, stream, NULL);
    return status;
}

/* ---- Choosing ---- */

ferry_device *ferry_row_move_gpu(const ferry_rows *rows)
{
    return ferry_rows_are_raw(rows) ? ferry_direct_rows_gpu(rows) : gpu_of(rows);
}

ferry_status ferry_row_move_run(const ferry_row_move *move, ferry_error *err)
{
    return suit_windows(&move->rows) ? move_by_windows(move, err) : move_straight(move, err);
}
