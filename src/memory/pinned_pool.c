#include "memory/pinned_pool.h"

#include <string.h>
#include <sys/mman.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/options.h"
#include "base/pages.h"
#include "base/sort.h"
#include "memory/pin.h"

#define CACHE_ALLOWANCE (1024 * FERRY_MIB)

/* Each buffer is a mapping of its own, so that any one can go back to the system. */
typedef struct buffer {
    char *memory; /* first, as the key to search by */
    size_t bytes;
    ferry_device *device;
    uint64_t freed_at; /* the count of frees when it was cached; 0 while it is in use */
    ferry_inheritance inheritance;
    bool is_in_child; /* a forked child shares it, so it must never be written again */
} buffer;

/* Mapping and pinning are slow, so they happen outside the lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static buffer *buffers; /* sorted by address */
static size_t buffer_count;
static size_t buffer_capacity;
static uint64_t frees;
static uint64_t chosen_cap;
static uint64_t most_used; /* since the cache was last emptied */
static ferry_pinned_stats totals;

static bool is_shared(const buffer *b)
{
    return b->inheritance == FERRY_INHERIT_SHARED;
}

static bool stays_with_parent(const buffer *b)
{
    return b->freed_at != 0 || b->inheritance == FERRY_INHERIT_NONE;
}

/* Advising only around a fork keeps system calls out of allocating and freeing. */
static void before_fork(void)
{
    for (size_t i = 0; i < buffer_count; i++) {
        if (stays_with_parent(&buffers[i]))
            madvise(buffers[i].memory, buffers[i].bytes, MADV_DONTFORK);
        else
            buffers[i].is_in_child = is_shared(&buffers[i]);
    }
}

static void after_fork_in_parent(void)
{
    for (size_t i = 0; i < buffer_count; i++) {
        if (stays_with_parent(&buffers[i]))
            madvise(buffers[i].memory, buffers[i].bytes, MADV_DOFORK);
    }
}

/* The child keeps the entries of the buffers that it inherited, so that it can free them. */
static void after_fork_in_child(void)
{
    size_t kept = 0;
    totals.used_bytes = totals.cached_bytes = 0;
    for (size_t i = 0; i < buffer_count; i++) {
        if (!stays_with_parent(&buffers[i])) {
            totals.used_bytes += buffers[i].bytes;
            buffers[kept++] = buffers[i];
        }
    }
    buffer_count = kept;
}

FERRY_AT_LOAD set_up(void)
{
    ferry_fork_register(FERRY_FORK_PINNED_POOL, &lock, after_fork_in_child);
    ferry_fork_register_in_parent(FERRY_FORK_PINNED_POOL, before_fork, after_fork_in_parent);
}

static uint64_t cap(void)
{
    return chosen_cap != 0 ? chosen_cap : ferry_cpu()->info.memory_bytes / 2;
}

/* The index of the first buffer at or after `memory`. */
static size_t position_of(const void *memory)
{
    return ferry_lower_bound(buffers, buffer_count, sizeof(*buffers), (uintptr_t)memory);
}

static void discard(const buffer *b)
{
    ferry_pages_discard(b->device->info.is_gpu ? b->device : NULL, b->memory, b->bytes);
}

/* Releases the lock while it unmaps the buffer. */
static void evict(size_t index)
{
    const buffer evicted = buffers[index];
    memmove(buffers + index, buffers + index + 1, (--buffer_count - index) * sizeof(*buffers));
    totals.cached_bytes -= evicted.bytes;
    pthread_mutex_unlock(&lock);
    discard(&evicted);
    pthread_mutex_lock(&lock);
}

/* Drops the buffer that has been cached longest. There must be one. */
static void evict_one(void)
{
    size_t oldest = 0;
    for (size_t i = 1; i < buffer_count; i++) {
        if (buffers[i].freed_at - 1 < buffers[oldest].freed_at - 1) /* 0 wraps to the largest */
            oldest = i;
    }
    evict(oldest);
}

