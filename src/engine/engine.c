#include "engine/engine.h"

#include <pthread.h>
#include <string.h>

#include "base/options.h"
#include "base/thread_pool.h"
#include "engine/counters.h"
#include "engine/gpu_streams.h"
#include "engine/scheduler.h"
#include "memory/pinned_pool.h"

#define DEFAULT_STAGING_BYTES (128 * FERRY_MIB)

enum {
    DIRECTIONS = 2
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static unsigned generation;

static pthread_mutex_t lock; /* for all below; the scheduler never takes it */
static uint64_t share_bytes = DEFAULT_STAGING_BYTES / DIRECTIONS;
static ferry_staging stagings[DIRECTIONS];
static atomic_size_t active_calls;

/*
 * A forked child starts afresh. It does not inherit the staging memory, so there is none to free.
 */
static void clear_engine(void)
{
    pthread_mutex_init(&lock, NULL);
    memset(stagings, 0, sizeof(stagings));
    active_calls = 0;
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

/* Everything that the plan's chunks may need. */
static ferry_needs needs_of(const ferry_plan *plan)
{
    ferry_needs needs = {.gpus = plan->gpus, .copiers = true};
    for (size_t i = 0; i < plan->group_count; i++) {
        const ferry_route_group *group = &plan->groups[i];
        ferry_device *gpu = group->dst.gpu != NULL ? group->dst.gpu : group->src.gpu;
        const ferry_slot_pool_id pool = ferry_slot_pool_for(group, true);
        needs.disk_threads |= group->dst.file != NULL || group->src.file != NULL;
        if (group->dst.gpu != group->src.gpu && group->converts_dst && group->dst.gpu != NULL)
            needs.buffers[false] |= UINT64_C(1) << group->dst.gpu->index;
        if (group->dst.gpu != group->src.gpu && group->converts_src && group->src.gpu != NULL)
            needs.buffers[true] |= UINT64_C(1) << group->src.gpu->index;
        if (pool == FERRY_NO_SLOTS)
            continue;
        needs.staging[pool] = true;
        if (gpu != NULL)
            needs.pin_for[pool] = gpu;
    }
    return needs;
}

static ferry_status provide_staging(ferry_slot_pool_id pool, ferry_device *pin_for,
                                    ferry_error *err)
{
    ferry_staging *staging = &stagings[pool];
    if (staging->memory == NULL) {
        const int node = pin_for != NULL ? pin_for->info.numa_node : -1;
        FERRY_TRY(ferry_staging_map(staging, share_bytes, node, err));
        ferry_scheduler_attach_staging(pool, staging);
    }
    if (pin_for != NULL && staging->pinned_by == NULL)
        return ferry_staging_pin(staging, pin_for, err);
    return FERRY_OK;
}

static ferry_status provide(const ferry_needs *needs, ferry_error *err)
{
    for (uint64_t gpus = needs->gpus; gpus != 0;) {
        ferry_device *gpu = ferry_take_gpu(&gpus);
        FERRY_TRY(ferry_device_open(gpu, err));
        if (!ferry_gpu_streams_are_open(gpu)) {
            FERRY_TRY(ferry_gpu_streams_open(gpu, err));
            ferry_threads_prefer_node(gpu->info.numa_node);
        }
    }
    for (int from_gpu = 0; from_gpu < DIRECTIONS; from_gpu++) {
        for (uint64_t gpus = needs->buffers[from_gpu]; gpus != 0;)
            FERRY_TRY(ferry_convert_buffers_open(ferry_take_gpu(&gpus), from_gpu,
                                                 ferry_slot_bytes(share_bytes), err));
    }
    if (needs->copiers)
        FERRY_TRY(ferry_threads_start(FERRY_COPIERS, err));
    if (needs->disk_threads)
        FERRY_TRY(ferry_threads_start(FERRY_DISK_THREADS, err));
    for (int pool = 0; pool < DIRECTIONS; pool++) {
        if (needs->staging[pool])
            FERRY_TRY(provide_staging((ferry_slot_pool_id)pool, needs->pin_for[pool], err));
    }
    return FERRY_OK;
}

ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err)
{
    lock_engine();
    const ferry_status status = provide(needs, err);
    active_calls += status == FERRY_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

void ferry_engine_leave(void)
{
    active_calls--;
}

bool ferry_engine_has_convert_buffers(ferry_device *gpu, bool from_gpu)
{
    ferry_needs needs = {.gpus = UINT64_C(1) << gpu->index};
    needs.buffers[from_gpu] = needs.gpus;
    const ferry_status status = ferry_engine_enter(&needs, NULL);
    if (status == FERRY_OK)
        ferry_engine_leave();
    return status != FERRY_E_NOMEM;
}

void ferry_engine_submit(ferry_job *job)
{
    job->generation = generation;
    ferry_scheduler_submit(job);
}

/* The slots change size only while no job is in flight, so then no job is reading the chunks. */
ferry_status ferry_engine_cut_shared(ferry_copy_plan *shared, ferry_error *err)
{
    lock_engine();
    const size_t slot_bytes = ferry_slot_bytes(share_bytes);
    const ferry_status status = shared->plan.slot_bytes != slot_bytes
                                    ? ferry_plan_cut(&shared->plan, slot_bytes, err)
                                    : FERRY_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

static ferry_status start(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    FERRY_TRY(job->shared != NULL ? ferry_engine_cut_shared(job->shared, err)
                                  : ferry_plan_cut(job->plan, ferry_slot_bytes(share_bytes), err));
    job->chunk_count = job->plan->chunk_count;
    for (size_t i = 0; streams != NULL && i < streams->count; i++) {
        ferry_device *gpu = streams->items[i].gpu;
        if (!gpu->backend->stream_is_idle(gpu, streams->items[i].stream))
            FERRY_TRY(ferry_job_add_gate(job, gpu, streams->items[i].stream, err));
    }
    ferry_engine_submit(job);
    return FERRY_OK;
}

ferry_status ferry_engine_start(ferry_job *job, const ferry_streams *streams, ferry_error *err)
{
    const ferry_needs needs = needs_of(job->plan);
    FERRY_TRY(ferry_engine_enter(&needs, err));
    const ferry_status status = start(job, streams, err);
    ferry_engine_leave();
    return status;
}

unsigned ferry_engine_generation(void)
{
    pthread_once(&once, set_up);
    return generation;
}

ferry_status ferry_engine_check_generation(unsigned made_in, const char *what, ferry_error *err)
{
    if (made_in == generation)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNAVAILABLE,
                      "the %s belongs to the process that this one was forked from", what);
}

ferry_status ferry_engine_check_job(const ferry_job *job, ferry_error *err)
{
    return ferry_job_is_done(job) ? FERRY_OK
                                  : ferry_engine_check_generation(job->generation, "transfer", err);
}

ferry_status ferry_warm_up(ferry_device *device, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_TRY(ferry_device_open(device, err)); /* slow, so not under the lock */
    ferry_needs needs = {.copiers = true, .disk_threads = true};
    if (device->info.is_gpu) {
        needs.gpus = UINT64_C(1) << device->index;
        for (int pool = 0; pool < DIRECTIONS; pool++) {
            needs.staging[pool] = true;
            needs.pin_for[pool] = device;
        }
    }
    FERRY_TRY(ferry_engine_enter(&needs, err));
    ferry_engine_leave();
    return FERRY_OK;
}

static ferry_status restart(const ferry_config *config, ferry_error *err)
{
    ferry_scheduler_catch_up(); /* a mark that has passed is not in flight */
    /* In this order, because an entrant counts its job before it leaves. */
    if (active_calls > 0 || ferry_scheduler_is_busy())
        return ferry_fail(err, FERRY_E_BUSY, "cannot configure while transfers are in flight");
    ferry_threads_reset((unsigned)config->threads);
    ferry_scheduler_detach_staging();
    for (int pool = 0; pool < DIRECTIONS; pool++)
        ferry_staging_free(&stagings[pool]);
    ferry_gpu_streams_close_all();
    share_bytes = config->staging_bytes / DIRECTIONS;
    ferry_pinned_pool_set_cap(config->pinned_cap_bytes);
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
    for (int pool = 0; pool < DIRECTIONS; pool++)
        now.staging_bytes += stagings[pool].bytes;
    pthread_mutex_unlock(&lock);
    return FERRY_WRITE_RESULT(ferry_stats, stats, &now, err);
}
