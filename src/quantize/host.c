/*
 * The quantizer on the host's threads. The work is cut into shares by its shape alone, so the bytes
 * do not depend on the number of threads.
 */
#include <fenv.h>

#include "base/alloc.h"
#include "base/thread_pool.h"
#include "engine/engine.h"
#include "kernels/quantizer/host.h"
#include "quantize/runners.h"

enum {
    SHARE_VALUES = 64 << 10,
    MOST_PIECES = 1024, /* well within what the team queues */
};

/* Some whole columns, or some of a column that is taller than a share. */
typedef struct share {
    const ferry_columns *matrix;
    int64_t column;
    int64_t columns;
    int64_t part;
    int64_t parts; /* 0 for whole columns */
    ferry_tally tally;
} share;

/* Every share ends one round before any begins the next. Only tall columns need the first two. */
typedef enum stage {
    FIND_MEANS,
    FIND_RANGES,
    CODE,
} stage;

typedef struct crew {
    ferry_errand errand;
    ferry_task task;
    ferry_leaf *leaves;
    share *shares;
    size_t share_count;
    stage stage;
    bool has_begun;
    atomic_bool is_over;
} crew;

static crew *crew_of(ferry_task *task)
{
    return (crew *)((char *)task - offsetof(crew, task));
}

/* Gives the number of shares, and lists them unless `shares` is NULL. */
static size_t cut(const ferry_columns *matrix, share *shares)
{
    const int64_t columns = ferry_column_count(matrix);
    const int64_t parts = ferry_divide_up(matrix->rows, SHARE_VALUES);
    const int64_t width = parts > 1 ? 1 : SHARE_VALUES / matrix->rows;
    const int64_t count = ferry_divide_up(columns, width) * parts;
    for (int64_t i = 0; shares != NULL && i < count; i++)
        shares[i] =
            (share){matrix, i / parts * width, width, i % parts, .parts = parts > 1 ? parts : 0};
    return (size_t)count;
}

static ferry_statistic statistic_of(const crew *c, const share *s)
{
    return c->stage == FIND_MEANS ? FERRY_SUM : s->matrix->statistic;
}

static void run_share(const crew *c, share *s)
{
    const ferry_columns slice = ferry_columns_slice(s->matrix, s->column, s->columns);
    const ferry_column_loops *loops = ferry_column_loops_for(ferry_isa_best(), slice.dtype);
    const int64_t words = SHARE_VALUES * slice.bits / (8 * ferry_word_bytes(slice.dtype));
    if (s->parts == 0 && c->stage == CODE)
        loops->code(&slice);
    else if (c->stage == CODE)
        loops->code_words(&slice, s->part * words, ferry_least((s->part + 1) * words, slice.words));
    else if (s->parts > 0)
        s->tally = loops->tally(&slice, statistic_of(c, s), s->part * SHARE_VALUES,
                                ferry_least((s->part + 1) * SHARE_VALUES, slice.count));
}

