/* Scratch memory: the accounts, and the choice between the cache and other allocators. */
#include <string.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/numbers.h"
#include "base/options.h"
#include "base/sort.h"
#include "memory/device_pool.h"

#define LARGEST_DEFAULT_CAPACITY (1024 * FERRY_MIB)

typedef struct loan {
    ferry_allocation allocation; /* first, since its address is the key to search by */
    bool is_pooled;
    bool is_overflow;
} loan;

/* The cache is called under the lock. Other allocators may be slow, or call us, so they are not. */
typedef struct ledger {
    pthread_mutex_t lock;
    ferry_device_pool cache;
    bool has_chosen_capacity;
    ferry_scratch_stats totals;
    loan *loans; /* by address */
    size_t loan_count;
    size_t loan_capacity;
} ledger;

static ledger ledgers[FERRY_MAX_DEVICES];

FERRY_AT_LOAD set_up(void)
{
    for (size_t i = 0; i < FERRY_COUNT_OF(ledgers); i++)
        pthread_mutex_init(&ledgers[i].lock, NULL);
    /* Only the CPU's lock, since a forked child never uses a GPU that its parent has used. */
    ferry_fork_register(FERRY_FORK_SCRATCH, &ledgers[FERRY_CPU_NUMBER].lock, NULL);
}

static ledger *lock_ledger(const ferry_device *device)
{
    ledger *l = &ledgers[ferry_device_number(device)];
    pthread_mutex_lock(&l->lock);
    if (!l->has_chosen_capacity)
        l->totals.capacity_bytes =
            ferry_min(device->info.memory_bytes / 8, LARGEST_DEFAULT_CAPACITY);
    return l;
}

static ferry_status unlock_ledger(ledger *l, ferry_status status)
{
    pthread_mutex_unlock(&l->lock);
    return status;
}

/* ---- Accounts, all under the lock ---- */

static size_t position_of(const ledger *l, const void *memory)
{
    return ferry_lower_bound(l->loans, l->loan_count, sizeof(loan), (uintptr_t)memory);
}

static uint64_t room_left(const ledger *l)
{
    const uint64_t within = l->totals.used_bytes - l->totals.overflow_bytes;
    return l->totals.capacity_bytes - ferry_min(within, l->totals.capacity_bytes);
}

/* There must be room for it. */
static void enter(ledger *l, const loan *made)
{
    const size_t at = position_of(l, made->allocation.memory);
    memmove(l->loans + at + 1, l->loans + at, (l->loan_count++ - at) * sizeof(loan));
    l->loans[at] = *made;
    l->totals.used_bytes += made->allocation.bytes;
    l->totals.peak_bytes = ferry_max(l->totals.peak_bytes, l->totals.used_bytes);
    l->totals.overflow_bytes += made->is_overflow ? made->allocation.bytes : 0;
    l->totals.overflows += made->is_overflow;
    l->totals.allocations++;
}

static void strike_out(ledger *l, size_t at)
{
    l->totals.used_bytes -= l->loans[at].allocation.bytes;
    l->totals.overflow_bytes -= l->loans[at].is_overflow ? l->loans[at].allocation.bytes : 0;
    memmove(l->loans + at, l->loans + at + 1, (--l->loan_count - at) * sizeof(loan));
}

/* ---- Taking ---- */

static ferry_status require_stream(const ferry_device *device, ferry_stream stream,
                                   ferry_error *err)
{
    if (device->info.is_gpu && stream == FERRY_STREAM_NONE)
        return ferry_fail(err, FERRY_E_INVALID, "scratch memory on a GPU needs a stream");
    return FERRY_OK;
}

static ferry_status take_pooled(ledger *l, ferry_device *gpu, loan *made, ferry_error *err)
{
    FERRY_TRY(FERRY_RESERVE(l->loans, l->loan_capacity, l->loan_count + 1, err));
    made->is_overflow = made->allocation.bytes > room_left(l);
    FERRY_TRY(ferry_device_pool_take(&l->cache, gpu, l->totals.capacity_bytes, room_left(l),
                                     &made->allocation, err));
    enter(l, made);
    return FERRY_OK;
}

