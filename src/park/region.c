/*
 * Regions. Each allocation reserves its own addresses, and has pages mapped there unless it is
 * parked. A parking holds the contents meanwhile.
 */
#include "base/alloc.h"
#include "base/fork.h"
#include "base/options.h"
#include "park/parking.h"

typedef struct allocation {
    uint64_t address; /* first, as the key to search by */
    uint64_t bytes;   /* as asked for; the pages are whole granules */
    ferry_dtype dtype;
    bool is_mapped;
    bool stays;          /* through this park */
    uint64_t kept_bytes; /* in this park; 0 if it stays */
} allocation;

struct ferry_gpu_region {
    ferry_device *gpu;
    unsigned fork_count;
    pthread_mutex_t lock;    /* guards all below */
    allocation *allocations; /* sorted by address */
    size_t count;
    size_t capacity;
    bool is_parked;
    bool keeps; /* the parking's contents after the resume */
    ferry_parking *parking;
};

static ferry_status lock_region(ferry_gpu_region *r, ferry_error *err)
{
    FERRY_TRY(ferry_fork_check(r->fork_count, "region", err));
    pthread_mutex_lock(&r->lock);
    return FERRY_OK;
}

static ferry_status unlock_region(ferry_gpu_region *r, ferry_status status)
{
    pthread_mutex_unlock(&r->lock);
    return status;
}

/* ---- Allocations ---- */

static uint64_t pages_of(const allocation *a)
{
    return ferry_align_up(a->bytes, FERRY_GRANULE);
}

/* The allocation that holds the address, or NULL. */
static allocation *find(const ferry_gpu_region *r, uint64_t address)
{
    const size_t after =
        ferry_lower_bound(r->allocations, r->count, sizeof(allocation), address + 1);
    allocation *a = after > 0 ? &r->allocations[after - 1] : NULL;
    return a != NULL && address - a->address < a->bytes ? a : NULL;
}

static ferry_status map(const ferry_gpu_region *r, allocation *a, ferry_error *err)
{
    FERRY_TRY(r->gpu->backend->map(r->gpu, a->address, pages_of(a), err));
    a->is_mapped = true;
    return FERRY_OK;
}

static void unmap(const ferry_gpu_region *r, allocation *a)
{
    if (a->is_mapped)
        r->gpu->backend->unmap(r->gpu, a->address, pages_of(a));
    a->is_mapped = false;
}

static void unmap_all_that_leave(const ferry_gpu_region *r)
{
    for (allocation *a = r->allocations; a < r->allocations + r->count; a++) {
        if (!a->stays)
            unmap(r, a);
    }
}

static void give_back(const ferry_gpu_region *r, allocation *a)
{
    unmap(r, a);
    r->gpu->backend->unreserve(r->gpu, a->address, pages_of(a));
}

static ferry_status add_allocation(ferry_gpu_region *r, allocation *a, ferry_error *err)
{
    if (r->is_parked)
        return ferry_fail(err, FERRY_E_BUSY, "the region is parked: resume it first");
    if (a->bytes > r->gpu->info.memory_bytes)
        return ferry_fail(err, FERRY_E_NOMEM,
                          "%s is out of memory: it has fewer than %" PRIu64 " bytes",
                          r->gpu->info.name, a->bytes);
    FERRY_TRY(FERRY_RESERVE(r->allocations, r->capacity, r->count + 1, err));
    FERRY_TRY(r->gpu->backend->reserve(r->gpu, pages_of(a), &a->address, err));
    const ferry_status status = map(r, a, err);
    if (status != FERRY_OK) {
        give_back(r, a);
        return status;
    }
    const size_t at = ferry_lower_bound(r->allocations, r->count, sizeof(*a), a->address);
    memmove(r->allocations + at + 1, r->allocations + at, (r->count++ - at) * sizeof(*a));
    r->allocations[at] = *a;
    return FERRY_OK;
}

