/*
 * The quantizer on the host's threads. The work is cut into parts by its shape alone, so the result
 * does not depend on the number of threads.
 */
#include <fenv.h>

#include "base/alloc.h"
#include "base/thread_pool.h"
#include "engine/submit.h"
#include "kernels/quantizer/host.h"
#include "quantize/request.h"

enum {
    PART_VALUES = 64 << 10,
    MOST_PIECES = 1024, /* well within what the copiers' queue holds */
};

/* Some whole columns, or some of a column that is taller than a part. */
typedef struct part {
    const ferry_columns *matrix;
    int64_t column;
    int64_t columns;
    int64_t piece;
    int64_t pieces; /* 0 for whole columns */
    ferry_tally tally;
} part;

/* Every part ends one round before any begins the next. Only tall columns need the first two. */
typedef enum work_round {
    FIND_MEANS,
    FIND_RANGES,
    CODE,
} work_round;

typedef struct host_quantize {
    ferry_task task; /* first, so that a pointer to it is one to this */
    ferry_job *job;
    ferry_quantize_item *items;
    work_round round;
    size_t part_count;
    part parts[];

} host_quantize;

static void end(host_quantize *work)
{
    ferry_job *job = work->job;
    ferry_free(work->items);
    ferry_free(work);
    if (job != NULL)
        ferry_job_end_task(job, &(ferry_error){.status = FERRY_OK});
}

/* Gives the number of parts, and lists them unless `parts` is NULL. */
static size_t cut(const ferry_columns *matrix, part *parts)
{
    const int64_t columns = ferry_column_count(matrix);
    const int64_t pieces = ferry_divide_up(matrix->rows, PART_VALUES);
    const int64_t width = pieces > 1 ? 1 : PART_VALUES / matrix->rows;
    const int64_t count = ferry_divide_up(columns, width) * pieces;
    for (int64_t i = 0; parts != NULL && i < count; i++)
        parts[i] = (part){.matrix = matrix,
                          .column = i / pieces * width,
                          .columns = width,
                          .piece = i % pieces,
                          .pieces = pieces > 1 ? pieces : 0};
    return (size_t)count;
}

static ferry_statistic statistic_of(const host_quantize *work, const part *p)
{
    return work->round == FIND_MEANS ? FERRY_SUM : p->matrix->statistic;
}

static void run_part(const host_quantize *work, part *p)
{
    const ferry_columns slice = ferry_columns_slice(p->matrix, p->column, p->columns);
    const ferry_column_loops *loops = ferry_column_loops_for(ferry_isa_best(), slice.dtype);
    const int64_t words = PART_VALUES * slice.bits / (8 * ferry_word_bytes(slice.dtype));
    if (p->pieces == 0 && work->round == CODE)
        loops->code(&slice);
    else if (work->round == CODE)
        loops->code_words(&slice, p->piece * words,
                          ferry_least((p->piece + 1) * words, slice.words));
    else if (p->pieces > 0)
        p->tally = loops->tally(&slice, statistic_of(work, p), p->piece * PART_VALUES,
                                ferry_least((p->piece + 1) * PART_VALUES, slice.count));
}

static void settle_tall_columns(const host_quantize *work)
{
    for (const part *p = work->parts; p < work->parts + work->part_count; p++) {
        if (p->pieces == 0 || p->piece != 0)
            continue;
        const ferry_columns column = ferry_columns_slice(p->matrix, p->column, 1);
        ferry_tally whole = p->tally;
        for (int64_t piece = 1; piece < p->pieces; piece++)
            whole = ferry_tally_join(statistic_of(work, p), whole, p[piece].tally);
        ferry_column_loops_for(ferry_isa_best(), column.dtype)
            ->settle(&column, statistic_of(work, p), whole);
    }
}

