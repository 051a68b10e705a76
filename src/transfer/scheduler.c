#include "transfer/scheduler.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "transfer/counters.h"
#include "transfer/flight.h"
#include "transfer/tuner.h"

enum {
    UNSTAGED_FLIGHTS = 9,
    /* For one job. More would only crowd the shared cache, and hold up the next job longer. */
    MOST_STAGED_BYTES = 32 << 20,
    /* However many jobs wait at gates, polling them takes at most a fifth of the time. */
    GATE_REST_FACTOR = 4,
};

/* A poll may also be slow only because its thread was held up. */
#define LONGEST_GATE_REST_NS (5 * FERRY_MILLISECOND)

typedef struct job_queue {
    ferry_job *first;
    ferry_job *last;
} job_queue;

typedef struct ferry_fleet {
    ferry_flight *idle; /* last in, first out, so that a job keeps to the slots that are cached */
    job_queue waiting;  /* jobs whose next chunk needs this fleet */
    ferry_flight flights[FERRY_MAX_SLOTS];
} ferry_fleet;

static struct {
    /* Stacks that any thread pushes onto without waiting. */
    _Atomic(ferry_job *) submitted;
    _Atomic(ferry_flight *) back_from_host;
    atomic_size_t job_count;

    pthread_mutex_t lock; /* for all below, and the scheduler's fields of jobs and flights */
    job_queue gated;
    job_queue finished; /* released outside the lock, since closing a file can be slow */
    uint64_t next_gate_poll_ns;
    ferry_flight *on_gpu; /* oldest first */
    ferry_fleet fleets[FERRY_FLEET_COUNT];
    ferry_tuner tuner;
    const ferry_job *timed; /* an upload that has had the engine to itself so far */
    uint64_t timed_from_ns;
} state;

