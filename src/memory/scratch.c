/* Scratch memory: what is in use, and the choice between the device pool and other allocators. */
#include <string.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/numbers.h"
#include "base/options.h"
#include "base/sort.h"
#include "memory/device_pool.h"

#define LARGEST_DEFAULT_CAPACITY (1024 * FERRY_MIB)

typedef struct block {
    ferry_allocation allocation; /* first, since its address is the key to search by */
    bool is_pooled;              /* from the device pool */
    bool is_overflow;            /* beyond the capacity */
} block;

/*
 * One device's scratch memory. The device pool is called with the lock held. Other allocators may
 * be slow, or may call the library, so they are called without it.
 */
typedef struct scratch {
    pthread_mutex_t lock;
    ferry_device_pool cache;
    bool has_chosen_capacity;
    ferry_scratch_stats totals;
    block *blocks; /* those in use, sorted by address */
    size_t block_count;
    size_t block_capacity;
} scratch;

static scratch scratches[FERRY_MAX_DEVICES];

FERRY_AT_LOAD set_up(void)
{
    for (size_t i = 0; i < FERRY_COUNT_OF(scratches); i++)
        pthread_mutex_init(&scratches[i].lock, NULL);
    /* Only the CPU's lock, since a forked child never uses a GPU that its parent has used. */
    ferry_fork_register(FERRY_FORK_SCRATCH, &scratches[FERRY_CPU_NUMBER].lock, NULL);
}

static scratch *lock_scratch(const ferry_device *device)
{
    scratch *s = &scratches[ferry_device_number(device)];
    pthread_mutex_lock(&s->lock);
    if (!s->has_chosen_capacity)
        s->totals.capacity_bytes =
            ferry_min(device->info.memory_bytes / 8, LARGEST_DEFAULT_CAPACITY);
    return s;
}

static ferry_status unlock_with(scratch *s, ferry_status status)
{
    pthread_mutex_unlock(&s->lock);
    return status;
}

/* ---- The blocks in use, all with the lock held ---- */

static size_t position_of(const scratch *s, const void *memory)
{
    return ferry_lower_bound(s->blocks, s->block_count, sizeof(block), (uintptr_t)memory);
}

static uint64_t room_left(const scratch *s)
{
    const uint64_t within = s->totals.used_bytes - s->totals.overflow_bytes;
    return s->totals.capacity_bytes - ferry_min(within, s->totals.capacity_bytes);
}

/* The array must have room for one more block. */
static void add_block(scratch *s, const block *made)
{
    const size_t at = position_of(s, made->allocation.memory);
    memmove(s->blocks + at + 1, s->blocks + at, (s->block_count++ - at) * sizeof(block));
    s->blocks[at] = *made;
    s->totals.used_bytes += made->allocation.bytes;
    s->totals.peak_bytes = ferry_max(s->totals.peak_bytes, s->totals.used_bytes);
    s->totals.overflow_bytes += made->is_overflow ? made->allocation.bytes : 0;
    s->totals.overflows += made->is_overflow;
    s->totals.allocations++;
}

static void remove_block(scratch *s, size_t at)
{
    s->totals.used_bytes -= s->blocks[at].allocation.bytes;
    s->totals.overflow_bytes -= s->blocks[at].is_overflow ? s->blocks[at].allocation.bytes : 0;
    memmove(s->blocks + at, s->blocks + at + 1, (--s->block_count - at) * sizeof(block));
}

/* ---- Taking ---- */

static ferry_status require_stream(const ferry_device *device, ferry_stream stream,
                                   ferry_error *err)
{
    if (device->info.is_gpu && stream == FERRY_STREAM_NONE)
        return ferry_fail(err, FERRY_E_INVALID,
                          "scratch memory on a GPU needs a stream, and FERRY_STREAM_NONE is none: "
                          "give NULL for the default stream");
    return FERRY_OK;
}

static ferry_status take_pooled(scratch *s, ferry_device *gpu, block *made, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(s->blocks, s->block_capacity, s->block_count + 1, err));
    made->is_overflow = made->allocation.bytes > room_left(s);
    FERRY_TRY(ferry_device_pool_take(&s->cache, gpu, s->totals.capacity_bytes, room_left(s),
                                     &made->allocation, err));
    add_block(s, made);
    return FERRY_OK;
}

static ferry_status take_unpooled(ferry_device *device, block *made, ferry_error *err)
{
    ferry_allocation *a = &made->allocation;
    if (device->info.is_gpu)
        FERRY_TRY(ferry_stream_check(device, a->stream, err));
    FERRY_TRY(ferry_allocation_make(a, device, err));
    scratch *s = lock_scratch(device);
    made->is_overflow = !ferry_allocation_is_custom(a) && a->bytes > room_left(s);
    const ferry_status status =
        FERRY_RESERVE(s->blocks, s->block_capacity, s->block_count + 1, err);
    if (status == FERRY_OK)
        add_block(s, made);
    if (unlock_with(s, status) != FERRY_OK)
        ferry_allocation_free(a, device);
    return status;
}

