#include "engine/dispatch.h"

#include <string.h>

#include "base/clock.h"
#include "engine/chunk_op.h"
#include "engine/dependencies.h"
#include "engine/tuner.h"

enum {
    UNSTAGED_OPS = 9,
    /* For one job. More would only crowd the shared cache, and hold up the next job longer. */
    MOST_BYTES_ON_LINK = 32 << 20,
};

typedef struct ferry_slot_pool {
    ferry_chunk_op *idle; /* last in, first out, so that a job keeps to the slots that are cached */
    ferry_job_queue waiting; /* jobs whose next chunk needs this pool */
    ferry_chunk_op ops[FERRY_MAX_SLOTS];
} ferry_slot_pool;

static struct {
    _Atomic(ferry_chunk_op *) back_from_host; /* a stack, which any thread pushes onto */
    bool (*run_pass)(void);

    ferry_chunk_op *on_gpu; /* oldest first */
    size_t in_flight;
    ferry_slot_pool pools[FERRY_SLOT_POOL_COUNT];
    ferry_stopwatch route_watches[FERRY_ROUTE_COUNT][2]; /* by whether the stage is on a GPU */

    /* A sample_epoch is jobs that have the engine to themselves, each overlapping only its
     * previous. */
    ferry_tuner tuners[2]
                      [2]; /* by whether an upload overlaps its previous, and the host converts */
    uint64_t sample_epoch;
    const ferry_job *last_begun;
    uint64_t last_finished_ns;
} state;

static void release_op(ferry_chunk_op *op)
{
    op->next = op->pool->idle;
    op->pool->idle = op;
}

ferry_slot_pool_id ferry_slot_pool_for(const ferry_route_group *group, bool is_cold)
{
    switch (group->route) {
    case FERRY_ROUTE_UPLOAD:
        return FERRY_UPLOAD_SLOTS;
    case FERRY_ROUTE_SHUFFLE: /* plain runs need a slot for its table alone */
        return ferry_group_converts(group) ? FERRY_NO_SLOTS : FERRY_UPLOAD_SLOTS;
    case FERRY_ROUTE_DOWNLOAD:
    case FERRY_ROUTE_RELAY:
        return FERRY_DOWNLOAD_SLOTS;
    default:
        return ferry_group_mirrors_file(group) && (is_cold || group->dst.file != NULL)
                   ? FERRY_UPLOAD_SLOTS
                   : FERRY_NO_SLOTS;
    }
}

/* ---- Jobs ---- */

static void finish_if_over(ferry_job *job)
{
    if (job->is_listed || job->bytes_in_flight > 0)
        return;
    if (job->launched > 0) {
        const uint64_t now = ferry_now_ns();
        if (job->tuner != NULL && job->sample_epoch == state.sample_epoch && !job->has_failed)
            ferry_tuner_record(job->tuner, job->plan->bytes, job->store,
                               now - ferry_max(job->started_ns, state.last_finished_ns));
        state.last_finished_ns = now;
    }
    ferry_sequence_reach(job, FERRY_IS_DONE);
}

static bool has_more(ferry_job *job)
{
    ferry_job_apply_cancel(job);
    return job->launched < job->chunk_count && !job->has_failed;
}

static const ferry_route_group *group_of(const ferry_job *job, const ferry_chunk *chunk)
{
    return &job->plan->groups[chunk->runs->group];
}

void ferry_dispatch_enqueue(ferry_job *job)
{
    job->is_listed = has_more(job);
    if (!job->is_listed) {
        ferry_sequence_reach(job, FERRY_IS_LAUNCHED);
        finish_if_over(job);
        return;
    }
    const ferry_chunk *chunk = &job->plan->chunks[job->launched];
    const ferry_route_group *group = group_of(job, chunk);
    job->next_is_cold = ferry_chunk_is_cold(job->plan, chunk);
    ferry_job_push(&state.pools[ferry_slot_pool_for(group, job->next_is_cold)].waiting, job);
}

/* ---- Stages ---- */

static void time_stage(ferry_chunk_op *op, int change)
{
    const uint64_t now = ferry_now_ns();
    const bool is_on_gpu = op->stage.is_on_gpu;
    const ferry_route route = op->group->route;
    ferry_stopwatch_step(is_on_gpu ? &op->job->on_gpu : &op->job->on_host, change, now);
    ferry_count_time(route, is_on_gpu,
                     ferry_stopwatch_step(&state.route_watches[route][is_on_gpu], change, now));
    if (change > 0)
        op->trace = ferry_trace_begin(is_on_gpu ? "chunk on the GPU" : "chunk on the host",
                                      op->chunk->bytes);
    else
        ferry_trace_end(op->trace);
}