ferry_status ferry_gpu_region_alloc(ferry_gpu_region *region, size_t bytes, ferry_dtype dtype,
                                    void **memory, ferry_error *err)
{
    FERRY_REQUIRE(region, err);
    FERRY_REQUIRE(memory, err);
    allocation a = {.bytes = bytes, .dtype = dtype};
    FERRY_TRY(lock_region(region, err));
    FERRY_TRY(unlock_region(region, bytes > 0 ? add_allocation(region, &a, err) : FERRY_OK));
    *memory = ferry_pointer(a.address);
    return FERRY_OK;
}

static ferry_status remove_allocation(ferry_gpu_region *r, void *memory, ferry_error *err)
{
    allocation *a = find(r, (uintptr_t)memory);
    if (a == NULL || a->address != (uintptr_t)memory)
        return ferry_fail(err, FERRY_E_INVALID, "cannot free %p: it is not from the region",
                          memory);
    /* After a failure here, the GPU's work no longer touches memory either. */
    if (a->is_mapped && FERRY_WAITS(region_free_for_gpu))
        (void)r->gpu->backend->sync(r->gpu, NULL);
    give_back(r, a);
    memmove(a, a + 1, (size_t)(r->allocations + --r->count - a) * sizeof(*a));
    return FERRY_OK;
}

ferry_status ferry_gpu_region_free(ferry_gpu_region *region, void *memory, ferry_error *err)
{
    FERRY_REQUIRE(region, err);
    if (memory == NULL)
        return FERRY_OK;
    FERRY_TRY(lock_region(region, err));
    return unlock_region(region, remove_allocation(region, memory, err));
}

/* ---- Parking ---- */

static ferry_status mark_staying(ferry_gpu_region *r, const ferry_gpu_region_park_options *options,
                                 ferry_error *err)
{
    for (allocation *a = r->allocations; a < r->allocations + r->count; a++) {
        a->stays = false;
        a->kept_bytes = 0;
    }
    for (size_t i = 0; i < options->staying_count; i++) {
        allocation *a = find(r, (uintptr_t)options->staying[i]);
        if (a == NULL)
            return ferry_fail(err, FERRY_E_INVALID, "%p is to stay, but is not in the region",
                              options->staying[i]);
        a->stays = true;
    }
    return FERRY_OK;
}

/* Lists the parts that the caller keeps, by address. `order` has room for twice their number. */
static ferry_status list_parts(ferry_gpu_region *r, const ferry_gpu_region_park_options *options,
                               ferry_keyed *order, ferry_buffer *buffers, size_t *count,
                               ferry_error *err)
{
    for (size_t i = 0; i < options->kept_count; i++)
        order[i] = (ferry_keyed){.key = (uintptr_t)options->kept[i].data, .index = i};
    ferry_sort(order, order + options->kept_count, options->kept_count);
    uint64_t end = 0;
    for (const ferry_keyed *next = order; next < order + options->kept_count; next++) {
        const ferry_buffer *part = &options->kept[next->index];
        if (part->bytes == 0)
            continue;
        allocation *a = find(r, next->key);
        if (a == NULL || part->bytes > a->address + a->bytes - next->key)
            return ferry_fail(err, FERRY_E_INVALID,
                              "kept part %zu is not within one of the region's allocations",
                              next->index);
        if (next->key < end)
            return ferry_fail(err, FERRY_E_INVALID, "kept part %zu overlaps another", next->index);
        end = next->key + part->bytes;
        if (!a->stays) {
            a->kept_bytes += part->bytes;
            buffers[(*count)++] = *part;
        }
    }
    return FERRY_OK;
}

static size_t list_allocations(ferry_gpu_region *r, ferry_buffer *buffers)
{
    size_t count = 0;
    for (allocation *a = r->allocations; a < r->allocations + r->count; a++) {
        if (a->stays)
            continue;
        a->kept_bytes = a->bytes;
        buffers[count++] =
            (ferry_buffer){.data = ferry_pointer(a->address), .bytes = a->bytes, .dtype = a->dtype};
    }
    return count;
}