static void push_job(job_queue *queue, ferry_job *job)
{
    job->next = NULL;
    *(queue->first != NULL ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static ferry_job *pop_job(job_queue *queue)
{
    ferry_job *job = queue->first;
    if (job != NULL)
        queue->first = job->next;
    return job;
}

static void park(ferry_flight *flight)
{
    flight->next = flight->fleet->idle;
    flight->fleet->idle = flight;
}

ferry_fleet_id ferry_fleet_for(const ferry_leg *leg, bool is_cold)
{
    switch (leg->route) {
    case FERRY_ROUTE_UPLOAD:
    case FERRY_ROUTE_SHUFFLE: /* for the slot's table alone */
        return FERRY_FLEET_UP;
    case FERRY_ROUTE_DOWNLOAD:
    case FERRY_ROUTE_RELAY:
        return FERRY_FLEET_DOWN;
    default:
        return leg->src.file != NULL && (is_cold || leg->dst.file != NULL) ? FERRY_FLEET_UP
                                                                           : FERRY_FLEET_UNSTAGED;
    }
}

/* ---- Jobs ---- */

static void finish_if_over(ferry_job *job)
{
    if (job->is_listed || job->bytes_in_flight > 0)
        return;
    if (!job->has_failed && job->plan.chunk_count == 0) { /* it took the shortcut */
        job->bytes_done = job->plan.bytes;
        ferry_count_bytes(FERRY_ROUTE_DMA, false, job->plan.bytes);
    }
    if (!job->has_failed && job == state.timed)
        ferry_tuner_record(&state.tuner, job->plan.bytes, job->store,
                           ferry_now_ns() - state.timed_from_ns);
    state.timed = NULL;
    state.job_count--; /* first, so that whoever sees it done may reconfigure */
    ferry_job_reach(job, FERRY_DONE);
    push_job(&state.finished, job);
}

/* Whether the job may launch another chunk. Cancelling takes effect only if there is one. */
static bool has_more(ferry_job *job)
{
    if (job->launched == job->plan.chunk_count)
        return false;
    if (job->is_cancelled)
        ferry_job_fail(job, &(ferry_error){FERRY_E_CANCELLED, "the transfer was cancelled"});
    return !job->has_failed;
}

static const ferry_leg *leg_of(const ferry_job *job, const ferry_chunk *chunk)
{
    return &job->plan.legs[chunk->runs->leg];
}

/* Puts the job at the back of the line for its next chunk, if it has one. */
static void line_up(ferry_job *job)
{
    job->is_listed = has_more(job);
    if (!job->is_listed) {
        finish_if_over(job);
        return;
    }
    const ferry_chunk *chunk = &job->plan.chunks[job->launched];
    job->next_is_cold = ferry_chunk_is_cold(chunk, leg_of(job, chunk));
    push_job(&state.fleets[ferry_fleet_for(leg_of(job, chunk), job->next_is_cold)].waiting, job);
}

static bool admit_jobs(void)
{
    if (state.submitted == NULL)
        return false;
    ferry_job *oldest = NULL;
    for (ferry_job *job = atomic_exchange(&state.submitted, NULL), *older; job != NULL;
         job = older) {
        older = job->next;
        job->next = oldest;
        oldest = job;
    }
    for (ferry_job *job = oldest, *newer; job != NULL; job = newer) {
        newer = job->next;
        if (job->gate_count > 0)
            push_job(&state.gated, job);
        else
            line_up(job);
    }
    return true;
}

/* A job holds no staging while it waits here, so it cannot starve the work that it waits for. */
static bool poll_gates(void)
{
    if (state.gated.first == NULL)
        return false;
    const uint64_t began = ferry_now_ns();
    if (began < state.next_gate_poll_ns)
        return false;

    bool advanced = false;
    job_queue polled = state.gated;
    state.gated = (job_queue){0};
    for (ferry_job *job; (job = pop_job(&polled)) != NULL;) {
        has_more(job);
        if (ferry_job_poll_gates(job)) {
            line_up(job);
            advanced = true;
        } else {
            push_job(&state.gated, job);
        }
    }
    const uint64_t ended = ferry_now_ns();
    state.next_gate_poll_ns =
        advanced ? 0 : ended + ferry_min(GATE_REST_FACTOR * (ended - began), LONGEST_GATE_REST_NS);
    return advanced;
}

/* ---- Flights ---- */

static void count_chunk(ferry_job *job, size_t *counter, ferry_moment moment)
{
    if (++*counter == job->plan.chunk_count)
        ferry_job_reach(job, moment);
}

static void land(ferry_flight *flight)
{
    ferry_job *job = flight->job;
    if (!job->has_failed) {
        job->bytes_done += flight->chunk->bytes;
        ferry_count_bytes(flight->leg->route, flight->reads_direct, flight->chunk->bytes);
    }
    park(flight);
    job->bytes_in_flight -= flight->chunk->bytes;
    finish_if_over(job);
}

static void return_on_copier(ferry_task *task)
{
    ferry_flight *flight = (ferry_flight *)task;
    flight->next = state.back_from_host;
    while (!atomic_compare_exchange_weak(&state.back_from_host, &flight->next, flight)) {
    }
    ferry_scheduler_turn();
}

static void return_on_disk_thread(ferry_task *task)
{
    return_on_copier(task);
    ferry_team_rouse(); /* this thread will not see to what the turn started */
}

static void start_stage(ferry_flight *flight, ferry_stage stage)
{
    flight->stage = stage;
    if (!stage.is_on_gpu) {
        ferry_host_stage_start(flight, return_on_copier, return_on_disk_thread);
        return;
    }
    ferry_error failure;
    if (ferry_gpu_stage_start(flight, &failure) != FERRY_OK) {
        ferry_job_fail(flight->job, &failure);
        land(flight);
        return;
    }
    ferry_flight **end = &state.on_gpu;
    while (*end != NULL)
        end = &(*end)->next;
    flight->next = NULL;
    *end = flight;
    if (!stage.writes_slot)
        count_chunk(flight->job, &flight->job->chunks_queued, FERRY_QUEUED);
}

static void end_stage(ferry_flight *flight)
{
    ferry_job *job = flight->job;
    const ferry_stage stage = flight->stage;
    if (!stage.reads_slot)
        count_chunk(job, &job->chunks_read, FERRY_SOURCE_FREE);
    if (!stage.writes_slot && !stage.is_on_gpu)
        count_chunk(job, &job->chunks_queued, FERRY_QUEUED);

    if (stage.writes_slot && !job->has_failed)
        start_stage(flight, (ferry_stage){.is_on_gpu = flight->leg->dst.gpu, .reads_slot = true});
    else
        land(flight);
}

static void begin_job(ferry_job *job)
{
    const ferry_plan *plan = &job->plan;
    job->store = ferry_tuner_choose(&state.tuner, plan->bytes, ferry_guess_store(plan->chunks));
    const bool is_plain_upload = plan->leg_count == 1 && plan->legs->route == FERRY_ROUTE_UPLOAD &&
                                 plan->legs->src.file == NULL;
    state.timed = is_plain_upload && state.job_count == 1 ? job : NULL;
    state.timed_from_ns = ferry_now_ns();
}

static void launch(ferry_fleet *fleet, ferry_job *job)
{
    if (job->launched == 0)
        begin_job(job);
    ferry_flight *flight = fleet->idle;
    fleet->idle = flight->next;
    flight->job = job;
    flight->chunk = &job->plan.chunks[job->launched++];
    flight->leg = leg_of(job, flight->chunk);
    flight->is_cold = job->next_is_cold;
    flight->reads_direct = false;
    job->bytes_in_flight += flight->chunk->bytes;

    const ferry_leg *leg = flight->leg;
    const bool is_staged = flight->slot.memory != NULL && leg->route != FERRY_ROUTE_SHUFFLE;
    if (leg->route == FERRY_ROUTE_DOWNLOAD)
        ferry_slot_advance(&flight->slot, flight->chunk->end - flight->chunk->origin);
    else
        flight->slot.data = flight->slot.memory;
    start_stage(flight, (ferry_stage){
                            .is_on_gpu = leg->src.gpu != NULL || leg->route == FERRY_ROUTE_DMA,
                            .writes_slot = is_staged,
                        });
}

/* The last flight is kept for a job that has none in the air. */
static bool has_its_share(const ferry_fleet *fleet, const ferry_job *job)
{
    const bool is_staged = fleet->idle->slot.memory != NULL;
    const uint64_t next_bytes = job->plan.chunks[job->launched].bytes;
    return job->bytes_in_flight > 0 &&
           (fleet->idle->next == NULL ||
            (is_staged && job->bytes_in_flight + next_bytes > MOST_STAGED_BYTES));
}

/* One chunk for each job in turn. */
static bool launch_from(ferry_fleet *fleet)
{
    bool advanced = false;
    job_queue passed_over = {0};
    while (fleet->waiting.first != NULL && fleet->idle != NULL) {
        ferry_job *job = pop_job(&fleet->waiting);
        const bool may_launch = has_more(job);
        if (may_launch && has_its_share(fleet, job)) {
            push_job(&passed_over, job);
            continue;
        }
        if (may_launch)
            launch(fleet, job);
        line_up(job);
        advanced = true;
    }
    if (passed_over.first != NULL) {
        passed_over.last->next = fleet->waiting.first;
        if (fleet->waiting.first == NULL)
            fleet->waiting.last = passed_over.last;
        fleet->waiting.first = passed_over.first;
    }
    return advanced;
}

static bool collect_from_host(void)
{
    if (state.back_from_host == NULL)
        return false;
    for (ferry_flight *flight = atomic_exchange(&state.back_from_host, NULL), *next; flight != NULL;
         flight = next) {
        next = flight->next;
        end_stage(flight);
    }
    return true;
}

static bool is_behind_another(const ferry_flight *flight)
{
    for (const ferry_flight *older = state.on_gpu; older != flight; older = older->next) {
        if (older->stream == flight->stream)
            return true;
    }
    return false;
}

static bool has_left_gpu(ferry_flight *flight)
{
    ferry_device *gpu = flight->gpu;
    bool has_happened = false;
    ferry_error failure;
    if (gpu->backend->event_query(gpu, flight->event, &has_happened, &failure) != FERRY_OK)
        ferry_job_fail(flight->job, &failure);
    else if (!has_happened)
        return false;
    gpu->backend->event_destroy(gpu, flight->event);
    return true;
}

static bool collect_from_gpus(void)
{
    bool advanced = false;
    for (ferry_flight **link = &state.on_gpu; *link != NULL;) {
        ferry_flight *flight = *link;
        if (is_behind_another(flight) || !has_left_gpu(flight)) {
            link = &flight->next;
            continue;
        }
        *link = flight->next;
        end_stage(flight);
        advanced = true;
    }
    return advanced;
}

/* ---- Turns ---- */

static bool take_turn(void)
{
    bool advanced = collect_from_host();
    advanced |= collect_from_gpus();
    advanced |= admit_jobs();
    advanced |= poll_gates();
    for (int id = 0; id < FERRY_FLEET_COUNT; id++)
        advanced |= launch_from(&state.fleets[id]);

    /* Looked at again, since a submitter that counted its job meanwhile may have set it first. */
    if (state.job_count == 0) {
        ferry_team_watch(NULL);
        if (state.job_count > 0)
            ferry_team_watch(ferry_scheduler_turn);
    }
    return advanced;
}

bool ferry_scheduler_turn(void)
{
    bool advanced = false;
    /*
     * A second turn is for a flight brought back during the first. After that the watch sees to it.
     */
    for (int turns = 0; turns < 2 && pthread_mutex_trylock(&state.lock) == 0; turns++) {
        advanced |= take_turn();
        job_queue finished = state.finished;
        state.finished = (job_queue){0};
        pthread_mutex_unlock(&state.lock);
        for (ferry_job *job; (job = pop_job(&finished)) != NULL;)
            ferry_ticket_release(job);
        if (state.back_from_host == NULL)
            break;
    }
    return advanced;
}

void ferry_scheduler_submit(ferry_job *job)
{
    job->references++;
    job->is_listed = true;
    state.job_count++;
    job->next = state.submitted;
    while (!atomic_compare_exchange_weak(&state.submitted, &job->next, job)) {
    }
    ferry_team_watch(ferry_scheduler_turn);
}

size_t ferry_scheduler_job_count(void)
{
    return state.job_count;
}

static ferry_status order_stream(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                 ferry_error *err)
{
    for (size_t i = 0; i < job->gate_count; i++)
        FERRY_TRY(gpu->backend->stream_wait(gpu, stream, job->gates[i].event, err));
    for (const ferry_flight *flight = state.on_gpu; flight != NULL; flight = flight->next) {
        if (flight->job == job)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, flight->event, err));
    }
    return FERRY_OK;
}