static void count_chunk(ferry_job *job, size_t *counter, unsigned moment)
{
    if (++*counter == job->chunk_count)
        ferry_sequence_reach(job, moment);
}

static void complete(ferry_chunk_op *op)
{
    ferry_job *job = op->job;
    if (!job->has_failed) {
        job->bytes_done += op->chunk->bytes;
        ferry_count_bytes(op->group->route, op->reads_direct, op->chunk->bytes);
    }
    release_op(op);
    state.in_flight--;
    job->bytes_in_flight -= op->chunk->bytes;
    finish_if_over(job);
}

static void return_on_copier(ferry_task *task)
{
    ferry_chunk_op *op = (ferry_chunk_op *)task;
    op->next = state.back_from_host;
    while (!atomic_compare_exchange_weak(&state.back_from_host, &op->next, op)) {
    }
    state.run_pass();
}

static void return_on_disk_thread(ferry_task *task)
{
    return_on_copier(task);
    ferry_threads_wake_one(); /* this thread will not see to what the turn started */
}

static void start_stage(ferry_chunk_op *op, ferry_stage stage)
{
    op->stage = stage;
    time_stage(op, 1);
    if (!stage.is_on_gpu) {
        ferry_host_stage_start(op, return_on_copier, return_on_disk_thread);
        return;
    }
    ferry_error failure;
    if (ferry_gpu_stage_start(op, &failure) != FERRY_OK) {
        ferry_job_fail(op->job, &failure);
        time_stage(op, -1);
        complete(op);
        return;
    }
    ferry_chunk_op **end = &state.on_gpu;
    while (*end != NULL)
        end = &(*end)->next;
    op->next = NULL;
    *end = op;
    if (!stage.writes_slot)
        count_chunk(op->job, &op->job->chunks_queued, FERRY_IS_QUEUED);
}

static void end_stage(ferry_chunk_op *op)
{
    ferry_job *job = op->job;
    const ferry_stage stage = op->stage;
    time_stage(op, -1);
    if (!stage.reads_slot)
        count_chunk(job, &job->chunks_read, FERRY_IS_READ);
    if (!stage.writes_slot && !stage.is_on_gpu)
        count_chunk(job, &job->chunks_queued, FERRY_IS_QUEUED);

    if (stage.writes_slot && !job->has_failed)
        start_stage(op, (ferry_stage){.is_on_gpu = op->group->dst.gpu, .reads_slot = true});
    else
        complete(op);
}

/* ---- Launching ---- */

static void begin_job(ferry_job *job)
{
    const ferry_plan *plan = job->plan;
    const bool is_plain_upload = plan->group_count == 1 &&
                                 plan->groups->route == FERRY_ROUTE_UPLOAD &&
                                 plan->groups->src.file == NULL;
    const bool overlaps = state.in_flight > 0;
    const bool intrudes = overlaps && job->previous != state.last_begun;
    const bool was_quiet = !overlaps || (!intrudes && job->previous->tuner != NULL);
    state.sample_epoch += intrudes;
    state.last_begun = job;

    ferry_tuner *tuner = &state.tuners[overlaps && !intrudes][plan->groups->converts_src];
    job->sample_epoch = state.sample_epoch;
    job->tuner = is_plain_upload && was_quiet ? tuner : NULL;
    job->store =
        ferry_tuner_choose(tuner, plan->bytes, ferry_guess_store(plan->chunks), job->tuner != NULL);
}

static void launch(ferry_slot_pool *pool, ferry_job *job)
{
    if (job->launched == 0)
        begin_job(job);
    ferry_chunk_op *op = pool->idle;
    pool->idle = op->next;
    state.in_flight++;
    op->job = job;
    op->chunk = &job->plan->chunks[job->launched++];
    op->group = group_of(job, op->chunk);
    op->is_cold = job->next_is_cold;
    op->reads_direct = false;
    job->bytes_in_flight += op->chunk->bytes;

    const ferry_route_group *group = op->group;
    const bool is_staged = op->slot.memory != NULL && group->route != FERRY_ROUTE_SHUFFLE;
    if (group->route == FERRY_ROUTE_DOWNLOAD)
        ferry_slot_advance(&op->slot, op->chunk->end - op->chunk->origin);
    else
        op->slot.data = op->slot.memory;
    start_stage(op, (ferry_stage){
                        .is_on_gpu = group->src.gpu != NULL || group->route == FERRY_ROUTE_DMA,
                        .writes_slot = is_staged,
                    });
}

