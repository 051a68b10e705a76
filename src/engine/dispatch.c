#include "engine/dispatch.h"

#include <string.h>

#include "engine/dependencies.h"
#include "engine/stages.h"
#include "engine/tuner.h"

enum {
    UNSTAGED_OPS = 9,
    /* For one link of one job. More would only crowd the CPU's cache, and delay the next job. */
    MOST_BYTES_ON_LINK = 32 << 20,
    CHUNKS_PER_PROBE = 4,
    /* Remote slots come in whole stagings, so there may be some more than were wanted. */
    MOST_OPS = FERRY_MAX_DEPTH + FERRY_MAX_SLOTS,
};

/* Links whose next chunk needs a slot, first come first served. */
typedef struct line {
    ferry_link_queue *first;
    ferry_link_queue *last;
    size_t free_slots; /* how many more ops the line may have in flight */
} line;

typedef struct ferry_slot_pool {
    ferry_chunk_op *idle; /* last in, first out, so that a job keeps to slots that are cached */
    line for_disk;        /* these chunks may take long, so they get only about half the slots */
    line for_memory;
    bool is_remote; /* all its chunks are slow, so it keeps no slots for memory */
    size_t op_count;
    ferry_chunk_op ops[MOST_OPS];
} slot_pool;

/* The first two pools have no staging. Then come those of each node, by kind of slot. */
enum {
    UNSTAGED_REMOTE_POOL,
    UNSTAGED_POOL,
};
static slot_pool pools[2 + FERRY_MAX_NODES * (FERRY_SLOT_KINDS - 1)];
static size_t pool_count;
static size_t ops_in_flight;

static slot_pool *pool_at(size_t node, ferry_slot_kind kind)
{
    return &pools[UNSTAGED_POOL +
                  (kind == FERRY_NO_SLOT ? 0 : node * (FERRY_SLOT_KINDS - 1) + kind)];
}

static slot_pool *pool_for(size_t node, const ferry_route_row *route)
{
    return route->slot == FERRY_NO_SLOT && ferry_route_is_remote(route)
               ? &pools[UNSTAGED_REMOTE_POOL]
               : pool_at(node, route->slot);
}

static const ferry_route_group *next_group(const ferry_link_queue *link)
{
    return &link->job->plan->groups[link->chunk->runs->group];
}

static bool is_next_cold(const ferry_link_queue *link)
{
    return (link->cold & 1) != 0;
}

static const ferry_route_row *next_route(const ferry_link_queue *link)
{
    const ferry_route_group *group = next_group(link);
    return is_next_cold(link) ? ferry_route_for(group->facts | FERRY_COLD_FILE) : group->route;
}

static line *line_for(slot_pool *pool, const ferry_route_group *group, bool is_cold)
{
    return is_cold || group->dst.file != NULL ? &pool->for_disk : &pool->for_memory;
}

static bool has_more(const ferry_link_queue *link)
{
    if (link->chunk < link->end && link->job->is_cancelled)
        ferry_job_fail(link->job, &ferry_cancellation);
    return link->chunk < link->end && !link->job->has_failed;
}

static void finish_if_over(ferry_job *job)
{
    if (job->links_launching > 0 || job->ops_in_flight > 0)
        return;
    if (job->chunks_launched > 0)
        ferry_tuner_end(job);
    ferry_job_reach(job, FERRY_IS_DONE);
}

static void end_launching(ferry_job *job)
{
    if (--job->links_launching > 0)
        return;
    ferry_job_reach(job, FERRY_IS_LAUNCHED);
    finish_if_over(job);
}

/* ---- Waiting in line ---- */

static void enqueue(ferry_link_queue *link);

static void probe(ferry_task *task, size_t piece)
{
    (void)piece;
    ferry_link_queue *link = FERRY_OWNER(task, ferry_link_queue, probe.task);
    for (; link->probed < CHUNKS_PER_PROBE && link->chunk + link->probed < link->end;
         link->probed++)
        link->cold |= (unsigned)ferry_chunk_is_cold(link->job->plan, link->chunk + link->probed)
                      << link->probed;
}

static void enqueue_probed(ferry_action *action)
{
    enqueue(FERRY_OWNER(action, ferry_link_queue, probe.action));
}

/* A file's chunk cannot choose its pool until a thread has asked the page cache about it. */
static void enqueue(ferry_link_queue *link)
{
    if (!has_more(link)) {
        end_launching(link->job);
    } else if (next_group(link)->src.file != NULL && link->probed == 0) {
        link->probe = (ferry_pool_call){
            .task = {.run = probe, .pieces = 1}, .is_urgent = true, .on_done = enqueue_probed};
        ferry_run_on_threads(&link->probe);
    } else {
        line *l =
            line_for(pool_for(link->node, next_route(link)), next_group(link), is_next_cold(link));
        link->next = NULL;
        *(l->first != NULL ? &l->last->next : &l->first) = link;
        l->last = link;
    }
}

void ferry_dispatch_start(ferry_job *job)
{
    job->links_launching = job->link_count + 1; /* so that a job with no links ends too */
    for (size_t i = 0; i < job->link_count; i++)
        enqueue(&job->links[i]);
    end_launching(job);
}

/* ---- Launching ---- */

