/*
 * The quantizer on the host's threads. The work is cut into shares by its shape alone, so the bytes
 * do not depend on the number of threads.
 */
#include <fenv.h>

#include "base/alloc.h"
#include "base/thread_pool.h"
#include "engine/submit.h"
#include "kernels/quantizer/host.h"
#include "quantize/runners.h"

enum {
    PART_VALUES = 64 << 10,
    MOST_PIECES = 1024, /* well within what the team queues */
};

/* Some whole columns, or some of a column that is taller than a share. */
typedef struct part {
    const ferry_columns *matrix;
    int64_t column;
    int64_t columns;
    int64_t piece;
    int64_t pieces; /* 0 for whole columns */
    ferry_tally tally;
} part;

/* Every share ends one round before any begins the next. Only tall columns need the first two. */
typedef enum stage {
    FIND_MEANS,
    FIND_RANGES,
    CODE,
} stage;

typedef struct host_quantize {
    ferry_task task; /* first, so that a pointer to it is one to this */
    ferry_job *job;
    ferry_quantize_item *items;
    part *parts;
    size_t part_count;
    stage stage;

} host_quantize;

static void end(host_quantize *c)
{
    ferry_job *job = c->job;
    ferry_free(c->parts);
    ferry_free(c->items);
    ferry_free(c);
    if (job != NULL)
        ferry_job_end_task(job, &(ferry_error){FERRY_OK});
}

/* Gives the number of shares, and lists them unless `parts` is NULL. */
static size_t cut(const ferry_columns *matrix, part *parts)
{
    const int64_t columns = ferry_column_count(matrix);
    const int64_t pieces = ferry_divide_up(matrix->rows, PART_VALUES);
    const int64_t width = pieces > 1 ? 1 : PART_VALUES / matrix->rows;
    const int64_t count = ferry_divide_up(columns, width) * pieces;
    for (int64_t i = 0; parts != NULL && i < count; i++)
        parts[i] = (part){matrix, i / pieces * width, width, i % pieces,
                          .pieces = pieces > 1 ? pieces : 0};
    return (size_t)count;
}

static ferry_statistic statistic_of(const host_quantize *c, const part *s)
{
    return c->stage == FIND_MEANS ? FERRY_SUM : s->matrix->statistic;
}

static void run_part(const host_quantize *c, part *s)
{
    const ferry_columns slice = ferry_columns_slice(s->matrix, s->column, s->columns);
    const ferry_column_loops *loops = ferry_column_loops_for(ferry_isa_best(), slice.dtype);
    const int64_t words = PART_VALUES * slice.bits / (8 * ferry_word_bytes(slice.dtype));
    if (s->pieces == 0 && c->stage == CODE)
        loops->code(&slice);
    else if (c->stage == CODE)
        loops->code_words(&slice, s->piece * words,
                          ferry_least((s->piece + 1) * words, slice.words));
    else if (s->pieces > 0)
        s->tally = loops->tally(&slice, statistic_of(c, s), s->piece * PART_VALUES,
                                ferry_least((s->piece + 1) * PART_VALUES, slice.count));
}

static void settle_tall_columns(const host_quantize *c)
{
    for (const part *s = c->parts; s < c->parts + c->part_count; s++) {
        if (s->pieces == 0 || s->piece != 0)
            continue;
        const ferry_columns column = ferry_columns_slice(s->matrix, s->column, 1);
        ferry_tally whole = s->tally;
        for (int64_t piece = 1; piece < s->pieces; piece++)
            whole = ferry_tally_join(statistic_of(c, s), whole, s[piece].tally);
        ferry_column_loops_for(ferry_isa_best(), column.dtype)
            ->settle(&column, statistic_of(c, s), whole);
    }
}

/* The thread may be the caller's, and set to flush subnormals, round otherwise, or trap. */
static fenv_t use_default_arithmetic(void)
{
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static void run_piece(ferry_task *task, size_t piece)
{
    const host_quantize *c = (host_quantize *)task;
    const fenv_t callers = use_default_arithmetic();
    for (size_t i = piece * c->part_count / task->pieces;
         i < (piece + 1) * c->part_count / task->pieces; i++)
        run_part(c, &c->parts[i]);
    fesetenv(&callers);
}

static void finish_stage(ferry_task *task)
{
    host_quantize *c = (host_quantize *)task;
    if (c->stage == CODE) {
        end(c);
        return;
    }
    const fenv_t callers = use_default_arithmetic();
    settle_tall_columns(c);
    fesetenv(&callers);
    c->stage++;
    ferry_threads_post(FERRY_COPIERS, task);
}

static void begin(void *context, ferry_job *job)
{
    host_quantize *c = context;
    c->job = job;
    if (ferry_job_check(job, NULL) != FERRY_OK) {
        end(c);
        return;
    }
    /* With a backlog, many small pieces would only fill the queue. */
    c->task.pieces = ferry_min(
        c->part_count, ferry_copiers_are_backlogged() ? ferry_running_copiers() : MOST_PIECES);
    ferry_threads_post(FERRY_COPIERS, &c->task);
    ferry_threads_wake_one();
}

static ferry_status cut_into_parts(ferry_quantize_request *request, host_quantize **made,
                                   ferry_error *err)
{
    size_t count = 0;
    for (size_t i = 0; i < request->count; i++)
        count += cut(&request->items[i].columns, NULL);
    host_quantize *c = ferry_calloc(1, sizeof(*c), err);
    part *parts = ferry_malloc(count, sizeof(*parts), err);
    if (c == NULL || parts == NULL) {
        ferry_free(parts);
        ferry_free(c);
        return FERRY_E_NOMEM;
    }

    c->task.run = run_piece;
    c->task.finish = finish_stage;

    c->items = request->items;
    c->parts = parts;
    c->stage = CODE;
    for (size_t i = 0; i < request->count; i++) {
        const ferry_columns *matrix = &c->items[i].columns;
        if (!request->is_decoding && matrix->rows > PART_VALUES)
            c->stage = matrix->statistic == FERRY_DEVIATIONS ? FIND_MEANS : FIND_RANGES;
        c->part_count += cut(matrix, parts + c->part_count);
    }
    request->items = NULL;
    *made = c;
    return FERRY_OK;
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
    host_quantize *c = NULL;
    ferry_job *job = NULL;
    FERRY_TRY(cut_into_parts(request, &c, err));
    const ferry_job_spec spec = {.kind = FERRY_JOB_HOST_TASK,
                                 .streams =
                                     FERRY_WAITS(host_quantize_for_streams) ? &streams : NULL,
                                 .run = begin,
                                 .context = c,
                                 .gpus = request->pinning_gpus,
                                 .defers_wake = ticket == NULL};
    const ferry_status status = ferry_submit(&spec, ticket != NULL ? ticket : &job, err);
    if (status != FERRY_OK)
        end(c);
    return job != NULL ? ferry_job_join(job, err) : status;
}
