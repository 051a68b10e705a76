#include "engine/engine.h"

#include "base/cpu_claims.h"
#include "base/fork.h"
#include "base/options.h"
#include "engine/gpu_streams.h"
#include "engine/scheduler.h"
#include "memory/pinned_pool.h"
#include "memory/upload_ring.h"

#define DEFAULT_STAGING_BYTES (128 * FERRY_MIB)

enum {
    DIRECTIONS = 2,
    /* A staging has at least four slots. A node's remote ones follow its other two. */
    MOST_REMOTE_STAGINGS = FERRY_MAX_DEPTH / 4,
    STAGINGS_PER_NODE = FERRY_REMOTE_SLOT + MOST_REMOTE_STAGINGS,
    STAGING_COUNT = FERRY_MAX_NODES * STAGINGS_PER_NODE,
};

static pthread_mutex_t lock; /* guards all below. The scheduler never takes it. */
static uint64_t direction_bytes = DEFAULT_STAGING_BYTES / DIRECTIONS; /* of staging, on each node */
static atomic_size_t active_calls; /* between ferry_engine_enter() and ferry_engine_leave() */

/* The host uses the first node's staging, which it may map before any GPU says where that is. */
static struct nodes {
    size_t count;
    int numbers[FERRY_MAX_NODES];          /* the system's; -1 if it does not say */
    ferry_staging stagings[STAGING_COUNT]; /* by node, and then by kind of slot */
    size_t of_gpu[FERRY_MAX_GPUS];
} nodes;

/* A forked child starts afresh. It inherits no staging memory, so there is none to free. */
static void clear_engine(void)
{
    pthread_mutex_init(&lock, NULL);
    nodes = (struct nodes){0};
    active_calls = 0;
    ferry_scheduler_init();
}

FERRY_AT_LOAD set_up(void)
{
    clear_engine();
    ferry_fork_register(FERRY_FORK_ENGINE, NULL, clear_engine);
}

size_t ferry_engine_node_of(const ferry_device *gpu)
{
    return gpu != NULL ? nodes.of_gpu[gpu->index] : 0;
}

static ferry_status provide_gpu(ferry_device *gpu, ferry_error *err)
{
    FERRY_TRY(ferry_device_open(gpu, err));
    if (ferry_gpu_streams_are_open(gpu))
        return FERRY_OK;
    size_t node = 0;
    while (node < nodes.count && nodes.numbers[node] != gpu->info.numa_node)
        node++;
    if (node == nodes.count && node < FERRY_MAX_NODES)
        nodes.numbers[nodes.count++] = gpu->info.numa_node;
    nodes.of_gpu[gpu->index] = node % FERRY_MAX_NODES;
    ferry_threads_prefer_node(gpu->info.numa_node);
    return ferry_gpu_streams_open(gpu, err);
}

static ferry_staging *staging_at(const ferry_device *gpu, size_t index)
{
    return &nodes.stagings[ferry_engine_node_of(gpu) * STAGINGS_PER_NODE + index];
}

/* `gpu` is NULL if only threads will touch the slots, which then need not be pinned. */
static ferry_status prepare_staging(ferry_staging *staging, ferry_slot_kind kind, ferry_device *gpu,
                                    ferry_error *err)
{
    if (staging->memory == NULL) {
        FERRY_TRY(ferry_staging_map(staging, direction_bytes, err));
        ferry_scheduler_attach_staging(ferry_engine_node_of(gpu), kind, staging);
    }
    return gpu != NULL && staging->pinned_by == NULL ? ferry_staging_pin(staging, gpu, err)
                                                     : FERRY_OK;
}

static ferry_status provide_staging(ferry_slot_kind kind, ferry_device *gpu, ferry_error *err)
{
    return kind != FERRY_NO_SLOT ? prepare_staging(staging_at(gpu, kind), kind, gpu, err)
                                 : FERRY_OK;
}

/* Remote slots are added as transfers come that can fill them, so a small load pins little. */
static ferry_status provide_remote_slots(const ferry_plan *plan, const ferry_route_group *group,
                                         ferry_error *err)
{
    ferry_device *gpu = ferry_group_gpu(group);
    const uint64_t chunks = plan->bytes / ferry_slot_bytes(direction_bytes) + 2;
    const uint64_t wanted =
        ferry_min(chunks, ferry_min(group->src.file->source->depth + 1, FERRY_MAX_DEPTH - 1));
    for (size_t i = 0, slots = 0; i < MOST_REMOTE_STAGINGS; i++) {
        ferry_staging *staging = staging_at(gpu, FERRY_REMOTE_SLOT + i);
        if (slots >= wanted && staging->memory == NULL)
            break;
        FERRY_TRY(prepare_staging(staging, FERRY_REMOTE_SLOT, gpu, err));
        slots += staging->slot_count;
    }
    return FERRY_OK;
}

static ferry_status provide_group(const ferry_plan *plan, const ferry_route_group *group,
                                  ferry_error *err)
{
    const size_t slot_bytes = ferry_slot_bytes(direction_bytes);
    if (group->dst.gpu != group->src.gpu && group->converts_dst && group->dst.gpu != NULL)
        FERRY_TRY(ferry_convert_buffers_open(group->dst.gpu, FERRY_UPWARD, slot_bytes, err));
    if (group->dst.gpu != group->src.gpu && group->converts_src && group->src.gpu != NULL)
        FERRY_TRY(ferry_convert_buffers_open(group->src.gpu, FERRY_DOWNWARD, slot_bytes, err));
    if (group->dst.file != NULL || group->src.file != NULL)
        FERRY_TRY(ferry_threads_start(FERRY_DISK_THREADS, err));
    if (group->src.file != NULL && group->route->slot == FERRY_REMOTE_SLOT)
        return provide_remote_slots(plan, group, err);
    /* Any chunk of a file may turn out to be cold, and take another route. */
    FERRY_TRY(provide_staging(group->route->slot, ferry_group_gpu(group), err));
    return provide_staging(ferry_route_for(group->facts | FERRY_COLD_FILE)->slot,
                           ferry_group_gpu(group), err);
}