static void release_op(ferry_chunk_op *op)
{
    op->next = op->pool->idle;
    op->pool->idle = op;
}

static void complete(ferry_chunk_op *op)
{
    ferry_job *job = op->job;
    const uint64_t early_bytes = ferry_op_early_bytes(op, op->bytes_received);
    if (job->has_failed) {
        job->bytes_done -= early_bytes;
    } else {
        job->bytes_done += op->chunk->bytes - early_bytes;
        ferry_tuner_watch(job);
        ferry_count_bytes(op->route->counted_as, op->has_read_direct, op->chunk->bytes);
    }
    release_op(op);
    line_for(op->pool, op->group, op->is_cold)->free_slots++;
    op->link->bytes_in_flight -= op->chunk->bytes;
    op->link->remote_ops -= ferry_route_is_remote(op->route);
    ops_in_flight--;
    job->ops_in_flight--;
    finish_if_over(job);
}

static void launch(slot_pool *pool, ferry_link_queue *link)
{
    ferry_job *job = link->job;
    if (job->chunks_launched++ == 0)
        ferry_tuner_begin(job, ops_in_flight > 0);
    ferry_chunk_op *op = pool->idle;
    pool->idle = op->next;
    op->job = job;
    op->link = link;
    op->group = next_group(link);
    op->route = next_route(link);
    op->is_cold = is_next_cold(link);
    op->has_read_direct = false;
    atomic_init(&op->bytes_received, 0);
    op->chunk = link->chunk++;
    link->cold >>= 1;
    link->probed -= link->probed > 0;

    line_for(pool, op->group, op->is_cold)->free_slots--;
    link->bytes_in_flight += op->chunk->bytes;
    link->remote_ops += ferry_route_is_remote(op->route);
    ops_in_flight++;
    job->ops_in_flight++;
    if (op->route->rotates_slot)
        ferry_slot_advance(&op->slot, op->chunk->end - op->chunk->origin);
    else
        op->slot.data = op->slot.memory;
    ferry_stage_start(op, 0);
}

/* Whether the link must let others go first. The last slot is kept for a link that has none. */
static bool has_its_share(const slot_pool *pool, const ferry_link_queue *link)
{
    if (ferry_route_is_remote(next_route(link)) &&
        link->remote_ops >= next_group(link)->src.file->source->depth)
        return true;
    const uint64_t most = next_route(link)->is_capped ? MOST_BYTES_ON_LINK : UINT64_MAX;
    return link->bytes_in_flight > 0 &&
           (pool->idle->next == NULL || link->bytes_in_flight + link->chunk->bytes > most);
}

static bool has_room(const slot_pool *pool, const line *l)
{
    return pool->idle != NULL && l->free_slots > 0;
}

/* A link that launches a chunk goes to the back of the line. One that may not keeps its place. */
static bool launch_from(slot_pool *pool, line *l)
{
    bool advanced = false;
    /* Stalled requests may hold all the slots for long, and a cancelled link must not wait for one.
     */
    for (ferry_link_queue *before = NULL, *link; has_room(pool, l) || pool->is_remote;) {
        ferry_link_queue **at = before != NULL ? &before->next : &l->first;
        if ((link = *at) == NULL)
            break;
        const bool may_launch = has_more(link);
        if (may_launch && (!has_room(pool, l) || has_its_share(pool, link))) {
            before = link;
            continue;
        }
        if ((*at = link->next) == NULL)
            l->last = before;
        if (may_launch)
            launch(pool, link);
        enqueue(link);
        advanced = true;
    }
    return advanced;
}

bool ferry_dispatch_launch(void)
{
    bool advanced = false;
    for (slot_pool *pool = pools; pool < pools + pool_count; pool++) {
        advanced |= launch_from(pool, &pool->for_disk);
        advanced |= launch_from(pool, &pool->for_memory);
    }
    return advanced;
}

/* ---- Setting up ---- */

static void add_ops(slot_pool *pool, size_t count, const ferry_staging *staging, bool is_remote)
{
    pool->is_remote = is_remote;
    pool->for_disk.free_slots += is_remote ? count : (count + 1) / 2;
    pool->for_memory.free_slots += count;
    for (size_t i = count; i-- > 0;) {
        ferry_chunk_op *op = &pool->ops[pool->op_count + i];
        op->pool = pool;
        op->slot = staging != NULL ? ferry_staging_slot(staging, i) : (ferry_slot){0};
        op->complete = complete;
        release_op(op);
    }
    pool->op_count += count;
    pool_count = ferry_max(pool_count, (size_t)(pool - pools) + 1);
}

void ferry_dispatch_init(void)
{
    memset(pools, 0, pool_count * sizeof(*pools));
    pool_count = ops_in_flight = 0;
    add_ops(&pools[UNSTAGED_POOL], UNSTAGED_OPS, NULL, false);
    add_ops(&pools[UNSTAGED_REMOTE_POOL], MOST_OPS, NULL, true);
    ferry_tuner_reset();
}

void ferry_dispatch_attach_staging(size_t node, ferry_slot_kind kind, const ferry_staging *staging)
{
    add_ops(pool_at(node, kind), staging->slot_count, staging, kind == FERRY_REMOTE_SLOT);
}
