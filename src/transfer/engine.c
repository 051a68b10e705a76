#include "transfer/engine.h"

#include <pthread.h>
#include <string.h>

#include "base/sized.h"
#include "base/team.h"
#include "memory/pool.h"
#include "transfer/counters.h"
#include "transfer/lanes.h"
#include "transfer/scheduler.h"

#define DEFAULT_STAGING_BYTES (128 * FERRY_MIB)

enum {
    DIRECTIONS = 2
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static unsigned generation;

static pthread_mutex_t lock; /* for all below; the scheduler never takes it */
static uint64_t share_bytes = DEFAULT_STAGING_BYTES / DIRECTIONS;
static ferry_staging stagings[DIRECTIONS];
static atomic_size_t entrants;

/*
 * A forked child starts afresh. It does not inherit the staging memory, so there is none to free.
 */
static void clear_engine(void)
{
    pthread_mutex_init(&lock, NULL);
    memset(stagings, 0, sizeof(stagings));
    entrants = 0;
    generation++;
    ferry_scheduler_init();
}

static void set_up(void)
{
    clear_engine();
    pthread_atfork(NULL, NULL, clear_engine);
}

static void lock_engine(void)
{
    pthread_once(&once, set_up);
    pthread_mutex_lock(&lock);
}

ferry_needs ferry_plan_needs(const ferry_plan *plan)
{
    ferry_needs needs = {.gpus = plan->gpus, .copiers = true};
    for (size_t i = 0; i < plan->leg_count; i++) {
        const ferry_leg *leg = &plan->legs[i];
        ferry_device *gpu = leg->dst.gpu != NULL ? leg->dst.gpu : leg->src.gpu;
        const ferry_fleet_id fleet = ferry_fleet_for(leg, true);
        needs.disk_team |= leg->dst.file != NULL || leg->src.file != NULL;
        if (fleet == FERRY_FLEET_UNSTAGED)
            continue;
        needs.staging[fleet] = true;
        if (gpu != NULL)
            needs.pin_for[fleet] = gpu;
    }
    return needs;
}

static ferry_status provide_staging(ferry_fleet_id fleet, ferry_device *pin_for, ferry_error *err)
{
    ferry_staging *staging = &stagings[fleet];
    if (staging->memory == NULL) {
        const int node = pin_for != NULL ? pin_for->info.numa_node : -1;
        FERRY_TRY(ferry_staging_map(staging, share_bytes, node, err));
        ferry_scheduler_equip(fleet, staging);
    }
    if (pin_for != NULL && staging->pinned_by == NULL)
        return ferry_staging_pin(staging, pin_for, err);
    return FERRY_OK;
}

static ferry_status provide(const ferry_needs *needs, ferry_error *err)
{
    for (uint64_t gpus = needs->gpus; gpus != 0;) {
        ferry_device *gpu = ferry_take_gpu(&gpus);
        if (!ferry_lanes_are_open(gpu)) {
            FERRY_TRY(ferry_lanes_open(gpu, err));
            ferry_teams_prefer_node(gpu->info.numa_node);
        }
    }
    if (needs->copiers)
        FERRY_TRY(ferry_team_start(FERRY_COPIERS, err));
    if (needs->disk_team)
        FERRY_TRY(ferry_team_start(FERRY_DISK_TEAM, err));
    for (int fleet = 0; fleet < DIRECTIONS; fleet++) {
        if (needs->staging[fleet])
            FERRY_TRY(provide_staging((ferry_fleet_id)fleet, needs->pin_for[fleet], err));
    }
    return FERRY_OK;
}

ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err)
{
    lock_engine();
    const ferry_status status = provide(needs, err);
    entrants += status == FERRY_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

void ferry_engine_leave(void)
{
    entrants--;
}

size_t ferry_engine_slot_bytes(void)
{
    return ferry_slot_bytes(share_bytes);
}

void ferry_engine_submit(ferry_job *job)
{
    job->generation = generation;
    ferry_scheduler_submit(job);
}

bool ferry_engine_has_lost(const ferry_job *job)
{
    return job->generation != generation;
}

ferry_status ferry_warm_up(ferry_device *device, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_TRY(ferry_device_open(device, err));
    ferry_needs needs = {.copiers = true, .disk_team = true};
    if (device->info.is_gpu) {
        needs.gpus = UINT64_C(1) << device->index;
        for (int fleet = 0; fleet < DIRECTIONS; fleet++) {
            needs.staging[fleet] = true;
            needs.pin_for[fleet] = device;
        }
    }
    FERRY_TRY(ferry_engine_enter(&needs, err));
    ferry_engine_leave();
    return FERRY_OK;
}

static ferry_status restart(const ferry_config *config, ferry_error *err)
{
    /* In this order, because an entrant counts its job before it leaves. */
    if (entrants > 0 || ferry_scheduler_job_count() > 0)
        return ferry_fail(err, FERRY_E_BUSY, "cannot configure while transfers are in flight");
    ferry_teams_reset((unsigned)config->threads);
    ferry_scheduler_unequip();
    for (int fleet = 0; fleet < DIRECTIONS; fleet++)
        ferry_staging_free(&stagings[fleet]);
    ferry_lanes_close_all();
    share_bytes = config->staging_bytes / DIRECTIONS;
    ferry_pool_set_cap(config->pinned_cap_bytes);
    return FERRY_OK;
}

ferry_status ferry_configure(const ferry_config *config, ferry_error *err)
{
    ferry_config chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_config, &chosen, config, err));
    if (chosen.staging_bytes == 0)
        chosen.staging_bytes = DEFAULT_STAGING_BYTES;
    if (chosen.staging_bytes / DIRECTIONS < FERRY_MIN_SHARE_BYTES)
        return ferry_fail(err, FERRY_E_INVALID, "staging_bytes is %" PRIu64 "; the least is %d",
                          chosen.staging_bytes, DIRECTIONS * FERRY_MIN_SHARE_BYTES);
    if (chosen.threads > FERRY_MAX_THREADS)
        return ferry_fail(err, FERRY_E_INVALID, "threads is %zu; the most is %d", chosen.threads,
                          FERRY_MAX_THREADS);
    lock_engine();
    const ferry_status status = restart(&chosen, err);
    pthread_mutex_unlock(&lock);
    return status;
}

ferry_status ferry_get_stats(ferry_stats *stats, ferry_error *err)
{
    FERRY_REQUIRE(stats, err);
    unsigned threads = 0;
    FERRY_TRY(ferry_copier_count(&threads, err));
    ferry_stats now = {.threads = threads};
    ferry_counters_read(&now);
    lock_engine();
    for (int fleet = 0; fleet < DIRECTIONS; fleet++)
        now.staging_bytes += stagings[fleet].bytes;
    pthread_mutex_unlock(&lock);
    return FERRY_WRITE_RESULT(ferry_stats, stats, &now, err);
}