/* The slots change size only while no job is in flight, so then no job is reading the chunks. */
static ferry_status cut(ferry_plan *plan, ferry_error *err)
{
    const size_t slot_bytes = ferry_slot_bytes(direction_bytes);
    return plan->slot_bytes != slot_bytes ? ferry_plan_cut(plan, slot_bytes, err) : FERRY_OK;
}

static ferry_status provide(const ferry_needs *needs, ferry_error *err)
{
    const ferry_work *work = needs->work;
    for (uint64_t gpus = needs->gpus | (work != NULL ? work->plan->gpus : 0); gpus != 0;)
        FERRY_TRY(provide_gpu(ferry_take_gpu(&gpus), err));
    if (needs->copiers)
        FERRY_TRY(ferry_threads_start(FERRY_COPIERS, err));
    for (size_t i = 0; work != NULL && i < work->plan->group_count; i++)
        FERRY_TRY(provide_group(work->plan, &work->plan->groups[i], err));
    return work != NULL && work->shared != NULL ? cut(work->plan, err) : FERRY_OK;
}

ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err)
{
    pthread_mutex_lock(&lock);
    ferry_status status = provide(needs, err);
    active_calls += status == FERRY_OK;
    pthread_mutex_unlock(&lock);
    /* Cutting a long list takes a while, and no other thread sees a plan that is not shared. */
    if (status == FERRY_OK && needs->work != NULL &&
        (status = cut(needs->work->plan, err)) != FERRY_OK)
        ferry_engine_leave();
    return status;
}

void ferry_engine_leave(void)
{
    active_calls--;
}

ferry_status ferry_engine_cut_shared(ferry_copy_plan *shared, ferry_error *err)
{
    pthread_mutex_lock(&lock);
    const ferry_status status = cut(&shared->plan, err);
    pthread_mutex_unlock(&lock);
    return status;
}

/* Opens the buffers. False only if the GPU has no room; the transfer reports other failures. */
static bool has_convert_buffers(ferry_device *gpu, bool from_gpu)
{
    pthread_mutex_lock(&lock);
    ferry_status status = provide_gpu(gpu, NULL);
    if (status == FERRY_OK)
        status = ferry_convert_buffers_open(gpu, from_gpu ? FERRY_DOWNWARD : FERRY_UPWARD,
                                            ferry_slot_bytes(direction_bytes), NULL);
    pthread_mutex_unlock(&lock);
    return status != FERRY_E_NOMEM;
}

const ferry_topology ferry_this_machine = {.find_region = ferry_find_region,
                                           .gpu = ferry_gpu,
                                           .are_peers = ferry_are_peers,
                                           .has_kernels = ferry_has_kernels,
                                           .has_convert_buffers = has_convert_buffers};

static ferry_status warm_up(ferry_device *device, ferry_error *err)
{
    FERRY_TRY(provide(&(ferry_needs){.gpus = ferry_gpu_bit(device), .copiers = true}, err));
    FERRY_TRY(ferry_threads_start(FERRY_DISK_THREADS, err));
    if (!device->info.is_gpu)
        return FERRY_OK;
    FERRY_TRY(provide_staging(FERRY_UPLOAD_SLOT, device, err));
    return provide_staging(FERRY_DOWNLOAD_SLOT, device, err);
}

ferry_status ferry_warm_up(ferry_device *device, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_TRY(ferry_device_open(device, err)); /* slow, so not under the lock */
    pthread_mutex_lock(&lock);
    const ferry_status status = warm_up(device, err);
    pthread_mutex_unlock(&lock);
    return status;
}

static ferry_status restart(const ferry_config *config, ferry_error *err)
{
    ferry_scheduler_catch_up(); /* a mark that has passed is not in flight */
    /* In this order, because a call counts its job before it leaves. */
    if (active_calls > 0 || ferry_unfinished_jobs() > 0)
        return ferry_fail(err, FERRY_E_BUSY,
                          "cannot configure while transfers are in flight: wait for them first");
    ferry_threads_reset((unsigned)config->threads);
    ferry_network_stop_idle();
    ferry_scheduler_detach_staging();
    for (size_t i = 0; i < STAGING_COUNT; i++)
        ferry_staging_free(&nodes.stagings[i]);
    nodes = (struct nodes){0};
    ferry_gpu_streams_close_all();
    direction_bytes = config->staging_bytes / DIRECTIONS;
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
    pthread_mutex_lock(&lock);
    const ferry_status status = restart(&chosen, err);
    pthread_mutex_unlock(&lock);
    if (status == FERRY_OK)
        ferry_rings_free(); /* waits for streams, so not under the lock */
    return status;
}

ferry_status ferry_get_stats(ferry_stats *stats, ferry_error *err)
{
    FERRY_REQUIRE(stats, err);
    unsigned threads = 0;
    FERRY_TRY(ferry_copier_count(&threads, err));
    ferry_stats now = {.threads = threads, .thread_moves = ferry_cpu_claim_moves()};
    ferry_counters_read(&now);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < STAGING_COUNT; i++)
        now.staging_bytes += nodes.stagings[i].bytes;
    pthread_mutex_unlock(&lock);
    return FERRY_WRITE_RESULT(ferry_stats, stats, &now, err);
}