static ferry_status copy_out(ferry_gpu_region *r, const ferry_gpu_region_park_options *options,
                             ferry_error *err)
{
    const bool discards = (options->flags & FERRY_PARK_DISCARD) != 0;
    const size_t most = ferry_max(discards ? options->kept_count : r->count, 1);
    ferry_buffer *buffers = ferry_malloc(most, sizeof(*buffers), err);
    ferry_keyed *order = ferry_malloc(most, 2 * sizeof(*order), err);
    ferry_status status = buffers != NULL && order != NULL ? FERRY_OK : FERRY_E_NOMEM;
    size_t count = 0;
    if (status == FERRY_OK && discards)
        status = list_parts(r, options, order, buffers, &count, err);
    else if (status == FERRY_OK)
        count = list_allocations(r, buffers);
    if (status == FERRY_OK)
        status = FERRY_WAIT(region_park_for_gpu, r->gpu->backend->sync(r->gpu, err));
    const ferry_park_options chosen = {.struct_size = sizeof(chosen),
                                       .flags = options->flags & FERRY_PARK_KEEP};
    if (status == FERRY_OK)
        status = ferry_park(r->parking, buffers, count, &chosen, err);
    ferry_free(order);
    ferry_free(buffers);
    return status;
}

static ferry_status park(ferry_gpu_region *r, const ferry_gpu_region_park_options *options,
                         ferry_error *err)
{
    if (r->is_parked)
        return FERRY_OK;
    FERRY_TRY(mark_staying(r, options, err));
    FERRY_TRY(copy_out(r, options, err));
    unmap_all_that_leave(r);
    r->is_parked = true;
    r->keeps = (options->flags & FERRY_PARK_KEEP) != 0;
    return FERRY_OK;
}

ferry_status ferry_gpu_region_park(ferry_gpu_region *region,
                                   const ferry_gpu_region_park_options *options, ferry_error *err)
{
    FERRY_REQUIRE(region, err);
    ferry_gpu_region_park_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_gpu_region_park_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_gpu_region_park_options, chosen.flags,
                                FERRY_PARK_KEEP | FERRY_PARK_DISCARD, chosen.reserved, err));
    if (chosen.kept_count > 0 && (chosen.flags & FERRY_PARK_DISCARD) == 0)
        return ferry_fail(err, FERRY_E_INVALID, "a list of kept parts needs FERRY_PARK_DISCARD");
    if (chosen.kept_count > 0)
        FERRY_REQUIRE(chosen.kept, err);
    if (chosen.staying_count > 0)
        FERRY_REQUIRE(chosen.staying, err);
    FERRY_TRY(lock_region(region, err));
    return unlock_region(region, park(region, &chosen, err));
}

/* ---- Resuming. The work is on the GPU's default stream. ---- */

/* New pages may hold what this process left in them, so those that are not all filled are zeroed.
 */
static ferry_status bring_back(const ferry_gpu_region *r, allocation *a, ferry_error *err)
{
    if (a->is_mapped)
        return FERRY_OK;
    FERRY_TRY(map(r, a, err));
    return a->kept_bytes < a->bytes ? r->gpu->backend->zero(r->gpu, NULL, a->address, a->bytes, err)
                                    : FERRY_OK;
}

static ferry_status provide(void *context, size_t first, size_t count, void **destinations,
                            ferry_error *err)
{
    const ferry_gpu_region *r = context;
    for (size_t i = 0; i < count; i++) {
        const uint64_t address = r->parking->list.buffers[first + i].address;
        allocation *a = find(r, address); /* NULL if it has been freed since */
        if (a != NULL)
            FERRY_TRY(bring_back(r, a, err));
        destinations[i] = a != NULL ? ferry_pointer(address) : NULL;
    }
    return FERRY_OK;
}