static ferry_status take_unpooled(ferry_device *device, loan *made, ferry_error *err)
{
    ferry_allocation *a = &made->allocation;
    if (device->info.is_gpu)
        FERRY_TRY(ferry_stream_check(device, a->stream, err));
    FERRY_TRY(ferry_allocation_make(a, device, err));
    ledger *l = lock_ledger(device);
    made->is_overflow = !ferry_allocation_is_custom(a) && a->bytes > room_left(l);
    const ferry_status status = FERRY_RESERVE(l->loans, l->loan_capacity, l->loan_count + 1, err);
    if (status == FERRY_OK)
        enter(l, made);
    if (unlock_ledger(l, status) != FERRY_OK)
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

    loan made = {.allocation =
                     ferry_allocation_begin(device, ferry_align_up(bytes, FERRY_DEVICE_ALIGNMENT),
                                            device->info.is_gpu ? stream : FERRY_STREAM_NONE)};
    if (device->info.is_gpu)
        FERRY_TRY(
            device->backend->stream_identify(device, stream, &made.allocation.stream_id, err));
    made.is_pooled = device->has_pools && !ferry_allocation_is_custom(&made.allocation);
    if (made.is_pooled) {
        ledger *l = lock_ledger(device);
        FERRY_TRY(unlock_ledger(l, take_pooled(l, device, &made, err)));
    } else {
        FERRY_TRY(take_unpooled(device, &made, err));
    }
    *memory = made.allocation.memory;
    return FERRY_OK;
}

/* ---- Giving back ---- */

/* Does all that can fail. Unpooled memory is then ready to be freed on its own stream. */
static ferry_status settle(ledger *l, ferry_device *device, void *memory, ferry_stream stream,
                           loan *settled, ferry_error *err)
{
    const size_t at = position_of(l, memory);
    if (at == l->loan_count || l->loans[at].allocation.memory != memory)
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot free %p: it is not scratch memory of %s, or was freed before",
                          memory, device->info.name);
    *settled = l->loans[at];
    const ferry_allocation *a = &settled->allocation;
    const bool changes_stream = device->info.is_gpu && stream != a->stream;
    FERRY_TRY(require_stream(device, stream, err));
    if (device->info.is_gpu)
        FERRY_TRY(ferry_stream_recognise(device, a->stream, a->stream_id, err));
    if (changes_stream)
        FERRY_TRY(ferry_stream_check(device, stream, err));

    if (settled->is_pooled) {
        const bool may_keep = !settled->is_overflow && l->cache.cached_bytes <= room_left(l);
        FERRY_TRY(ferry_device_pool_give(&l->cache, device, a, stream, may_keep, err));
    } else if (changes_stream) {
        FERRY_TRY(FERRY_WAIT(scratch_for_freeing_stream,
                             ferry_stream_follow(device, a->stream, stream, err)));
    }
    strike_out(l, at);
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
    loan settled;
    ledger *l = lock_ledger(device);
    FERRY_TRY(unlock_ledger(l, settle(l, device, memory, stream, &settled, err)));
    if (settled.is_pooled)
        return FERRY_OK;
    if (device->info.is_gpu && !ferry_allocation_is_custom(&settled.allocation))
        (void)FERRY_WAIT(scratch_for_taking_stream,
                         device->backend->stream_sync(device, settled.allocation.stream, NULL));
    ferry_allocation_free(&settled.allocation, device);
    return FERRY_OK;
}

/* ---- Settings ---- */

static ferry_status trim(ferry_device *device, ferry_error *err)
{
    ferry_stream freeing = NULL;
    ledger *l = lock_ledger(device);
    ferry_status status =
        unlock_ledger(l, ferry_device_pool_clear(&l->cache, device, &freeing, err));
    if (freeing != NULL) {
        (void)device->backend->stream_sync(device, freeing, NULL);
        device->backend->stream_destroy(device, freeing);
    }
    l = lock_ledger(device);
    if (status == FERRY_OK && l->cache.pool != NULL)
        status = device->backend->pool_trim(device, l->cache.pool, l->totals.capacity_bytes, err);
    return unlock_ledger(l, status);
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
    ledger *l = lock_ledger(device);
    l->has_chosen_capacity = true;
    l->totals.capacity_bytes = bytes;
    unlock_ledger(l, FERRY_OK);
    return trim(device, err);
}

ferry_status ferry_scratch_get_stats(ferry_device *device, ferry_scratch_stats *stats,
                                     ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(ferry_device_open(device, err));
    ledger *l = lock_ledger(device);
    const ferry_scratch_stats now = l->totals;
    unlock_ledger(l, FERRY_OK);
    return FERRY_WRITE_RESULT(ferry_scratch_stats, stats, &now, err);
}