ferry_status ferry_scheduler_order(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    ferry_status status = FERRY_OK;
    pthread_mutex_lock(&state.lock);
    for (size_t i = 0; i < streams->count && status == FERRY_OK; i++)
        status = order_stream(job, streams->items[i].gpu, streams->items[i].stream, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

static void add_flight(ferry_fleet *fleet, size_t index, ferry_slot slot)
{
    fleet->flights[index].fleet = fleet;
    fleet->flights[index].slot = slot;
    park(&fleet->flights[index]);
}

void ferry_scheduler_init(void)
{
    memset(&state, 0, sizeof(state));
    pthread_mutex_init(&state.lock, NULL);
    for (size_t i = 0; i < UNSTAGED_FLIGHTS; i++)
        add_flight(&state.fleets[FERRY_FLEET_UNSTAGED], i, (ferry_slot){0});
}

void ferry_scheduler_equip(ferry_fleet_id id, const ferry_staging *staging)
{
    pthread_mutex_lock(&state.lock);
    for (size_t i = staging->slot_count; i-- > 0;)
        add_flight(&state.fleets[id], i, ferry_staging_slot(staging, i));
    pthread_mutex_unlock(&state.lock);
}

void ferry_scheduler_unequip(void)
{
    pthread_mutex_lock(&state.lock);
    state.fleets[FERRY_FLEET_UP].idle = NULL;
    state.fleets[FERRY_FLEET_DOWN].idle = NULL;
    memset(&state.tuner, 0, sizeof(state.tuner));
    pthread_mutex_unlock(&state.lock);
}