static ferry_status copy_in(ferry_gpu_region *r, ferry_error *err)
{
    const ferry_resume_options options = {
        .struct_size = sizeof(options), .provide = provide, .provide_context = r};
    FERRY_TRY(ferry_resume(r->parking, NULL, r->parking->list.buffer_count, &options, err));
    for (allocation *a = r->allocations; a < r->allocations + r->count; a++)
        FERRY_TRY(bring_back(r, a, err));
    return FERRY_WAIT(region_resume_for_zeros, r->gpu->backend->stream_sync(r->gpu, NULL, err));
}

static ferry_status resume(ferry_gpu_region *r, ferry_error *err)
{
    if (!r->is_parked)
        return FERRY_OK;
    FERRY_TRY(ferry_stream_check(r->gpu, NULL, err));
    const ferry_status status = copy_in(r, err);
    if (status == FERRY_OK) {
        r->is_parked = false;
        if (!r->keeps)
            ferry_parking_clear(r->parking);
        return FERRY_OK;
    }
    (void)r->gpu->backend->stream_sync(r->gpu, NULL, NULL);
    unmap_all_that_leave(r);
    return status;
}

ferry_status ferry_gpu_region_resume(ferry_gpu_region *region, ferry_error *err)
{
    FERRY_REQUIRE(region, err);
    FERRY_TRY(lock_region(region, err));
    return unlock_region(region, resume(region, err));
}

/* ---- The region itself ---- */

ferry_status ferry_gpu_region_create(ferry_device *gpu, ferry_gpu_region **region, ferry_error *err)
{
    FERRY_REQUIRE(gpu, err);
    FERRY_REQUIRE(region, err);
    FERRY_TRY(ferry_device_open(gpu, err));
    if (!gpu->has_virtual_memory)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "a region needs a GPU with virtual memory management, which %s is not",
                          gpu->info.name);
    ferry_gpu_region *r = ferry_calloc(1, sizeof(*r), err);
    if (r == NULL || ferry_parking_create(&r->parking, err) != FERRY_OK) {
        ferry_free(r);
        return FERRY_E_NOMEM;
    }
    r->gpu = gpu;
    r->fork_count = ferry_fork_count();
    pthread_mutex_init(&r->lock, NULL);
    *region = r;
    return FERRY_OK;
}

void ferry_gpu_region_destroy(ferry_gpu_region *region)
{
    if (region == NULL)
        return;
    if (region->fork_count == ferry_fork_count()) {
        while (region->count > 0)
            (void)remove_allocation(
                region, ferry_pointer(region->allocations[region->count - 1].address), NULL);
        pthread_mutex_destroy(&region->lock);
    } else if (pthread_mutex_trylock(&region->lock) != 0) {
        return; /* the fork came during a call, so the lists may be half changed */
    }
    ferry_parking_destroy(region->parking);
    ferry_free(region->allocations);
    ferry_free(region);
}

void ferry_gpu_region_trim(ferry_gpu_region *region)
{
    if (region == NULL || lock_region(region, NULL) != FERRY_OK)
        return;
    if (!region->is_parked)
        ferry_parking_clear(region->parking);
    pthread_mutex_unlock(&region->lock);
}

ferry_status ferry_gpu_region_get_stats(ferry_gpu_region *region, ferry_park_stats *stats,
                                        ferry_error *err)
{
    FERRY_REQUIRE(region, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(lock_region(region, err));
    ferry_park_stats now = {.struct_size = sizeof(now)};
    const ferry_status status = ferry_parking_get_stats(region->parking, &now, err);
    for (const allocation *a = region->allocations; a < region->allocations + region->count; a++) {
        now.region_bytes += pages_of(a);
        now.parked_bytes += a->is_mapped ? 0 : pages_of(a);
    }
    FERRY_TRY(unlock_region(region, status));
    return FERRY_WRITE_RESULT(ferry_park_stats, stats, &now, err);
}