/*
 * Freed buffers that a child shares cannot be reused. They were cached only because a free must not
 * wait.
 */
static void evict_those_in_children(void)
{
    for (size_t i = 0; i < buffer_count;) {
        if (buffers[i].freed_at != 0 && buffers[i].is_in_child)
            evict(i);
        else
            i++;
    }
}

static bool has_room_for(uint64_t bytes)
{
    return bytes <= cap() && totals.used_bytes + totals.cached_bytes <= cap() - bytes;
}

static void evict_to_fit(uint64_t bytes)
{
    while (totals.cached_bytes > 0 && !has_room_for(bytes))
        evict_one();
}

/* Takes the smallest cached buffer that wastes at most a quarter, and less than a huge page. */
static void *reuse(const buffer *like)
{
    const size_t wanted = like->bytes;
    buffer *best = NULL;
    for (size_t i = 0; i < buffer_count; i++) {
        buffer *b = &buffers[i];
        if (b->freed_at == 0 || b->device != like->device || b->bytes < wanted ||
            is_shared(b) != is_shared(like) || b->is_in_child)
            continue;
        const bool is_snug = b->bytes == ferry_pages_round(wanted) ||
                             b->bytes - wanted < ferry_min(wanted / 4, FERRY_HUGE_PAGE);
        if (is_snug && (best == NULL || b->bytes < best->bytes))
            best = b;
    }
    if (best == NULL)
        return NULL;
    best->freed_at = 0;
    best->inheritance = like->inheritance;
    totals.cached_bytes -= best->bytes;
    totals.used_bytes += best->bytes;
    totals.reuses++;
    return best->memory;
}

/* Counts the bytes as used before they exist, so that threads cannot pass the cap together. */
static ferry_status reserve(size_t bytes, ferry_error *err)
{
    evict_those_in_children();
    if (bytes <= cap() && totals.used_bytes <= cap() - bytes)
        evict_to_fit(bytes);
    if (!has_room_for(bytes))
        return ferry_fail(err, FERRY_E_NOMEM,
                          "the pinned pool cannot give %zu bytes: %" PRIu64
                          " are in use, and its cap is %" PRIu64
                          ": free some, or raise pinned_cap_bytes",
                          bytes, totals.used_bytes, cap());
    totals.used_bytes += bytes;
    most_used = ferry_max(most_used, totals.used_bytes);
    /* Buffers of sizes that are never asked for again must not fill the memory up to the cap. */
    while (totals.cached_bytes > ferry_max(2 * most_used, CACHE_ALLOWANCE))
        evict_one();
    return FERRY_OK;
}

static ferry_status create(buffer *b, ferry_error *err)
{
    void *memory = NULL;
    const int node = b->device->info.numa_node;
    FERRY_TRY(is_shared(b) ? ferry_pages_map_shared(b->bytes, node, &memory, err)
                           : ferry_pages_map(b->bytes, node, &memory, err));
    /* For the CPU too, or threads that unpack a download would each clear the same huge page.
     */
    ferry_pages_populate(memory, b->bytes);
    const ferry_status status =
        b->device->info.is_gpu ? ferry_pages_pin(b->device, memory, b->bytes, err) : FERRY_OK;
    if (status == FERRY_OK)
        b->memory = memory;
    else
        ferry_pages_unmap(memory, b->bytes);
    return status;
}

/* Adds a buffer. Releases the lock while it maps and pins the memory. */
static ferry_status grow(buffer fresh, void **memory, ferry_error *err)
{
    fresh.bytes = ferry_pages_round(fresh.bytes);
    FERRY_TRY(reserve(fresh.bytes, err));
    pthread_mutex_unlock(&lock);
    ferry_status status = create(&fresh, err);
    pthread_mutex_lock(&lock);
    if (status == FERRY_OK)
        status = FERRY_RESERVE(buffers, buffer_capacity, buffer_count + 1, err);
    if (status != FERRY_OK) {
        totals.used_bytes -= fresh.bytes;
        if (fresh.memory != NULL)
            discard(&fresh);
        return status;
    }

    const size_t at = position_of(fresh.memory);
    memmove(buffers + at + 1, buffers + at, (buffer_count++ - at) * sizeof(*buffers));
    buffers[at] = fresh;
    totals.peak_bytes = ferry_max(totals.peak_bytes, totals.used_bytes + totals.cached_bytes);
    *memory = fresh.memory;
    return FERRY_OK;
}

