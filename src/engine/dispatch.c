#include "engine/dispatch.h"

#include <string.h>

#include "base/clock.h"
#include "engine/chunk_op.h"
#include "engine/dependencies.h"
#include "engine/tuner.h"

enum {
    UNSTAGED_FLIGHTS = 9,
    /* For one job. More would only crowd the shared cache, and hold up the next job longer. */
    MOST_BYTES_ON_LINK = 32 << 20,
};

typedef struct ferry_fleet {
    ferry_flight *idle; /* last in, first out, so that a job keeps to the slots that are cached */
    ferry_job_queue waiting; /* jobs whose next chunk needs this fleet */
    ferry_flight flights[FERRY_MAX_SLOTS];
} ferry_fleet;

static struct {
    _Atomic(ferry_flight *) back_from_host; /* a stack, which any thread pushes onto */
    bool (*take_turn)(void);

    ferry_flight *on_gpu; /* oldest first */
    size_t in_the_air;
    ferry_fleet fleets[FERRY_FLEET_COUNT];
    ferry_stopwatch route_watches[FERRY_ROUTE_COUNT][2]; /* by whether the stage is on a GPU */

    /* A streak is jobs that have the engine to themselves, each overlapping only its leader. */
    ferry_tuner tuners[2][2]; /* by whether an upload overlaps its leader, and the host converts */
    uint64_t streak;
    const ferry_job *last_begun;
    uint64_t last_finished_ns;
} state;

static void park(ferry_flight *flight)
{
    flight->next = flight->fleet->idle;
    flight->fleet->idle = flight;
}

ferry_fleet_id ferry_fleet_for(const ferry_leg *leg, bool is_cold)
{
    switch (leg->route) {
    case FERRY_ROUTE_UPLOAD:
        return FERRY_FLEET_UP;
    case FERRY_ROUTE_SHUFFLE: /* plain runs need a slot for its table alone */
        return ferry_leg_converts(leg) ? FERRY_FLEET_UNSTAGED : FERRY_FLEET_UP;
    case FERRY_ROUTE_DOWNLOAD:
    case FERRY_ROUTE_RELAY:
        return FERRY_FLEET_DOWN;
    default:
        return ferry_leg_mirrors_file(leg) && (is_cold || leg->dst.file != NULL)
                   ? FERRY_FLEET_UP
                   : FERRY_FLEET_UNSTAGED;
    }
}

/* ---- Jobs ---- */

static void finish_if_over(ferry_job *job)
{
    if (job->is_listed || job->bytes_in_flight > 0)
        return;
    if (job->launched > 0) {
        const uint64_t now = ferry_now_ns();
        if (job->tuner != NULL && job->streak == state.streak && !job->has_failed)
            ferry_tuner_record(job->tuner, job->plan->bytes, job->store,
                               now - ferry_max(job->started_ns, state.last_finished_ns));
        state.last_finished_ns = now;
    }
    ferry_sequence_reach(job, FERRY_IS_DONE);
}

static bool has_more(ferry_job *job)
{
    ferry_job_heed_cancel(job);
    return job->launched < job->chunk_count && !job->has_failed;
}

static const ferry_leg *leg_of(const ferry_job *job, const ferry_chunk *chunk)
{
    return &job->plan->legs[chunk->runs->leg];
}

void ferry_fleets_line_up(ferry_job *job)
{
    job->is_listed = has_more(job);
    if (!job->is_listed) {
        ferry_sequence_reach(job, FERRY_IS_LAUNCHED);
        finish_if_over(job);
        return;
    }
    const ferry_chunk *chunk = &job->plan->chunks[job->launched];
    const ferry_leg *leg = leg_of(job, chunk);
    job->next_is_cold = ferry_chunk_is_cold(job->plan, chunk);
    ferry_job_push(&state.fleets[ferry_fleet_for(leg, job->next_is_cold)].waiting, job);
}

/* ---- Stages ---- */

static void time_stage(ferry_flight *flight, int change)
{
    const uint64_t now = ferry_now_ns();
    const bool is_on_gpu = flight->stage.is_on_gpu;
    const ferry_route route = flight->leg->route;
    ferry_stopwatch_step(is_on_gpu ? &flight->job->on_gpu : &flight->job->on_host, change, now);
    ferry_count_time(route, is_on_gpu,
                     ferry_stopwatch_step(&state.route_watches[route][is_on_gpu], change, now));
    if (change > 0)
        flight->range = ferry_range_begin(is_on_gpu ? "chunk on the GPU" : "chunk on the host",
                                          flight->chunk->bytes);
    else
        ferry_range_end(flight->range);
}

static void count_chunk(ferry_job *job, size_t *counter, unsigned moment)
{
    if (++*counter == job->chunk_count)
        ferry_sequence_reach(job, moment);
}

static void land(ferry_flight *flight)
{
    ferry_job *job = flight->job;
    if (!job->has_failed) {
        job->bytes_done += flight->chunk->bytes;
        ferry_count_bytes(flight->leg->route, flight->reads_direct, flight->chunk->bytes);
    }
    park(flight);
    state.in_the_air--;
    job->bytes_in_flight -= flight->chunk->bytes;
    finish_if_over(job);
}

static void return_on_copier(ferry_task *task)
{
    ferry_flight *flight = (ferry_flight *)task;
    flight->next = state.back_from_host;
    while (!atomic_compare_exchange_weak(&state.back_from_host, &flight->next, flight)) {
    }
    state.take_turn();
}

static void return_on_disk_thread(ferry_task *task)
{
    return_on_copier(task);
    ferry_team_rouse(); /* this thread will not see to what the turn started */
}