static void settle_tall_columns(const crew *c)
{
    for (const share *s = c->shares; s < c->shares + c->share_count; s++) {
        if (s->parts == 0 || s->part != 0)
            continue;
        const ferry_columns column = ferry_columns_slice(s->matrix, s->column, 1);
        ferry_tally whole = s->tally;
        for (int64_t part = 1; part < s->parts; part++)
            whole = ferry_tally_join(statistic_of(c, s), whole, s[part].tally);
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
    const crew *c = crew_of(task);
    const fenv_t callers = use_default_arithmetic();
    for (size_t i = piece * c->share_count / task->pieces;
         i < (piece + 1) * c->share_count / task->pieces; i++)
        run_share(c, &c->shares[i]);
    fesetenv(&callers);
}

static void finish_stage(ferry_task *task)
{
    crew *c = crew_of(task);
    if (c->stage == CODE) {
        c->is_over = true;
        return;
    }
    const fenv_t callers = use_default_arithmetic();
    settle_tall_columns(c);
    fesetenv(&callers);
    c->stage++;
    ferry_team_post(FERRY_COPIERS, task);
}

static bool advance(ferry_errand *errand, ferry_job *job)
{
    crew *c = (crew *)errand;
    if (c->has_begun)
        return c->is_over;
    if (job->has_failed)
        return true;
    if (ferry_copiers_are_swamped())
        return false;
    c->has_begun = true;
    ferry_team_post(FERRY_COPIERS, &c->task);
    ferry_team_rouse();
    return false;
}

static void dismiss(ferry_errand *errand)
{
    crew *c = (crew *)errand;
    ferry_free(c->shares);
    ferry_free(c->leaves);
    ferry_free(c);
}

static ferry_status gather_crew(ferry_sheaf *sheaf, crew **gathered, ferry_error *err)
{
    size_t count = 0;
    for (size_t i = 0; i < sheaf->count; i++)
        count += cut(&sheaf->leaves[i].columns, NULL);
    crew *c = ferry_calloc(1, sizeof(*c), err);
    share *shares = ferry_malloc(count, sizeof(*shares), err);
    if (c == NULL || shares == NULL) {
        ferry_free(shares);
        ferry_free(c);
        return FERRY_E_NOMEM;
    }
    c->errand = (ferry_errand){advance, dismiss};
    c->task.run = run_piece;
    c->task.finish = finish_stage;
    c->task.pieces = ferry_min(count, MOST_PIECES);
    c->leaves = sheaf->leaves;
    c->shares = shares;
    c->stage = CODE;
    for (size_t i = 0; i < sheaf->count; i++) {
        const ferry_columns *matrix = &c->leaves[i].columns;
        if (!sheaf->is_decoding && matrix->rows > SHARE_VALUES)
            c->stage = matrix->statistic == FERRY_DEVIATIONS ? FIND_MEANS : FIND_RANGES;
        c->share_count += cut(matrix, shares + c->share_count);
    }
    sheaf->leaves = NULL;
    *gathered = c;
    return FERRY_OK;
}

static ferry_status start(ferry_sheaf *sheaf, const ferry_streams *streams, ferry_job **started,
                          ferry_error *err)
{
    ferry_job *job = NULL;
    crew *c = NULL;
    FERRY_TRY(ferry_job_create(NULL, streams->count, &job, err));
    job->gpus = sheaf->pinning_gpus;
    ferry_status status = gather_crew(sheaf, &c, err);
    if (status == FERRY_OK) {
        ferry_job_give_errand(job, &c->errand);
        status = ferry_engine_start(job, streams, err);
    }
    if (status == FERRY_OK)
        *started = job;
    else
        ferry_ticket_release(job);
    return status;
}

static bool is_one_share(const ferry_sheaf *sheaf)
{
    int64_t values = 0;
    for (size_t i = 0; i < sheaf->count && values <= SHARE_VALUES; i++)
        values += ferry_column_count(&sheaf->leaves[i].columns) * sheaf->leaves[i].columns.rows;
    return values <= SHARE_VALUES;
}

static void run_alone(const ferry_sheaf *sheaf)
{
    const fenv_t callers = use_default_arithmetic();
    for (const ferry_leaf *leaf = sheaf->leaves; leaf < sheaf->leaves + sheaf->count; leaf++)
        ferry_column_loops_for(ferry_isa_best(), leaf->columns.dtype)->code(&leaf->columns);
    fesetenv(&callers);
}

ferry_status ferry_sheaf_run_on_host(ferry_sheaf *sheaf, ferry_ticket **ticket, ferry_error *err)
{
    ferry_streams streams;
    FERRY_TRY(ferry_streams_find(&streams, sheaf->options.stream, sheaf->pinning_gpus, err));
    if (ticket == NULL && streams.count == 0 && is_one_share(sheaf)) {
        run_alone(sheaf);
        return FERRY_OK;
    }
    ferry_job *job = NULL;
    FERRY_TRY(start(sheaf, &streams, &job, err));
    if (ticket != NULL) {
        ferry_team_rouse();
        *ticket = job;
        return FERRY_OK;
    }
    const ferry_status status = ferry_ticket_wait(job, FERRY_DONE, FERRY_FOREVER, err);
    ferry_ticket_release(job);
    return status;
}