/* The thread may be the caller's, which may flush subnormals, round in another way, or trap. */
static fenv_t use_default_arithmetic(void)
{
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static void run_piece(ferry_task *task, size_t piece)
{
    host_quantize *work = (host_quantize *)task;
    const fenv_t callers = use_default_arithmetic();
    for (size_t i = piece * work->part_count / task->pieces;
         i < (piece + 1) * work->part_count / task->pieces; i++)
        run_part(work, &work->parts[i]);
    fesetenv(&callers);
}

static void finish_round(ferry_task *task)
{
    host_quantize *work = (host_quantize *)task;
    if (work->round == CODE) {
        end(work);
        return;
    }
    const fenv_t callers = use_default_arithmetic();
    settle_tall_columns(work);
    fesetenv(&callers);
    work->round++;
    ferry_threads_post(FERRY_COPIERS, task);
}

static void begin(void *context, ferry_job *job)
{
    host_quantize *work = context;
    work->job = job;
    if (ferry_job_check(job, NULL) != FERRY_OK) {
        end(work);
        return;
    }
    /* With a backlog, many small pieces would only fill the queue. */
    work->task.pieces = ferry_min(
        work->part_count, ferry_copiers_are_backlogged() ? ferry_running_copiers() : MOST_PIECES);
    ferry_threads_post(FERRY_COPIERS, &work->task);
    ferry_threads_wake_one();
}

/* Takes over the request's items. Returns NULL, and leaves them, if there is no memory. */
static host_quantize *cut_into_parts(ferry_quantize_request *request, ferry_error *err)
{
    size_t count = 0;
    for (size_t i = 0; i < request->count; i++)
        count += cut(&request->items[i].columns, NULL);
    host_quantize *work = ferry_malloc(1, sizeof(*work) + count * sizeof(part), err);
    if (work == NULL)
        return NULL;
    *work = (host_quantize){
        .task = {.run = run_piece, .finish = finish_round}, .items = request->items, .round = CODE};
    for (size_t i = 0; i < request->count; i++) {
        const ferry_columns *matrix = &work->items[i].columns;
        if (!request->is_decoding && matrix->rows > PART_VALUES)
            work->round = matrix->statistic == FERRY_DEVIATIONS ? FIND_MEANS : FIND_RANGES;
        work->part_count += cut(matrix, work->parts + work->part_count);
    }
    request->items = NULL;
    return work;
}

static bool is_one_part(const ferry_quantize_request *request)
{
    int64_t values = 0;
    for (size_t i = 0; i < request->count && values <= PART_VALUES; i++)
        values += ferry_column_count(&request->items[i].columns) * request->items[i].columns.rows;
    return values <= PART_VALUES;
}

static void run_alone(const ferry_quantize_request *request)
{
    const fenv_t callers = use_default_arithmetic();
    for (const ferry_quantize_item *item = request->items; item < request->items + request->count;
         item++)
        ferry_column_loops_for(ferry_isa_best(), item->columns.dtype)->code(&item->columns);
    fesetenv(&callers);
}

ferry_status ferry_quantize_on_host(ferry_quantize_request *request, ferry_ticket **ticket,
                                    ferry_error *err)
{
    ferry_streams streams;
    FERRY_TRY(ferry_streams_find(&streams, request->options.stream, request->pinning_gpus, err));
    if (ticket == NULL && streams.count == 0 && is_one_part(request)) {
        run_alone(request);
        return FERRY_OK;
    }
    host_quantize *work = cut_into_parts(request, err);
    if (work == NULL)
        return FERRY_E_NOMEM;
    ferry_job *job = NULL;
    const ferry_job_spec spec = {.kind = FERRY_JOB_HOST_TASK,
                                 .streams =
                                     FERRY_WAITS(host_quantize_for_streams) ? &streams : NULL,
                                 .run = begin,
                                 .context = work,
                                 .gpus = request->pinning_gpus,
                                 .defers_wake = ticket == NULL};
    const ferry_status status = ferry_submit(&spec, ticket != NULL ? ticket : &job, err);
    if (status != FERRY_OK)
        end(work);
    return job != NULL ? ferry_job_join(job, err) : status;
}