ferry_status ferry_pool_alloc(ferry_device *device, size_t bytes, ferry_inheritance inheritance,
                              void **memory, ferry_error *err)
{
    FERRY_TRY(ferry_device_open(device, err));
    if (bytes == 0) {
        *memory = NULL;
        return FERRY_OK;
    }
    buffer like = {.bytes = bytes, .device = device, .inheritance = inheritance};
    if (is_shared(&like) && !device->info.is_gpu)
        like.inheritance = FERRY_INHERIT_COPY; /* pages that are not pinned are copied on write */
    pthread_mutex_lock(&lock);
    void *found = reuse(&like);
    const ferry_status status = found != NULL ? FERRY_OK : grow(like, &found, err);
    totals.allocations += status == FERRY_OK;
    pthread_mutex_unlock(&lock);
    if (status == FERRY_OK)
        *memory = found;
    return status;
}

ferry_status ferry_pinned_alloc(ferry_device *device, size_t bytes, void **memory, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(memory, err);
    return ferry_pool_alloc(device, bytes, FERRY_INHERIT_COPY, memory, err);
}

bool ferry_pool_overlaps(const void *memory, size_t bytes)
{
    pthread_mutex_lock(&lock);
    const size_t after = position_of(ferry_pointer((uintptr_t)memory + bytes));
    const bool overlaps =
        after > 0 &&
        (uintptr_t)buffers[after - 1].memory + buffers[after - 1].bytes > (uintptr_t)memory;
    pthread_mutex_unlock(&lock);
    return overlaps;
}

ferry_status ferry_pinned_free(void *memory, ferry_error *err)
{
    if (memory == NULL)
        return FERRY_OK;
    pthread_mutex_lock(&lock);
    const size_t at = position_of(memory);
    const bool is_ours = at < buffer_count && buffers[at].memory == memory;
    const bool is_in_use = is_ours && buffers[at].freed_at == 0;
    if (is_in_use) {
        buffers[at].freed_at = ++frees;
        totals.used_bytes -= buffers[at].bytes;
        totals.cached_bytes += buffers[at].bytes;
        evict_to_fit(0); /* in case the cap was lowered */
    }
    pthread_mutex_unlock(&lock);
    if (!is_in_use)
        return ferry_fail(err, FERRY_E_INVALID, "cannot free %p: %s", memory,
                          is_ours ? "it was freed before" : "it is not from the pinned pool");
    return FERRY_OK;
}

void ferry_pinned_trim(uint64_t keep_bytes)
{
    pthread_mutex_lock(&lock);
    while (totals.cached_bytes > keep_bytes)
        evict_one();
    most_used = totals.cached_bytes > 0 ? most_used : totals.used_bytes;
    pthread_mutex_unlock(&lock);
}

void ferry_pinned_pool_set_cap(uint64_t bytes)
{
    pthread_mutex_lock(&lock);
    chosen_cap = bytes;
    evict_to_fit(0);
    pthread_mutex_unlock(&lock);
}

ferry_status ferry_pinned_get_stats(ferry_pinned_stats *stats, ferry_error *err)
{
    FERRY_REQUIRE(stats, err);
    pthread_mutex_lock(&lock);
    ferry_pinned_stats now = totals;
    now.cap_bytes = cap();
    pthread_mutex_unlock(&lock);
    return FERRY_WRITE_RESULT(ferry_pinned_stats, stats, &now, err);
}