ferry_status ferry_scratch_alloc(ferry_device *device, size_t bytes, ferry_stream stream,
                                 void **memory, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(memory, err);
    FERRY_TRY(ferry_device_open(device, err));
    FERRY_TRY(require_stream(device, stream, err));
    if (bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_NOMEM, "%s cannot give %zu bytes", device->info.name, bytes);
    if (bytes == 0) {
        *memory = NULL;
        return FERRY_OK;
    }

    block made = {.allocation =
                      ferry_allocation_begin(device, ferry_align_up(bytes, FERRY_DEVICE_ALIGNMENT),
                                             device->info.is_gpu ? stream : FERRY_STREAM_NONE)};
    if (device->info.is_gpu)
        FERRY_TRY(
            device->backend->stream_identify(device, stream, &made.allocation.stream_id, err));
    made.is_pooled = device->has_pools && !ferry_allocation_is_custom(&made.allocation);
    if (made.is_pooled) {
        scratch *s = lock_scratch(device);
        FERRY_TRY(unlock_with(s, take_pooled(s, device, &made, err)));
    } else {
        FERRY_TRY(take_unpooled(device, &made, err));
    }
    *memory = made.allocation.memory;
    return FERRY_OK;
}

/* ---- Giving back ---- */

/*
 * Does each step of a free that can fail. Memory that is not from the device pool is left for the
 * caller to free, without the lock.
 */
static ferry_status begin_free(scratch *s, ferry_device *device, void *memory, ferry_stream stream,
                               block *freed, ferry_error *err)
{
    const size_t at = position_of(s, memory);
    if (at == s->block_count || s->blocks[at].allocation.memory != memory)
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot free %p: it is not scratch memory of %s, or was freed before",
                          memory, device->info.name);
    *freed = s->blocks[at];
    const ferry_allocation *a = &freed->allocation;
    const bool changes_stream = device->info.is_gpu && stream != a->stream;
    FERRY_TRY(require_stream(device, stream, err));
    if (device->info.is_gpu)
        FERRY_TRY(ferry_stream_recognise(device, a->stream, a->stream_id, err));
    if (changes_stream)
        FERRY_TRY(ferry_stream_check(device, stream, err));

    if (freed->is_pooled) {
        const bool may_keep = !freed->is_overflow && s->cache.cached_bytes <= room_left(s);
        FERRY_TRY(ferry_device_pool_give(&s->cache, device, a, stream, may_keep, err));
    } else if (changes_stream) {
        FERRY_TRY(FERRY_WAIT(scratch_for_freeing_stream,
                             ferry_stream_follow(device, a->stream, stream, err)));
    }
    remove_block(s, at);
    return FERRY_OK;
}

ferry_status ferry_scratch_free(ferry_device *device, void *memory, ferry_stream stream,
                                ferry_error *err)
{
    if (memory == NULL)
        return FERRY_OK;
    FERRY_REQUIRE(device, err);
    if (ferry_device_is_lost(device))
        return FERRY_OK;
    block freed;
    scratch *s = lock_scratch(device);
    FERRY_TRY(unlock_with(s, begin_free(s, device, memory, stream, &freed, err)));
    if (freed.is_pooled)
        return FERRY_OK;
    if (device->info.is_gpu && !ferry_allocation_is_custom(&freed.allocation))
        (void)FERRY_WAIT(scratch_for_taking_stream,
                         device->backend->stream_sync(device, freed.allocation.stream, NULL));
    ferry_allocation_free(&freed.allocation, device);
    return FERRY_OK;
}

/* ---- Settings ---- */

static ferry_status trim(ferry_device *device, ferry_error *err)
{
    ferry_stream freeing = NULL;
    scratch *s = lock_scratch(device);
    ferry_status status = unlock_with(s, ferry_device_pool_clear(&s->cache, device, &freeing, err));
    if (freeing != NULL) {
        (void)device->backend->stream_sync(device, freeing, NULL);
        device->backend->stream_destroy(device, freeing);
    }
    s = lock_scratch(device);
    if (status == FERRY_OK && s->cache.pool != NULL)
        status = device->backend->pool_trim(device, s->cache.pool, s->totals.capacity_bytes, err);
    return unlock_with(s, status);
}

void ferry_scratch_trim(ferry_device *device)
{
    if (device != NULL && !ferry_device_is_lost(device))
        (void)trim(device, NULL);
}

ferry_status ferry_scratch_set_capacity(ferry_device *device, uint64_t bytes, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_TRY(ferry_device_open(device, err));
    scratch *s = lock_scratch(device);
    s->has_chosen_capacity = true;
    s->totals.capacity_bytes = bytes;
    pthread_mutex_unlock(&s->lock);
    return trim(device, err);
}

ferry_status ferry_scratch_get_stats(ferry_device *device, ferry_scratch_stats *stats,
                                     ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(ferry_device_open(device, err));
    scratch *s = lock_scratch(device);
    const ferry_scratch_stats now = s->totals;
    pthread_mutex_unlock(&s->lock);
    return FERRY_WRITE_RESULT(ferry_scratch_stats, stats, &now, err);
}