static void start_stage(ferry_flight *flight, ferry_stage stage)
{
    flight->stage = stage;
    time_stage(flight, 1);
    if (!stage.is_on_gpu) {
        ferry_host_stage_start(flight, return_on_copier, return_on_disk_thread);
        return;
    }
    ferry_error failure;
    if (ferry_gpu_stage_start(flight, &failure) != FERRY_OK) {
        ferry_job_fail(flight->job, &failure);
        time_stage(flight, -1);
        land(flight);
        return;
    }
    ferry_flight **end = &state.on_gpu;
    while (*end != NULL)
        end = &(*end)->next;
    flight->next = NULL;
    *end = flight;
    if (!stage.writes_slot)
        count_chunk(flight->job, &flight->job->chunks_queued, FERRY_IS_QUEUED);
}

static void end_stage(ferry_flight *flight)
{
    ferry_job *job = flight->job;
    const ferry_stage stage = flight->stage;
    time_stage(flight, -1);
    if (!stage.reads_slot)
        count_chunk(job, &job->chunks_read, FERRY_IS_READ);
    if (!stage.writes_slot && !stage.is_on_gpu)
        count_chunk(job, &job->chunks_queued, FERRY_IS_QUEUED);

    if (stage.writes_slot && !job->has_failed)
        start_stage(flight, (ferry_stage){.is_on_gpu = flight->leg->dst.gpu, .reads_slot = true});
    else
        land(flight);
}

/* ---- Launching ---- */

static void begin_job(ferry_job *job)
{
    const ferry_plan *plan = job->plan;
    const bool is_plain_upload = plan->leg_count == 1 && plan->legs->route == FERRY_ROUTE_UPLOAD &&
                                 plan->legs->src.file == NULL;
    const bool overlaps = state.in_the_air > 0;
    const bool intrudes = overlaps && job->leader != state.last_begun;
    const bool was_quiet = !overlaps || (!intrudes && job->leader->tuner != NULL);
    state.streak += intrudes;
    state.last_begun = job;

    ferry_tuner *tuner = &state.tuners[overlaps && !intrudes][plan->legs->converts_src];
    job->streak = state.streak;
    job->tuner = is_plain_upload && was_quiet ? tuner : NULL;
    job->store =
        ferry_tuner_choose(tuner, plan->bytes, ferry_guess_store(plan->chunks), job->tuner != NULL);
}

static void launch(ferry_fleet *fleet, ferry_job *job)
{
    if (job->launched == 0)
        begin_job(job);
    ferry_flight *flight = fleet->idle;
    fleet->idle = flight->next;
    state.in_the_air++;
    flight->job = job;
    flight->chunk = &job->plan->chunks[job->launched++];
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
    const ferry_chunk *next = &job->plan->chunks[job->launched];
    const ferry_leg *leg = leg_of(job, next);
    const bool is_capped = fleet->idle->slot.memory != NULL || leg->dst.file != NULL ||
                           (leg->dst.gpu == NULL) != (leg->src.gpu == NULL);
    return job->bytes_in_flight > 0 &&
           (fleet->idle->next == NULL ||
            (is_capped && job->bytes_in_flight + next->bytes > MOST_BYTES_ON_LINK));
}

/* One chunk for each job in turn. */
static bool launch_from(ferry_fleet *fleet)
{
    bool advanced = false;
    ferry_job_queue passed_over = {0};
    while (fleet->waiting.first != NULL && fleet->idle != NULL) {
        ferry_job *job = ferry_job_pop(&fleet->waiting);
        const bool may_launch = has_more(job);
        if (may_launch && has_its_share(fleet, job)) {
            ferry_job_push(&passed_over, job);
            continue;
        }
        if (may_launch)
            launch(fleet, job);
        ferry_fleets_line_up(job);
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

bool ferry_fleets_launch(void)
{
    bool advanced = false;
    for (int id = 0; id < FERRY_FLEET_COUNT; id++)
        advanced |= launch_from(&state.fleets[id]);
    return advanced;
}

/* ---- Collecting ---- */

bool ferry_fleets_have_returns(void)
{
    return state.back_from_host != NULL;
}

static bool collect_from_host(void)
{
    if (!ferry_fleets_have_returns())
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

bool ferry_fleets_collect(void)
{
    bool advanced = collect_from_host();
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

ferry_status ferry_fleets_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    for (const ferry_flight *flight = state.on_gpu; flight != NULL; flight = flight->next) {
        if (flight->job == job)
            FERRY_TRY(gpu->backend->stream_wait(gpu, stream, flight->event, err));
    }
    return FERRY_OK;
}

/* ---- Setting up ---- */

static void add_flight(ferry_fleet *fleet, size_t index, ferry_slot slot)
{
    fleet->flights[index].fleet = fleet;
    fleet->flights[index].slot = slot;
    park(&fleet->flights[index]);
}

void ferry_fleets_init(bool (*take_turn)(void))
{
    memset(&state, 0, sizeof(state));
    state.take_turn = take_turn;
    for (size_t i = 0; i < UNSTAGED_FLIGHTS; i++)
        add_flight(&state.fleets[FERRY_FLEET_UNSTAGED], i, (ferry_slot){0});
}

void ferry_fleet_equip(ferry_fleet_id id, const ferry_staging *staging)
{
    for (size_t i = staging->slot_count; i-- > 0;)
        add_flight(&state.fleets[id], i, ferry_staging_slot(staging, i));
}

void ferry_fleets_unequip(void)
{
    state.fleets[FERRY_FLEET_UP].idle = NULL;
    state.fleets[FERRY_FLEET_DOWN].idle = NULL;
    memset(state.tuners, 0, sizeof(state.tuners));
}