/* The last op is kept for a job that has none in the air. */
static bool has_its_share(const ferry_slot_pool *pool, const ferry_job *job)
{
    const ferry_chunk *next = &job->plan->chunks[job->launched];
    const ferry_route_group *group = group_of(job, next);
    const bool is_capped = pool->idle->slot.memory != NULL || group->dst.file != NULL ||
                           (group->dst.gpu == NULL) != (group->src.gpu == NULL);
    return job->bytes_in_flight > 0 &&
           (pool->idle->next == NULL ||
            (is_capped && job->bytes_in_flight + next->bytes > MOST_BYTES_ON_LINK));
}

/* One chunk for each job in turn. */
static bool launch_from(ferry_slot_pool *pool)
{
    bool advanced = false;
    ferry_job_queue passed_over = {0};
    while (pool->waiting.first != NULL && pool->idle != NULL) {
        ferry_job *job = ferry_job_pop(&pool->waiting);
        const bool may_launch = has_more(job);
        if (may_launch && has_its_share(pool, job)) {
            ferry_job_push(&passed_over, job);
            continue;
        }
        if (may_launch)
            launch(pool, job);
        ferry_dispatch_enqueue(job);
        advanced = true;
    }
    if (passed_over.first != NULL) {
        passed_over.last->next = pool->waiting.first;
        if (pool->waiting.first == NULL)
            pool->waiting.last = passed_over.last;
        pool->waiting.first = passed_over.first;
    }
    return advanced;
}

bool ferry_dispatch_launch(void)
{
    bool advanced = false;
    for (int id = 0; id < FERRY_SLOT_POOL_COUNT; id++)
        advanced |= launch_from(&state.pools[id]);
    return advanced;
}

/* ---- Collecting ---- */

bool ferry_dispatch_has_returns(void)
{
    return state.back_from_host != NULL;
}

static bool collect_from_host(void)
{
    if (!ferry_dispatch_has_returns())
        return false;
    for (ferry_chunk_op *op = atomic_exchange(&state.back_from_host, NULL), *next; op != NULL;
         op = next) {
        next = op->next;
        end_stage(op);
    }
    return true;
}

static bool is_behind_another(const ferry_chunk_op *op)
{
    for (const ferry_chunk_op *older = state.on_gpu; older != op; older = older->next) {
        if (older->stream == op->stream)
            return true;
    }
    return false;
}

static bool has_left_gpu(ferry_chunk_op *op)
{
    ferry_device *gpu = op->gpu;
    bool has_happened = false;
    ferry_error failure;
    if (gpu->backend->event_query(gpu, op->event, &has_happened, &failure) != FERRY_OK)
        ferry_job_fail(op->job, &failure);
    else if (!has_happened)
        return false;
    gpu->backend->event_destroy(gpu, op->event);
    return true;
}

bool ferry_dispatch_collect(void)
{
    bool advanced = collect_from_host();
    for (ferry_chunk_op **link = &state.on_gpu; *link != NULL;) {
        ferry_chunk_op *op = *link;
        if (is_behind_another(op) || !has_left_gpu(op)) {
            link = &op->next;
            continue;
        }
        *link = op->next;
        end_stage(op);
        advanced = true;
    }
    return advanced;
}

ferry_status ferry_dispatch_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                  ferry_error *err)
{
    for (const ferry_chunk_op *op = state.on_gpu; op != NULL; op = op->next) {
        if (op->job == job)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, op->event, err));
    }
    return FERRY_OK;
}

/* ---- Setting up ---- */

static void add_op(ferry_slot_pool *pool, size_t index, ferry_slot slot)
{
    pool->ops[index].pool = pool;
    pool->ops[index].slot = slot;
    release_op(&pool->ops[index]);
}

void ferry_dispatch_init(bool (*run_pass)(void))
{
    memset(&state, 0, sizeof(state));
    state.run_pass = run_pass;
    for (size_t i = 0; i < UNSTAGED_OPS; i++)
        add_op(&state.pools[FERRY_NO_SLOTS], i, (ferry_slot){0});
}

void ferry_dispatch_attach_staging(ferry_slot_pool_id id, const ferry_staging *staging)
{
    for (size_t i = staging->slot_count; i-- > 0;)
        add_op(&state.pools[id], i, ferry_staging_slot(staging, i));
}

void ferry_dispatch_detach_staging(void)
{
    state.pools[FERRY_UPLOAD_SLOTS].idle = NULL;
    state.pools[FERRY_DOWNLOAD_SLOTS].idle = NULL;
    memset(state.tuners, 0, sizeof(state.tuners));
}
